"""Envs that fail on purpose. They keep their records in `folder`, since a fault may take its process with it.

This file imports little, since every new worker must load it.
"""

import ctypes
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


def fail(kind):
    if kind == "hang":
        ctypes.PyDLL(None).sleep(600)  # holding the GIL
    elif kind == "exit":
        os._exit(3)
    elif kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "segfault":
        ctypes.string_at(0)
    raise ConnectionError("the simulator went away")


def record(folder, name, line=""):
    """Returns how many lines that file has now."""
    with Path(folder, name).open("a") as file:
        file.write(f"{line}\n")
    return len(recorded(folder, name))


def recorded(folder, name):
    return Path(folder, name).read_text().splitlines() if Path(folder, name).exists() else []


class Dice:
    """Fails at random, from a seed that differs each time that the env is made."""

    def __init__(self, folder, env_index, rate, kinds, seed):
        self.folder, self.rate, self.kinds = folder, rate, kinds
        self.random = random.Random(f"{seed} {env_index} {record(folder, f'made-{env_index}')}")
        record(folder, "pids", os.getpid())
        self.throw()

    def throw(self):
        if self.random.random() < self.rate:
            record(self.folder, "faults", kind := self.random.choice(self.kinds))
            fail(kind)


def flaky(make, folder, env_index, rate=0.0, kinds=("raise",), seed=0):
    """Any kind of env, failing in its constructor, its resets and its steps."""
    dice, env = Dice(folder, env_index, rate, kinds, seed), make()

    def risky(call):
        return lambda *arguments, **keywords: (call(*arguments, **keywords), dice.throw())[0]

    env.reset, env.step = risky(env.reset), risky(env.step)
    return env


class Drift(gym.Env):
    """Drifts by its actions and by noise, which is NumPy's global one or else does not repeat."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length, repeats=True):
        self.length, self.noise = length, np.random.randn if repeats else random.SystemRandom().random

    def reset(self, *, seed=None, options=None):
        self.time, self.place = 0, self.noise()
        return np.array([self.place, 0]), {}

    def step(self, action):
        self.time += 1
        self.place += action.item() + self.noise()
        return np.array([self.place, self.time]), -abs(self.place), self.time == self.length, False, {}


def flaky_drift(folder, env_index, rate=0.0, kinds=("raise",), seed=0):
    def with_a_server():
        env = Drift(9)
        env.server = subprocess.Popen(["sleep", "600"], start_new_session=True)
        record(folder, "servers", env.server.pid)
        return env

    return flaky(with_a_server, folder, env_index, rate, kinds, seed)


class FailsAt(Drift):
    """Env `env` fails `times` times in the episode that is its `episode`th, at `step`; step 0 is the reset."""

    def __init__(self, folder, env_index, env=1, episode=1, step=5, times=1, kind="raise", repeats=True, delay=0):
        super().__init__(12, repeats)
        self.folder, self.number, self.fails, self.delay = folder, env_index, env in (env_index, None), delay
        self.place_of_fault, self.times, self.kind = (episode, step), times, kind
        record(folder, "made", env_index)

    def reset(self, *, seed=None, options=None):
        if str(seed) not in recorded(self.folder, seeds := f"seeds-{self.number}"):
            record(self.folder, seeds, seed)
        self.episode = recorded(self.folder, seeds).index(str(seed))
        self.maybe_fail(0)
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(self.delay)
        self.maybe_fail(self.time + 1)
        return super().step(action)

    def maybe_fail(self, step):
        episode, at = self.place_of_fault
        is_here = self.episode == episode if episode >= 0 else self.episode >= -episode  # from then on
        if self.fails and is_here and step == at and record(self.folder, "faults") <= self.times:
            print("the last words", flush=True)
            fail(self.kind)
