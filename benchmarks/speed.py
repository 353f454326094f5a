"""Steps a second, warm, with each side at its best thread and worker count."""

import json
import os
import sys
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import psutil
from processes import HERE, peers_python, run, scratch
from works import WORKS, Variant

CORES = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1024)
PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX", "rllib": "RLlib"}


@dataclass(frozen=True)
class Timing:
    threads: int
    workers: int
    rate: float
    first_chunk_seconds: float
    parameters: int


@dataclass(frozen=True)
class Limit:
    """For one step on one core. limits.py says how it is measured."""

    env_seconds: float
    operations: float
    peaks: dict[str, float]

    def rate(self, precision: str) -> float:
        return 1 / (self.env_seconds + self.operations / self.peaks[precision])

    def share(self, timing: Timing, variant: Variant) -> str:
        busy = timing.threads + timing.workers if variant.policy_lag else max(timing.threads, timing.workers)
        cores = min(busy, CORES)
        return (
            f"{timing.rate / (cores * self.rate(variant.precision)):.0%} of the limit of {cores} core{'s'[: cores - 1]}"
        )


def compare(name: str, seconds: float, peers_wanted: Container[str]) -> None:
    work = WORKS[name]
    with scratch() as folder:
        run([sys.executable, HERE / "limits.py", name, "limit.json"], folder, folder, 1)
        limit = Limit(**json.loads((folder / "limit.json").read_text()))
    products = f"{limit.operations / 1e6:,.2f} MFLOP at {limit.peaks['fp32'] / 1e9:.0f} GFLOP/s"
    print(f"\n{name}: a step is {limit.env_seconds * 1e6:,.1f} µs of env and {products},", end=" ")
    print(f"so one core's limit is {limit.rate('fp32'):,.0f} steps/s")
    print(f"{'':26}{'steps/s':>9}{'threads':>9}{'workers':>9}{'parameters':>12}{'start-up':>10}  ratios")
    peers = {}
    for peer in (peer for peer in work.peers if peer in peers_wanted):
        with scratch() as cache:
            peers[peer] = _row(PEERS[peer], name, _search(peer, name, seconds, cache))
        print()
    compiled = set()
    with scratch() as cache:
        for variant in work.variants:
            if variant.precision == "bf16" and not _has_bf16():
                print(f"steadyrl {variant.name}: not measured, since this CPU has no bf16")
                continue
            best = _row(f"steadyrl {variant.name}", name, _search("steadyrl", name, seconds, cache, variant))
            notes = [_ratio(best, timing, peer, variant) for peer, timing in peers.items()]
            notes.append(limit.share(best, variant))
            if variant.compile:
                notes.append("warm cache" if variant.precision in compiled else "cold cache")
                compiled.add(variant.precision)
            print("  " + "; ".join(notes), flush=True)


def _search(side: str, name: str, seconds: float, cache: Path, variant: Variant | None = None) -> list[Timing]:
    """Tries one thread and all, without workers; then workers, with the better of the two."""
    work = WORKS[name]

    def time(threads: int, workers: int) -> Timing:
        python, last = (sys.executable, [variant.name]) if variant else (peers_python(), [])
        with scratch() as folder:
            arguments = [side, name, threads, workers, seconds, "result.json", *last]
            run([python, HERE / "measure.py", *arguments], folder, cache, threads)
            return Timing(threads, workers, **json.loads((folder / "result.json").read_text()))

    thread_counts = [1] if variant and not work.gains_from_threads else sorted({1, CORES})
    timings = [time(threads, 0) for threads in thread_counts]
    if work.num_envs > 1:
        threads = max(timings, key=lambda timing: timing.rate).threads
        # With a lag the learner works while the workers do, and needs a core too.
        cores = max(CORES - 1, 1) if variant and variant.policy_lag else CORES
        timings.append(time(threads, max(count for count in range(1, cores + 1) if work.num_envs % count == 0)))
    return timings


def _row(label: str, name: str, timings: list[Timing]) -> Timing:
    best, first = max(timings, key=lambda timing: timing.rate), timings[0]
    start_up = max(first.first_chunk_seconds - WORKS[name].chunk_steps / first.rate, 0)
    cells = f"{best.rate:9,.0f}{best.threads:9}{best.workers:9}{best.parameters:12,}{start_up:8.1f} s"
    print(f"{label:26}{cells}", end="", flush=True)
    return best


def _ratio(ours: Timing, theirs: Timing, peer: str, variant: Variant) -> str:
    ratio = ours.rate / theirs.rate
    text = f"{ratio:.2f}× {PEERS[peer]}"
    if abs(ours.parameters / theirs.parameters - 1) > 0.01:
        return f"{text} (NOT THE SAME NETWORK)"
    if target := variant.targets.get(peer):
        return f"{text} ({'meets' if ratio >= target else 'MISSES'} {target:g}×)"
    return text


def _has_bf16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "bf16" in info.read_text()
