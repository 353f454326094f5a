"""The process that starts workers, reports how they end, and kills them all when the driver is gone.

It runs none of the user's code, so it can act when a worker is stuck. Where it forks, it has imported the heavy
modules first, and workers share their memory.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path
from typing import Any

import psutil

from steadyrl.core.references import SCRATCH
from steadyrl.workers import system
from steadyrl.workers.calls import Host, copied, unpack
from steadyrl.workers.channel import Channel, notify

_POLL_SECONDS = 0.25
FILES = 5  # memory for calls, for answers and for the pool's broadcasts; standard output and standard error


@dataclass
class _Child:
    process: system.Fork | subprocess.Popen[bytes]
    pipe: Any


def main(handle: int) -> None:
    system.ignore_job_signals()
    control = system.open_pipe(handle)
    try:
        driver_pid, method, preload, detached = control.recv()
        driver = psutil.Process(driver_pid)
    except (EOFError, OSError, psutil.Error):
        return  # the driver is gone already
    if detached:
        system.detach()
    system.adopt_orphans()
    for module in preload:
        with contextlib.suppress(Exception):  # a worker that needs it will fail with the same error, and report it
            importlib.import_module(module)
    gc.freeze()  # or each worker's collector would touch, and so copy, every page
    # A worker's own server, as a trial has, is killed with it. So its folder lies within that of the outer one.
    scratch = Path(os.environ.get(SCRATCH) or tempfile.gettempdir(), f"steadyrl-code-{os.urandom(16).hex()}")
    os.environ[SCRATCH], tempfile.tempdir = str(scratch), None  # a worker looks TMPDIR up for itself
    forked = _Server(control, driver, method).serve()
    if forked:
        _work(*forked)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


class _Server:
    def __init__(self, control: Any, driver: psutil.Process, method: str) -> None:
        self._control, self._method = control, method
        self._driver = driver
        self._children: dict[int, _Child] = {}
        self._guarded: list[psutil.Process] = []

    def serve(self) -> tuple[Any, list[int]] | None:
        """Returns in each forked worker, with its pipe and files; and in the server when all is over."""
        with system.child_exits() as exits, contextlib.suppress(EOFError, OSError, ValueError):
            # The pipe alone is not enough: a fork of the driver can keep it open.
            while self._driver_lives():
                ready = connection.wait([self._control, exits], _POLL_SECONDS)
                if exits in ready:
                    exits.recv(4096)
                self._reap()
                if self._control in ready:
                    request, number = self._control.recv()
                    if request == "start" and (forked := self._start(number)):
                        return forked
                    if request == "kill" and number in self._children:
                        system.kill_tree(self._children[number].process.pid)
                    if request == "guard":
                        with contextlib.suppress(psutil.Error):
                            self._guarded.append(psutil.Process(number))
        for process in self._guarded:
            with contextlib.suppress(psutil.Error):
                process.kill()  # psutil checks that the id has not been reused
        for worker in self._children.values():
            system.kill_tree(worker.process.pid)
            system.kill_group(worker.process.pid)
        system.kill_children()
        return None

    def _driver_lives(self) -> bool:
        try:
            return self._driver.is_running() and self._driver.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def _start(self, number: int) -> tuple[Any, list[int]] | None:
        pipe, files = system.receive_files(self._control, FILES)
        process: system.Fork | subprocess.Popen[bytes]
        if self._method == "fork":
            process = system.Fork(os.fork())
            if not process.pid:
                for other in (self._control, *(worker.pipe for worker in self._children.values())):
                    other.close()
                if "numpy.random" in sys.modules:
                    sys.modules["numpy.random"].seed()  # as fresh as in a spawned worker
                return pipe, files
        else:
            ours, theirs = connection.Pipe()
            with ours, theirs:
                process = system.start_python("steadyrl.workers.server:spawned", theirs, dict(os.environ))
                system.send_files(ours, process.pid, pipe, files)
        for file in files:
            os.close(file)
        self._children[number] = _Child(process, pipe)
        notify(pipe, "started", process.pid)
        return None

    def _reap(self) -> None:
        for number, worker in list(self._children.items()):
            if (status := worker.process.poll()) is not None:
                del self._children[number]
                system.kill_group(worker.process.pid)
                system.kill_children({other.process.pid for other in self._children.values()})  # its orphans
                notify(worker.pipe, "exited", status)
                worker.pipe.close()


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


def spawned(handle: int) -> None:
    with system.open_pipe(handle) as server:
        pipe, files = system.receive_files(server, FILES)
    _work(pipe, files)


def _work(pipe: Any, files: list[int]) -> None:
    """The life of a worker process."""
    system.become_worker()
    calls, answers, broadcasts, stdout, stderr = files
    redirect_output(stdout, stderr)
    channel = Channel(pipe, outgoing=answers, incoming=calls, broadcasts=broadcasts)
    with contextlib.suppress(EOFError, ConnectionError):
        _, slot, parts = channel.receive()
        name, factory, context = unpack(copied(parts))
        context.enter()
        channel.send(slot, [])
        host = Host(name, factory)
        while True:
            _, slot, parts = channel.receive()
            channel.send(slot, host.answer(copied(parts)))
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
