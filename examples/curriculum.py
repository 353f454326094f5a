"""A lock that chance never opens, and a curriculum that does: `python examples/curriculum.py`."""

import tempfile

import gymnasium as gym
import numpy as np

import steadyrl as rl

DIGITS, KEYS = 12, 4
CODE = np.random.default_rng(0).integers(KEYS, size=DIGITS)


class Lock(gym.Env):
    """Pays 1 for the whole code, and ends at the first wrong key. Only the last `digits` of it are left to enter."""

    observation_space = gym.spaces.Discrete(DIGITS + 1)
    action_space = gym.spaces.Discrete(KEYS)

    def __init__(self, digits=DIGITS):
        self.digits = digits

    def reconfigure(self, digits):
        self.digits = digits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = DIGITS - self.digits
        return self.place, {}

    def step(self, action):
        right = action == CODE[self.place]
        self.place += int(right)
        opened = self.place == DIGITS
        return self.place, float(opened), opened or not right, False, {}


def score(digits, seed=0):
    """The share of episodes in which the whole lock is opened, after 40,000 steps of training."""
    config = {"env": Lock, "env_config": {"digits": digits}, "seed": seed, "stop": {"steps": 40_000}}
    with tempfile.TemporaryDirectory() as run:
        rl.Trainer(config, out=run).run()
        return rl.evaluate(run, {"env": Lock, "env_config.digits": DIGITS})["return_mean"]


CURRICULUM = {"schedule": [[3000 * stage, stage + 1] for stage in range(DIGITS)]}

if __name__ == "__main__":
    print("Without a curriculum:", score(DIGITS))
    print("With one digit more every 3,000 steps:", score(CURRICULUM))
