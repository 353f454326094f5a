"""Whether a cloned policy keeps its score while PPO or SAC takes over: python benchmarks/fine_tuning.py ENV DATA

Each run is evaluated every 2,048 steps. `unprotected` turns off the gentle start that initial_weights has by default.
"""

import argparse
import json
import tempfile
from pathlib import Path

import steadyrl as rl

STEPS = {"ppo": 61_440, "sac": 36_864}
EVERY = 2048
UNPROTECTED = {
    "ppo": {"actor_lr": None},
    "sac": {"actor_lr": None, "alpha_lr": None, "initial_alpha": 1.0, "random_start": True, "cloning_coef": None},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env")
    parser.add_argument("data")
    parser.add_argument("--algorithms", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--starts", nargs="+", choices=("default", "unprotected"), default=["default", "unprotected"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--hidden", type=int, default=64, help="the width of both layers")
    parser.add_argument("--episodes", type=int, default=10)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        common = {"env": arguments.env, "seed": seed, "numerics": {"threads": 1}}
        evaluation = {"episodes": arguments.episodes}
        with tempfile.TemporaryDirectory() as folder:
            cloned, model = Path(folder, "bc"), {"hidden": [arguments.hidden] * 2}
            rl.Trainer(common | {"data": arguments.data, "model": model, "evaluation": evaluation}, out=cloned).run()
            print(f"seed {seed}, bc: {rl.evaluate(cloned)['return_mean']:,.0f}")
            for name in arguments.algorithms:
                for start in arguments.starts:
                    run = Path(folder, name + start)
                    config = {
                        "initial_weights": cloned,
                        "algorithm": {"name": name} | (UNPROTECTED[name] if start == "unprotected" else {}),
                        "stop": {"steps": STEPS[name]},
                        "report_every": EVERY,
                        "evaluation": evaluation | {"every": EVERY},
                    }
                    rl.Trainer(common | config, out=run).run()
                    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
                    scores = [row["evaluation"]["return_mean"] for row in rows if row["evaluation"]]
                    each = " ".join(f"{score:.0f}" for score in scores)
                    print(f"  {name}, {start}: lowest {min(scores):,.0f}, last {scores[-1]:,.0f} ({each})", flush=True)


if __name__ == "__main__":
    main()
