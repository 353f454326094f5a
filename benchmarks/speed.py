"""Steps a second, warm, with each side at its best thread and worker count."""

import json
import os
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from processes import HERE, peers_python, run, scratch
from works import WORKS, Variant

CORES = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1024)
PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX", "rllib": "RLlib"}
CONTENDING = 0.6  # of the best rate: a way that is slower than that is not timed again


@dataclass(frozen=True)
class Timing:
    threads: int
    workers: int
    rate: float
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


@dataclass
class Side:
    """A row of the table: a peer, or one of steadyrl's variants."""

    name: str
    work: str
    variant: Variant | None
    seconds: float
    cache: Path
    timings: dict[tuple[int, int], list[Timing]] = field(default_factory=dict)  # by threads and workers

    def search(self) -> None:
        """Tries one thread and all, without workers; then workers, with the better of the two."""
        work = WORKS[self.work]
        for threads in [1] if self.variant and not work.gains_from_threads else sorted({1, CORES}):
            self._time(threads, 0)
        if work.num_envs > 1:
            # With a lag the learner works while the workers do, and needs a core too.
            cores = max(CORES - 1, 1) if self.variant and self.variant.policy_lag else CORES
            self._time(self.best.threads, max(count for count in range(1, cores + 1) if work.num_envs % count == 0))

    def time_again(self) -> None:
        """Each way that might yet be the best."""
        least = CONTENDING * self.best.rate
        self.timings = {way: own for way, own in self.timings.items() if max(it.rate for it in own) >= least}
        for way in self.timings:
            self._time(*way)

    @property
    def best(self) -> Timing:
        """The median timing of the way whose median is best."""
        medians = (sorted(own, key=lambda it: it.rate)[(len(own) - 1) // 2] for own in self.timings.values())
        return max(medians, key=lambda timing: timing.rate)

    def cells(self) -> str:
        best, label = self.best, f"steadyrl {self.variant.name}" if self.variant else PEERS[self.name]
        rates = [timing.rate for timing in self.timings[best.threads, best.workers]]
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        return f"{label:26}{best.rate:9,.0f}{spread:>19}{best.threads:9}{best.workers:9}{best.parameters:12,}"

    def _time(self, threads: int, workers: int) -> None:
        python, last = (sys.executable, [self.variant.name]) if self.variant else (peers_python(), [])
        with scratch() as folder:
            arguments = [self.name, self.work, threads, workers, self.seconds, "result.json", *last]
            run([python, HERE / "measure.py", *arguments], folder, self.cache, threads)
            timing = Timing(threads, workers, **json.loads((folder / "result.json").read_text()))
        self.timings.setdefault((threads, workers), []).append(timing)


def compare(name: str, seconds: float, rounds: int, peers_wanted: Container[str]) -> None:
    work = WORKS[name]
    with scratch() as folder:
        run([sys.executable, HERE / "limits.py", name, "limit.json"], folder, folder, 1)
        limit = Limit(**json.loads((folder / "limit.json").read_text()))
    variants = [variant for variant in work.variants if variant.precision != "bf16" or _has_bf16()]
    print(f"\n{name}: a step is {limit.env_seconds * 1e6:,.1f} µs of env and {limit.operations / 1e6:,.2f} MFLOP.")
    for kind in dict.fromkeys(variant.precision for variant in variants):
        print(
            f"At {limit.peaks[kind] / 1e9:.0f} GFLOP/s in {kind}, one core's limit is {limit.rate(kind):,.0f} steps/s."
        )
    if len(variants) < len(work.variants):
        print("This CPU has no bf16, so that is not measured.")
    with scratch() as cache:
        peers = [Side(peer, name, None, seconds, cache) for peer in work.peers if peer in peers_wanted]
        ours = {variant.name: Side("steadyrl", name, variant, seconds, cache) for variant in variants}
        sides = [*peers, *ours.values()]
        for step in (Side.search, *[Side.time_again] * (rounds - 1)):
            for side in sides:
                step(side)
            sides.reverse()
    print(f"{'':26}{'steps/s':>9}{'range':>19}{'threads':>9}{'workers':>9}{'parameters':>12}  ratios")
    for peer in peers:
        print(peer.cells())
    for variant in variants:
        best = ours[variant.name].best
        notes = [_ratio(best, peer.best, peer.name, variant) for peer in peers]
        print(f"{ours[variant.name].cells()}  {'; '.join([*notes, limit.share(best, variant)])}", flush=True)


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
