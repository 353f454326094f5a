"""A policy and a value function, as PPO uses them."""

from typing import Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from steadyrl.core.errors import SettingError
from steadyrl.core.spaces import Spaces
from steadyrl.nets.distributions import bounded
from steadyrl.nets.encoders import Encoder, Head, Layers, ModelSettings, initialize_orthogonally
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

_POLICY_GAIN = 0.01  # so that the first policy is nearly the same in every state


class StochasticPolicySettings(ModelSettings):
    std: Literal["free", "state"] = Field("free", description="Whether the deviation depends on the observation.")
    initial_log_std: float = Field(0.0, description="The log deviation at the start, for bounds scaled to ±1.")
    log_std_bounds: tuple[float, float] = Field((-10.0, 2.0), description="The least and greatest log deviation.")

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


class ActorCriticSettings(StochasticPolicySettings):
    shared: bool = Field(False, description="One body under both the policy and the value, instead of one each.")
    value_hidden: Layers | None = Field(None, description="The value network's widths; null is the same as hidden.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return super().unused(spaces) | ({"value_hidden": "model.shared is true"} if self.shared else {})


class ActorCritic(nn.Module):
    """Gives `logits`, or `mean` and `log_std`, or all three; and `value` [row] when asked."""

    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: ActorCriticSettings) -> None:
        super().__init__()
        self._settings = settings
        self.policy_body = Encoder(observations, settings, settings.hidden)
        value_hidden = settings.hidden if settings.value_hidden is None else settings.value_hidden
        self.value_body = None if settings.shared else Encoder(observations, settings, value_hidden)
        initialize_orthogonally(self)
        sizes = {"logits": sum(spaces.choices), "mean": spaces.continuous}
        sizes["log_std"] = spaces.continuous if settings.std == "state" else 0
        self.heads = nn.ModuleDict({name: Head(self.policy_body.size, size) for name, size in sizes.items() if size})
        initialize_orthogonally(self.heads, _POLICY_GAIN)
        self.value_head = Head((self.value_body or self.policy_body).size, 1)
        initialize_orthogonally(self.value_head, 1.0)
        free = spaces.continuous and settings.std == "free"
        self.log_std = nn.Parameter(torch.full((spaces.continuous,), settings.initial_log_std)) if free else None
        if "log_std" in self.heads:
            nn.init.constant_(self.heads.get_parameter("log_std.bias"), settings.initial_log_std)

    def forward(self, features: Tensors, *, with_value: bool) -> Tensors:
        body = self.policy_body.forward(features)
        outputs: dict[str, Tensor] = {name: head.forward(body) for name, head in self.heads.items()}
        if "mean" in outputs:
            outputs["log_std"] = bounded(outputs.get("log_std", self.log_std), *self._settings.log_std_bounds)  # type: ignore[arg-type]
        if with_value:
            body = self.value_body.forward(features) if self.value_body else body
            outputs["value"] = self.value_head.forward(body).squeeze(-1)
        return outputs
