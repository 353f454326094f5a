"""Steps a second of PPO on CartPole with the built-in model, and with a user's module of the same shape, in turns."""

import json
import statistics
import time
from pathlib import Path

from torch import nn

import steadyrl as rl

ROUNDS = 40


class Own(nn.Module):
    def __init__(self, input_size, action_size):
        super().__init__()
        self.policy, self.value = (
            nn.Sequential(nn.Linear(input_size, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, size))
            for size in (action_size, 1)
        )

    def forward(self, obs):
        return self.policy(obs), self.value(obs)


def trainer(name, model):
    algorithm = {"minibatch_size": 256, "target_kl": None}
    config = {"env": "CartPole-v1", "collect_steps": 2048, "stop": {"steps": 10**9}, "algorithm": algorithm}
    return rl.Trainer(config | {"model": model}, out=name)


def rate(one):
    began = time.perf_counter()
    one.train()
    return 2048 / (time.perf_counter() - began)


with trainer("built-in", {}) as built_in, trainer("own", {"custom": Own}) as own:
    rates = [(rate(built_in), rate(own)) for _ in range(ROUNDS)]
Path("result.json").write_text(json.dumps([statistics.median(side) for side in zip(*rates)]))
