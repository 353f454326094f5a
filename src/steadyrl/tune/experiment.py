"""What a study does around its trials for a `TuneConfig` and a `RunConfig`: stoppers, callbacks, names, checkpoints."""

import dataclasses
import functools
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError, RunError
from steadyrl.runs.state import load_state, save_state
from steadyrl.tune.analysis import TrialView
from steadyrl.tune.checkpoint import from_tree, to_tree
from steadyrl.tune.configs import CLIReporter, RunConfig, TuneConfig
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.result import DONE, SHOULD_CHECKPOINT
from steadyrl.tune.stopper import CombinedStopper, TimeoutStopper, as_stopper
from steadyrl.tune.trial import FAILURES, SUCCESSES, Goal, Status, Trial
from steadyrl.tune.values import MISSING, as_json, is_number, lookup


@dataclass
class Experiment:
    """With its defaults, all that it does is to end a trial that reports `done`."""

    tune_config: TuneConfig = field(default_factory=TuneConfig)
    run_config: RunConfig = field(default_factory=RunConfig)
    header: dict[str, Any] = field(default_factory=dict)
    """Kept in study.json."""
    fails_on_nan: bool = True
    fills_the_machine: bool = False
    """Whether `parallel` is only an upper bound, below which the trials' resources decide."""
    works_in_folder: bool = False
    """Whether a function's working folder is its trial's."""
    resumes_unfinished: bool = True
    errored: str | None = None
    """What becomes of a trial that has used up its retries: skip, resume or restart. None retries it on new code."""

    @property
    def limit(self) -> int | None:
        """On the trials that run at once."""
        searcher = self.tune_config.search_alg
        return min(filter(None, [self.tune_config.max_concurrent_trials, searcher and searcher.limit]), default=None)

    @functools.cached_property
    def reporter(self) -> CLIReporter:
        return self.run_config.progress_reporter or CLIReporter()

    @property
    def log_files(self) -> tuple[str, ...]:
        """For a trial's standard output and standard error."""
        log = self.run_config.log_to_file
        if isinstance(log, bool):
            return ("stdout", "stderr") if log else ()
        return (log, log) if isinstance(log, str) else log

    def begin(
        self,
        folder: StudyFolder,
        total: int,
    ) -> int:
        """Takes up what an earlier invocation left. Returns how many trials there are to be."""
        self._folder, self._callbacks = folder, self.run_config.callbacks or []
        self._views: list[TrialView] = []
        self._iteration, self._has_failed = 0, False
        self._wanted: set[int] = set()  # the trials whose latest result asks for a checkpoint
        stop, budget = self.run_config.stop, self.tune_config.time_budget_s
        stoppers = [as_stopper(stop)] if stop else []
        self._stopper = CombinedStopper(*map(_fresh, stoppers), *[TimeoutStopper(budget)] if budget else [])
        for trial in folder.trials:
            if trial.status in FAILURES and self.errored in ("resume", "restart"):
                restart = {"checkpointed": 0, "generation": 0, "keep": 0} if self.errored == "restart" else {}
                folder.record(trial.id, status="pending", failures=0, **restart)
                if restart:
                    shutil.rmtree(trial.folder, ignore_errors=True)
            elif trial.status not in (*SUCCESSES, *FAILURES) and not self.resumes_unfinished:
                folder.record(trial.id, status="stopped")
            kept = len(trial.reports) if trial.status in SUCCESSES else trial._checkpointed
            for number in range(kept if stop else 0):  # a stopper's state is rebuilt from the results
                self._stopper(trial.trial_id, trial._result_at(number + 1))
        for index, callback in enumerate(self._callbacks):
            callback.setup(stop=stop, num_samples=self.tune_config.num_samples, total_num_samples=total)
            if self._state_path(index).exists():
                callback.set_state(from_tree(load_state(self._state_path(index))))
        return total if self.resumes_unfinished else 0

    def step(self) -> Status | None:
        """Once for each turn of the tuner's loop. If the study is to end, what its running trials will be."""
        if self._iteration:
            self._call("on_step_end")
        self._iteration += 1
        self._call("on_step_begin")
        return "interrupted" if self._has_failed else "stopped" if self._stopper.stop_all() else None

    def name_trial(self, trial: Trial) -> None:
        """Before its first start, once its config is known."""
        view = self._view(trial)
        if trial.starts > 1:
            return
        if creator := self.tune_config.trial_name_creator:
            self._folder.record_with_next(trial.id, name=str(creator(view)))
        if creator := self.tune_config.trial_dirname_creator:
            name = str(creator(view))
            is_taken = any(other.folder.name == name for other in self._folder.trials if other is not trial)
            if is_taken or Path(name).name != name or name in ("", ".."):
                raise InputError(f"trial_dirname_creator gave {name!r}. Give each trial a name of its own, with no /.")
            self._folder.record(trial.id, dirname=name)

    def names_of(self, trial: Trial) -> tuple[str, str, str]:
        """The study's name, the trial's, and its id."""
        return self._folder.path.name, str(self._view(trial)), trial.trial_id

    def started(self, trial: Trial, is_restored: bool) -> None:
        self._call("on_trial_start", trial)
        if is_restored:
            self._call("on_trial_restore", trial)

    def reported(self, trial: Trial, report: dict[str, Any], notes: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """The report with what callbacks have set in it, and whether it is the trial's last."""
        is_last, report = report.get(DONE) is True, _totals(trial, report) | report
        if self._callbacks or self._stopper.stoppers:
            result = trial._as_result(len(trial.reports) + 1, report, notes)
            is_last = bool(self._stopper(trial.trial_id, result)) or is_last
            result[DONE] = is_last or report.get(DONE, False)
            before = as_json(result)
            self._call("on_trial_result", trial, result=result)
            report = report | {key: it for key, it in as_json(result).items() if it != before.get(key, MISSING)}
        (self._wanted.add if report.get(SHOULD_CHECKPOINT) else self._wanted.discard)(trial.id)
        return report, is_last or report.get(DONE) is True

    def wants_checkpoint(self, trial: Trial, verdict: str) -> bool:
        settings = self.run_config.checkpoint_config
        is_due = settings.checkpoint_frequency and len(trial.reports) % settings.checkpoint_frequency == 0
        at_end = verdict in SUCCESSES and settings.checkpoint_at_end is not False
        return bool(is_due or at_end or trial.id in self._wanted or verdict in ("paused", "interrupted"))

    def saved(self, trial: Trial) -> None:
        settings = self.run_config.checkpoint_config
        if settings.num_to_keep:
            goal = Goal(settings.checkpoint_score_attribute or "training_iteration", settings.checkpoint_score_order)
            values = {number: goal.value(trial._result_at(number)) for number in self._folder.checkpoints(trial)}
            ranked = sorted((goal.loss(value), -number) for number, value in values.items() if value is not None)
            kept = {trial._checkpointed, *(-number for _, number in ranked[: settings.num_to_keep])}
            self._folder.drop_checkpoints(trial, lambda number: number not in kept)
        if self._callbacks:
            self._call("on_trial_save", trial)
            self._call("on_checkpoint", trial, checkpoint=self._view(trial).checkpoint)

    def ended(self, trial: Trial, is_over: bool) -> None:
        if trial.status in SUCCESSES:
            self._call("on_trial_complete", trial)
        elif trial.status in FAILURES:
            self._call("on_trial_error" if is_over else "on_trial_recover", trial)
        self._save_callbacks()
        if trial.status in FAILURES and (fail_fast := self.run_config.failure_config.fail_fast):
            if fail_fast == "raise":
                raise RunError(f"Trial {trial.id} failed: {trial.error}")
            self._has_failed = True

    def end(self) -> None:
        for callback in self._callbacks:
            callback.on_experiment_end(trials=self._all_views())
        self._save_callbacks()

    def _call(self, hook: str, trial: Trial | None = None, **arguments: Any) -> None:
        for callback in self._callbacks:
            own = {"trial": self._view(trial)} if trial else {}
            getattr(callback, hook)(iteration=self._iteration, trials=self._all_views(), **own, **arguments)

    def _save_callbacks(self) -> None:
        for index, callback in enumerate(self._callbacks):
            if (state := callback.get_state()) is not None:
                save_state(self._state_path(index), to_tree(state))

    def _state_path(self, index: int) -> Path:
        kinds = [type(callback) for callback in self._callbacks]
        return self._folder.path / "callbacks" / f"{kinds[index].__name__}-{kinds[:index].count(kinds[index])}"

    def _view(self, trial: Trial) -> TrialView:
        return self._all_views()[trial.id]

    def _all_views(self) -> list[TrialView]:
        new = self._folder.trials[len(self._views) :]
        self._views += [TrialView(trial, self._folder) for trial in new]
        return self._views


def _totals(trial: Trial, report: dict[str, Any]) -> dict[str, float]:
    """Ray Tune adds up timesteps_this_iter and episodes_this_iter."""
    totals = {}
    for name in ("timesteps", "episodes"):
        if is_number(more := lookup(report, f"{name}_this_iter")):
            key = f"{name}_total"
            totals[key] = more + next((it[key] for it in reversed(trial.reports) if is_number(it.get(key))), 0)
    return totals


def _fresh(stopper: Any) -> Any:
    """A built-in stopper is copied without its state. The user's own is not, so that they can read it afterwards."""
    if isinstance(stopper, CombinedStopper):
        return CombinedStopper(*map(_fresh, stopper.stoppers))
    return dataclasses.replace(stopper) if type(stopper).__module__ == CombinedStopper.__module__ else stopper
