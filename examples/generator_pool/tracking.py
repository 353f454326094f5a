"""An env that reads its trajectories from a generator's URL, and the hooks that borrow and return that generator."""

import json
import os
import urllib.request

import gymnasium
import numpy as np

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy could not reach our loopback


def request(method: str, url: str, body: object = None):
    data = None if body is None else json.dumps(body).encode()
    with _opener.open(urllib.request.Request(url, data, method=method), timeout=60) as response:
        return json.load(response)


def borrow_generator(trial) -> None:
    """Asks for a generator that fits the trial's resolved parameters. What it writes here, the trial receives."""
    pool, env_config = os.environ.get("GENERATOR_POOL", "http://127.0.0.1:8642"), trial.config["env_config"]
    env_config["url"] = request("POST", f"{pool}/generators", {"wobble": env_config.pop("wobble")})["url"]


def return_generator(trial) -> None:
    request("DELETE", trial.config["env_config"]["url"])


class Tracking(gymnasium.Env):
    """Move down, stay or move up, so as to stay close to a moving target."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self, url: str) -> None:
        self.url = url

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.targets = request("GET", f"{self.url}?seed={self.np_random.integers(2**31)}")
        self.position, self.time = self.targets[0], 0
        return self._observation(), {}

    def step(self, action):
        self.position += 0.2 * action
        self.time += 1
        miss = abs(self.targets[self.time] - self.position)
        return self._observation(), -miss, False, self.time == len(self.targets) - 1, {}

    def _observation(self):
        return np.array([self.position, self.targets[self.time] - self.position], np.float32)
