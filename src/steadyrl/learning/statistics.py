"""What a learner has seen: the statistics of its updates, and the evidence of any trouble with them or their data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from steadyrl.core.experience import Batch, Rollout
from steadyrl.core.tree import State, Tree
from steadyrl.nets.columns import batch_at, fetch

_EXTREMES: dict[str, Any] = {"_min": min, "_max": max}
REWARD = ""  # in the place of an observation's key
_IDLE_ITERATIONS, _IDLE_UPDATES = 3, 100
_UPDATES_IN_A_HALT = 10  # a halt costs the rest of its iteration


@cache
def _extreme_of(name: str) -> Any:
    return _EXTREMES.get(name[-4:])


class Statistics:
    """Means, except that a name ending in `_min` or `_max` keeps the extreme."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}  # name: [sum or extreme, count]
        self.latest: dict[str, float] = {}  # of the last iteration that had any, so that reports cannot change a stop

    def add(self, updates: Mapping[tuple[str, ...], Sequence[Sequence[float]]], others: Mapping[str, float]) -> None:
        """`updates` has a row for each update, under the names of its columns."""
        columns: dict[str, tuple[float, ...]] = {}
        for names, rows in updates.items():
            for name, values in zip(names, zip(*rows)):
                columns[name] = columns.get(name, ()) + values
        for name, value in others.items():
            columns[name] = (value,)
        sums, latest = self._sums, self.latest
        for name, values in columns.items():
            before = sums.get(name)
            if extreme := _extreme_of(name):
                latest[name] = part = float(extreme(values))
                sums[name] = [extreme(before[0], part) if before else part, 0]
            else:
                part, count = sum(values), len(values)
                latest[name] = part / count
                sums[name] = [before[0] + part, before[1] + count] if before else [part, count]

    def since_report(self) -> dict[str, float]:
        return {name: total / (count or 1) for name, (total, count) in self._sums.items()}

    def clear(self) -> None:
        self._sums = {}

    def state(self) -> State:
        return {"sums": self._sums, "latest": self.latest}

    def restore(self, state: State) -> None:
        self._sums, self.latest = state["sums"], state["latest"]


@dataclass(frozen=True)
class NonFinite:
    """The values of one rollout, under one key, that the env gave as NaN or infinity."""

    key: str
    rows: np.ndarray
    values: np.ndarray  # [non-finite row, component]


def screened(rollout: Rollout) -> tuple[Rollout, list[NonFinite]]:
    """They become 0, which is also what the actor saw."""
    non_finite, zeroed = [], {}
    for key, array in (*rollout.obs.items(), (REWARD, rollout.reward)):
        if array.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(array)) != array.size:
            rows = (~finite.reshape(len(array), -1).all(1)).nonzero()[0]
            non_finite.append(NonFinite(key, rows, array.reshape(len(array), -1)[rows]))
            zeroed[key] = np.where(finite, array, 0)
    if not non_finite:
        return rollout, non_finite
    return replace(rollout, reward=zeroed.pop(REWARD, rollout.reward), obs=rollout.obs | zeroed), non_finite


class Incidents:
    """What has gone wrong in a learner's updates."""

    def __init__(self) -> None:
        self.non_finite: list[NonFinite] = []  # in the latest iteration
        self.steepest = -1.0  # the greatest gradient norm since `forget_batch`; infinite if an update was not finite
        self.batch: Tree = {}  # the one that gave it
        self._unfetched: Batch = {}
        self.idle_iterations = self._idle_updates = 0

    def note_batch(self, batches: Batch, index: int, gradient_norm: float) -> None:
        if gradient_norm > self.steepest:
            self.steepest, self._unfetched = gradient_norm, batch_at(batches, index)

    def forget_batch(self) -> None:
        self.steepest, self.batch = -1.0, {}

    def note_iteration(self, applied: int, skipped: int, halted: int) -> None:
        if self._unfetched:  # the next iteration may overwrite its rows
            self.batch, self._unfetched = fetch(self._unfetched), {}
        if applied:
            self.forgive()
        elif skipped or halted:
            self.idle_iterations += 1
            self._idle_updates += skipped + _UPDATES_IN_A_HALT * halted

    def forgive(self) -> None:
        self.idle_iterations = self._idle_updates = 0

    @property
    def is_stuck(self) -> bool:
        """Whether it has long tried to update, and never could."""
        return self.idle_iterations >= _IDLE_ITERATIONS and self._idle_updates >= _IDLE_UPDATES

    def state(self) -> State:
        return {"idle_phases": self.idle_iterations, "idle_updates": self._idle_updates}

    def restore(self, state: State) -> None:
        self.idle_iterations, self._idle_updates = state["idle_phases"], state["idle_updates"]
