"""The policy of SAC."""

import math

import torch
from torch import Tensor, nn

from steadyrl.core.spaces import Spaces
from steadyrl.nets.actor_critic import StochasticPolicySettings
from steadyrl.nets.critics import WHY_PARTS, CriticSettings
from steadyrl.nets.custom import UserNetwork, part_of
from steadyrl.nets.distributions import ActionDistributions, Gaussian, bounded
from steadyrl.nets.encoders import Encoder, Head
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

_POLICY_GAIN = 0.1  # so that the first policy is nearly the same in every state


class SoftActorCriticSettings(CriticSettings, StochasticPolicySettings):
    pass


class SquashedGaussian:
    """The tanh of a Gaussian. Its density is that in the ±1 box, whatever the env's bounds."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.unsquashed = Gaussian(mean, log_std)

    def sample(self, normal: Tensor | None) -> Tensor:
        return self.unsquashed.sample(normal).tanh()

    def sample_with_log_prob(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        point = self.unsquashed.sample(normal)
        # From the noise itself: a tiny standard deviation would be lost in `point - mean`.
        log_density = -0.5 * (normal.square() + math.log(2 * math.pi)) - self.unsquashed.log_std
        log_slope = 2 * (math.log(2) - point - nn.functional.softplus(-2 * point))  # log(1 - tanh²), never log 0
        return point.tanh(), (log_density - log_slope).sum(-1)


class SoftPolicy(nn.Module):
    """Gives `logits`, or the `mean` and `log_std` of the Gaussian that is to be squashed."""

    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: SoftActorCriticSettings) -> None:
        super().__init__()
        self._log_std_bounds = settings.log_std_bounds
        self.body = Encoder(observations, settings, settings.hidden)
        sizes = {"logits": sum(spaces.choices), "mean": spaces.continuous}
        sizes["log_std"] = spaces.continuous if settings.std == "state" else 0
        self.heads = nn.ModuleDict({name: Head(self.body.size, size) for name, size in sizes.items() if size})
        for name, head in self.heads.items():
            head.get_parameter("weight").data *= _POLICY_GAIN
            nn.init.constant_(head.get_parameter("bias"), settings.initial_log_std if name == "log_std" else 0)
        free = spaces.continuous and settings.std == "free"
        self.log_std = nn.Parameter(torch.full((spaces.continuous,), settings.initial_log_std)) if free else None

    def forward(self, features: Tensors) -> Tensors:
        body = self.body.forward(features).float()
        outputs: Tensors = {name: head.forward(body) for name, head in self.heads.items()}
        if "mean" in outputs:
            log_std = outputs["log_std"] if self.log_std is None else self.log_std
            outputs["log_std"] = bounded(log_std, *self._log_std_bounds)
        return outputs


class UserSoftPolicy(UserNetwork):
    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: SoftActorCriticSettings) -> None:
        actor = part_of(settings.build_custom(observations), "actor", WHY_PARTS)
        super().__init__(
            actor, ActionDistributions(spaces).sizes, observations, settings.keys_of("actor", observations)
        )
        self._log_std_bounds = settings.log_std_bounds

    def forward(self, features: Tensors, *extra: Tensor) -> Tensors:
        outputs = super().forward(features)
        return {name: bounded(it, *self._log_std_bounds) if name == "log_std" else it for name, it in outputs.items()}
