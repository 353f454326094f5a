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


def start_up() -> None:
    print("\nstart-up: seconds of recording and compiling, as the median of three")
    for work in ("ppo-cartpole", "ppo-halfcheetah", "ppo-pong"):
        pairs = []
        for _ in range(3):
            with scratch() as cache:
                pairs.append([_compile_seconds(work, cache), _compile_seconds(work, cache)])
        cold, warm = map(statistics.median, zip(*pairs))
        print(f"{work:20}{cold:5.2f} cold and {warm:.2f} warm", flush=True)


def _compile_seconds(work: str, cache: Path) -> float:
    with scratch() as folder:
        run([sys.executable, HERE / "start_up.py", work], folder, cache, threads=1)
        return json.loads((folder / "result.json").read_text())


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


def scaling() -> None:
    print("\nscaling: steps a second from 8 simulators that take 20 ms a step, with 1 worker and with 8")
    for distribution, target in {"fixed": 6, "exponential": 5}.items():
        with scratch() as folder, scratch() as cache:
            run([sys.executable, HERE / "sides" / "slow_simulator.py", distribution], folder, cache, threads=1)
            (one, one_in_all), (eight, eight_in_all) = json.loads((folder / "result.json").read_text())
        verdict = "meets" if eight >= target * one else "MISSES"
        print(f"{distribution} step times: {one:.1f} and {eight:.1f}: {eight / one:.2f}× ({verdict} {target}×)", end="")
        print(f"; with the learning counted, {eight_in_all / one_in_all:.2f}×", flush=True)


def own_model() -> None:
    with scratch() as folder, scratch() as cache:
        run([sys.executable, HERE / "sides" / "own_model.py"], folder, cache, threads=1)
        built_in, own = json.loads((folder / "result.json").read_text())
    verdict = "meets" if own >= 0.9 * built_in else "MISSES"
    print(f"\nown-model: {own:,.0f} steps a second against {built_in:,.0f}: {own / built_in:.2f}× ({verdict} 0.9×)")
