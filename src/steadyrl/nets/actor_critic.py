"""A policy and a value function, as PPO uses them."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, model_validator
from torch import nn

from steadyrl.core.errors import SettingError
from steadyrl.core.references import Code
from steadyrl.core.settings import Fixed
from steadyrl.core.spaces import Spaces
from steadyrl.nets.custom import UserDistributions, UserNetwork, part_of, rllib_base
from steadyrl.nets.custom_rllib import RLlibActorCritic
from steadyrl.nets.distributions import ActionDistributions, bounded
from steadyrl.nets.encoders import Encoder, Head, HeadSettings, Keys, Layers, initialize_orthogonally
from steadyrl.nets.memory import STATE, MemorySettings
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

_POLICY_GAIN = 0.01  # so that the first policy is nearly the same in every state


class StochasticPolicySettings(HeadSettings):
    critic_keys: Fixed[Keys | None] = Field(
        None, description="The observation keys that the critic reads; null is all."
    )
    std: Fixed[Literal["free", "state"]] = Field(
        "free", description="Whether the standard deviation depends on the observation."
    )
    initial_log_std: Fixed[float] = Field(0.0, description="Initial log standard deviation, for actions scaled to ±1.")
    log_std_bounds: tuple[float, float] = Field((-10.0, 2.0), description="Minimum and maximum log standard deviation.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces)
        if not spaces.continuous:
            unused |= dict.fromkeys(("std", "initial_log_std", "log_std_bounds"), "the actions are not continuous")
        return unused

    @model_validator(mode="after")
    def _start_within_bounds(self) -> "StochasticPolicySettings":
        low, high = self.log_std_bounds
        if not low <= self.initial_log_std <= high:
            problem = f"is {self.initial_log_std:g}, outside log_std_bounds [{low:g}, {high:g}]. Change one of them."
            raise SettingError("initial_log_std", problem)
        return self


class ActorCriticSettings(MemorySettings, StochasticPolicySettings):
    shared: Fixed[bool] = Field(False, description="Share hidden layers between the policy and the value function.")
    value_hidden: Fixed[Layers | None] = Field(
        None, description="The value network's widths; null is the same as hidden."
    )
    head_layer_norm: Fixed[bool] = Field(False, description="Normalise each layer of head_hidden.")
    orthogonal_init: Fixed[bool] = Field(True, description="Orthogonal initialisation; false uses PyTorch's default.")
    tanh_mean: Fixed[bool | None] = Field(None, description="The Gaussian's mean is the tanh of the network's output.")
    distribution: Annotated[Any, Code()] = Field(None, description="Your own action distribution.")

    @property
    def has_layer_norm(self) -> bool:
        return self.layer_norm or self.head_layer_norm

    @property
    def is_rllibs(self) -> bool:
        return bool(self.custom and rllib_base(self.custom.load()))

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = {} if self.head_hidden else {"head_layer_norm": "model.head_hidden is empty"}
        if self.shared:
            unused |= dict.fromkeys(("value_hidden", "critic_keys"), "model.shared is true")
        if self.distribution:
            unused |= dict.fromkeys(("std", "initial_log_std", "log_std_bounds"), "model.distribution is your own")
        if self.custom:
            unused.pop("critic_keys", None)
        unused |= super().unused(spaces)
        if self.is_rllibs:  # it may have a recurrent state of its own
            unused.pop("sequence_length")
            unused |= dict.fromkeys(("actor_keys", "critic_keys"), "RLlib's modules read the whole observation")
        unused.pop("tanh_mean", None)  # it applies to the user's own model too
        if self.distribution or not spaces.continuous:
            unused["tanh_mean"] = "the policy is no built-in Gaussian"
        return unused

    def distributions(self, spaces: Spaces) -> UserDistributions | ActionDistributions:
        if self.distribution:
            return UserDistributions(self.distribution, spaces)
        return ActionDistributions(spaces, tanh_mean=bool(self.tanh_mean))

    def build(
        self, observations: Preprocessor, sizes: dict[str, int], *, has_critic: bool = True
    ) -> "ActorCritic | UserActorCritic | RLlibActorCritic":
        network = RLlibActorCritic if self.is_rllibs else UserActorCritic if self.custom else ActorCritic
        return network(observations, self, sizes, has_critic=has_critic)


class ActorCritic(nn.Module):
    """Gives the outputs in `sizes`, `value` [row] when asked, and the next recurrent state when acting with one.

    `memory` is the state before each row. With `continues` in it, the rows are sequences to unroll.
    """

    def __init__(
        self,
        observations: Preprocessor,
        settings: ActorCriticSettings,
        sizes: dict[str, int],
        *,
        has_critic: bool = True,
    ) -> None:
        super().__init__()
        self._settings = settings
        self.policy_body = Encoder(observations, settings, settings.hidden)
        self.recurrent = settings.memory and settings.build_memory(self.policy_body.size)
        self.state_size = self.recurrent.state_size if self.recurrent else 0
        remembered = self.recurrent.size if self.recurrent else 0
        hidden = settings.hidden if settings.value_hidden is None else settings.value_hidden
        self.value_body = (
            None if settings.shared else Encoder(observations, settings, hidden, role="critic", extra=remembered)
        )
        width = remembered or self.policy_body.size
        self.policy_layers, self.value_layers = (
            settings.head_layers(inputs, layer_norm=settings.head_layer_norm)
            for inputs in (width, self.value_body.size if self.value_body else width)
        )
        initialize: Any = initialize_orthogonally if settings.orthogonal_init else lambda *_: None
        initialize(self)
        if self.recurrent:
            initialize(self.recurrent, 1.0)
        width, free = self.policy_layers.size, "log_std" in sizes and settings.std == "free"
        self.heads = nn.ModuleDict({it: Head(width, n) for it, n in sizes.items() if not (free and it == "log_std")})
        initialize(self.heads, _POLICY_GAIN)
        self.value_head = Head(self.value_layers.size, 1)
        initialize(self.value_head, 1.0)
        self.log_std = nn.Parameter(torch.full((sizes["log_std"],), settings.initial_log_std)) if free else None
        if "log_std" in self.heads:
            nn.init.constant_(self.heads.get_parameter("log_std.bias"), settings.initial_log_std)
        if not has_critic:
            del self.value_body, self.value_layers, self.value_head

    def critic_parameters(self) -> list[nn.Parameter]:
        """Those that only the value depends on."""
        return [it for name, it in self.named_parameters() if name.startswith("value_")]

    def forward(self, features: Tensors, memory: Tensors, *, with_value: bool) -> Tensors:
        body, outputs = self.policy_body.forward(features), {}
        if self.recurrent and "continues" in memory:
            body = self.recurrent.unroll(body, memory[STATE], memory["continues"], self._settings.sequence_length)
        elif self.recurrent:
            body, outputs[STATE] = self.recurrent.forward(body, memory[STATE])
        policy = self.policy_layers.forward(body)
        for name, head in self.heads.items():
            outputs[name] = head.forward(policy)
        if "mean" in outputs:
            log_std = outputs["log_std"] if self.log_std is None else self.log_std
            outputs["log_std"] = bounded(log_std, *self._settings.log_std_bounds)
        if with_value:
            if self.value_body:
                body = self.value_body.forward(features, *([body] if self.recurrent else []))
            outputs["value"] = self.value_head.forward(self.value_layers.forward(body)).squeeze(-1)
        return outputs


class UserActorCritic(nn.Module):
    """The same of the user's module: from its `forward`, or if it has none, from its `actor` and its `critic`."""

    state_size = 0

    def __init__(
        self,
        observations: Preprocessor,
        settings: ActorCriticSettings,
        sizes: dict[str, int],
        *,
        has_critic: bool = True,
    ) -> None:
        super().__init__()
        self._bounds, self.network = settings.log_std_bounds, settings.build_custom(observations)
        actor_keys, critic_keys = settings.keys_of("actor", observations), settings.keys_of("critic", observations)
        # These are no children, so that each parameter is listed once, under the name that the user gave it.
        if type(self.network).forward is nn.Module.forward:
            why = "Give it a forward method, or the submodules `actor` and `critic`."
            self._parts = [UserNetwork(part_of(self.network, "actor", why), sizes, observations, actor_keys)]
            if has_critic or hasattr(self.network, "critic"):
                critic = part_of(self.network, "critic", why)
                self._parts.append(UserNetwork(critic, {"value": 1}, observations, critic_keys))
            for parameter in () if has_critic else self.critic_parameters():
                parameter.requires_grad_(False)
        elif actor_keys == critic_keys:
            try:
                self._parts = [UserNetwork(self.network, sizes | {"value": 1}, observations, actor_keys)]
            except SettingError:
                if has_critic:
                    raise
                self._parts = [UserNetwork(self.network, sizes, observations, actor_keys)]
        else:
            problem = "has one forward, so its actor and critic cannot read different keys."
            raise SettingError("model.custom", f"{problem} Give it the submodules `actor` and `critic` instead.")

    def critic_parameters(self) -> list[nn.Parameter]:
        """Those that are known to serve only the value, so none of a module with one `forward`."""
        acting = set(self._parts[0].parameters())
        return [it for part in self._parts[1:] for it in part.parameters() if it not in acting]

    def forward(self, features: Tensors, memory: Tensors, *, with_value: bool) -> Tensors:
        outputs: Tensors = {}
        for part in self._parts if with_value else self._parts[:1]:
            outputs |= part.forward(features)
        if "log_std" in outputs:
            outputs["log_std"] = bounded(outputs["log_std"], *self._bounds)
        return outputs | ({"value": outputs["value"].squeeze(-1)} if with_value else {})
