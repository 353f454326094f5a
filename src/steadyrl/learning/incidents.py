"""Evidence of trouble with a learner's data or its updates, which the doctor reads."""

from dataclasses import dataclass, replace

import numpy as np

from steadyrl.core.experience import Batch, Rollout
from steadyrl.core.tree import State, Tree
from steadyrl.nets.columns import batch_at, fetch

REWARD = ""  # in the place of an observation's key
_IDLE_ITERATIONS, _IDLE_UPDATES = 3, 100
_UPDATES_IN_A_HALT = 10  # a halt costs the rest of its iteration


@dataclass(frozen=True)
class NonFinite:
    """The values of one rollout, under one key, that the env gave as NaN or infinity."""

    key: str
    rows: np.ndarray
    values: np.ndarray  # [non-finite row, component]


def zero_non_finite(rollout: Rollout) -> tuple[Rollout, list[NonFinite]]:
    """Returns the rollout with 0 for each NaN and infinity, which is what the actor saw, and where they were."""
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
        self.greatest_norm = (
            -1.0
        )  # the greatest gradient norm since `forget_batch`; infinite if an update was not finite
        self.batch: Tree = {}  # the one that gave it
        self._unfetched: Batch = {}
        self.idle_iterations = self._idle_updates = 0

    def note_batch(self, batches: Batch, index: int, gradient_norm: float) -> None:
        if gradient_norm > self.greatest_norm:
            self.greatest_norm, self._unfetched = gradient_norm, batch_at(batches, index)

    def forget_batch(self) -> None:
        self.greatest_norm, self.batch = -1.0, {}

    def note_iteration(self, applied: int, skipped: int, halted: int) -> None:
        if self._unfetched:  # the next iteration may overwrite its rows
            self.batch, self._unfetched = fetch(self._unfetched), {}
        if applied:
            self.reset_idle()
        elif skipped or halted:
            self.idle_iterations += 1
            self._idle_updates += skipped + _UPDATES_IN_A_HALT * halted

    def reset_idle(self) -> None:
        self.idle_iterations = self._idle_updates = 0

    @property
    def is_stuck(self) -> bool:
        """Whether it has long tried to update, and never could."""
        return self.idle_iterations >= _IDLE_ITERATIONS and self._idle_updates >= _IDLE_UPDATES

    def state(self) -> State:
        return {"idle_phases": self.idle_iterations, "idle_updates": self._idle_updates}

    def restore(self, state: State) -> None:
        self.idle_iterations, self._idle_updates = state["idle_phases"], state["idle_updates"]
