"""Keeps one side training on one work, in this process: echo 5 | python benchmarks/measure.py dqn-cartpole

After a warm-up, it trains for the seconds in each line of its input, and answers with a line of JSON.
"""

import argparse
import cProfile
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext

from works import WORKS, Work

MODULES = {"sb3": "baselines", "sbx": "baselines", "rltools": "rl_tools", "rejax": "pure_jax", "rllib": "rllib"}
Counts = tuple[int, int | None]  # of steps and updates


def warm_up(train_chunk: Callable[[], Counts], work: Work) -> Counts:
    while (counts := train_chunk())[0] <= work.algorithm.get("learning_starts", 0):
        pass
    for _ in range(work.warm_up_chunks - 1):
        counts = train_chunk()
    return counts


def timing(train_chunk: Callable[[], Counts], before: Counts, seconds: float) -> tuple[dict, Counts]:
    began, cpu_began = time.perf_counter(), time.process_time()
    after = train_chunk()
    while (elapsed := time.perf_counter() - began) < seconds:
        after = train_chunk()
    steps = after[0] - before[0]
    return {
        "rate": steps / elapsed,
        "cpu_microseconds_a_step": (time.process_time() - cpu_began) / steps * 1e6,  # without the workers'
        "updates_a_step": after[1] and (after[1] - before[1]) / steps,
    }, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("side", nargs="?", default="compiled", help="one of the work's variants, or a peer")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--profile", metavar="FILE", help="write cProfile's statistics there, without the warm-up")
    arguments = parser.parse_args()
    work, side = WORKS[arguments.work], arguments.side
    if side not in (sides := [*(variant.name for variant in work.variants), *work.peers]):
        parser.error(f"{arguments.work} has no side called {side}. Choose from {', '.join(sides)}.")
    if work.cores and sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-work.cores :])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the libraries print is no answer
    module, profile = importlib.import_module(f"sides.{MODULES.get(side, 'ours')}"), cProfile.Profile()
    with module.start(work, side, arguments.threads, arguments.workers) as (train_chunk, count_parameters):
        print(json.dumps({"parameters": count_parameters()}), file=answers)
        counts = None
        for line in sys.stdin:
            counts = counts or warm_up(train_chunk, work)
            with profile if arguments.profile else nullcontext():
                answer, counts = timing(train_chunk, counts, float(line))
            print(json.dumps(answer), file=answers)
    if arguments.profile:
        profile.dump_stats(arguments.profile)


if __name__ == "__main__":
    main()
