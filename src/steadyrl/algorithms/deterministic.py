"""What TD3 and TD7 share: a deterministic policy, with Gaussian noise on its actions and on those of its target."""

from typing import Any

import numpy as np
from pydantic import Field
from torch import Tensor

from steadyrl.algorithms.exploration import epsilon_noise, epsilon_uniform
from steadyrl.algorithms.off_policy import ActorAndCriticSettings, OffPolicy
from steadyrl.core.experience import LiveValues
from steadyrl.core.settings import NonNegative
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors


class DeterministicSettings(ActorAndCriticSettings):
    exploration_noise: NonNegative = Field(
        0.1, description="The standard deviation of the noise on actions in training."
    )
    target_noise: NonNegative = Field(0.2, description="The standard deviation of the noise on the target's action.")
    target_noise_clip: NonNegative = Field(0.5, description="The target noise is clipped to ± this.")


class Deterministic(OffPolicy):
    num_envs = 1

    def __init__(self, spaces: Spaces, observations: Preprocessor, model: Any, settings: DeterministicSettings) -> None:
        super().__init__(spaces, observations, model, settings)
        self.acting_noise = epsilon_noise(spaces.continuous) | {"action": ("normal", (spaces.continuous,))}
        self.learning_noise = {"target": ("normal", (settings.batch_size, spaces.continuous))}

    def acting_settings(self, live: LiveValues, step: int, num_envs: int) -> Tree:
        noise = np.full(num_envs, live["exploration_noise"], np.float32)
        return super().acting_settings(live, step, num_envs) | {"exploration_noise": noise}


def explored(action: Tensor, noise: Tensors, live: Tensors) -> Tensor:
    """The action with Gaussian noise or, with chance epsilon, a random one."""
    action = (action + live["exploration_noise"][:, None] * noise["action"]).clamp(-1, 1)
    return epsilon_uniform(action, noise, live["epsilon"])


def smoothed(action: Tensor, noise: Tensors, live: Tensors) -> Tensor:
    """Target policy smoothing: the action plus clipped noise, so that a narrow peak of Q is not trusted."""
    clip = live["target_noise_clip"]
    return (action + (live["target_noise"] * noise["target"]).clamp(-clip, clip)).clamp(-1, 1)
