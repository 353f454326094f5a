"""Steps a second, warm, with each side at its best thread and worker count."""

import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import machine
import psutil
from processes import HERE, Failed, environment_for, jax_environment, peers_python, run, scratch
from results import Comparison, Timed
from works import PEERS, WORKS, Variant

CONTENDING = 0.8  # of the best trial: a way that is slower than that takes no part in the rounds
PATIENCE = 300  # seconds for one answer, after which a side counts as failed
WITHOUT_WORKERS = ("rltools", "rejax")


class Way:
    """A side's process, with so many threads and workers. Outside its turns it is stopped, and so takes no CPU."""

    def __init__(self, work: str, side: str, threads: int, workers: int, cache: Path) -> None:
        self.threads, self.workers, self.trial = threads, workers, 0.0
        self.timings: list[dict] = []
        folder = Path(tempfile.mkdtemp(dir=cache))
        self._log = folder / "output.log"
        python, extra = (peers_python(), jax_environment()) if side in PEERS else (sys.executable, {})
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                [python, HERE / "measure.py", work, side, f"--threads={threads}", f"--workers={workers}"],
                cwd=folder,
                env=environment_for(folder, cache, threads) | extra,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                process_group=0,  # if this process is killed, the system then ends the stopped ones
            )

    def wait(self) -> None:
        self.parameters = self._answer()["parameters"]

    def time(self, seconds: float) -> dict:
        self._signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{seconds}\n".encode())
        return self._answer()

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _answer(self) -> dict:
        answered, _, _ = select.select([self._process.stdout], [], [], PATIENCE)
        if not answered or not (line := self._process.stdout.readline()):
            raise Failed(self._log)
        self._signal(signal.SIGSTOP)
        return json.loads(line)

    def _signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [*self._process.children(recursive=True), self._process]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)


@dataclass
class Side:
    """A peer, or one of steadyrl's variants. One that has failed has no ways."""

    name: str
    variant: Variant | None = None
    ways: list[Way] = field(default_factory=list)

    @property
    def best(self) -> Way:
        return max(self.ways, key=lambda way: statistics.median([it["rate"] for it in way.timings] or [way.trial]))

    def timed(self) -> Timed | None:
        if not self.ways:
            return None
        way = self.best
        rates, updates = ([timing[key] for timing in way.timings] for key in ("rate", "updates_a_step"))
        return Timed(rates, way.threads, way.workers, way.parameters, updates[-1])


def cores_for(name: str) -> int:
    return min(WORKS[name].cores or machine.CORES, machine.CORES)


def compare(
    name: str,
    variants: Iterable[Variant],
    peers: Iterable[str],
    seconds: float,
    rounds: int,
    earlier: Sequence[Comparison],
) -> Comparison:
    """Earlier comparisons of this work give its limit, and spare their variants the trials."""
    known = {variant: [(it.threads, it.workers)] for one in earlier for variant, it in one.ours.items() if it}
    ours, theirs = [Side(variant.name, variant) for variant in variants], [Side(peer) for peer in peers]
    sides, cores = [*theirs, *ours], cores_for(name)

    def each(action: Callable[[Way], object], which: Sequence[Side]) -> None:
        """A side that fails drops out, and the others go on."""
        for side in which:
            try:
                for way in side.ways:
                    action(way)
            except Failed as failure:
                print(f"{name}: {side.name} failed:\n{failure}", file=sys.stderr)
                keep(side, [])

    def keep(side: Side, ways: list[Way]) -> None:
        for way in set(side.ways) - set(ways):
            way.close()
        side.ways = ways

    def try_out(options: Callable[[Side], list[tuple[int, int]]]) -> None:
        """The new ways import their libraries all at once, and then each has the machine for a short trial."""
        for side in sides:
            side.ways += [stack.enter_context(closing(Way(name, side.name, *it, cache))) for it in options(side)]
        each(lambda way: way.trial or way.wait(), sides)
        each(lambda way: way.trial or setattr(way, "trial", way.time(seconds / 2)["rate"]), sides)
        for side in sides:
            keep(side, [way for way in side.ways if way.trial >= CONTENDING * side.best.trial])

    with scratch() as cache, ExitStack() as stack:
        limit = earlier[-1].limit if earlier else _limit(name, cache)
        try_out(lambda side: known.get(side.name) or [(threads, 0) for threads in sorted({1, cores})])
        try_out(lambda side: [] if side.name in known else _with_workers(name, side))
        for _ in range(rounds):
            each(lambda way: way.timings.append(way.time(seconds)), sides)
            sides.reverse()
    found = [{side.name: side.timed() for side in group} for group in (ours, theirs)]
    return Comparison(name, machine.described(), cores, limit, *found)


def _limit(name: str, cache: Path) -> dict:
    run([sys.executable, HERE / "limits.py", name, "limit.json"], cache, cache, 1)
    return json.loads((cache / "limit.json").read_text())


def _with_workers(name: str, side: Side) -> list[tuple[int, int]]:
    work, cores = WORKS[name], cores_for(name)
    if not side.ways or side.name in WITHOUT_WORKERS or cores == 1:
        return []
    if work.collect_steps == work.num_envs:  # a message costs more than one step of these envs
        return []
    if side.variant and side.variant.policy_lag:  # the learner works while the workers do, and needs a core too
        return [(1, _dividing(work.num_envs, cores - 1))]
    return [(side.best.threads, _dividing(work.num_envs, cores))]


def _dividing(envs: int, most: int) -> int:
    return max(count for count in range(1, most + 1) if envs % count == 0)
