"""Toy envs that have the habits of real ones."""

import os
import random
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class AnySpaces(gym.Env):
    """Shows random observations, and insists that every action lies in its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), self.np_random.random(), self.np_random.random() < 0.1, False, {}


class Walk(gym.Env):
    """A noisy walk that is paid for staying near 0. `source` is where its noise comes from."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, source="own", length=37, offset=0.0, reuse=False, calm_steps=0):
        self.source, self.length, self.offset, self.reuse, self.calm_steps = source, length, offset, reuse, calm_steps
        self.array = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.place = self.noise()
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.place += 0.2 * (action - 0.5) + 0.1 * self.noise()
        over = self.time >= self.length
        info = {"metrics": {"distance": abs(self.place), "success": abs(self.place) < 1}} if over else {}
        return self.observe(), -abs(self.place), over, False, info

    def observe(self):
        self.array[:] = self.place + self.offset, self.time / self.length
        return self.array if self.reuse else self.array.copy()

    def noise(self):
        if self.source == "own" or self.time < self.calm_steps:
            return self.np_random.normal()
        if self.source == "torch":
            import torch

            return torch.randn(()).item()
        draws = {
            "numpy": np.random.randn,
            "random": lambda: random.gauss(0, 1),
            "system": lambda: os.urandom(1)[0] / 99,
        }
        return draws[self.source]()


class Catch(gym.Env):
    """An image task: move the paddle under a falling pixel."""

    action_space = spaces.Discrete(3)

    def __init__(self, channels_first=False):
        self.channels_first = channels_first
        self.observation_space = spaces.Box(0, 255, (3, 10, 8) if channels_first else (10, 8, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.paddle = [0, int(self.np_random.integers(8))], 4
        return self.observe(), {}

    def step(self, action):
        self.paddle = min(7, max(0, self.paddle + action - 1))
        self.ball[0] += 1
        over = self.ball[0] == 8
        return self.observe(), float(over and self.paddle == self.ball[1]), over, False, {}

    def observe(self):
        image = np.zeros((10, 8, 3), np.uint8)
        image[self.ball[0], self.ball[1], 0] = image[9, self.paddle, 2] = 255
        return image.transpose(2, 0, 1) if self.channels_first else image


class Slow(Walk):
    """Leaves a test time to act on a run without the run getting far."""

    def step(self, action):
        time.sleep(0.001)
        return super().step(action)
