"""Times a training process, and keeps the times of all that worked on one run."""

import contextlib
import datetime
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from steadyrl.core.errors import InputError
from steadyrl.core.settings import Settings
from steadyrl.core.signals import handled_by
from steadyrl.recipes.recipe import (
    FORMAT_VERSION,
)
from steadyrl.runs.files import strict_json
from steadyrl.runs.outputs import write_output

_CACHE = "STEADYRL_CACHE"
_STANDARD_ERROR = 2
_SHARED_FROM = 0.1  # of the cores' time, taken by others


class Timing(Settings):
    status: int
    seconds: float
    cpu_seconds: float
    shared_cores: bool
    empty_compile_cache: bool
    date: str


def time_process(command: Sequence[str]) -> tuple[Timing, bool]:
    """Times it from its start to its exit, and says whether a signal asked for a stop meanwhile.

    All that it prints goes to standard error. It compiles from nothing, unless STEADYRL_CACHE names a cache.
    """
    is_cold = not os.environ.get(_CACHE)
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | ({_CACHE: empty} if is_cold else {})
        busy, own, started = _busy_seconds(), _childrens_seconds(), time.monotonic()
        process = subprocess.Popen(command, env=environment, stdout=_STANDARD_ERROR)
        with _outlasting_signals(process) as received:
            status = process.wait()
        seconds, own = time.monotonic() - started, _childrens_seconds() - own
        others = sum(_busy_seconds()) - sum(busy) - own
    timing = Timing(
        status=status,
        seconds=seconds,
        cpu_seconds=own,
        shared_cores=others > _SHARED_FROM * seconds * len(busy),
        empty_compile_cache=is_cold,
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
    )
    return timing, bool(received)


@contextlib.contextmanager
def _outlasting_signals(process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """The process saves itself first. A terminal sends it Ctrl-C too, and a second signal would stop its saving."""
    received: list[int] = []

    def receive(number: int, frame: Any) -> None:
        received.append(number)
        if number != signal.SIGINT:
            process.send_signal(number)

    with handled_by(receive, (signal.SIGINT, signal.SIGTERM)):
        yield received


def _childrens_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _busy_seconds() -> list[float]:
    """Of each core that this process may use."""
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    kinds = ("user", "nice", "system", "steal")
    return [sum(getattr(core, kind, 0) for kind in kinds) for number, core in enumerate(cores) if number in allowed]


def read_timings(path: Path) -> list[Timing | None]:
    if not path.exists():
        return []
    try:
        return [timing and Timing(**timing) for timing in json.loads(path.read_bytes())["processes"]]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged. Use another --out.") from None


def write_timings(path: Path, timings: list[Timing | None]) -> None:
    processes = [timing and timing.model_dump() for timing in timings]
    write_output(path, strict_json({"format_version": FORMAT_VERSION, "processes": processes}))
