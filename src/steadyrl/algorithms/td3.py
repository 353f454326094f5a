"""Twin delayed DDPG (Fujimoto et al., 2018).

DDPG (Lillicrap et al., 2016) is this with `twin_critics: false`, `policy_delay: 1` and `target_noise: 0`.
"""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.algorithms.action_checks import check_continuous
from steadyrl.algorithms.deterministic import Deterministic, DeterministicSettings, explored, smoothed
from steadyrl.algorithms.off_policy import CloningSettings, TwinCriticSettings, cloning_loss
from steadyrl.core.spaces import Spaces
from steadyrl.nets.algorithm import Decision, Loss, UpdateStage, trainable
from steadyrl.nets.distributions import CONTINUOUS
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.off_policy import Critics, CriticSettings, DeterministicPolicy, least
from steadyrl.nets.program import Tensors


class TD3Settings(DeterministicSettings, CloningSettings, TwinCriticSettings):
    policy_delay: int = Field(2, ge=1, description="Critic updates per actor and target update.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return super().unused(spaces) | {"target_sync_every": "td3 moves its targets with the actor: see policy_delay"}


class TD3(Deterministic):
    Settings, Model = TD3Settings, CriticSettings
    only_learning = ("critic_lr",)
    settings: TD3Settings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: TD3Settings) -> None:
        super().__init__(spaces, observations, model, settings)
        check_continuous("td3", spaces)
        self.actor = DeterministicPolicy(spaces, observations, model)
        self.critics = Critics(spaces, observations, model, 1 + settings.twin_critics)
        self.add_target("actor")
        self.add_target("critics")

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        algorithm: dict[str, Any] = {"lr": 1e-3, "grad_clip": None, "adam_epsilon": 1e-8}
        model: dict[str, Any] = {"hidden": [256, 256], "activation": "relu"}
        if spaces.has_images:
            algorithm |= {"lr": 3e-4, "batch_size": 64, "updates_per_step": 0.25, "replay": {"capacity": 200_000}}
            model |= {"conv": default_convolutions(spaces), "hidden": [256], "layer_norm": True}
        return {"collect_steps": 64, "algorithm": algorithm, "model": model}

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"actor_lr": trainable(self.actor), "critic_lr": trainable(self.critics)} | self.history_group

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        action = self.actor.forward(features)
        return Decision({CONTINUOUS: explored(action, noise, live) if noise else action}, {}, {})

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        return least(self.critics(features, self.actor(features))).squeeze(-1)

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        action = self.actor(features)
        return {"action": action, "q": torch.cat(self.critics(features, action.detach()), -1)}

    def stages(self) -> list[UpdateStage]:
        return [
            UpdateStage(self.critic_loss, ("critic_lr", *self.history_group)),
            UpdateStage(self.actor_loss, ("actor_lr",), every=self.settings.policy_delay, targets=tuple(self.targets)),
        ]

    def critic_loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """Σ_i (Q_i(s, a) - y)², with y = r + γ min_i Q⁻_i(s', π⁻(s') + ε)."""
        with torch.no_grad():
            after = self.observe(batch["next_obs"])
            next_action = smoothed(self.targets["actor"].forward(after), noise, live)
            next_q = least(self.targets["critics"].forward(after, next_action)).squeeze(-1)
            target = batch["reward"] + batch["discount"] * next_q
        features, action = self.observe(batch["obs"]), batch["action"][CONTINUOUS]
        q = torch.cat(self.critics.forward(features, action), -1)  # [row, critic]
        errors = q - target[:, None]
        loss, error = errors.square().sum(-1).dot(batch["weight"]), errors.detach().abs().mean(-1)
        statistics = {"critic_loss": loss, "td_error": error.mean(), "q_mean": q.mean(), "q_max": q.amax()}
        return Loss(loss, statistics, priority=error)

    def actor_loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """-Q_1(s, π(s)), by the critic that has just been updated."""
        features = self.observe(batch["obs"])
        action = self.actor.forward(features)
        loss = -(q := self.critics[0].forward(features, action)).mean()
        if self.settings.cloning_coef is not None:
            loss = loss + cloning_loss(action, batch["action"][CONTINUOUS], q, live["cloning_coef"])
        return Loss(loss, {"actor_loss": loss})
