"""What a user sees of a whole run: the wait for a solved CartPole, memory over a million steps, a full replay."""

import json
import statistics
import sys
import time
from pathlib import Path

from processes import HERE, peers_python, run, scratch

SEEDS = range(10)
SOLVED = 475
TARGET = 0.7


def time_to_solve() -> None:
    print(f"\nsolve: seconds for the whole process to reach {SOLVED} on CartPole-v1, with a cold cache")
    ours = [Path(sys.executable).with_name("steadyrl"), "train", "CartPole-v1", f"stop.return_mean={SOLVED}"]
    theirs = [peers_python(), HERE / "sides" / "zoo_cartpole.py", SOLVED]
    # An untimed run each, so that both find their libraries as bytecode and in the system's file cache.
    _time([*ours, "--out", "run"], threads=None)
    _time([*theirs, 0], threads=1)
    our_times, their_times = [], []
    for seed in SEEDS:  # in turns, so that a drift in the machine's speed falls on both
        our_times.append(_time([*ours, f"seed={seed}", "--out", "run"], threads=None))
        their_times.append(_time([*theirs, seed], threads=1))
        print(f"seed {seed}: steadyrl {our_times[-1]:.1f}, Stable-Baselines3 {their_times[-1]:.1f}", flush=True)
    our_median, their_median = statistics.median(our_times), statistics.median(their_times)
    ratio = our_median / their_median
    verdict = "meets" if ratio <= TARGET else "MISSES"
    print(f"median: steadyrl {our_median:.1f}, Stable-Baselines3 {their_median:.1f}: {ratio:.2f} ({verdict} {TARGET})")


def _time(command: list[object], threads: int | None) -> float:
    """Infinite for a run that ends unsolved."""
    with scratch() as folder, scratch() as cache:
        began = time.perf_counter()
        run(command, folder, cache, threads)
        seconds = time.perf_counter() - began
        score = json.loads((folder / "run" / "summary.json").read_text())["return_mean"]
        return seconds if score >= SOLVED else float("inf")


def memory() -> None:
    with scratch() as folder, scratch() as cache:
        run([sys.executable, HERE / "sides" / "memory.py"], folder, cache)
        early, late = json.loads((folder / "result.json").read_text())
    print(f"\nmemory: {early:.0f} MB at 100,000 steps and {late:.0f} MB at a million ({late / early - 1:+.1%})")


def replay() -> None:
    with scratch() as folder, scratch() as cache:
        run([sys.executable, HERE / "sides" / "replay.py"], folder, cache, threads=1)
        gigabytes, small, large = json.loads((folder / "result.json").read_text())
    verdict = "meets" if gigabytes < 7.5 else "MISSES"
    print(f"\nreplay: a million Pong frames of 84×84 take {gigabytes:.2f} GB ({verdict} 7.5)")
    verdict = "meets" if large < 2 * small else "MISSES"
    print(f"a prioritized batch of 256: {small:.0f} µs from a million rows, {large:.0f} from ten million", end="")
    print(f": {large / small:.2f}× ({verdict} 2×)")
