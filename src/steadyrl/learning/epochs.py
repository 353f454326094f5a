"""The on-policy feed: shuffled passes over one rollout."""

from collections.abc import Iterator

import numpy as np

from steadyrl.core.experience import LiveValues, Rollout
from steadyrl.core.tree import State, Tree, take


class Epochs:
    """An algorithm supplies `prepare`. A batch is its rows with a `weight` that sums to 1, and is 0 on padding."""

    def __init__(self, generator: np.random.Generator, minibatch_size: int) -> None:
        self._generator, self._size = generator, minibatch_size
        self._halted = False
        self._statistics: dict[str, float] = {}

    def prepare(self, rollout: Rollout, live: LiveValues) -> Tree:
        """What the loss needs of each of the rollout's rows."""
        raise NotImplementedError

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Tree]:
        self._halted, self._statistics = False, {}
        if rollout is None or not rollout.acted.any():
            return
        rows, transitions = self.prepare(rollout, live), np.flatnonzero(rollout.acted)
        # The minibatches share a remainder between them: one of a few rows would be all noise.
        count = -(-len(transitions) // self._size)
        used = np.arange(count * self._size).reshape(self._size, count).T
        weights = (used < len(transitions)).astype(np.float32)
        weights /= weights.sum(1, keepdims=True)
        for _ in range(round(live["epochs"])):
            shuffled = self._generator.permutation(transitions).take(used, mode="wrap")
            for chosen, weight in zip(shuffled, weights):
                yield take(rows, chosen) | {"weight": weight}
                if self._halted:
                    return

    def feedback(self, outputs: Tree) -> None:
        self._halted = bool(outputs["halted"])

    def skip(self) -> None:
        pass

    def statistics(self) -> dict[str, float]:
        return self._statistics

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> list[str]:
        return []
