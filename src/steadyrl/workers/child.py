"""The life of a worker process."""

import contextlib
import faulthandler
import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.core.references import SCRATCH
from steadyrl.workers import system
from steadyrl.workers.calls import Host, unpack
from steadyrl.workers.channel import Channel

FILES = 4  # memory for calls and for answers, standard output and standard error


@dataclass
class ProcessContext:
    """What a worker takes from the driver, as it is when the worker starts."""

    path: list[str]
    argv: list[str]
    folder: str
    environment: dict[str, str]

    @classmethod
    def here(cls, thread_limits: dict[str, str]) -> "ProcessContext":
        try:
            folder = str(Path.cwd())
        except FileNotFoundError:
            folder = "."
        return cls(list(map(str, sys.path)), list(sys.argv), folder, os.environ | thread_limits)

    def enter(self) -> None:
        sys.path[:], sys.argv[:] = self.path, self.argv
        environment = self.environment | {SCRATCH: os.environ[SCRATCH]}
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(self.folder)
        importlib.invalidate_caches()


def main(handle: int) -> None:
    with system.open_pipe(handle) as server:
        pipe, files = system.receive_files(server, FILES)
    serve(pipe, files)


def serve(pipe: Any, files: list[int]) -> None:
    system.become_worker()
    calls, answers, stdout, stderr = files
    _redirect_output(stdout, stderr)
    channel = Channel(pipe, outgoing=answers, incoming=calls)
    with contextlib.suppress(EOFError, ConnectionError):
        _, slot, parts = channel.receive()
        name, factory, context = unpack(parts)
        context.enter()
        channel.send(slot, [])
        host = Host(name, factory)
        while True:
            _, slot, parts = channel.receive()
            channel.send(slot, host.answer(parts))
    os._exit(0)


def _redirect_output(stdout: int, stderr: int) -> None:
    for number, file in ((1, stdout), (2, stderr)):
        os.dup2(file, number)
        os.close(file)
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    faulthandler.enable()
