"""The latest rows of a table that only grows, and their place in checkpoints."""

from functools import partial
from typing import Any

import numpy as np

from steadyrl.core.segment import Segment
from steadyrl.core.tree import Tree
from steadyrl.nets.columns import HOST, Rows, blank_column, write_rows

_SEGMENT_BYTES = 64 << 20  # what a save or a resume holds in memory at once


class Ring:
    """Rows are numbered for good, and row n lies at place n % capacity. Rows `first` to `count` - 1 are held.

    One more place, `blank`, stays zero. A column is an array, unless `devices` names a device for it.
    """

    def __init__(self, example: Tree, capacity: int, devices: dict[str, str]) -> None:
        self.example, self.capacity, self.blank = example, capacity, capacity
        self.columns: dict[str, Any] = {
            key: blank_column(row, capacity + 1, devices.get(key, HOST)) for key, row in example.items()
        }
        self.first = self.count = 0
        self.cuts = [0]  # the rows at which segments start, and where the last one stops
        self._segment_rows = max(1, _SEGMENT_BYTES // row_bytes(example))

    def __len__(self) -> int:
        return self.count - self.first

    def places(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % self.capacity

    def append(self, rows: Tree, size: int) -> np.ndarray:
        """Returns the places of those of the rows that fit."""
        skipped = max(0, size - self.capacity)
        start = (self.count + skipped) % self.capacity
        wrap = skipped + self.capacity - start  # the first of the rows that goes round to place 0
        for key, column in self.columns.items():
            write_rows(column, start, rows[key][skipped:wrap])
            if wrap < size:
                write_rows(column, 0, rows[key][wrap:])
        self.count += size
        self.first = max(self.first, self.count - self.capacity)
        return self.places(self.count - size + skipped, self.count)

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
        return {key: Rows(column, places).fetch() for key, column in self.columns.items()}


def row_bytes(example: Tree) -> int:
    return sum(row[:1].nbytes for row in example.values())
