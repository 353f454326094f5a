"""Ends one invocation before a batch system would. The run is saved, and the same command goes on with it."""

import time
from collections.abc import Callable

from steadyrl.loop import Hook, Run


class TimeLimit(Hook):
    """It stops when another iteration, or piece of a slow collection, as long as the longest so far, would not fit."""

    def __init__(self, minutes: float, started: float, interrupt: Callable[[], None]) -> None:
        self._minutes, self._deadline, self._interrupt = minutes, started + 60 * minutes, interrupt
        self._latest = self._longest = 0.0

    def on_start(self, run: Run) -> None:
        self._latest = time.monotonic()

    def on_settled(self, run: Run) -> None:
        now = time.monotonic()
        self._longest, self._latest = max(self._longest, now - self._latest), now
        if now + self._longest > self._deadline and run.stop_reason is None:
            run.emit("time_limit", f"Stopping for now, within resources.time_limit_minutes = {self._minutes:g}.")
            self._interrupt()
