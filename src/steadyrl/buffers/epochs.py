"""The on-policy feed: shuffled passes over one rollout."""

from collections.abc import Iterator

import numpy as np

from steadyrl.core.experience import Batch, LiveValues, Rollout
from steadyrl.core.streams import draw_noise
from steadyrl.core.tree import State, Tree, concatenate, section, under
from steadyrl.nets.algorithm import FeedContext
from steadyrl.nets.columns import Column, Rows, as_column


class Epochs:
    """An algorithm supplies `prepare`. A batch is its rows with a `weight` that sums to 1, and is 0 on padding.

    What is shuffled are sequences of `length` consecutive rows, cut from the rollout at fixed places.
    """

    def __init__(self, context: FeedContext, minibatch_size: int, length: int = 1) -> None:
        self._generator, self._size, self._length = context.generator, minibatch_size, length
        self._storage, self._noise = context.storage, context.noise
        self._device: str | None = None  # of the observations; the first rollout decides
        self._halted = False
        self._statistics: dict[str, float] = {}

    def prepare(self, rollout: Rollout, live: LiveValues) -> Tree:
        """What the loss needs of each of the rollout's rows."""
        raise NotImplementedError

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        self._halted, self._statistics = False, {}
        if rollout is None or not rollout.acted.any():
            return
        columns, last = self._columns(self.prepare(rollout, live)), len(rollout.acted) - 1
        # The last row is never a transition, so it can pad the last sequence.
        sequences = np.arange(last + self._length - last % self._length).clip(max=last).reshape(-1, self._length)
        sequences = sequences[rollout.acted[sequences].any(1)]
        # The minibatches share a remainder between them: one of a few rows would be all noise.
        each = self._size // self._length
        places = np.arange(-(-len(sequences) // each) * each).reshape(each, -1).T.copy()
        is_first_use = (places < len(sequences)).repeat(self._length, 1)
        places %= len(sequences)
        for _ in range(round(live["epochs"])):
            shuffled = self._generator.permutation(len(sequences)).take(places)
            minibatches = sequences.take(shuffled, 0).reshape(len(places), -1)
            weights = (rollout.acted.take(minibatches) & is_first_use).astype(np.float32)
            epoch: Batch = {path: Rows(column, minibatches) for path, column in columns.items()}
            if self._noise:
                epoch |= concatenate([draw_noise(self._noise, self._generator, (1,)) for _ in minibatches])
            yield epoch | {"weight": weights / weights.sum(1, keepdims=True)}
            if self._halted:
                return

    def feedback(self, outputs: Tree) -> bool:
        self._halted = outputs["halted"].item(-1)
        return not self._halted

    def skip(self) -> None:
        pass

    def statistics(self) -> dict[str, float]:
        return self._statistics

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> list[str]:
        return []

    def _columns(self, rows: Tree) -> dict[str, Column]:
        """Observations go to the learner's device once for all epochs, if they fit."""
        obs = section("obs", rows)
        size = sum(array.nbytes for array in obs.values())
        self._device = device = self._device or self._storage.place("A rollout's observations", size)
        return {**rows, **under("obs", {key: as_column(array, device) for key, array in obs.items()})}
