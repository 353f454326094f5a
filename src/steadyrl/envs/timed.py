"""Puts a time limit on every call of a worker's envs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from steadyrl.core.envs import Agent, Envs
from steadyrl.core.tree import Tree
from steadyrl.workers import watchdog

CLOSE_TIMEOUT = 120.0  # the default, in seconds


@dataclass(frozen=True)
class Timeouts:
    step: float  # seconds for one call of one env
    start: float  # for building one, and for the first reset and step of a batch, which may have to compile


class TimedEnvs:
    """Calls that go to one env at a time are timed one by one. A batch has the time of all its envs."""

    def __init__(self, envs: Envs, timeouts: Timeouts, *, one_by_one: bool) -> None:
        self._envs, self._timeouts, self._one_by_one = envs, timeouts, one_by_one
        self._called: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if callable(found := getattr(self._envs, name)):
            watchdog.allow(self._timeouts.start if name in ("rebuild", "start_over") else self._timeouts.step)
        return found

    def close(self) -> None:
        watchdog.rest()  # the driver keeps that time
        self._envs.close()

    def reset(self, which: Sequence[int], seeds: Sequence[int]) -> None:
        for part in self._parts("reset", len(which)):
            self._envs.reset(which[part], seeds[part])

    def step(self, which: Sequence[int], actions: Mapping[Agent, Tree]) -> None:
        for part in self._parts("step", len(which)):
            self._envs.step(which[part], actions)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            with self._envs.in_use():
                yield
        finally:
            watchdog.rest()

    def _parts(self, call: str, count: int) -> Iterator[slice]:
        if self._one_by_one:
            for index in range(count):
                watchdog.allow(self._timeouts.step)
                yield slice(index, index + 1)
        else:
            calls = 1 if self._envs.lockstep else max(1, count)
            watchdog.allow(max(self._timeouts.step * calls, 0 if call in self._called else self._timeouts.start))
            self._called.add(call)
            yield slice(None)
