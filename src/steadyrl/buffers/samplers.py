"""Which transitions a batch holds, and how much each of them counts."""

import numpy as np

from steadyrl.buffers.replay import ReplayBuffer
from steadyrl.core.tree import State

_GREATEST_WEIGHT = 1e30  # so that a leaf stays a finite float32
# A level costs a few NumPy calls whatever its width, so the tree is wide and shallow.
_FANOUT = 16
_MOST_ROOTS = 1024
_JUST_UNDER_ONE = 1 - 2.0**-50


class Uniform:
    def __init__(self, buffer: ReplayBuffer, generator: np.random.Generator, batch_size: int) -> None:
        self._buffer, self._generator, self._size = buffer, generator, batch_size
        self._equal = np.full(batch_size, 1 / batch_size, np.float32)

    def draw(self, importance_exponent: float) -> tuple[np.ndarray, np.ndarray]:
        """Places, and their weights in the loss. At least one transition must be usable."""
        ring, places = self._buffer.ring, None
        while places is None or len(places) < self._size:
            tried = (self._generator.random(2 * self._size) * len(ring)).astype(np.int64)
            if ring.first and len(ring) < ring.capacity:  # after a loss, rows do not start at the first place
                tried = (tried + ring.first) % ring.capacity
            usable = tried.take(self._buffer.usable.take(tried).nonzero()[0])
            places = usable if places is None else np.concatenate([places, usable])
        return places[: self._size], self._equal

    def admit(self, places: np.ndarray) -> None:
        """Whether these places are usable may have changed. Those that are, are new."""

    def rank(self, places: np.ndarray, errors: np.ndarray) -> None:
        """The size of the latest errors at usable places."""

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass


class Prioritized(Uniform):
    """Proportional priorities (Schaul et al., 2016). A new transition enters at the greatest priority so far."""

    def __init__(
        self, buffer: ReplayBuffer, generator: np.random.Generator, batch_size: int, exponent: float, floor: float
    ) -> None:
        super().__init__(buffer, generator, batch_size)
        self._exponent, self._floor = exponent, floor
        self._tree, self._greatest = SumTree(buffer.ring.capacity), 1.0
        self._strata = np.arange(batch_size)

    def draw(self, importance_exponent: float) -> tuple[np.ndarray, np.ndarray]:
        """One from each of equal slices of the total. The batch's rarest transition counts as a uniform one would."""
        places = self._tree.find((self._strata + self._generator.random(self._size)) / self._size)
        chances = self._tree.leaves.take(places)
        return places, (chances.min() / chances) ** importance_exponent / self._size

    def admit(self, places: np.ndarray) -> None:
        self._tree.set(places, self._buffer.usable.take(places) * self._greatest)

    def rank(self, places: np.ndarray, errors: np.ndarray) -> None:
        weights = np.fmin((np.abs(errors, dtype=np.float64) + self._floor) ** self._exponent, _GREATEST_WEIGHT)
        self._tree.set(places, weights)
        self._greatest = float(weights.max(initial=self._greatest))

    def state(self) -> State:
        ring = self._buffer.ring
        weights = self._tree.leaves.take(ring.places(ring.first, ring.count))
        return {"weights": weights, "greatest": self._greatest, "exponent": self._exponent}

    def restore(self, state: State) -> None:
        ring = self._buffer.ring
        places = ring.places(ring.first, ring.count)
        if not state:  # saved without priorities
            self.admit(places)
            return
        weights = np.append(state["weights"][len(state["weights"]) - len(places) :], np.float64(state["greatest"]))
        if state["exponent"] and state["exponent"] != self._exponent:
            weights = (weights ** (self._exponent / state["exponent"])).clip(1 / _GREATEST_WEIGHT, _GREATEST_WEIGHT)
        self._tree.set(places, weights[:-1] * self._buffer.usable.take(places))
        self._greatest = float(weights[-1])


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
