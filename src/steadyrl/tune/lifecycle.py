"""The steps of a trial's life that happen in the driver: creating, hooks, and recording. No workers."""

import bisect
import heapq
import logging
import operator
import time
from collections.abc import Callable, Mapping
from typing import Any

from steadyrl.core.errors import Damaged, InputError
from steadyrl.core.streams import derive_seed
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.plan import Plan
from steadyrl.tune.schedulers.base import Verdict
from steadyrl.tune.session import Assignment, Message, describe
from steadyrl.tune.space import Draws
from steadyrl.tune.trial import FAILURES, SUCCESSES, Status, Trial
from steadyrl.tune.values import copy_of
from steadyrl.workers.calls import copied, unpack

_log = logging.getLogger("steadyrl")


class Lifecycle:
    def __init__(self, plan: Plan, folder: StudyFolder) -> None:
        self._plan, self._folder, self._trials = plan, folder, folder.trials
        self._scheduler = plan.scheduler(self._trials)
        self._has_seen_metric = any(plan.goal.score(trial.reports) is not None for trial in self._trials)
        self._queue: list[int] = []  # trials that exist and are to start, the earliest first
        self._experiment = plan.experiment
        self.total = max(self._experiment.begin(folder, plan.total), len(self._trials))
        self.upload_if_due = folder.upload_if_due
        self.over = 0
        self.on_over: Callable[[Trial], None] = lambda trial: None
        for trial in self._trials:  # what an earlier invocation left
            if trial.status == "running":
                folder.record(trial.id, status="interrupted")
            self._release(trial)

    def is_over(self, trial: Trial) -> bool:
        return trial.status in SUCCESSES or (trial.status in FAILURES and trial._failures > self._plan.settings.retries)

    def next_trial(self, others_run: bool) -> Trial | None:
        """The one to start now, if any."""
        if not self._queue:
            self._create()
        if not self._queue and not others_run:
            for trial in self._scheduler.wake(self._folder):
                self._release(trial, is_news=trial.status == "stopped")
        return self._trials[heapq.heappop(self._queue)] if self._queue else None

    def start(self, trial: Trial) -> Assignment | None:
        """Resolves the config and calls before_trial. None if the trial ended on the way."""
        # A task that saves itself reports its last row again, since it may not have had its verdict.
        saves_itself = self._plan.task.saves_itself
        keep = max(0, len(trial.reports) - (trial.status != "pending")) if saves_itself else trial._checkpointed
        self._folder.record_with_next(trial.id, status="running", error=None, keep=keep, starts=trial.starts + 1)
        if keep and not saves_itself and (verdict := self.judge(trial)) in ("done", "stopped", "paused"):
            self.end(trial, verdict)
            return None
        try:
            sampled, draws = self._plan.sample(trial, self._scheduler.fixed_values(trial))
        except InputError:
            self.end(trial, "interrupted")
            raise
        except Exception as error:
            self.end(trial, "error", f"sample_from raised an exception:\n{describe(error)}")
            return None
        self._folder.record(trial.id, sampled=sampled, draws=draws)
        trial._is_whole = True
        self._experiment.name_trial(trial)
        problem = self._call_before_trial(trial) if self._plan.before_trial or self._plan.after_trial else None
        try:
            checkpoint = self._folder.checkpoint(trial)
        except Damaged as error:
            self._folder.record(trial.id, checkpointed=0)
            problem = f"{error} A retry starts it from the beginning."
        try:
            config = None if problem else self._plan.task.prepare(copy_of(trial.config), trial._origin)
        except InputError as error:
            problem = str(error)
        if problem or config is None:
            self.end(trial, "error", problem)
            return None
        seed = derive_seed(self._plan.settings.seed, "trial", trial.id, keep)
        if trial.starts > 1:
            self._folder.drop_checkpoints(trial, lambda number: number > keep)
        self._experiment.started(trial, is_restored=bool(keep))
        return Assignment(
            config,
            seed,
            str(trial.folder),
            checkpoint,
            last_report=trial.result,
            mutated=list(trial.lineage[-1]["values"]) if trial.lineage else [],
            names=self._experiment.names_of(trial),
            works_in_folder=self._experiment.works_in_folder and not saves_itself,
            log_files=self._experiment.log_files,
        )

    def note(self, trial: Trial, message: Message, seconds: float) -> bool:
        """Records a report or a checkpoint that took `seconds`. False if it ends the trial as `nan`."""
        is_nan = self._plan.goal.metric in (message.non_finite or ()) and self._experiment.fails_on_nan
        fields = {} if message.report is None else self._with_report(trial, message.report, message, seconds)
        if message.has_folder and not is_nan:
            self._folder.record_with_folder(trial, fields)
            self._experiment.saved(trial)
        elif message.checkpoint is not None and not is_nan:
            self._folder.record_with_checkpoint(trial, fields, unpack(copied(message.checkpoint)))
            self._experiment.saved(trial)
        elif fields:
            self._folder.record(trial.id, **fields)
        return not is_nan

    def judge(self, trial: Trial) -> Verdict:
        return "done" if trial._ends_at == len(trial.reports) else self._scheduler.judge(trial, self.is_over)

    def end(self, trial: Trial, status: Status, error: str | None = None) -> None:
        if status == "done":
            self._scheduler.check(trial)
        if status == "done" and not self._has_seen_metric:
            self._plan.require_metric(trial.reports)
            self._has_seen_metric = True
        self._record_ending(trial, status, error)
        self._release(trial, is_news=True)

    def stop_the_rest(self) -> None:
        """Once a stopper has ended the study: the trials that were paused or were to start again."""
        for trial in self._trials:
            if trial.status not in (*SUCCESSES, *FAILURES):
                self._record_ending(trial, "stopped", None)
                self._release(trial, is_news=True)

    def _with_report(self, trial: Trial, report: dict[str, Any], message: Message, seconds: float) -> dict[str, Any]:
        """The fields that record it, once the stoppers and callbacks have seen it."""
        if self._plan.task.saves_itself:  # it may have gone back to a checkpoint, and then its later reports are void
            steps = operator.itemgetter(self._plan.task.time_attr)
            self._folder.record_with_next(trial.id, keep=bisect.bisect_left(trial.reports, steps(report), key=steps))
        total = seconds + (trial._notes[-1].get("seconds", 0.0) if trial._notes else 0.0)
        notes: dict[str, Any] = {"seconds": round(total, 6), "timestamp": int(time.time())}
        notes |= {"non_finite": message.non_finite} if message.non_finite else {}
        report, is_last = self._experiment.reported(trial, report, notes)
        ends_at = len(trial.reports) + 1 if is_last else 0
        return {"report": report, "note": notes} | ({"ends_at": ends_at} if ends_at != trial._ends_at else {})

    def _create(self) -> None:
        number = len(self._trials)
        if number >= self.total:
            return
        point, index = divmod(number, len(self._plan.seeds))
        draws: Draws | None
        if index:
            draws = self._plan.space.without_computed(self._trials[-1]._draws)
        elif (draws := self._plan.search.propose(point, self._trials, self.is_over)) is None:
            return
        self._queue.append(self._folder.record_with_next(number, point=point, draws=draws).id)

    def _call_before_trial(self, trial: Trial) -> str | None:
        """What went wrong, if anything did."""
        lock = trial._unlock()
        try:
            returned = self._plan.before_trial(trial) if self._plan.before_trial else None
        except Exception as error:
            self._folder.record(trial.id, config=trial.sampled)
            return f"before_trial raised an exception:\n{describe(error)}"
        finally:
            lock.is_closed = True
        config = trial.config if returned is None or returned is trial else returned
        if isinstance(config, Mapping):
            self._folder.record(trial.id, config=dict(config), is_held=True)
            return None
        self._folder.record(trial.id, config=trial.config if isinstance(trial.config, Mapping) else {}, is_held=True)
        return f"before_trial gave {config!r} as the config. Edit trial.config and return nothing, or return a dict."

    def _record_ending(self, trial: Trial, status: Status, error: str | None) -> None:
        is_new_failure = status in FAILURES and trial.status not in FAILURES
        self._folder.record(trial.id, status=status, error=error, failures=trial._failures + is_new_failure)
        if error:
            _log.warning(f"Trial {trial.id} ({status}): {error}")

    def _release(self, trial: Trial, is_news: bool = False) -> None:
        """Calls after_trial if it is owed, and queues the trial if it is to start again."""
        if trial._is_held:
            try:
                if self._plan.after_trial:
                    self._plan.after_trial(trial)
            except Exception as error:
                problems = filter(None, [trial.error, f"after_trial raised an exception:\n{describe(error)}"])
                self._record_ending(trial, trial.status if trial.status in FAILURES else "error", "\n".join(problems))
            finally:
                self._folder.record(trial.id, is_held=False)
        if is_news:
            self._experiment.ended(trial, self.is_over(trial))
        if self.is_over(trial):
            self.over += 1
            self.on_over(trial)
        elif trial.status != "paused":
            heapq.heappush(self._queue, trial.id)
