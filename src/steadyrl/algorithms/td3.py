"""Twin delayed DDPG (Fujimoto et al., 2018).

DDPG (Lillicrap et al., 2016) is this with `twin_critics: false`, `policy_delay: 1` and `target_noise: 0`.
"""

from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.algorithms.off_policy import (
    AnchoredSettings,
    Noise,
    OffPolicy,
    check_continuous,
    cloning_loss,
    epsilon_uniform,
    exploration_noise,
)
from steadyrl.core.experience import LiveValues
from steadyrl.core.settings import Fixed, LearningRate
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree
from steadyrl.nets.algorithm import Decision, Loss, UpdateStage
from steadyrl.nets.distributions import CONTINUOUS
from steadyrl.nets.encoders import default_convolutions
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.off_policy import Critics, CriticSettings, DeterministicPolicy, least
from steadyrl.nets.program import Tensors


class TD3Settings(AnchoredSettings):
    actor_lr: LearningRate = Field(None, description="The policy's learning rate; null follows lr.")
    critic_lr: LearningRate = Field(None, description="The critics' learning rate; null follows lr.")
    twin_critics: Fixed[bool] = Field(
        True, description="Trust the lower of two critics, since one alone overestimates."
    )
    policy_delay: int = Field(2, ge=1, description="The actor and the targets move in one of so many updates.")
    exploration_noise: Noise = Field(0.1, description="The standard deviation of the noise on actions in training.")
    target_noise: Noise = Field(0.2, description="The standard deviation of the noise on the target's action.")
    target_noise_clip: Noise = Field(0.5, description="That noise is clipped to ± this.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return super().unused(spaces) | {"target_sync_every": "td3 moves its targets with the actor: see policy_delay"}


class TD3(OffPolicy):
    Settings, Model = TD3Settings, CriticSettings
    num_envs = 1
    only_learning = ("critic_lr",)
    settings: TD3Settings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: TD3Settings) -> None:
        super().__init__(spaces, observations, model, settings)
        check_continuous("td3", spaces)
        self.actor = DeterministicPolicy(spaces, observations, model)
        self.critics = Critics(spaces, observations, model, 1 + settings.twin_critics)
        self.add_target("actor")
        self.add_target("critics")
        self.acting_noise = exploration_noise(spaces.continuous) | {"action": ("normal", (spaces.continuous,))}
        self.learning_noise = {"target": ("normal", (settings.batch_size, spaces.continuous))}

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        algorithm: dict[str, Any] = {"lr": 1e-3, "grad_clip": None, "adam_epsilon": 1e-8}
        model: dict[str, Any] = {"hidden": [256, 256], "activation": "relu"}
        if spaces.has_images:
            algorithm |= {"lr": 3e-4, "batch_size": 64, "updates_per_step": 0.25, "replay": {"capacity": 200_000}}
            model |= {"conv": default_convolutions(spaces), "hidden": [256], "layer_norm": True}
        return {"collect_steps": 64, "algorithm": algorithm, "model": model}

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = {"actor_lr": self.actor.parameters(), "critic_lr": self.critics.parameters()}
        return {name: [it for it in group if it.requires_grad] for name, group in groups.items()} | self.history_group

    def acting_settings(self, live: LiveValues, step: int, num_envs: int) -> Tree:
        noise = np.full(num_envs, live["exploration_noise"], np.float32)
        return super().acting_settings(live, step, num_envs) | {"exploration_noise": noise}

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        action = self.actor.forward(features)
        if noise:
            action = (action + live["exploration_noise"][:, None] * noise["action"]).clamp(-1, 1)
            action = epsilon_uniform(action, noise, live["epsilon"])
        return Decision({CONTINUOUS: action}, {}, {})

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
            after, clip = self.observe(batch["next_obs"]), live["target_noise_clip"]
            smoothing = (live["target_noise"] * noise["target"]).clamp(-clip, clip)
            next_action = (self.targets["actor"].forward(after) + smoothing).clamp(-1, 1)
            next_q = least(self.targets["critics"].forward(after, next_action)).squeeze(-1)
            target = batch["reward"] + batch["discount"] * next_q
        q = torch.cat(
            self.critics.forward(self.observe(batch["obs"]), batch["action"][CONTINUOUS]), -1
        )  # [row, critic]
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
