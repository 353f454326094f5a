"""The envs, models and callbacks of the stored runs, as a user would write them. Each run keeps a copy."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from steadyrl import tune


class Dot(gym.Env):
    """A bright dot on a small screen. The action that names its half pays."""

    observation_space = spaces.Box(0, 255, (8, 8), np.uint8)
    action_space = spaces.Discrete(2)

    def show(self):
        self.column = int(self.np_random.integers(8))
        screen = np.zeros((8, 8), np.uint8)
        screen[self.np_random.integers(8), self.column] = 200
        return screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        reward = float(action == self.column // 4)
        return self.show(), reward, bool(self.np_random.random() < 0.1), False, {}


class Assorted(gym.Env):
    """One key of each kind whose treatment is a guess, and actions whose order matters."""

    observation_space = spaces.Dict(
        {
            "board": spaces.Box(0, 1, (8, 8, 9), bool),
            "clock": spaces.Box(0, 2e9, (1,), np.float64),
            "codes": spaces.Box(0, 255, (8, 8, 1), np.uint8),
            "floats": spaces.Box(0, 255, (1, 8, 8), np.float32),
            "padding": spaces.Box(0, 1, (3,), np.int8),
            "room": spaces.Discrete(3, start=1),
            "tokens": spaces.Box(0, 49, (3,), np.int64),
        }
    )
    action_space = spaces.Dict([("throttle", spaces.Box(0, 1, (1,))), ("gear", spaces.Discrete(3))])

    def show(self):
        draw = self.np_random
        return {
            "board": draw.random((8, 8, 9)) < 0.1,
            "clock": 1.7e9 + draw.uniform(0, 3000, 1),
            "codes": draw.integers(0, 6, (8, 8, 1), np.uint8),
            "floats": draw.integers(0, 256, (1, 8, 8)).astype(np.float32),
            "padding": draw.integers(0, 2, 3, np.int8),
            "room": int(draw.integers(1, 4)),
            "tokens": draw.integers(0, 50, 3),
        }

    def action_masks(self):
        return np.array([True, True, False])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        first, second = (float(np.sum(value)) for value in action.values())
        return self.show(), first - 2 * second, bool(self.np_random.random() < 0.1), False, {}


class Tally(gym.Env):
    """Counts its episodes, and so saves its own state. Its mask is in `info`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length):
        self.length, self.episodes, self.steps = length, 0, 0

    def show(self):
        return np.float32([self.episodes % 5, self.steps]), {"action_mask": np.arange(3) != self.steps % 3}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.steps = self.episodes + 1, 0
        return self.show()

    def step(self, action):
        self.steps += 1
        observation, info = self.show()
        return observation, float(action == self.episodes % 3), self.steps == self.length, False, info

    def get_state(self):
        return [self.episodes, self.steps]

    def set_state(self, state):
        self.episodes, self.steps = state


class Flat(nn.Module):
    def __init__(self, input_size):
        super().__init__()
        self.layer, self.norm = nn.Linear(input_size, 4), nn.BatchNorm1d(4)

    def forward(self, obs):
        return self.norm(self.layer(torch.cat([value.flatten(1) for value in obs.values()], 1)))


class Reports:
    """Counts the reports, so a resume that loses its state shows in the metrics."""

    count = 0

    def on_report(self, run, row):
        self.count += 1
        return {"reports": self.count}

    def on_episode_end(self, env, episode):
        return {"twice_the_length": 2 * episode.length}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def objective(config):
    for step in range(1, 4):
        tune.report(score=step - (config["x"] - 1) ** 2)
