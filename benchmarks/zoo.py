"""RL Zoo's tuned files on steadyrl.

    python benchmarks/zoo.py share FOLDER    how many entries convert with nothing unsupported
    python benchmarks/zoo.py train FOLDER    trains five of them untouched, in about six minutes

FOLDER is `hyperparams` in the rl_zoo3 package, which `pip download --no-deps rl_zoo3` gives. It is only read.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import steadyrl as rl
from steadyrl.core.documents import Document
from steadyrl.zoo import from_zoo

STAND_INS = {"atari": "PongNoFrameskip-v4", "default": "Taxi-v4"}  # for the entries that name no env
# The mean and standard deviation of greedy returns in RL Zoo's benchmark.md, each from one run.
PUBLISHED = {
    ("ppo", "CartPole-v1"): (500.0, 0.0),
    ("dqn", "CartPole-v1"): (500.0, 0.0),
    ("td3", "Pendulum-v1"): (-151.9, 90.2),
    ("sac", "Pendulum-v1"): (-157.0, 88.7),
    ("ppo", "Acrobot-v1"): (-73.5, 18.2),
}
SEED, EPISODES = 11, 100


def share(folder: Path) -> None:
    counts: Counter[str] = Counter()
    for algorithm in ("ppo", "sac", "td3", "dqn"):
        entries, clean = Document.read(file := folder / f"{algorithm}.yml").data, 0
        for name in entries:
            conversion = from_zoo(file, STAND_INS.get(name, name))
            keys = [entry.key for entry in conversion.unsupported]
            counts.update({"entries": 1, "clean": not keys})
            clean += not keys
            if keys:
                print(f"  {conversion.name}: {', '.join(keys)}")
        print(f"{algorithm}: {clean} of {len(entries)}")
    print(f"all: {counts['clean']} of {counts['entries']} ({counts['clean'] / counts['entries']:.0%})")


def train(folder: Path) -> None:
    for (algorithm, env), (mean, std) in PUBLISHED.items():
        config, began = from_zoo(folder / f"{algorithm}.yml", env).config, time.process_time()
        with tempfile.TemporaryDirectory() as out:
            with rl.Trainer(config | {"seed": SEED, "numerics": {"threads": 1}}, out=f"{out}/run") as trainer:
                trainer.run()
            score = rl.evaluate(f"{out}/run", episodes=EPISODES)
        ours = f"{score['return_mean']:.1f} ± {score['return_std']:.1f}"
        print(
            f"{algorithm} {env}: {ours}; published {mean} ± {std}; {time.process_time() - began:.0f} CPU s", flush=True
        )


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("share", "train"):
        sys.exit(__doc__)
    {"share": share, "train": train}[sys.argv[1]](Path(sys.argv[2]))
