"""`tune.run`: checks what it is given, opens the study's folder, and runs what is left to run."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.validation import validate
from steadyrl.tune import view
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.lifecycle import Lifecycle
from steadyrl.tune.plan import Plan, Task
from steadyrl.tune.runner import Runner
from steadyrl.tune.settings import TuneSettings
from steadyrl.tune.study import Study


def run(
    trainable: Callable[[dict[str, Any]], Any] | Mapping[str, Any] | str | os.PathLike[str],
    config: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Study:
    """Runs a study, or goes on with the one in `out`.

    `trainable` is a function of one config, and `config` its search space. Or it is a steadyrl config (a file or a
    dict) with domains in it, and `config` holds overrides by dotted key.

    `settings` are those of a config's `tune:` section: metric, mode, num_samples, parallel, seed, seeds, search,
    scheduler, retries, timeout, allow_changed_code, before_trial, after_trial, backend, address and
    resources_per_trial.
    """
    if config is not None and not isinstance(config, Mapping):
        raise InputError(f"config must be a dict, such as {{'lr': tune.loguniform(1e-5, 1e-2)}}, not {config!r}.")
    if callable(trainable):
        plan = Plan(Task(trainable), config or {}, validate(TuneSettings, settings, "tune"), Path.cwd())
        return carry_out(plan, out, verbose)
    from steadyrl.tune import native  # it imports torch

    return native.run(trainable, config or {}, settings, out, verbose)


def carry_out(plan: Plan, out: str | os.PathLike[str] | None, verbose: bool) -> Study:
    folder = StudyFolder(tempfile.mkdtemp(prefix="steadyrl-study-") if out is None else out)
    study = Study(folder, plan.goal, len(plan.seeds))
    if out is None:
        weakref.finalize(study, shutil.rmtree, folder.path, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        stack.callback(folder.claim().release)
        folder.begin(plan.identity(), plan.details(), plan.fingerprints, plan.settings.allow_changed_code)
        stack.callback(folder.sync)
        trials = Lifecycle(plan, folder)
        show = stack.enter_context(view.showing(plan, study, trials)) if verbose else lambda: None
        Runner(plan, trials, show).run()
    if verbose and study.ranking:
        print(view.conclusion(plan, study))
    return study
