"""Conservative Q-learning (Kumar et al., 2020) for discrete actions: DQN that pushes down the actions not taken."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from steadyrl.algorithms.action_checks import check_offline_actions
from steadyrl.algorithms.dqn import DQN, DQNSettings
from steadyrl.algorithms.offline import Offline, OfflineSettings, imitation_statistics
from steadyrl.core.settings import NonNegative
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import merged
from steadyrl.nets.algorithm import Loss
from steadyrl.nets.distributions import DISCRETE, Categorical, masked
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors


class CQLSettings(OfflineSettings, DQNSettings):
    alpha: NonNegative = Field(
        1.0, description="The weight of the conservative penalty. 0 is DQN, and more is like cloning."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return super().unused(spaces) | dict.fromkeys(("noisy", "noise_scale"), "cql does not explore")


class CQL(Offline, DQN):
    Settings = CQLSettings
    settings: CQLSettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: CQLSettings) -> None:
        check_offline_actions(
            spaces, "cql", "one Discrete action", fits=len(spaces.choices) == 1 and not spaces.continuous
        )
        super().__init__(spaces, observations, model, settings)

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        model = {} if spaces.has_images else {"hidden": [64, 64]}
        return merged(super().defaults(spaces, collect_steps), {"model": model})

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """DQN's, plus α (log Σ_b exp Q(s, b) - Q(s, a)) over the legal actions b, which is -α log softmax(Q)_a."""
        loss, outputs = self._td_loss(batch, noise)
        softmax = Categorical(masked(self._values(outputs), batch["obs"].get(MASK)))
        penalty = -softmax.log_prob(batch["action"][DISCRETE]).dot(batch["weight"])
        statistics = {"td_loss": loss.total, "conservative_loss": penalty}
        statistics |= imitation_statistics({DISCRETE: softmax.sample(None)}, batch["action"])
        return replace(loss, total=loss.total + live["alpha"] * penalty, statistics=loss.statistics | statistics)
