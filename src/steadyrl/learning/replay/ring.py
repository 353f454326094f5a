"""The latest rows of a table that only grows, and their place in checkpoints."""

from functools import partial

import numpy as np

from steadyrl.core.segment import Segment
from steadyrl.core.tree import Tree

_SEGMENT_BYTES = 64 << 20  # what a save or a resume holds in memory at once


class Ring:
    """Rows are numbered for good, and row n lies at place n % capacity. Rows `first` to `count` - 1 are held.

    One more place, `blank`, stays zero. The system hands out zeroed memory only as it is written.
    """

    def __init__(self, example: Tree, capacity: int) -> None:
        self.capacity = self.blank = capacity
        self.columns = {key: np.zeros((capacity + 1, *row.shape[1:]), row.dtype) for key, row in example.items()}
        self.first = self.count = 0
        self.cuts = [0]  # the rows at which segments start, and where the last one stops
        self._segment_rows = max(1, _SEGMENT_BYTES // row_bytes(example))

    def __len__(self) -> int:
        return self.count - self.first

    def places(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % self.capacity

    def append(self, rows: Tree, size: int) -> np.ndarray:
        """Returns the places of those of the rows that fit."""
        start = self.count % self.capacity
        if start + size <= self.capacity:
            places = np.arange(start, start + size)
            for key, column in self.columns.items():
                column[start : start + size] = rows[key]
        else:
            places = self.places(self.count + max(0, size - self.capacity), self.count + size)
            for key, column in self.columns.items():
                column[places] = rows[key][-self.capacity :]
        self.count += size
        self.first = max(self.first, self.count - self.capacity)
        return places

    def segments(self) -> list[Segment]:
        """All rows held. Segments given before are given again, and what was added since makes new ones."""
        while len(self.cuts) > 1 and self.cuts[1] <= self.first:
            del self.cuts[0]
        if len(self.cuts) == 1:
            self.cuts = [self.first]
        while self.cuts[-1] < self.count:
            self.cuts.append(min(self.count, self.cuts[-1] + self._segment_rows))
        spans = zip(self.cuts, self.cuts[1:])
        return [Segment(f"rows-{start}-{stop}", partial(self._read, start, stop)) for start, stop in spans]

    def _read(self, start: int, stop: int) -> Tree:
        """Rows that were overwritten are left off the front: no later checkpoint needs them either."""
        places = self.places(max(start, self.first), stop)
        return {key: column.take(places, 0) for key, column in self.columns.items()}


def row_bytes(example: Tree) -> int:
    return sum(row[:1].nbytes for row in example.values())
