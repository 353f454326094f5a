"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also stays near the stored actions."""

from typing import Any

from pydantic import Field

from steadyrl.algorithms.action_checks import check_offline_actions
from steadyrl.algorithms.offline import Offline, OfflineSettings
from steadyrl.algorithms.td3 import TD3, TD3Settings
from steadyrl.core.settings import NonNegative
from steadyrl.core.spaces import Spaces
from steadyrl.nets.algorithm import Loss
from steadyrl.nets.distributions import CONTINUOUS
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors
from steadyrl.nets.whole_batch import whole_batch


class TD3BCSettings(OfflineSettings, TD3Settings):
    alpha: NonNegative = Field(
        2.5, description="Weight of the normalised Q term against the cloning loss; 0 is behaviour cloning."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return super().unused(spaces) | {"cloning_coef": "algorithm.alpha weighs Q against cloning"}


class TD3BC(Offline, TD3):
    Settings = TD3BCSettings
    settings: TD3BCSettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: TD3BCSettings) -> None:
        check_offline_actions(
            spaces, "td3_bc", "bounded continuous actions", fits=not spaces.choices and spaces.has_action_bounds
        )
        super().__init__(spaces, observations, model, settings)

    def actor_loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """-λ Q_1(s, π(s)) + (π(s) - a)², with λ = α / mean |Q_1|."""
        features = self.observe(batch["obs"])
        action = self.actor.forward(features)
        q = self.critics[0].forward(features, action)
        error = (action - batch["action"][CONTINUOUS]).square().mean()
        loss = error - live["alpha"] * q.mean() / (whole_batch(q.abs().mean()) + 1e-8)
        return Loss(loss, {"actor_loss": loss, "action_error": error})
