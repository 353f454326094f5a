"""The life of a worker process."""

import contextlib
import faulthandler
import importlib
import os
import sys
from typing import Any

from steadyrl.workers import system
from steadyrl.workers.calls import Host, unpack
from steadyrl.workers.channel import Channel

FILES = 4  # memory for calls and for answers, standard output and standard error


def main(handle: int) -> None:
    with system.open_pipe(handle) as server:
        pipe, files = system.receive_files(server, FILES)
    serve(pipe, files)


def serve(pipe: Any, files: list[int]) -> None:
    system.become_worker()
    calls, answers, stdout, stderr = files
    redirect_output(stdout, stderr)
    channel = Channel(pipe, outgoing=answers, incoming=calls)
    with contextlib.suppress(EOFError, ConnectionError):
        _, slot, parts = channel.receive()
        name, factory, *surroundings = unpack(parts)
        _imitate_driver(*surroundings)
        channel.send(slot, [])
        host = Host(name, factory)
        while True:
            _, slot, parts = channel.receive()
            channel.send(slot, host.answer(parts))
    os._exit(0)


def redirect_output(stdout: int, stderr: int) -> None:
    for number, file in ((1, stdout), (2, stderr)):
        os.dup2(file, number)
        os.close(file)
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    faulthandler.enable()


def _imitate_driver(path: list[str], argv: list[str], folder: str | None, environment: dict[str, str]) -> None:
    sys.path[:], sys.argv[:] = path, argv
    os.environ.clear()
    os.environ.update(environment)
    if folder:
        os.chdir(folder)
    importlib.invalidate_caches()
