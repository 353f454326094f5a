"""The statistics of a learner's updates, gathered from one report to the next."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from steadyrl.core.tree import State


@cache
def _extreme_of(name: str) -> Any:
    return {"_min": min, "_max": max}.get(name[-4:])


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
