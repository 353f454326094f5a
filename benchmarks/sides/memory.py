"""Trains CartPole with the defaults, compiled from the start, and records the resident megabytes at two steps."""

import json
from pathlib import Path

import psutil

import steadyrl as rl

if __name__ == "__main__":
    megabytes = []
    config = {"env": "CartPole-v1", "stop": {"steps": 10**9}, "numerics": {"compile": True}}
    with rl.Trainer(config, out="run") as trainer:
        for steps in (100_000, 1_000_000):
            while trainer.train()["steps"] < steps:
                pass
            megabytes.append(psutil.Process().memory_info().rss / 1e6)
    Path("result.json").write_text(json.dumps(megabytes))
