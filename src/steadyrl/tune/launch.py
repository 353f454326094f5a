"""`tune.run`: checks what it is given, and runs it as a study."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.validation import validate
from steadyrl.tune.plan import Plan, TuneSettings
from steadyrl.tune.runner import run_study
from steadyrl.tune.study import Study
from steadyrl.tune.trial import Task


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
        return run_study(plan, out, verbose)
    from steadyrl.tune import native  # it imports torch

    return native.run(trainable, config or {}, settings, out, verbose)
