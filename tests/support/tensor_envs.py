"""One small game in whole numbers, written once for Gymnasium and once as a tensor env, and a noisy tensor env."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import steadyrl as rl
from steadyrl.tasks import TensorCartPole

SHOWN = spaces.Dict(
    {"place": spaces.Discrete(5), "moves": spaces.Box(0, 9, (1,)), "action_mask": spaces.MultiBinary(3)}
)


class Corridor(gymnasium.Env):
    """Go left, stay or go right, from place 1. Place 4 ends the episode, and so does the seventh move."""

    observation_space, action_space = SHOWN, spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        self.place, self.moves = 1, 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.moves = self.place + int(action), self.moves + 1
        info = {"metrics": {"last": {"place": self.place}}, "is_success": self.place == 4}
        return self.observe(), self.place / 4 - 1, self.place == 4, self.moves == 7, info

    def observe(self):
        mask = np.array([self.place > 0, 1, 1], np.int8)
        return {"place": self.place, "moves": np.array([self.moves], np.float32), "action_mask": mask}


class TensorCorridor(rl.TensorEnv):
    observation_space, action_space = SHOWN, spaces.Discrete(3, start=-1)

    def __init__(self, device="cpu"):
        self.device = device

    def reset(self, noise):
        ones = torch.ones(noise.rows, dtype=torch.int64, device=noise.device)
        return {"place": ones, "moves": ones - 1}

    def step(self, state, action, noise):
        state["place"] += action
        place, moves = state["place"], state["moves"] + 1
        info = {"metrics": {"last": {"place": place}}, "is_success": place == 4, "truncated": moves == 7}
        return {"place": place, "moves": moves}, place / 4 - 1, place == 4, info

    def observe(self, state):
        place = state["place"]
        mask = torch.stack([place > 0, place >= 0, place >= 0], 1)
        return {"place": place, "moves": state["moves"][:, None].float(), "action_mask": mask}


class KeptCanvas(TensorCartPole):
    """It has no constructor of its own, and its `render` changes it."""

    __init__ = object.__init__
    observation_space, action_space = spaces.Box(-9, 9, (4,)), spaces.Discrete(2)

    def render(self, state):
        self.canvas = super().render(state)
        return self.canvas


class Drift(rl.TensorEnv):
    """A point that is pushed about, and should stay near 0."""

    observation_space, action_space, max_episode_steps = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (2,)), 11

    def __init__(self):
        with Path(os.devnull).open():  # as if for its map. It must still be compiled
            self.wind = 0.1 * torch.randn(2) + 0.1 * float(np.random.default_rng().random())

    def reset(self, noise):
        return noise.uniform(2, low=-1, high=1)

    def step(self, state, action, noise):
        state = state + 0.3 * action + self.wind + 0.2 * noise.normal(2)
        return state, -state.square().sum(1), state.abs().amax(1) > 1.5
