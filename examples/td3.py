"""TD3 (Fujimoto et al., 2018) as an algorithm of your own: `steadyrl train examples/td3-pendulum.yaml`."""

from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from steadyrl.extend import (
    Decision,
    Encoder,
    Head,
    HistorySettings,
    LearningRate,
    Live,
    Loss,
    OffPolicy,
    OffPolicySettings,
    Scheduled,
    UpdateStage,
)


class TD3Settings(OffPolicySettings):
    actor_lr: LearningRate = Field(None, description="The actor's learning rate; null follows lr.")
    exploration: Annotated[Scheduled, Live(least=0)] = Field(0.1, description="The standard deviation of action noise.")
    smoothing: Annotated[Scheduled, Live(least=0)] = Field(0.2, description="The standard deviation of target noise.")
    smoothing_limit: float = Field(0.5, gt=0, description="The target's noise is clipped to ± this.")
    policy_delay: int = Field(2, ge=1, description="The actor learns in one of so many updates.")


class Network(nn.Module):
    def __init__(self, observations, model, outputs, extra=0):
        super().__init__()
        self.body = Encoder(observations, model, model.hidden, extra=extra)
        self.head = Head(self.body.size, outputs)

    def forward(self, features, *action):
        return self.head(self.body(features, *action))


class TD3(OffPolicy):
    Settings, Model = TD3Settings, HistorySettings
    num_envs = 1

    def __init__(self, spaces, observations, model, settings):
        super().__init__(spaces, observations, model, settings)
        size = spaces.continuous
        self.actor = Network(observations, model, size)
        self.critics = nn.ModuleList(Network(observations, model, 1, extra=size) for _ in range(2))
        self.add_target("actor")
        self.add_target("critics")
        self.acting_noise = {"explore": ("normal", (size,)), "anywhere": ("uniform", (1 + size,))}
        self.learning_noise = {"smoothing": ("normal", (settings.batch_size, size))}

    @classmethod
    def defaults(cls, spaces, collect_steps):
        algorithm = {"lr": 1e-3, "grad_clip": None}
        return {"collect_steps": 64, "algorithm": algorithm, "model": {"hidden": [128, 128], "activation": "relu"}}

    def acting_settings(self, live, step, num_envs):
        settings = super().acting_settings(live, step, num_envs)
        return settings | {"exploration": 0 * settings["epsilon"] + live["exploration"]}

    def act(self, features, memory, noise, live):
        action = self.actor(features).tanh()
        if noise:
            action = (action + live["exploration"][:, None] * noise["explore"]).clamp(-1, 1)
            coin, anywhere = noise["anywhere"][:, :1], 2 * noise["anywhere"][:, 1:] - 1
            action = torch.where(coin < live["epsilon"][:, None], anywhere, action)
        return Decision({"continuous": action}, extras={}, memory={})

    def value(self, features, memory):
        return self.critics[0](features, self.actor(features).tanh())[:, 0]

    def parameter_groups(self):
        critics = [*self.critics.parameters(), *self.history_group.get("lr", [])]
        return {"lr": critics, "actor_lr": list(self.actor.parameters())}

    def stages(self):
        return [
            UpdateStage(self.critic_loss, ("lr",)),
            UpdateStage(self.actor_loss, ("actor_lr",), every=self.settings.policy_delay, targets=tuple(self.targets)),
        ]

    def critic_loss(self, batch, noise, live):
        features, after, weight = self.observe(batch["obs"]), self.observe(batch["next_obs"]), batch["weight"]
        with torch.no_grad():
            limit = self.settings.smoothing_limit
            smoothing = (live["smoothing"] * noise["smoothing"]).clamp(-limit, limit)
            next_action = (self.targets["actor"](after).tanh() + smoothing).clamp(-1, 1)
            first, second = (critic(after, next_action)[:, 0] for critic in self.targets["critics"])
            target = batch["reward"] + batch["discount"] * torch.minimum(first, second)
        errors = [critic(features, batch["action"]["continuous"])[:, 0] - target for critic in self.critics]
        critic_loss = (errors[0].square() + errors[1].square()).dot(weight)
        return Loss(critic_loss, {"critic_loss": critic_loss}, priority=errors[0].abs())

    def actor_loss(self, batch, noise, live):
        features = self.observe(batch["obs"])
        q = self.critics[0](features, self.actor(features).tanh()).mean()
        return Loss(-q, {"q_mean": q})
