"""Tiny tasks whose values can be worked out by hand. States are one-hot."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def one_hot(index, size):
    return np.eye(size, dtype=np.float32)[index]


class Chain(gym.Env):
    """Pays `rewards` in turn, whatever the action. It then terminates; or, with `stay`, repeats the last for ever."""

    def __init__(self, rewards=(1,), stay=False, continuous=False):
        self.rewards, self.stay = list(rewards), stay
        self.observation_space = spaces.Box(0, 1, (len(self.rewards),), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return one_hot(0, len(self.rewards)), {}

    def step(self, action):
        reward, last = self.rewards[self.place], self.place == len(self.rewards) - 1
        self.place += not last
        return one_hot(self.place, len(self.rewards)), reward, last and not self.stay, False, {}


class OneStep(gym.Env):
    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1.0, 1.0])
        return np.float32([self.sign]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.float32([self.sign]), float(self.reward(action)), True, False, {}


class PaysWhatItShows(OneStep):
    def reward(self, action):
        return self.sign


class PaysTheAction(OneStep):
    def reward(self, action):
        return action


class NameTheBit(OneStep):
    def reward(self, action):
        return 1 if action == (self.sign > 0) else -1


class Peak(OneStep):
    """The reward is minus the squared distance from `peak`."""

    def __init__(self, low=(-1,), high=(3,), peak=(2,)):
        self.action_space, self.peak = spaces.Box(np.float32(low), np.float32(high)), np.array(peak)

    def reward(self, action):
        return -np.square(action - self.peak).sum()


class SometimesLegal(gym.Env):
    """A blank step, then actions that pay 1, 2 and 10. Only the mask shows whether the third is legal."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = None
        return one_hot(0, 2), {"action_mask": np.ones(3, np.int8)}

    def step(self, action):
        if self.mask is None:
            self.mask = np.int8([1, 1, self.np_random.integers(2)])
            return one_hot(1, 2), 0.0, False, False, {"action_mask": self.mask}
        assert self.mask[action], "an illegal action was taken"
        return one_hot(1, 2), [1.0, 2.0, 10.0][action], True, False, {"action_mask": self.mask}


class RememberTheBit(gym.Env):
    """Shows a bit, then nothing for two steps, then pays 1 for naming it. The observation is [bit, which step]."""

    observation_space = spaces.Box(-1, 1, (5,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.place = int(self.np_random.integers(2)), 0
        return self.seen(2 * self.bit - 1, 0), {}

    def step(self, action):
        self.place += 1
        over = self.place == 4
        return self.seen(0, min(self.place, 3)), float(over and action == self.bit), over, False, {}

    @staticmethod
    def seen(sign, place):
        return np.float32([sign, *one_hot(place, 4)])
