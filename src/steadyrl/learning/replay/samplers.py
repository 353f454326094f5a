"""Which transitions a batch holds, and how much each of them counts."""

import numpy as np

from steadyrl.core.tree import State
from steadyrl.learning.replay.sum_tree import SumTree
from steadyrl.learning.replay.transitions import Transitions

_GREATEST_WEIGHT = 1e30  # so that a leaf stays a finite float32


class Uniform:
    def __init__(self, transitions: Transitions, generator: np.random.Generator, batch_size: int) -> None:
        self._transitions, self._generator, self._size = transitions, generator, batch_size
        self._equal = np.full(batch_size, 1 / batch_size, np.float32)

    def draw(self, importance_exponent: float) -> tuple[np.ndarray, np.ndarray]:
        """Places, and their weights in the loss. At least one transition must be usable."""
        ring, places = self._transitions.ring, None
        while places is None or len(places) < self._size:
            tried = (self._generator.random(2 * self._size) * len(ring)).astype(np.int64)
            if ring.first and len(ring) < ring.capacity:  # after a loss, rows do not start at the first place
                tried = (tried + ring.first) % ring.capacity
            usable = tried[self._transitions.usable.take(tried)]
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
        self, transitions: Transitions, generator: np.random.Generator, batch_size: int, exponent: float, floor: float
    ) -> None:
        super().__init__(transitions, generator, batch_size)
        self._exponent, self._floor = exponent, floor
        self._tree, self._greatest = SumTree(transitions.ring.capacity), 1.0
        self._strata = np.arange(batch_size)

    def draw(self, importance_exponent: float) -> tuple[np.ndarray, np.ndarray]:
        """One from each of equal slices of the total. The batch's rarest transition counts as a uniform one would."""
        places = self._tree.find((self._strata + self._generator.random(self._size)) / self._size)
        chances = self._tree.leaves.take(places)
        return places, (chances.min() / chances) ** importance_exponent / self._size

    def admit(self, places: np.ndarray) -> None:
        self._tree.set(places, self._transitions.usable.take(places) * self._greatest)

    def rank(self, places: np.ndarray, errors: np.ndarray) -> None:
        weights = np.fmin((np.abs(errors, dtype=np.float64) + self._floor) ** self._exponent, _GREATEST_WEIGHT)
        self._tree.set(places, weights)
        self._greatest = float(weights.max(initial=self._greatest))

    def state(self) -> State:
        ring = self._transitions.ring
        weights = self._tree.leaves.take(ring.places(ring.first, ring.count))
        return {"weights": weights, "greatest": self._greatest, "exponent": self._exponent}

    def restore(self, state: State) -> None:
        ring = self._transitions.ring
        places = ring.places(ring.first, ring.count)
        if not state:  # saved without priorities
            self.admit(places)
            return
        weights = np.append(state["weights"][len(state["weights"]) - len(places) :], state["greatest"])
        if state["exponent"] and state["exponent"] != self._exponent:
            weights = (weights ** (self._exponent / state["exponent"])).clip(1 / _GREATEST_WEIGHT, _GREATEST_WEIGHT)
        self._tree.set(places, weights[:-1] * self._transitions.usable.take(places))
        self._greatest = float(weights[-1])
