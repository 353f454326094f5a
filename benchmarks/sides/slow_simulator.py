"""Trains on the lane-change task at 20 ms a step, and records the steps a second with 1 and 8 workers."""

import json
import sys
from pathlib import Path

import steadyrl as rl

STEPS = 256
PHASES = {1: 4, 8: 16}  # by workers. One worker's time is a sum over all the envs, so it varies less


def rates(distribution, workers):
    """While collecting, and with the learning between the collections counted."""
    config = {
        "env": "steadyrl.tasks:LaneChange",
        "env_config": {"step_delay": 0.02, "delay_distribution": distribution},
        "num_envs": 8,
        "collect_steps": STEPS,
        "report_every": STEPS,
        "algorithm": {"name": "sac", "learning_starts": 0, "replay": {"prioritized": True}},
        "model": {"hidden": [128, 128]},
        "numerics": {"threads": 1},
    }
    with rl.Trainer(config, workers=workers, out=f"{distribution}-{workers}") as trainer:
        warm, *timed = [trainer.train()["time"] for _ in range(1 + PHASES[workers])]
    spent = sum(time["collecting_seconds"] for time in timed), timed[-1]["seconds"] - warm["seconds"]
    return [len(timed) * STEPS / seconds for seconds in spent]


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps([rates(sys.argv[1], workers) for workers in PHASES]))
