"""Env steps until SAC evaluates at -200 on Pendulum, with and without stored episodes in its batches.

python benchmarks/mixed_replay.py expert_pendulum.npz [--seeds 11 12 13] [a.b=value ...]
"""

import argparse
import statistics
import warnings

from processes import scratch

import steadyrl as rl
from steadyrl.core.documents import parse_overrides

_SCORE = -200
_MEASURING = {"evaluation.every": 128, "evaluation.episodes": 20, "stop.evaluation.return_mean": _SCORE}


def steps_needed(overrides: dict) -> float:
    with scratch() as folder, warnings.catch_warnings(action="ignore"):
        summary = rl.Trainer(rl.Config("sac-pendulum", _MEASURING | overrides), out=folder / "run").run()
    return summary["steps"] if "evaluation" in summary["reason"] else float("inf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("overrides", nargs="*", help="for both sides")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    given = parser.parse_args()
    means = []
    for name, own in (("without data", {}), ("with data", {"data": given.data})):
        steps = [steps_needed(own | {"seed": seed} | parse_overrides(given.overrides)) for seed in given.seeds]
        means.append(statistics.fmean(steps))
        print(f"{name}: {', '.join(f'{it:,}' for it in steps)} steps; mean {means[-1]:,.0f}", flush=True)
    print(f"With data it takes {means[1] / means[0]:.0%} of the steps.")


if __name__ == "__main__":
    main()
