"""Ray Tune's `Tuner`: its arguments and its defaults, over the engine of `tune.run`."""

import logging
import os
from typing import Any

from steadyrl.core.errors import InputError, RunError
from steadyrl.tune.analysis import ExperimentAnalysis, ResultGrid
from steadyrl.tune.configs import RunConfig, TuneConfig
from steadyrl.tune.experiment import Experiment
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.launch import launch, place_of, vacated
from steadyrl.tune.logger import CSVLoggerCallback, JsonLoggerCallback
from steadyrl.tune.records import from_record, to_record
from steadyrl.tune.trainable import Wrapped

TuneError = RunError
_log = logging.getLogger("steadyrl")


class Tuner:
    """Runs a study, with the arguments of Ray Tune's class of this name.

    Args:
        trainable: A function of one config, a `Trainable` class, or an algorithm's name such as `"PPO"`.
        param_space: The config, with domains such as `tune.loguniform(1e-4, 1e-2)` in it.
        tune_config: The metric, the number of samples, the searcher and the scheduler.
        run_config: The study's folder, stopping, checkpoints and callbacks.
    """

    def __init__(
        self,
        trainable: Any = None,
        *,
        param_space: Any = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        """`trainable` is a function, a `Trainable` class, a registered name or an algorithm's name, such as "PPO"."""
        target = Wrapped.of(trainable).target
        if not (callable(target) or isinstance(target, str)):
            raise InputError(f"Tuner takes a function, a Trainable class or an algorithm's name, not {trainable!r}.")
        for name, value, kind in (("tune_config", tune_config, TuneConfig), ("run_config", run_config, RunConfig)):
            if not isinstance(value, kind | None):
                given = f"{type(value).__module__}.{type(value).__name__}"
                raise InputError(f"{name} must be a steadyrl.tune.{kind.__name__}, not a {given}.")
        self._trainable = trainable
        self._given = {"param_space": param_space, "tune_config": tune_config, "run_config": run_config}
        self._stored: dict[str, Any] = {}
        self._path: str | os.PathLike[str] | None = None  # of the study that `fit` goes on with
        self._resuming: dict[str, Any] = {}
        self._results: ResultGrid | None = None

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Any = None,
        *,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> "Tuner":
        """The stored arguments hold no code: give again whichever of the last three had a function or an object."""
        if resume_errored and restart_errored:
            raise InputError("resume_errored and restart_errored exclude each other. Set only one.")
        tuner = cls(trainable, param_space=param_space, tune_config=tune_config, run_config=run_config)
        if not (stored := StudyFolder.open(path).header.get("tuner")):
            raise InputError(f"{path} was made by tune.run, and the same call goes on with it.")
        errored = "resume" if resume_errored else "restart" if restart_errored else "skip"
        tuner._stored, tuner._path = stored, path
        tuner._resuming = {"resumes_unfinished": resume_unfinished, "errored": errored}
        return tuner

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str]) -> bool:
        """Whether `path` holds a study that `restore` can go on with."""
        try:
            return "tuner" in StudyFolder.open(path).header
        except InputError:
            return False

    def fit(self) -> ResultGrid:
        """Starts a new study, or goes on with the one that was restored or that this Tuner has started."""
        arguments = {
            name: from_record(self._stored.get(name), name) if value is None else value
            for name, value in self._given.items()
        }
        tune_config, run_config = arguments["tune_config"] or TuneConfig(), arguments["run_config"] or RunConfig()
        is_restored = self._path is not None
        path = self._path or vacated(place_of(self._trainable, run_config))
        arguments["run_config"] = run_config.model_copy(update={"storage_path": None})  # a URL may hold a password
        callbacks = list(run_config.callbacks or [])
        loggers = [kind() for kind in (JsonLoggerCallback, CSVLoggerCallback) if kind not in map(type, callbacks)]
        experiment = Experiment(
            tune_config,
            run_config.model_copy(update={"callbacks": [*loggers, *callbacks]}),
            header={"tuner": {name: to_record(value) for name, value in arguments.items()}},
            fails_on_nan=False,
            fills_the_machine=True,
            works_in_folder=os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0",
            **self._resuming,
        )
        verbose, settings = run_config.verbose is None or bool(run_config.verbose), {"allow_changed_code": is_restored}
        self._path = path
        try:
            study = launch(self._trainable, arguments["param_space"], experiment, settings, path, verbose)
        except KeyboardInterrupt:
            _log.warning(f"Interrupted. To go on: Tuner.restore({os.fspath(path)!r}, trainable).fit()")
            raise
        self._results = ResultGrid(study)
        return self._results

    def get_results(self) -> ResultGrid:
        """The results of the study that was fitted or restored, without running a trial."""
        if self._path is None:
            raise RunError("This Tuner has no results yet. Call fit(), or make it with Tuner.restore.")
        return self._results or ResultGrid(ExperimentAnalysis(self._path))
