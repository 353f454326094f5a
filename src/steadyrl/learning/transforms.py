"""What a learner does to each rollout before its feed sees it. Hooks and reported returns keep the env's own."""

from dataclasses import replace
from typing import ClassVar

from steadyrl.core.experience import LiveValues, Rollout
from steadyrl.core.tree import State
from steadyrl.learning.incidents import Incidents, zero_non_finite


class RolloutTransform:
    """Called once for each rollout, also while the policy is frozen. It must not write into the rollout's arrays."""

    key: ClassVar[str | None] = None  # of its state in the learner's, if it has any. Stored runs rely on it

    def __call__(self, rollout: Rollout, live: LiveValues) -> Rollout:
        raise NotImplementedError

    @property
    def why_eager(self) -> str | None:
        return None

    def statistics(self) -> dict[str, float]:
        """Figures about the latest rollout, for the report."""
        return {}

    def state(self) -> State:
        """Nothing is stored if it is empty."""
        return {}

    def restore(self, state: State) -> None: ...


class NonFiniteGuard(RolloutTransform):
    """Zeroes what the env gave as NaN or infinity, and leaves the evidence for the doctor."""

    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents

    def __call__(self, rollout: Rollout, live: LiveValues) -> Rollout:
        rollout, self._incidents.non_finite = zero_non_finite(rollout)
        return rollout


class RewardScale(RolloutTransform):
    def __init__(self, scale: float) -> None:
        self._scale = scale

    def __call__(self, rollout: Rollout, live: LiveValues) -> Rollout:
        return rollout if self._scale == 1 else replace(rollout, reward=rollout.reward * self._scale)
