"""How long a run has trained, and on what the time went."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from steadyrl.core.tree import State


class Clock:
    """It stands still between calls of `train`, and goes on across resumes."""

    def __init__(self) -> None:
        self._earlier = 0.0
        self._started: float | None = None
        self._lap_seconds, self._lap_steps = 0.0, 0
        self._spent: defaultdict[str, float] = defaultdict(float)

    @property
    def seconds(self) -> float:
        return self._earlier + (0.0 if self._started is None else time.perf_counter() - self._started)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._started = time.perf_counter()
        try:
            yield
        finally:
            self._earlier, self._started = self.seconds, None

    def spend(self, seconds: Mapping[str, float]) -> None:
        for part, spent in seconds.items():
            self._spent[part] += spent

    def measure(self, steps: int) -> dict[str, float]:
        """The total, then the speed and the seconds of each part since the last lap."""
        seconds = self.seconds
        speed = (steps - self._lap_steps) / max(seconds - self._lap_seconds, 1e-9)
        parts = {f"{part}_seconds": round(spent, 6) for part, spent in self._spent.items()}
        return {"seconds": round(seconds, 6), "steps_per_second": round(speed, 2), **parts}

    def lap(self, steps: int) -> None:
        self._lap_seconds, self._lap_steps = self.seconds, steps
        self._spent.clear()

    def state(self) -> State:
        return {"seconds": self.seconds}

    def restore(self, state: State, steps: int) -> None:
        self._earlier = state["seconds"]
        self.lap(steps)
