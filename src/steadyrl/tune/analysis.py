"""A study's results as Ray Tune shows them: `ResultGrid` from a `Tuner`, and `ExperimentAnalysis` from `tune.run`."""

import math
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError, RunError, import_extra, suggestion
from steadyrl.core.urls import is_url
from steadyrl.runs.folder import RunFolder
from steadyrl.tune.checkpoint import Checkpoint, from_tree
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.result import TRAINING_ITERATION
from steadyrl.tune.study import Study
from steadyrl.tune.trial import FAILURES, SUCCESSES, Goal, Trial
from steadyrl.tune.values import MISSING, copy_of, lookup, slashed

_SCOPES: dict[str, Callable[[list[float]], float]] = {  # of a trial's losses
    "last": lambda losses: losses[-1],
    "all": lambda losses: min(losses, key=lambda loss: (math.isnan(loss), loss)),
    "avg": statistics.fmean,
    "last-5-avg": lambda losses: statistics.fmean(losses[-5:]),
    "last-10-avg": lambda losses: statistics.fmean(losses[-10:]),
}


class TrialView:
    """A trial under Ray Tune's names, as callbacks get it."""

    PENDING, RUNNING, PAUSED, TERMINATED, ERROR = "PENDING", "RUNNING", "PAUSED", "TERMINATED", "ERROR"

    def __init__(self, trial: Trial, folder: StudyFolder) -> None:
        self._trial, self._folder = trial, folder
        self.trial_id, self.trainable_name = trial.trial_id, folder.header.get("trainable", "trial")

    @property
    def status(self) -> str:
        status = self._trial.status
        own = {"running": self.RUNNING, "paused": self.PAUSED}.get(status, self.PENDING)
        return self.TERMINATED if status in SUCCESSES else self.ERROR if status in FAILURES else own

    @property
    def config(self) -> dict[str, Any]:
        return copy_of(self._trial.config)

    @property
    def evaluated_params(self) -> dict[str, Any]:
        """The part of its config that the study varies."""
        values = {key: lookup(self._trial.config, key) for key in self._folder.header.get("varied", [])}
        return {key.replace(".", "/"): copy_of(value) for key, value in values.items() if value is not MISSING}

    @property
    def last_result(self) -> dict[str, Any]:
        return self._trial.last_result

    @property
    def results(self) -> list[dict[str, Any]]:
        return [self._trial._result_at(number + 1) for number in range(len(self._trial.reports))]

    @property
    def experiment_tag(self) -> str:
        return f"{self._trial.id}_" + ",".join(f"{key}={value}" for key, value in self.evaluated_params.items())

    @property
    def path(self) -> str:
        self._trial.folder.mkdir(parents=True, exist_ok=True)
        return str(self._trial.folder)

    local_path = logdir = path

    @property
    def checkpoint(self) -> Any:
        """A `Checkpoint`, or the state that a function reported. That of steadyrl's trainer is the run's folder."""
        if RunFolder.holds_run(self._trial.folder):
            return Checkpoint(self._trial.folder)
        return from_tree(self._folder.checkpoint(self._trial))

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    def __repr__(self) -> str:
        return self._trial._name or f"{self.trainable_name}_{self.trial_id}"


class Result:
    """One trial of a `ResultGrid`."""

    def __init__(self, view: TrialView) -> None:
        self._view, self._trial = view, view._trial
        self.config, self.metrics, self.path = view.config, view.last_result, str(self._trial.folder)
        self.error = RunError(self._trial.error) if self._trial.status in FAILURES else None

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> "Result":
        """`path` is a trial's folder, within its study's."""
        study, _, name = (os.fspath(path) if is_url(path) else Path(path).resolve().as_posix()).rpartition("/trials/")
        views = ExperimentAnalysis(study)._views() if study else []
        for view in views:
            if view._trial.folder.name == name.rstrip("/"):
                return cls(view)
        raise InputError(f"{path} is not a trial's folder. Give one in a study, such as runs/first/trials/00000.")

    @property
    def checkpoint(self) -> Any:
        """The latest."""
        return self._view.checkpoint

    @property
    def best_checkpoints(self) -> list[tuple[Checkpoint, dict[str, Any]]]:
        """Those that were kept, the oldest first, each with its result."""
        if RunFolder.holds_run(self._trial.folder):
            return [(self.checkpoint, self.metrics)]
        found = self._view._folder.checkpoints(self._trial).items()
        return [(Checkpoint(path), self._trial._result_at(n)) for n, path in found if n <= self._trial._checkpointed]

    @property
    def metrics_dataframe(self) -> Any:
        return _frame([slashed(result) for result in self._view.results])

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        goal = _goal(metric, mode)
        scored = {it: loss for it, result in self.best_checkpoints if not math.isnan(loss := _loss(goal, result))}
        if not scored:
            raise RunError(f"Trial {self._trial.id} has no checkpoint whose result has a value of {metric!r}.")
        return min(scored, key=scored.__getitem__)

    def __repr__(self) -> str:
        metrics = {key: value for key, value in self._trial.result.items() if key != "config"}
        return f"Result(metrics={metrics}, path={self.path!r}, error={self.error!r})"


class ExperimentAnalysis(Study):
    """A `Study`, with Ray Tune's ways to read one. They compare single trials, whatever their status or seeds."""

    def __init__(
        self,
        experiment_checkpoint_path: str | os.PathLike[str] | StudyFolder,
        *,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        place = experiment_checkpoint_path
        super().__init__(place if isinstance(place, StudyFolder) else StudyFolder.open(place))
        self.default_metric = default_metric or self._goal.metric
        self.default_mode = default_mode or (self._goal.mode if self._goal.metric else None)

    @property
    def experiment_path(self) -> str:
        return os.fspath(self._folder.place)

    def get_best_trial(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last", filter_nan_and_inf: bool = True
    ) -> TrialView:
        if scope not in _SCOPES:
            raise InputError(f"scope is {scope!r}. It must be one of {', '.join(_SCOPES)}.")
        goal, scored = self._goal_of(metric, mode), {}
        for view in self._views():
            results = (it for it in view.results if lookup(it, str(goal.metric)) not in (MISSING, None))
            losses = [_loss(goal, result) for result in results]
            if losses and (math.isfinite(loss := _SCOPES[scope](losses)) or not filter_nan_and_inf):
                scored[view] = math.isnan(loss), loss
        if not scored:
            hint = self._hint(str(goal.metric))
            first = next((f"\nTrial {trial.id}: {trial.error}" for trial in self.trials if trial.error), "")
            raise RunError(f"There is no best trial: none has a finite value of {goal.metric!r}.{hint}{first}")
        return min(scored, key=scored.__getitem__)

    def get_best_config(self, metric: str | None = None, mode: str | None = None, scope: str = "last") -> Any:
        return self.get_best_trial(metric, mode, scope).config

    def get_best_checkpoint(self, trial: Any, metric: str | None = None, mode: str | None = None) -> Checkpoint:
        goal = self._goal_of(metric or self.default_metric or TRAINING_ITERATION, mode)
        return self._result_of(trial).get_best_checkpoint(str(goal.metric), goal.mode)

    def get_last_checkpoint(self, trial: Any = None, metric: str = TRAINING_ITERATION, mode: str = "max") -> Any:
        """That of `trial`, or else of the best trial by `metric`. None if it has none."""
        return self._result_of(trial or self.get_best_trial(metric, mode)).checkpoint

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[str, Any]]:
        return {it.trial_id: slashed(it.config, "config/") if prefix else it.config for it in self._views()}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> Any:
        """With a metric, each trial's best result by it, in Ray's columns. Without, it is `Study.dataframe`."""
        return ResultGrid(self).get_dataframe(metric, mode) if metric or mode else super().dataframe()

    @property
    def best_trial(self) -> TrialView:
        return self.get_best_trial()

    @property
    def best_config(self) -> dict[str, Any]:
        return self.best_trial.config

    @property
    def best_result(self) -> dict[str, Any]:
        return self.best_trial.last_result

    @property
    def best_checkpoint(self) -> Checkpoint:
        return self.get_best_checkpoint(self.best_trial)

    @property
    def best_path(self) -> str:
        return self.best_trial.path

    @property
    def best_dataframe(self) -> Any:
        return Result(self.best_trial).metrics_dataframe

    @property
    def best_result_df(self) -> Any:
        return _frame([slashed(self.best_result)]).set_index("trial_id")

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> Any:
        return ResultGrid(self).get_dataframe().set_index("trial_id")

    @property
    def trial_dataframes(self) -> dict[str, Any]:
        return {view.trial_id: Result(view).metrics_dataframe for view in self._views()}

    def _views(self) -> list[TrialView]:
        return [TrialView(trial, self._folder) for trial in self.trials]

    def _goal_of(self, metric: str | None, mode: str | None) -> Goal:
        return _goal(metric or self.default_metric, mode or self.default_mode)

    def _hint(self, metric: str) -> str:
        known = [key for trial in self.trials for key in slashed(trial.last_result)]
        return "" if metric in known else suggestion(metric, known)

    def _result_of(self, trial: Any) -> Result:
        if not isinstance(trial, Trial | TrialView):
            raise InputError(f"trial is {trial!r}. Give one of `trials`, or `best_trial`.")
        return Result(TrialView(self.trials[int(trial.trial_id)], self._folder))


class ResultGrid(Sequence[Result]):
    """What `Tuner.fit` returns: a sequence with a `Result` for each trial."""

    def __init__(self, experiment_analysis: ExperimentAnalysis) -> None:
        self._analysis = experiment_analysis
        self._results = [Result(view) for view in experiment_analysis._views()]

    @property
    def experiment_path(self) -> str:
        return self._analysis.experiment_path

    @property
    def errors(self) -> list[RunError]:
        return [result.error for result in self if result.error]

    @property
    def num_errors(self) -> int:
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        return sum(trial.status in SUCCESSES for trial in self._analysis.trials)

    def get_best_result(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last", filter_nan_and_inf: bool = True
    ) -> Result:
        if len(self) == 1:
            return self[0]
        return self[int(self._analysis.get_best_trial(metric, mode, scope, filter_nan_and_inf).trial_id)]

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> Any:
        """A row for each trial: its last result, or its best by the filter."""
        goal = self._analysis._goal_of(filter_metric, filter_mode) if filter_metric or filter_mode else None
        reported = [it for result in self for it in result._view.results] if goal else []
        if goal and reported and all(lookup(it, str(goal.metric)) is MISSING for it in reported):
            raise RunError(f"No trial has reported {goal.metric!r}.{self._analysis._hint(str(goal.metric))}")

        def row(result: Result) -> dict[str, Any]:
            scored = [it for it in result._view.results if not math.isnan(_loss(goal, it))] if goal else []
            chosen = min(scored, key=lambda it: _loss(goal, it)) if goal and scored else result.metrics
            return slashed(chosen) | {"logdir": result._trial.folder.name}

        return _frame([row(result) for result in self if result.metrics])

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: Any) -> Any:
        return self._results[index]

    def __repr__(self) -> str:
        return "ResultGrid<[\n" + ",\n".join(f"  {result!r}" for result in self) + "\n]>"


def _goal(metric: str | None, mode: Any) -> Goal:
    if not metric or mode not in ("min", "max"):
        raise InputError("To compare results, give a metric and a mode of min or max, here or in the TuneConfig.")
    return Goal(metric, mode)


def _loss(goal: Goal, result: dict[str, Any]) -> float:
    return math.nan if (value := goal.value(result)) is None else goal.loss(value)


def _frame(rows: list[dict[str, Any]]) -> Any:
    return import_extra("pandas", "tune", "A study's dataframe").DataFrame(rows)
