"""The processes that give each trial a new one, so that no trial can leave anything to the next.

A worker's `Supervisor` runs none of the user's code. It starts a template process, which loads the function and forks
for each trial. Where a fork would not be a whole and separate copy, the template runs one trial itself, and ends.
"""

import contextlib
import importlib
import logging
import marshal
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path
from typing import Any, NoReturn

from steadyrl.core.errors import RunError
from steadyrl.tune import session, sources
from steadyrl.tune.session import Message, seed_globals
from steadyrl.workers import forking, system
from steadyrl.workers.calls import Parts, unpack
from steadyrl.workers.server import ProcessContext, redirect_output

EXIT_SECONDS = 10.0  # for the threads and exit handlers that a trial leaves behind
_POLL_SECONDS = 0.05
_log = logging.getLogger("steadyrl")


@dataclass(frozen=True)
class PackedFunction:
    function: Parts
    """Packed as it was when the study began, with what the script had set in its modules."""
    sources: dict[Path, bytes]
    metric: str | None
    seed: int
    """Of the global generators while it loads, since a module may build a model as it is imported."""
    late_imports: list[tuple[str, str]]
    """If the first of a pair has been imported, so is the second, which every trial would otherwise import anew."""


class Supervisor:
    def __init__(self, packed: PackedFunction) -> None:
        self._packed = packed
        self._template: Any = None

    def ready(self) -> None:
        """Answers once the function has been loaded, which no trial's timeout should count."""
        if not self._template:
            self._pipe, theirs = connection.Pipe()
            with theirs:
                self._template = self._fork(theirs) if system.start_method() == "fork" else self._spawn(theirs)
            if error := self._expect("loaded", "error").error:
                raise RunError(f"The function could not be loaded:\n{error}")

    def tell(self, word: Any) -> tuple[bytes, bool]:
        """Gives a trial its packed assignment, or says whether it may go on.

        Returns the trial's next message, and whether `ready` must be called before another trial.
        """
        with contextlib.suppress(ConnectionError):  # it has died, as receiving will show
            self._pipe.send_bytes(marshal.dumps(word))
        message = self._expect("report", "return", "error")
        if message.kind != "report":
            self._await_exit()
        return message.encoded(), not self._template

    def _fork(self, pipe: Any) -> system.Fork:
        forking.prepare_to_fork()
        if not (pid := forking.fork()):
            try:
                self._pipe.close()
                _serve(pipe, self._packed)
            finally:
                os._exit(1)
        return system.Fork(pid)

    def _spawn(self, pipe: Any) -> subprocess.Popen[bytes]:
        ours, theirs = connection.Pipe()
        with ours, theirs:
            process = system.start_python("steadyrl.tune.supervisor:main", theirs, dict(os.environ))
            system.send_files(ours, process.pid, pipe, [1, 2])
            ours.send((ProcessContext.here({}), self._packed))
        return process

    def _expect(self, *kinds: str) -> Message:
        message = self._receive(math.inf)
        if not message or message.kind not in kinds:
            # This worker dies as the trial did, and so the driver reports the cause with the last output.
            forking.die_of(0 if message else self._template.wait())
        return message

    def _receive(self, seconds: float) -> Message | None:
        """None after `seconds` or a death, which the pipe may not show: a trial's own forks can keep it open."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(EOFError, OSError):
            while not system.readable([self._pipe], _POLL_SECONDS):
                if time.monotonic() > deadline or (self._template.poll() is not None and not self._pipe.poll()):
                    return None
            return Message(*marshal.loads(self._pipe.recv_bytes()))
        return None

    def _await_exit(self) -> None:
        """Its files are then written and all that it started is gone, before after_trial or the next trial looks."""
        began = time.monotonic()
        if self._receive(EXIT_SECONDS):
            return
        if time.monotonic() - began > EXIT_SECONDS:
            _log.warning(f"A trial's threads still ran {EXIT_SECONDS:g} s after its end, and were killed.")
            system.kill_tree(self._template.pid)
        self._template.wait()
        system.kill_group(self._template.pid)
        forking.kill_adopted()
        self._pipe.close()
        self._template = None


def main(handle: int) -> None:
    """Where the template begins if it is spawned."""
    system.become_worker()
    with system.open_pipe(handle) as supervisor:
        pipe, [stdout, stderr] = system.receive_files(supervisor, 2)
        surroundings, packed = supervisor.recv()
    redirect_output(stdout, stderr)
    surroundings.enter()
    session.serve(pipe, _load(pipe, packed), packed.metric)


def _serve(pipe: Any, packed: PackedFunction) -> NoReturn:
    """Where the template begins if it is forked."""
    system.adopt_orphans()
    before = forking.uncopied_resources()
    function = _load(pipe, packed)
    if forking.uncopied_resources() - before:
        session.serve(pipe, function, packed.metric)
    gone = Message("gone").encoded()
    forking.prepare_to_fork()
    while pid := forking.fork():
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            forking.die_of(status)
        forking.kill_adopted()
        pipe.send_bytes(gone)
    session.serve(pipe, function, packed.metric)


def _load(pipe: Any, packed: PackedFunction) -> Callable[[dict[str, Any]], Any]:
    try:
        sources.pin(packed.sources)
        seed_globals(packed.seed)
        function, set_by_script = unpack(packed.function)
        for name, values in set_by_script.items():
            sources.restore_values(importlib.import_module(name), values)
        for package, module in packed.late_imports:
            if package in sys.modules and system.start_method() == "fork":
                importlib.import_module(module)
    except BaseException as error:
        Message("error", error=session.describe(error)).send(pipe)
        os._exit(1)
    Message("loaded").send(pipe)
    return function
