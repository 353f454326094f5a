"""An env and models into which one fault at a time can be planted."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn


class Target(gym.Env):
    """Pays for an action near the first two observations. `spoil` is [step, component or "reward", value]."""

    def __init__(self, spoil=None, every=None, bound=1.0, space=np.inf, gain=1.0, pay=1.0, length=10, habit=None):
        self.observation_space = gym.spaces.Box(-space, space, (3,), np.float32)
        self.action_space = gym.spaces.Box(-bound, bound, (2,), np.float32)
        self.spoil, self.every, self.gain, self.pay, self.length, self.habit = spoil, every, gain, pay, length, habit
        self.array, self.steps, self.own_random = np.zeros(3, np.float32), 0, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.habit == "drops its seed" else seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        assert np.isfinite(action).all(), action
        self.steps, self.time = self.steps + 1, self.time + 1
        reward = -self.pay * float(np.square(action - self.goal).sum())
        observation = self.show()
        if self.spoil and (self.steps % self.every == 0 if self.every else self.steps == self.spoil[0]):
            if self.spoil[1] == "reward":
                reward = float(self.spoil[2])
            else:
                observation[self.spoil[1]] = float(self.spoil[2])
        return observation, reward, self.time == self.length, False, {}

    def show(self):
        generator = self.own_random if self.habit == "seeds itself" else self.np_random
        self.array[:] = generator.uniform(0.2, 0.6, 3) * [1, 1, self.gain]
        self.goal = self.array[:2].copy()
        return self.array if self.habit == "reuses its array" else self.array.copy()


class Model(nn.Module):
    def __init__(self, input_size, action_size, fault=None):
        super().__init__()
        self.fault = fault
        self.mean = nn.Sequential(nn.Linear(input_size, 8), nn.ReLU(), nn.Linear(8, action_size))
        self.value = nn.Linear(input_size, 1)
        self.log_std = nn.Parameter(torch.zeros(action_size))
        if fault == "zero head":
            nn.init.zeros_(self.mean[2].weight)
        if fault == "dead units":
            nn.init.constant_(self.mean[0].bias, -100)
        if fault == "dropout":
            self.mean.insert(1, nn.Dropout())

    def forward(self, obs):
        value = self.value(obs).detach() if self.fault == "detached" else self.value(obs)
        return {"mean": self.mean(obs), "log_std": self.log_std, "value": value}


def root_of_the_first_component(batch):
    return batch["obs"]["obs"][:, 0].sqrt().mean()
