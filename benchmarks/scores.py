"""Trains on fixed seeds and scores the last weights, greedily, over 100 episodes: scores.py [NAME ...]."""

import statistics
import sys
import tempfile
from pathlib import Path

import steadyrl as rl

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = (0, 1, 2)

# name: (config or env, algorithm if not the config's, steps, the score aimed at)
RUNS = {
    "ppo-cartpole": ("CartPole-v1", None, 60_000, 475),
    "ppo-acrobot": ("Acrobot-v1", None, 300_000, -100),
    "ppo-pendulum": ("Pendulum-v1", None, 200_000, -200),
    "ppo-halfcheetah": (EXAMPLES / "ppo-halfcheetah.yaml", None, 1_000_000, 4000),
    "td3-pendulum": (EXAMPLES / "td3-pendulum.yaml", None, 20_000, -200),
    "sac-pendulum": ("Pendulum-v1", "sac", 20_000, -200),
    "sac-cartpole": ("CartPole-v1", "sac", 100_000, 475),
    "dqn-cartpole": ("CartPole-v1", "dqn", 100_000, 475),
    "dqn-acrobot": ("Acrobot-v1", "dqn", 100_000, -100),
    "rainbow-cartpole": ("CartPole-v1", "rainbow", 100_000, 475),
    "apex-cartpole": ("CartPole-v1", "apex", 100_000, 475),
}


def score(source: str | Path, algorithm: str | None, steps: int, seed: int) -> float:
    settings = {"seed": seed, "numerics.threads": 1} | ({"algorithm.name": algorithm} if algorithm else {})
    with tempfile.TemporaryDirectory() as run:
        with rl.Trainer(rl.Config(source, settings), out=run) as trainer:
            phase = trainer.config.collect_steps
        rl.Trainer.resume(run, {"stop.steps": steps - steps % phase}).run()  # whole phases, within the budget
        return rl.evaluate(run, episodes=100)["return_mean"]


if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        *run, target = RUNS[name]
        scores = [score(*run, seed) for seed in SEEDS]
        verdict = "meets" if statistics.mean(scores) >= target else "MISSES"
        each = ", ".join(f"{it:.1f}" for it in scores)
        print(f"{name}: {each}; mean {statistics.mean(scores):.1f} ({verdict} {target})", flush=True)
