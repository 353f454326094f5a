"""Keeps a logger's process going, and never waits for it while the run trains.

A thread would not do: it would take the interpreter from training, and these libraries draw from the global random
generator, as some envs do. A logger that was down loses nothing, since it reads the run's files.
"""

import contextlib
import math
import time
from functools import partial

from steadyrl.core.errors import SteadyError
from steadyrl.hooks.loggers.destinations import DESTINATIONS, Forwarder
from steadyrl.hooks.loggers.settings import DestinationSettings
from steadyrl.loop import Hook, Run
from steadyrl.runs.folder import RunFolder
from steadyrl.workers import Worker, WorkerError, open_pool

_SECONDS_BETWEEN_CALLS, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 5.0, 300.0


class Logger(Hook):
    due_steps = math.inf

    def __init__(self, name: str, settings: DestinationSettings, folder: RunFolder) -> None:
        self._name, self._settings, self._folder = name, settings, folder
        self._pool = open_pool("process")
        self._worker: Worker | None = None
        self._run: Run | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def on_start(self, run: Run) -> None:
        self._run, self._resumed_at = run, run.steps
        self.on_settled(run)

    def on_settled(self, run: Run) -> None:
        self.due_time = time.perf_counter() + _SECONDS_BETWEEN_CALLS
        try:
            if self._worker and self._worker.pending:
                if not self._pool.wait([self._worker], 0):
                    return
                self._worker.result()
                self._retry_seconds = _FIRST_RETRY_SECONDS
            self._submit("catch_up")
        except (SteadyError, OSError) as error:
            if self._retry_seconds == _FIRST_RETRY_SECONDS:
                self._warn(run, error, "Training goes on, and the logger catches up once it works again.")
            if self._worker:
                self._worker.kill()
            self._worker, self.due_time = None, time.perf_counter() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    def close(self) -> None:
        with self._pool:
            try:
                if self._run is None or not self._folder.is_locked:  # or else the run is another trainer's by now
                    return
                worker = self._submit("finish", self._folder.read_summary().get("status", "failed"))
                deadline = time.monotonic() + self._settings.closing_seconds
                while worker.pending:
                    worker.result(max(0.0, deadline - time.monotonic()))
            except (SteadyError, OSError) as error:
                assert self._run is not None
                with contextlib.suppress(SteadyError):  # a full disk must not hide why the run ended
                    self._warn(self._run, error, f"To send the rest later: steadyrl resume {self._folder.shown_path}")
            finally:
                if self._worker:
                    self._worker.kill()

    def _submit(self, method: str, *arguments: str) -> Worker:
        if self._worker is None:
            details = self._name, self._settings, self._folder.path, self._resumed_at
            self._worker = self._pool.start(partial(Forwarder, DESTINATIONS[self._name], *details), name="It")
        self._worker.submit(method, *arguments)
        return self._worker

    def _warn(self, run: Run, error: Exception, remedy: str) -> None:
        cause = (error.summary if isinstance(error, WorkerError) else str(error)).rstrip(". \n")
        run.emit("logger_failed", f"The {self._name} logger is behind. {cause}. {remedy}", warning=True)
