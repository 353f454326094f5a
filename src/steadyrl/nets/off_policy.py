"""The networks of off-policy actor-critics: Q functions, TD3's deterministic policy, and SAC's stochastic one."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.core.settings import Fixed
from steadyrl.core.spaces import Spaces
from steadyrl.nets.actor_critic import StochasticPolicySettings
from steadyrl.nets.algorithm import trainable
from steadyrl.nets.custom import UserNetwork, part_of
from steadyrl.nets.distributions import ActionDistributions, Gaussian, bounded
from steadyrl.nets.encoders import Activation, Dense, Encoder, Head, HeadSettings, Keys, Layers
from steadyrl.nets.history import HistorySettings
from steadyrl.nets.observation_specs import Role
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

WHY_PARTS = "This algorithm needs `actor` and `critic`, and builds the model anew for each network."
_POLICY_GAIN = 0.1  # so that the first policy is nearly the same in every state


class CriticSettings(HistorySettings, HeadSettings):
    critic_keys: Fixed[Keys | None] = Field(
        None, description="The observation keys that the critic reads; null is all."
    )
    critic_hidden: Fixed[Layers | None] = Field(None, description="Each critic's widths; null is the same as hidden.")
    critic_activation: Activation | None = Field(None, description="The critics' activation; null uses activation.")
    fusion_hidden: Fixed[Layers | None] = Field(
        None, description="With these layers, a critic encodes observation and action apart, and each layer reads both."
    )
    fusion_activation: Activation | None = Field(
        None, description="The activation of fusion_hidden; null uses critic_activation."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = {} if self.fusion_hidden else {"fusion_activation": "model.fusion_hidden is empty"}
        if not spaces.continuous:
            unused["fusion_hidden"] = "the actions are not continuous"
        return unused | super().unused(spaces)

    def for_critics(self) -> Self:
        hidden = self.hidden if self.critic_hidden is None else self.critic_hidden
        return self.model_copy(update={"hidden": hidden, "activation": self.critic_activation or self.activation})


class Critics(nn.ModuleList):
    """Q functions that share nothing. Each gives [row, choice], or [row, 1] for the continuous `action` given."""

    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: CriticSettings, count: int) -> None:
        settings = settings.for_critics()
        body = _FusionEncoder if settings.fusion_hidden and spaces.continuous else Encoder
        bodies = (
            body(observations, settings, settings.hidden, role="critic", extra=spaces.continuous) for _ in range(count)
        )
        critics = (_Critic(body, settings, sum(spaces.choices) or 1) for body in bodies)
        super().__init__((_UserCritic(observations, settings) for _ in range(count)) if settings.custom else critics)

    def forward(self, features: Tensors, *action: Tensor) -> list[Tensor]:
        return [critic.forward(features, *action) for critic in self]


def state_value(observations: Preprocessor, settings: CriticSettings) -> nn.Module:
    """V(s), [row, 1], with a critic's layers."""
    settings = settings.for_critics()
    if not settings.custom:
        return _Critic(Encoder(observations, settings, settings.hidden, role="critic"), settings, 1)
    network = part_of(
        settings.build_custom(observations), "value", "This algorithm needs it, beside `actor` and `critic`."
    )
    return _UserValue(network, {"value": 1}, observations, settings.keys_of("critic", observations))


class _UserValue(UserNetwork):
    def forward(self, features: Tensors) -> Tensor:  # type: ignore[override]
        return super().forward(features)["value"]


class _FusionEncoder(Encoder):
    """The action has layers of its own, as wide as the observation's. Each layer after them is given both again."""

    def __init__(
        self, observations: Preprocessor, settings: CriticSettings, hidden: Layers, *, role: Role, extra: int
    ) -> None:
        super().__init__(observations, settings, hidden, role=role)
        self.action = Dense(extra, hidden, settings.with_layers(None, layer_norm=False))
        both, widths = self.action.size + self.size, settings.fusion_hidden or ()
        own = settings.with_layers(settings.fusion_activation, layer_norm=False)
        self.fusion = nn.ModuleList(Dense(before + both, [width], own) for before, width in zip((0, *widths), widths))
        self.size = widths[-1]

    def forward(self, features: Tensors, *action: Tensor) -> Tensor:
        both = torch.cat([self.action.forward(*action), super().forward(features)], -1)
        output = self.fusion[0].forward(both)
        for layer in list(self.fusion)[1:]:
            output = layer.forward(torch.cat([output, both], -1))
        return output


class _Critic(nn.Module):
    def __init__(self, body: Encoder, settings: CriticSettings, outputs: int) -> None:
        super().__init__()
        self.body, self.layers = body, settings.head_layers(body.size)
        self.head = Head(self.layers.size, outputs)

    def forward(self, features: Tensors, *action: Tensor) -> Tensor:
        return self.head.forward(self.layers.forward(self.body.forward(features, *action)))


class _UserCritic(nn.Module):
    def __init__(self, observations: Preprocessor, settings: CriticSettings) -> None:
        super().__init__()
        critic, spaces = part_of(settings.build_custom(observations), "critic", WHY_PARTS), observations.spaces
        keys = settings.keys_of("critic", observations)
        self.own = UserNetwork(critic, {"q": sum(spaces.choices) or 1}, observations, keys, spaces.continuous)

    def forward(self, features: Tensors, *action: Tensor) -> Tensor:
        return self.own.forward(features, *action)["q"]


class DeterministicPolicy(nn.Module):
    """Gives an action within ±1. A user's `actor` gives it before the tanh."""

    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: CriticSettings) -> None:
        super().__init__()
        if settings.custom:
            actor = part_of(settings.build_custom(observations), "actor", WHY_PARTS)
            self.own = UserNetwork(
                actor, {"mean": spaces.continuous}, observations, settings.keys_of("actor", observations)
            )
        else:
            self.body = Encoder(observations, settings, settings.hidden)
            self.layers = settings.head_layers(self.body.size)
            self.head = Head(self.layers.size, spaces.continuous)

    def forward(self, features: Tensors) -> Tensor:
        if hasattr(self, "own"):
            return self.own.forward(features)["mean"].tanh()
        return self.head.forward(self.layers.forward(self.body.forward(features))).tanh()


def least(values: list[Tensor]) -> Tensor:
    return functools.reduce(torch.minimum, values)


def detached(features: Tensors) -> Tensors:
    """For the policy's loss. Through a memory's output it would raise Q by changing what the critics see."""
    return {key: it.detach() for key, it in features.items()}


@contextmanager
def held(network: nn.Module) -> Iterator[None]:
    """Gradients pass through the network to its inputs, but those of its weights are never computed."""
    trained = trainable(network)
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


class SoftActorCriticSettings(CriticSettings, StochasticPolicySettings):
    mean_limit: float | None = Field(None, gt=0, description="The mean is clipped to ± this before the tanh.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return ({} if spaces.continuous else {"mean_limit": "the actions are not continuous"}) | super().unused(spaces)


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
        self._log_std_bounds, self._mean_limit = settings.log_std_bounds, settings.mean_limit
        self.body = Encoder(observations, settings, settings.hidden)
        self.layers = settings.head_layers(self.body.size)
        sizes = {"logits": sum(spaces.choices), "mean": spaces.continuous}
        sizes["log_std"] = spaces.continuous if settings.std == "state" else 0
        self.heads = nn.ModuleDict({name: Head(self.layers.size, size) for name, size in sizes.items() if size})
        for name, head in self.heads.items():
            head.get_parameter("weight").data *= _POLICY_GAIN
            nn.init.constant_(head.get_parameter("bias"), settings.initial_log_std if name == "log_std" else 0)
        free = spaces.continuous and settings.std == "free"
        self.log_std = nn.Parameter(torch.full((spaces.continuous,), settings.initial_log_std)) if free else None

    def forward(self, features: Tensors) -> Tensors:
        body = self.layers.forward(self.body.forward(features)).float()
        outputs: Tensors = {name: head.forward(body) for name, head in self.heads.items()}
        if "mean" in outputs:
            log_std = outputs["log_std"] if self.log_std is None else self.log_std
            outputs["log_std"] = bounded(log_std, *self._log_std_bounds)
            if self._mean_limit:
                outputs["mean"] = bounded(outputs["mean"], -self._mean_limit, self._mean_limit)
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
