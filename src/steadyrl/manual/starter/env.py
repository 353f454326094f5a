"""An env to start from: push a cart to its target and stop there. Replace the physics with your own."""

from typing import Any

import gymnasium
import numpy as np


class Cart(gymnasium.Env):
    def __init__(self, friction: float = 0.1) -> None:  # its arguments are the config's env_config
        self.friction = friction
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        # Draw from self.np_random, so that a run is reproducible and resumes exactly.
        self.position, self.speed = self.np_random.uniform(-1, 1), 0.0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.speed += 0.02 * float(action[0]) - self.friction * self.speed
        self.position += self.speed
        parked = abs(self.position) < 0.05 and abs(self.speed) < 0.02
        reward = 10.0 if parked else -abs(self.position)
        info = {"is_success": parked}  # that of an episode's last step counts towards success_rate
        # Only a true end is `terminated`. The time limit is the config's max_episode_steps.
        return self.observe(), reward, parked, False, info

    def observe(self) -> np.ndarray:
        return np.array([self.position, self.speed], np.float32)

    def render(self) -> Any:
        """A picture, [height, width, 3] bytes. Only videos need it."""
        picture = np.full((64, 320, 3), 255, np.uint8)
        picture[44:, 158:162] = 0, 160, 0
        middle = int(np.clip(160 + 120 * self.position, 12, 308))
        picture[28:44, middle - 12 : middle + 12] = 37, 99, 235
        return picture
