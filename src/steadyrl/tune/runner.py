"""The tuner's loop: it hands a study's trials to workers, and answers their reports."""

import contextlib
import functools
import logging
import marshal
import math
import os
import shutil
import signal
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from steadyrl.core.errors import InputError, RunError
from steadyrl.core.signals import JOB_SIGNALS, handled_by
from steadyrl.core.streams import derive_seed
from steadyrl.tune import view
from steadyrl.tune.analysis import ExperimentAnalysis
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.lifecycle import Lifecycle
from steadyrl.tune.plan import Plan
from steadyrl.tune.session import Message
from steadyrl.tune.supervisor import PackedFunction, Supervisor
from steadyrl.tune.trial import FAILURES, Status, Trial
from steadyrl.workers import NoRoom, Pool, Worker, WorkerDied, WorkerError, open_pool, usable_cpus
from steadyrl.workers.calls import Parts, copied, pack
from steadyrl.workers.server import ProcessContext

_TICK_SECONDS = 0.1  # between looks at signals and timeouts
_SAVE_SECONDS = 60.0  # how long an interrupted trial that saves itself may take to do so
_UNWIND_SECONDS = 1.0  # how long a function may take to reach its next report, once a stopper has ended the study
_log = logging.getLogger("steadyrl")


def run_study(plan: Plan, out: str | os.PathLike[str] | None, verbose: bool) -> ExperimentAnalysis:
    folder = StudyFolder(tempfile.mkdtemp(prefix="steadyrl-study-") if out is None else out)
    if out is None:
        weakref.finalize(folder, shutil.rmtree, folder.path, ignore_errors=True)
    details = {
        "metric": plan.goal.metric,
        "mode": plan.goal.mode,
        "seeds_per_config": len(plan.seeds),
        "varied": plan.varied,
        **plan.experiment.header,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(folder.claim().release)
        is_changed = folder.begin(plan.identity(), details, plan.fingerprints, plan.settings.allow_changed_code)
        for trial in folder.trials:
            if trial._failures and is_changed and not plan.experiment.errored:  # they were the old code's
                folder.record(trial.id, failures=0)
        stack.callback(folder.sync)
        study, trials = ExperimentAnalysis(folder), Lifecycle(plan, folder)
        show = stack.enter_context(view.showing(plan, study, trials)) if verbose else lambda: None
        stack.callback(plan.experiment.end)
        Runner(plan, trials, show).run()
    if verbose and study.ranking:
        print(view.conclusion(plan, study))
    return study


@dataclass(eq=False)
class _Slot:
    """A worker that is getting ready (a call, no trial), idle, running a trial, or waiting for a verdict (no call)."""

    worker: Worker
    trial: Trial | None = None
    ending: Status | None = None  # what the trial will be, once its function has unwound
    seconds_left: float = math.inf
    called_at: float = 0.0
    can_save: bool = False

    def tell(self, word: Parts | bool | str) -> None:
        self.can_save = False
        self.worker.submit("tell", word)
        self.called_at = time.monotonic()


class Runner:
    def __init__(self, plan: Plan, trials: Lifecycle, show: Callable[[], None]) -> None:
        self._plan, self._trials, self._show = plan, trials, show
        self._slots: list[_Slot] = []
        self._capacity = plan.settings.parallel
        self._closing: Status | None = None  # what the running trials will be, once the study is ending early
        self._closing_at = 0.0
        self._is_signalled = False

    def run(self) -> None:
        if self._trials.over == self._trials.total:
            return
        plan, settings, task = self._plan, self._plan.settings, self._plan.task
        pool = open_pool(settings.backend, preload=task.preload, resources=settings.resources, address=settings.address)
        if self._plan.experiment.fills_the_machine:
            room = pool.capacity() or int(usable_cpus() / (settings.resources.cpus or 1))
            self._capacity = min(self._capacity, max(1, room))
        # Taken now, or a worker that replaces another would start from what the hooks have changed since.
        function, seed = copied(pack((task.function, self._plan.module_values))), derive_seed(settings.seed, "load")
        self._packed = PackedFunction(function, plan.sources.files, settings.metric, seed, plan.late_imports)
        self._surroundings = ProcessContext.here({})
        with handled_by(self._note_signal, JOB_SIGNALS), pool:
            try:
                while self._goes_on():
                    if not self._closing:
                        self._start_workers(pool)
                        self._start_trials()
                    self._answer_reports()
                    self._poll(pool)
                    self._show()
                    self._trials.upload_if_due()
            finally:
                with contextlib.ExitStack() as endings:
                    for slot in self._slots:
                        if slot.trial:
                            endings.callback(self._abort, slot, self._closing or "interrupted")
                        elif slot.worker.pending:
                            slot.worker.kill()
        if self._is_signalled:
            raise KeyboardInterrupt
        if self._closing == "stopped":
            self._trials.stop_the_rest()

    def _goes_on(self) -> bool:
        self._close(self._plan.experiment.step())
        if not self._closing:
            return self._trials.over < self._trials.total
        saves = self._plan.task.saves_itself or self._plan.task.saves_on_demand
        seconds = _SAVE_SECONDS if saves else 0 if self._is_signalled else _UNWIND_SECONDS
        return time.monotonic() - self._closing_at < seconds and any(slot.trial for slot in self._slots)

    def _start_workers(self, pool: Pool) -> None:
        while len(self._slots) < min(self._capacity, self._trials.total - self._trials.over):
            supervisor = functools.partial(Supervisor, self._packed)
            with _back_in(self._surroundings):
                self._slots.append(_Slot(pool.start(supervisor, name="The trial's process")))
            self._slots[-1].worker.submit("ready")

    def _start_trials(self) -> None:
        for slot in self._slots:
            while not slot.trial and not slot.worker.pending and not self._closing:
                trial = self._trials.next_trial(others_run=any(other.trial for other in self._slots))
                if trial is None:
                    return
                slot.trial, slot.ending, slot.seconds_left = trial, None, self._plan.settings.timeout or math.inf
                if not (assignment := self._trials.start(trial)):
                    slot.trial = None
                    continue
                try:
                    slot.tell(copied(pack(tuple(assignment))))
                except InputError as error:
                    self._end(slot, "error", str(error))

    def _answer_reports(self) -> None:
        waiting = [(slot, slot.trial) for slot in self._slots if slot.trial and not slot.worker.pending]
        for slot, trial in waiting:
            verdict: Any = slot.ending or self._trials.judge(trial)
            if verdict in ("go on", "wait") and self._closing:
                verdict = self._closing
            if slot.can_save and self._plan.experiment.wants_checkpoint(trial, verdict):
                slot.tell("save")
            elif verdict != "wait":
                slot.ending = None if verdict == "go on" else verdict
                slot.tell(verdict == "go on")
        if waiting and len(waiting) == len(self._slots) and not any(slot.worker.pending for slot in self._slots):
            # All wait for a trial whose worker was lost for good, so the latest of them makes room for it.
            slot, _ = max(waiting, key=lambda pair: pair[1].id)
            slot.ending = "interrupted"
            slot.tell(False)

    def _poll(self, pool: Pool) -> None:
        busy = {slot.worker: slot for slot in self._slots if slot.worker.pending}
        for worker in pool.wait(list(busy), _TICK_SECONDS):
            self._receive(busy.pop(worker))
        for slot in busy.values():
            is_late = slot.trial and time.monotonic() - slot.called_at > slot.seconds_left
            if is_late and not pool.wait([slot.worker], 0):
                limit = self._plan.settings.timeout
                self._abort(slot, "timeout", f"It ran for longer than the timeout of {limit:g} s.")

    def _receive(self, slot: _Slot) -> None:
        try:
            answer = slot.worker.result()
        except NoRoom as shortage:
            self._slots.remove(slot)
            self._capacity -= 1
            if not self._capacity:
                raise
            _log.warning(f"{shortage} The study goes on with {self._capacity} at once.")
            return
        except (WorkerDied, WorkerError) as failure:
            if not slot.trial:
                raise RunError(f"The function could not be loaded. {failure}") from None
            self._abort(slot, "crashed" if isinstance(failure, WorkerDied) else "error", str(failure))
            return
        if not slot.trial:
            return
        message, must_load_again = Message(*marshal.loads(answer[0])), answer[1]
        slot.seconds_left -= (seconds := time.monotonic() - slot.called_at)
        slot.can_save = message.can_save
        if not self._trials.note(slot.trial, message, seconds):
            slot.ending = "nan"
        if message.kind == "error":
            self._end(slot, "error", message.error)
        elif message.kind == "return":
            problem = f"It reported a value of {self._plan.goal.metric!r} that is NaN or infinite."
            self._end(slot, slot.ending or "done", problem if slot.ending == "nan" else None)
        if must_load_again:
            slot.worker.submit("ready")

    def _end(self, slot: _Slot, status: Status, error: str | None = None) -> None:
        if self._is_signalled and status in FAILURES:
            status, error = "interrupted", None  # the signal may have reached its simulator, or Ray, as well
        if slot.trial and slot.trial.status == "running":
            self._trials.end(slot.trial, status, error)
        slot.trial = None

    def _abort(self, slot: _Slot, status: Status, error: str | None = None) -> None:
        """The worker goes first, so that after_trial never takes away what is still in use."""
        slot.worker.kill()
        self._slots.remove(slot)
        self._end(slot, status, error)

    def _note_signal(self, number: int, _frame: Any) -> None:
        """The first is only noted, so that it never falls between a hook and its record."""
        if self._is_signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._is_signalled = True
        self._close("interrupted")

    def _close(self, status: Status | None) -> None:
        if status and not self._closing:
            self._closing, self._closing_at = status, time.monotonic()


@contextlib.contextmanager
def _back_in(earlier: ProcessContext) -> Iterator[None]:
    """Restores the environment and the working folder for a moment."""
    now = ProcessContext.here({})
    with contextlib.ExitStack() as stack:
        if now.environment != earlier.environment:
            stack.enter_context(mock.patch.dict(os.environ, earlier.environment, clear=True))
        if now.folder != earlier.folder:
            stack.enter_context(contextlib.chdir(earlier.folder))
        yield
