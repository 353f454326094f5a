"""Draws from millions of weighted leaves, a batch at a time."""

import numpy as np

# A level costs a few NumPy calls whatever its width, so the tree is wide and shallow.
_FANOUT = 16
_MOST_ROOTS = 1024
_JUST_UNDER_ONE = 1 - 2.0**-50


class SumTree:
    """Each sum is recomputed from its children, never adjusted. So it cannot drift, and the leaves decide all."""

    def __init__(self, size: int) -> None:
        widths = [size]
        while widths[-1] > _MOST_ROOTS:
            widths.append(-(-widths[-1] // _FANOUT))
        padded = [width * _FANOUT for width in widths[1:]] + widths[-1:]
        self._levels = [np.zeros(width, np.float64 if depth else np.float32) for depth, width in enumerate(padded)]
        self._families = [level.reshape(-1, _FANOUT) for level in self._levels[:-1]]
        self._changed: list[np.ndarray] = []
        self.leaves = self._levels[0]

    def set(self, leaves: np.ndarray, weights: np.ndarray | float) -> None:
        self.leaves[leaves] = weights
        self._changed.append(leaves)
        if len(self._changed) > _MOST_ROOTS:
            self._add_up()

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The leaf at each share of the total, from 0 to 1. One of weight 0 is never found."""
        self._add_up()
        sums = self._levels[-1].cumsum(dtype=np.float64)
        left = shares * (sums[-1] * _JUST_UNDER_ONE)
        nodes = sums.searchsorted(left, "right")
        left -= np.concatenate(([0.0], sums)).take(nodes)
        running = np.zeros((len(shares), _FANOUT + 1))
        starts = np.arange(0, running.size, _FANOUT + 1)
        for families in reversed(self._families):
            families.take(nodes, 0).cumsum(1, np.float64, running[:, 1:])
            np.minimum(left, running[:, -1] * _JUST_UNDER_ONE, out=left)  # rounding must not lead past the last child
            child = (running > left[:, None]).argmax(1) - 1
            left -= running.take(starts + child)
            nodes = nodes * _FANOUT + child
        return nodes

    def _add_up(self) -> None:
        if not self._changed:
            return
        nodes, self._changed = np.concatenate(self._changed), []
        for families, parents in zip(self._families, self._levels[1:]):
            nodes = nodes // _FANOUT
            if len(nodes) > _MOST_ROOTS:
                nodes = np.unique(nodes)
            parents[nodes] = families.take(nodes, 0).sum(1, np.float64)
