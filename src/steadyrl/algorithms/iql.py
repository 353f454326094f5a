"""Implicit Q-learning (Kostrikov et al., 2022). It values only the data's own actions, so it overrates no other.

The value, the critics and the policy learn from one loss, whose three terms each reach only their own weights.
"""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.algorithms.action_checks import check_offline_actions
from steadyrl.algorithms.off_policy import TwinCriticSettings
from steadyrl.algorithms.offline import Offline, OfflineSettings, advantage_weights, imitation_statistics
from steadyrl.core.settings import LearningRate, NonNegative, NonNegativeOrOff, Share
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import merged
from steadyrl.nets.algorithm import Decision, Loss, trainable
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE, ActionDistributions, log_std_statistics
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.off_policy import (
    Critics,
    SoftActorCriticSettings,
    SoftPolicy,
    UserSoftPolicy,
    detached,
    least,
    state_value,
)
from steadyrl.nets.program import Tensors


class IQLSettings(OfflineSettings, TwinCriticSettings):
    value_lr: LearningRate = Field(None, description="The value network's learning rate; null uses lr.")
    expectile: Share = Field(0.7, description="Expectile of Q that the value fits: 0.5 is the mean, 1 the maximum.")
    beta: NonNegative = Field(3.0, description="Inverse temperature of the advantage weights; 0 is behaviour cloning.")
    max_weight: NonNegativeOrOff = Field(100.0, description="Maximum advantage weight; null is no limit.")


class IQL(Offline):
    Settings, Model = IQLSettings, SoftActorCriticSettings
    only_learning = ("critic_lr", "value_lr")
    settings: IQLSettings

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: IQLSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        fits = len(spaces.choices) + bool(spaces.continuous) == 1 and spaces.has_action_bounds
        check_offline_actions(spaces, "iql", "bounded continuous actions or one Discrete action", fits=fits)
        self._policies = ActionDistributions(spaces, tanh_mean=True)
        self.actor = (UserSoftPolicy if model.custom else SoftPolicy)(spaces, observations, model)
        self.critics = Critics(spaces, observations, model, 1 + settings.twin_critics)
        self.state_value = state_value(observations, model)
        self.add_target("critics")
        self.acting_noise = self._policies.noise

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        model = {"log_std_bounds": [-5, 2], "initial_log_std": -0.5} if spaces.continuous else {}
        return merged(super().defaults(spaces, collect_steps), {"model": model})

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        networks = {"actor_lr": self.actor, "critic_lr": self.critics, "value_lr": self.state_value}
        return {rate: trainable(network) for rate, network in networks.items()} | self.history_group

    def act(self, features: Tensors, memory: Tensors, noise: Tensors | None, live: Tensors) -> Decision:
        return Decision(self._policies(self.actor.forward(features), features.get(MASK)).sample(noise), {}, {})

    def value(self, features: Tensors, memory: Tensors) -> Tensor:
        return self.state_value.forward(features).squeeze(-1)

    def outputs(self, features: Tensors, memory: Tensors) -> Tensors:
        q = torch.cat(self._taken(self.critics, features, self.act(detached(features), memory, None, {}).action), -1)
        return self.actor.forward(features) | {"q": q, "value": self.value(features, memory)}

    def loss(self, batch: dict[str, Any], noise: Tensors, live: Tensors) -> Loss:
        """With A = min_i Q⁻_i(s, a) - V(s):

        |τ - 1[A < 0]| A²  +  mean_i (r + γ V(s') - Q_i(s, a))²  -  min(exp(β A), max_weight) log π(a|s)
        """
        features, action, weight = self.observe(batch["obs"]), batch["action"], batch["weight"]
        with torch.no_grad():
            slow_q = least(self._taken(self.targets["critics"], features, action)).squeeze(-1)
            target = batch["reward"] + batch["discount"] * self.value(self.observe(batch["next_obs"]), {})

        value = self.value(features, {})
        advantage = slow_q - value
        share = torch.where(advantage < 0, 1 - live["expectile"], live["expectile"])
        value_loss = (share * advantage.square()).dot(weight)

        q = torch.cat(self._taken(self.critics, features, action), -1)  # [row, critic]
        errors = q - target[:, None]
        critic_loss = errors.square().mean(-1).dot(weight)

        outputs = self.actor.forward(detached(features))
        policy = self._policies(outputs, features.get(MASK))
        emphasis = advantage_weights(live["beta"] * advantage, live["max_weight"])
        actor_loss = -(emphasis * policy.log_prob(action)).dot(weight)

        with torch.no_grad():
            statistics = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
            statistics |= {"td_error": errors.abs().mean(), "q_mean": q.mean(), "q_max": q.amax()}
            statistics |= {"value_mean": value.mean(), "advantage_weight": emphasis.mean()}
            statistics |= log_std_statistics(outputs) | imitation_statistics(policy.sample(None), action)
        return Loss(value_loss + critic_loss + actor_loss, statistics)

    def _taken(self, critics: nn.Module, features: Tensors, action: Tensors) -> list[Tensor]:
        """Each critic's Q(s, a), [row, 1]."""
        if CONTINUOUS in action:
            return critics.forward(features, action[CONTINUOUS].detach())
        return [q.gather(-1, action[DISCRETE]) for q in critics.forward(features)]
