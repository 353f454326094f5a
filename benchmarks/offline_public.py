"""The offline recipes on other people's data: python benchmarks/offline_public.py FOLDER

FOLDER holds stable-baselines/, a copy of Stable Baselines' gail/dataset, and rllib/, one of RLlib's tests/data.
"""

import argparse
import tempfile
from pathlib import Path

import steadyrl as rl

PENDULUM, PARQUET = "stable-baselines/expert_pendulum.npz", "rllib/pendulum/pendulum-v1_enormous"
UNIT_ACTIONS, NEAR_AN_EXPERT = {"data.action_bounds": [-1, 1]}, {"algorithm.alpha": 0.1}
SHORTER = {"stop.steps": 10_000, "algorithm.lr": [[0, 2e-3], [10_000, 0]], "algorithm.batch_size": 128}
CASES = [  # the recipe, the data, overrides, and the episodes of the score
    ("bc-cartpole", "stable-baselines/expert_cartpole.npz", {}, 20),
    ("bc-cartpole", "rllib/cartpole/large.json", {}, 20),
    ("iql-pendulum", PENDULUM, SHORTER, 100),
    ("iql-pendulum", PARQUET, SHORTER | UNIT_ACTIONS, 100),
    ("td3_bc-pendulum", PENDULUM, NEAR_AN_EXPERT, 100),
    ("td3_bc-pendulum", PARQUET, NEAR_AN_EXPERT | UNIT_ACTIONS, 100),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    arguments = parser.parse_args()
    for recipe, path, overrides, episodes in CASES:
        scores, data = [], {"path": str(arguments.folder.resolve() / path)}
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as run:
                rl.Trainer(rl.Config(recipe, {"data": data, "seed": seed} | overrides), out=run).run()
                scores.append(rl.evaluate(run, episodes=episodes)["return_mean"])
        print(f"{recipe} on {path}: {', '.join(f'{it:.0f}' for it in scores)}", flush=True)


if __name__ == "__main__":
    main()
