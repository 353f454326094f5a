"""`tune.run`: checks what it is given, and runs it as a study."""

import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError, RunError, SettingError
from steadyrl.core.urls import checked_url, is_url
from steadyrl.core.validation import validate
from steadyrl.runs.storage import stored_files
from steadyrl.tune.analysis import ExperimentAnalysis, ResultGrid
from steadyrl.tune.configs import UNLIMITED, FailureConfig, RunConfig, TuneConfig
from steadyrl.tune.experiment import Experiment
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.plan import Plan, TuneSettings
from steadyrl.tune.registry import TRAINABLES
from steadyrl.tune.result import DEFAULT_METRIC
from steadyrl.tune.runner import run_study
from steadyrl.tune.trainable import Wrapped
from steadyrl.tune.trial import Task
from steadyrl.workers import usable_cpus

_OLDER_KEYWORDS = {
    "checkpoint_freq": "checkpoint_frequency",
    "checkpoint_at_end": "checkpoint_at_end",
    "keep_checkpoints_num": "num_to_keep",
}
_RESUME = re.compile(r"(?:True|AUTO)(?:\+(?P<restart>RESTART_)?(?P<errored>ERRORED)(?P<only>_ONLY)?)?")
_log = logging.getLogger("steadyrl")


def run(
    trainable: Callable[[dict[str, Any]], Any] | Mapping[str, Any] | str | os.PathLike[str],
    config: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    **settings: Any,
) -> ExperimentAnalysis:
    """Runs a study, or resumes the one in `out`.

    `trainable` is a function of one config, a `Trainable` class or an algorithm's name, and `config` its search space.
    Or it is a steadyrl config (a file or a dict) with domains in it, and `config` holds overrides by dotted key.

    `settings` are those of a config's `tune:` section: metric, mode, num_samples, parallel, seed, seeds, search,
    scheduler, retries, timeout, allow_changed_code, before_trial, after_trial, backend, address and
    resources_per_trial. The arguments of `TuneConfig`, `RunConfig` and `FailureConfig` are taken too, and
    Ray Tune's `resume`.
    """

    def taken(kind: Any) -> dict[str, Any]:
        names = {*kind.model_fields, *kind.refused} - TuneSettings.model_fields.keys()
        return {name: settings.pop(name) for name in names & settings.keys()}

    raises, resume = settings.pop("raise_on_failed_trial", False), settings.pop("resume", None)
    saving = {new: settings.pop(old) for old, new in _OLDER_KEYWORDS.items() if old in settings}
    if score := settings.pop("checkpoint_score_attr", None):
        saving["checkpoint_score_attribute"] = score.removeprefix("min-")
        saving["checkpoint_score_order"] = "min" if score.startswith("min-") else "max"
    if saving:
        settings["checkpoint_config"] = dict(settings.get("checkpoint_config") or {}) | saving
    if failures := taken(FailureConfig):
        settings["failure_config"] = failures
    experiment = Experiment(TuneConfig(**taken(TuneConfig)), RunConfig(**taken(RunConfig)))
    if out is None and (experiment.run_config.name or experiment.run_config.storage_path):
        out = place_of(trainable, experiment.run_config)
    if resume and out is None:
        raise SettingError("resume", "needs to know which study to resume. Give its name, or its folder as out.")
    if resume:
        _read_resume(resume, experiment)
        settings.setdefault("allow_changed_code", True)  # as Tuner.restore does
    elif resume is False and out is not None:
        out = vacated(os.fspath(out))
    study = launch(trainable, config, experiment, settings, out, verbose)
    if raises and (errors := ResultGrid(study).errors):
        raise RunError(f"{len(errors)} of {len(study.trials)} trials failed. The first: {errors[0]}")
    return study


def launch(
    trainable: Any,
    config: Any,
    experiment: Experiment,
    settings: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    verbose: bool,
) -> ExperimentAnalysis:
    wrapped = Wrapped.of(trainable)
    if isinstance(wrapped.target, str) and wrapped.target in TRAINABLES:
        named = Wrapped.of(TRAINABLES[wrapped.target])
        wrapped = Wrapped(named.target, named.parameters, wrapped.resources or named.resources)
    experiment.header["trainable"] = name_of_trainable(trainable)
    target, settings = wrapped.target, _engine_settings(experiment, wrapped, settings)
    if _is_algorithm(target):
        from steadyrl.tune import algorithms  # it imports torch

        return algorithms.run(name_of_trainable(target), config, settings, out, verbose, experiment)
    if config is not None and not isinstance(config, Mapping):
        raise InputError(f"config must be a dict, such as {{'lr': tune.loguniform(1e-5, 1e-2)}}, not {config!r}.")
    if not callable(target):
        from steadyrl.tune import native

        return native.run(target, config or {}, settings, out, verbose, experiment)
    if _is_rays(target):
        raise InputError(f"{target.__name__} is built on Ray's Trainable. Import Trainable from steadyrl.tune instead.")
    saving = experiment.run_config.checkpoint_config
    for name in ("checkpoint_frequency", "checkpoint_at_end"):
        if getattr(saving, name) and not wrapped.can_save:
            remedy = "A function reports its own checkpoints: leave it out."
            raise SettingError(name, f"is for a Trainable class that defines save_checkpoint. {remedy}")
    task = Task(wrapped if wrapped.is_class or wrapped.parameters else target, saves_on_demand=wrapped.can_save)
    plan = Plan(task, config or {}, validate(TuneSettings, settings, "tune"), Path.cwd(), experiment)
    return run_study(plan, out, verbose)


def place_of(trainable: Any, run_config: RunConfig) -> str:
    name = run_config.name or f"{name_of_trainable(trainable)}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
    return f"{os.fspath(run_config.storage_path or '~/ray_results').rstrip('/')}/{name}"


def vacated(path: str) -> str:
    """As in Ray, a name that is used again gets a new study. The earlier one is moved aside, never overwritten."""
    if is_url(path):
        if "study.json" in stored_files(checked_url(path)):
            raise InputError(
                f"{path} already contains a study. Resume it with Tuner.restore or `resume`, or use another name."
            )
        return path
    folder = StudyFolder(path)
    if folder.header_path.exists():
        folder.claim().release()  # which fails if it is running
        names = (Path(f"{folder.path}_earlier_{number}") for number in itertools.count(1))
        folder.path.rename(aside := next(name for name in names if not name.exists()))
        _log.warning(f"{folder.path} held an earlier study, which is now in {aside}.")
    elif (folder.path / "tuner.pkl").exists():
        _log.warning(f"{folder.path} holds an experiment of Ray's, which cannot be restored. A new study starts there.")
    return str(folder.path)


def name_of_trainable(trainable: Any) -> str:
    target = Wrapped.of(trainable).target
    name = Path(target).stem if isinstance(target, str | os.PathLike) else getattr(target, "__name__", "trainable")
    return name.strip("<>")


def _read_resume(resume: Any, experiment: Experiment) -> None:
    if not (asked := _RESUME.fullmatch(str(resume))):
        suffixes = "+ERRORED, +RESTART_ERRORED, +ERRORED_ONLY or +RESTART_ERRORED_ONLY"
        raise SettingError("resume", f"is {resume!r}. It must be True, False or AUTO, which may end in {suffixes}.")
    experiment.errored = "restart" if asked["restart"] else "resume" if asked["errored"] else "skip"
    experiment.resumes_unfinished = not asked["only"]


def _is_rays(target: Any) -> bool:
    return isinstance(target, type) and any(base.__module__.startswith("ray.") for base in target.__mro__)


def _is_algorithm(target: Any) -> bool:
    """A name such as PPO, or RLlib's class of that name."""
    if isinstance(target, str):
        return target.replace("-", "_").isidentifier() and not Path(target).is_file()
    return isinstance(target, type) and target.__module__.startswith("ray.rllib.algorithms.")


def _engine_settings(experiment: Experiment, wrapped: Wrapped, own: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of the `tune:` section that Ray's arguments stand for, under those that were given as such."""
    chosen, failures = experiment.tune_config, experiment.run_config.failure_config.max_failures
    searcher = chosen.search_alg
    settings = {name: getattr(chosen, name) for name in chosen.model_fields_set & TuneSettings.model_fields.keys()}
    settings |= {"seed": searcher and searcher.seed_of_study, "resources_per_trial": wrapped.resources or None}
    settings |= {"retries": UNLIMITED if failures < 0 else failures or None}
    settings["parallel"] = experiment.limit
    settings = {name: value for name, value in settings.items() if value is not None} | dict(own)
    scheduler = settings.get("scheduler")
    for part, name in itertools.product((scheduler, *(searcher.goals if searcher else [])), ("metric", "mode")):
        if not settings.get(name) and (value := getattr(part, name, None)):  # the study's goal is the first given
            settings[name] = value
    if settings.get("num_samples") == -1:
        if getattr(scheduler, "pauses", False):
            raise SettingError("num_samples", "is -1, but this scheduler waits for all trials. Give their number.")
        settings["num_samples"] = UNLIMITED
    if experiment.fills_the_machine:
        settings |= _as_ray_would(settings)
    return settings


def _as_ray_would(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Trials fill the CPUs. A script that has started Ray, or asks for what only Ray can reserve, runs on Ray."""
    if settings.get("metric") and not settings.get("mode"):
        raise SettingError("TuneConfig.mode", f"is missing. Say whether {settings['metric']} is to be min or max.")
    asked = {name.lower(): amount for name, amount in settings.get("resources_per_trial", {}).items() if amount}
    ray = sys.modules["ray"] if "ray" in sys.modules and sys.modules["ray"].is_initialized() else None
    cpus = ray.cluster_resources().get("CPU", 1) if ray else usable_cpus()
    added = {"parallel": settings.get("parallel") or max(1, int(cpus / asked.pop("cpu", 1)))}
    added |= {"metric": DEFAULT_METRIC} if settings.get("mode") and not settings.get("metric") else {}
    return added | ({"backend": "ray"} if ray or asked.keys() - {"cpu"} else {})
