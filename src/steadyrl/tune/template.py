"""The process that loads the function, and forks a copy of itself for each trial. It never calls the function.

Where a fork would not be a whole and separate copy, it runs one trial itself instead, and ends.
"""

import faulthandler
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from steadyrl.tune import session, sources
from steadyrl.tune.generators import seed_globals
from steadyrl.tune.session import Message
from steadyrl.workers import forking, system
from steadyrl.workers.calls import Parts, unpack


@dataclass(frozen=True)
class Trainable:
    function: Parts
    """Packed as it was when the study began, with what the script had set in its modules."""
    sources: dict[Path, bytes]
    metric: str | None
    seed: int
    """Of the global generators while it loads, since a module may build a model as it is imported."""
    late_imports: list[tuple[str, str]]
    """If the first of a pair has been imported, so is the second, which every trial would otherwise import anew."""


def main(handle: int) -> None:
    """Where this process begins if it is spawned."""
    system.become_worker()
    with system.open_pipe(handle) as supervisor:
        pipe, [stdout] = system.receive_files(supervisor, 1)
        surroundings, trainable = supervisor.recv()
    os.dup2(stdout, 1)
    sys.stdout = open(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable()
    surroundings.enter()
    session.serve(pipe, _load(pipe, trainable), trainable.metric)


def serve(pipe: Any, trainable: Trainable) -> NoReturn:
    """Where this process begins if it is forked."""
    system.adopt_orphans()
    before = forking.uncopied_resources()
    function = _load(pipe, trainable)
    if forking.uncopied_resources() - before:
        session.serve(pipe, function, trainable.metric)
    gone = Message("gone").encoded()
    forking.prepare_to_fork()
    while pid := forking.fork():
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            forking.die_of(status)
        forking.kill_adopted()
        pipe.send_bytes(gone)
    session.serve(pipe, function, trainable.metric)


def _load(pipe: Any, trainable: Trainable) -> Callable[[dict[str, Any]], Any]:
    try:
        sources.pin(trainable.sources)
        seed_globals(trainable.seed)
        function, set_by_script = unpack(trainable.function)
        for name, values in set_by_script.items():
            sources.restore_values(importlib.import_module(name), values)
        for package, module in trainable.late_imports if system.start_method() == "fork" else ():
            if package in sys.modules:
                importlib.import_module(module)
    except BaseException as error:
        Message("error", error=session.describe(error)).send(pipe)
        os._exit(1)
    Message("loaded").send(pipe)
    return function
