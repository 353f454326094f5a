"""Deep Q-learning (Mnih et al., 2015), with each later improvement as a switch.

Rainbow (Hessel et al., 2018) is all of them at once. Ape-X (Horgan et al., 2018) is DQN with an epsilon for each env,
first priorities from the values acted on, and collection that overlaps learning.
"""

import math
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from steadyrl.algorithms.q_learning import QLearning, QLearningSettings
from steadyrl.buffers.replay import ACTED_Q
from steadyrl.buffers.replay_feed import BEST_Q
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import LiveValues
from steadyrl.core.settings import Fixed, NonNegative, Share
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors
from steadyrl.nets.q_network import QModelSettings, QNetwork, UserQNetwork


class DQNSettings(QLearningSettings):
    loss: Literal["huber", "squared"] = Field("huber", description="huber is linear in errors beyond 1.")
    distributional: Fixed[bool] = Field(False, description="Learn the distribution of the return, not only its mean.")
    atoms: Fixed[int] = Field(51, ge=2, le=1024, description="Number of atoms in the return distribution.")
    support: tuple[float, float] = Field((-10.0, 10.0), description="The distribution's range, [v_min, v_max].")
    noisy: Fixed[bool] = Field(False, description="Explore with NoisyNet layers in the heads.")
    noise_scale: Fixed[float] = Field(0.5, gt=0, description="NoisyNet's initial sigma, before dividing by √inputs.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        unused = super().unused(spaces)
        if self.distributional:
            unused["loss"] = "algorithm.distributional is true"
        else:
            unused |= dict.fromkeys(("atoms", "support"), "algorithm.distributional is false")
        return unused if self.noisy else unused | {"noise_scale": "algorithm.noisy is false"}

    @model_validator(mode="after")
    def _support_rises(self) -> "DQNSettings":
        if self.support[0] >= self.support[1]:
            raise SettingError("support", "must be the least return and then a greater one, such as [-10, 10].")
        return self

    @model_validator(mode="after")
    def _munchausen_has_values(self) -> "DQNSettings":
        if self.munchausen and self.distributional:
            raise SettingError("munchausen", "cannot be used with algorithm.distributional. Turn that off, or use iqn.")
        return self


class DQN(QLearning):
    Settings = DQNSettings
    settings: DQNSettings
    support: Tensor

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: DQNSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        self.register_buffer("support", torch.linspace(*settings.support, settings.atoms), persistent=False)

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        config = super().defaults(spaces, collect_steps)
        if not spaces.has_images:
            # Huber's loss makes light of the few failures in the replay buffer, and a good policy forgets them.
            config["algorithm"]["loss"] = "squared"
        return config

    def _network(self, observations: Preprocessor, model: QModelSettings, actions: int) -> QNetwork | UserQNetwork:
        settings = self.settings
        atoms = settings.atoms if settings.distributional else 1
        if not model.custom:
            noise = settings.noise_scale if settings.noisy else None
            return QNetwork(observations, model, actions, atoms=atoms, dueling=settings.dueling, noise_scale=noise)
        if settings.dueling or settings.noisy:
            problem = "gives the Q-values itself, so it cannot have dueling or noisy heads."
            remedy = "Set algorithm.dueling and algorithm.noisy to false, or give your module as model.encoder."
            raise SettingError("model.custom", f"{problem} {remedy}")
        return UserQNetwork(observations, model, actions, atoms=atoms)

    def _values(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1) if self.settings.distributional else outputs.squeeze(-1)

    def _losses(self, taken: Tensor, future: Tensor, reward: Tensor, discount: Tensor, noise: Tensors) -> Tensor:
        if self.settings.distributional:
            return -(self._project(future.softmax(-1), reward, discount) * taken.log_softmax(-1)).sum(-1)
        q, target = self._values(taken), reward + discount * self._values(future)
        if self.settings.loss == "huber":
            return torch.nn.functional.huber_loss(q, target, reduction="none")
        return (q - target).square()

    def _priority(self, losses: Tensor, error: Tensor) -> Tensor:
        return losses if self.settings.distributional else error

    def _project(self, probabilities: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """The distribution of reward + discount × return, on the atoms (Bellemare et al., 2017)."""
        (least, greatest), last = self.settings.support, self.settings.atoms - 1
        returns = reward[:, None] + discount[:, None] * self.support
        position = ((returns - least) * (last / (greatest - least))).clamp(0, last)
        # The upper share is the remainder, so mass that lands exactly on an atom is kept.
        below = position.long().clamp(0, last - 1)
        upper = probabilities * (position - below)
        return torch.zeros_like(upper).scatter_add(1, below, probabilities - upper).scatter_add(1, below + 1, upper)


class Rainbow(DQN):
    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        config = super().defaults(spaces, collect_steps)
        replay = config["algorithm"].get("replay", {}) | {"prioritized": True, "priority_exponent": 0.5}
        config["algorithm"] |= {"distributional": True, "noisy": True, "epsilon": 0.0, "replay": replay}
        if not spaces.has_images:
            config["algorithm"]["support"] = [-100.0, 100.0]  # rewards within ±1, at the default discount
        return config


class ApeXSettings(DQNSettings):
    epsilon: Share = Field(0.4, description="Epsilon of the first env.")
    epsilon_spread: NonNegative = Field(7.0, description="Env i of N explores with epsilon ^ (1 + this × i / (N - 1)).")


class ApeX(DQN):
    Settings = ApeXSettings
    num_envs = 16
    actor_priorities = True

    @classmethod
    def defaults(cls, spaces: Spaces, collect_steps: int | None) -> dict[str, Any]:
        config = super().defaults(spaces, collect_steps)
        replay = config["algorithm"].get("replay", {}) | {"prioritized": True}
        config["algorithm"] |= {"epsilon": 0.4, "replay": replay}
        return config | {"policy_lag": 1}

    def acting_settings(self, live: LiveValues, step: int, num_envs: int) -> Tree:
        rungs = np.arange(num_envs) / (num_envs - 1) if num_envs > 1 else np.array([0.5])
        epsilon = super().acting_settings(live, step, num_envs)["epsilon"]
        return {"epsilon": (epsilon ** (1 + live["epsilon_spread"] * rungs)).astype(np.float32)}

    def scored_envs(self, num_envs: int) -> range:
        """The third that explores least."""
        return range(num_envs - math.ceil(num_envs / 3), num_envs)

    def _notes(self, values: Tensor, action: Tensor, best: Tensor) -> Tensors:
        return {ACTED_Q: values.gather(1, action).squeeze(1), BEST_Q: values.gather(1, best).squeeze(1)}
