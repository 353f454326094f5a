"""What the algorithms that learn from stored episodes alone share.

They get the batches of off_policy.py. No env is stepped, so a step is an update, and nothing explores.
"""

from typing import Any

from torch import Tensor

from steadyrl.algorithms.off_policy import OffPolicy, OffPolicySettings
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Feed
from steadyrl.core.spaces import Spaces
from steadyrl.nets.algorithm import FeedContext
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.program import Tensors

_GREATEST_EXPONENT = 50.0  # without a limit of the user's, a weight stays finite


class OfflineSettings(OffPolicySettings):
    def unused(self, spaces: Spaces) -> dict[str, str]:
        exploring = ("epsilon", "exploration_noise", "noise_exponent", "curiosity", "curiosity_lr")
        return super().unused(spaces) | dict.fromkeys(exploring, f"{self.name} does not explore")


class Offline(OffPolicy):
    offline = True
    num_envs = 1

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        algorithm: dict[str, Any] = {"lr": 3e-4, "grad_clip": None, "adam_epsilon": 1e-8}
        model: dict[str, Any] = {"hidden": [256, 256], "activation": "relu"}
        model["layer_norm"] = True  # it keeps a critic's values bounded where there is no data (Ball et al., 2023)
        if spaces.has_images:
            algorithm |= {"batch_size": 64}
            model |= {"conv": default_convolutions(spaces), "hidden": [256]}
        return {"stop": {"steps": 100_000}, "algorithm": algorithm, "model": model, "observations": {"normalize": True}}

    def feed(self, context: FeedContext) -> Feed:
        if context.data and not context.data.is_offline:
            problem = f"is {context.data.share:g}, but {self.settings.name} learns from stored episodes alone."
            remedy = "To go on in the env, start sac, td3 or dqn with this run as initial_weights, and the same data."
            raise SettingError("data.share", f"{problem} {remedy}")
        return super().feed(context)


def advantage_weights(exponent: Tensor, limit: Tensor) -> Tensor:
    """min(exp(exponent), limit), through which no gradient passes."""
    return exponent.detach().clamp(max=_GREATEST_EXPONENT).exp().minimum(limit)


def imitation_statistics(best: Tensors, stored: Tensors) -> Tensors:
    """How near the policy's best actions are to the data's."""
    statistics = {}
    if DISCRETE in best:
        statistics["accuracy"] = (best[DISCRETE] == stored[DISCRETE]).float().mean()
    if CONTINUOUS in best:
        statistics["action_error"] = (best[CONTINUOUS] - stored[CONTINUOUS]).square().mean()
    return statistics
