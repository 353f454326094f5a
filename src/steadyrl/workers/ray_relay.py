"""The Ray actors: one on each node that relays the calls of all its workers, and one that holds each one's resources.

Ray's cost for a call is several times that of a pipe, so the driver pays it for each node and not for each worker.
The workers are ordinary processes: a crash, a hang and a simulator's children are handled exactly as on one machine.
"""

import asyncio
import itertools
import os
import threading
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from multiprocessing import connection
from typing import Any

import numpy as np
import ray

from steadyrl.workers import system
from steadyrl.workers.base import Resources, WorkerDied
from steadyrl.workers.calls import Parts
from steadyrl.workers.process import ProcessPool, ProcessWorker
from steadyrl.workers.server import ProcessContext

Blob = tuple[np.ndarray, list[int]]  # a packed value's parts, joined, and their sizes. Ray reads an array in place


def joined(parts: Parts) -> Blob:
    return np.frombuffer(b"".join(parts), np.uint8), [len(part) for part in parts]


def split(blob: Blob) -> Parts:
    view, ends = blob[0].data, itertools.accumulate(blob[1], initial=0)
    return [view[start:end] for start, end in itertools.pairwise(ends)]


class Reservation:
    def place(self, resources: Resources) -> tuple[str, ProcessContext]:
        """Its node, and the path, folder and environment that Ray has given it there."""
        return ray.get_runtime_context().get_node_id(), ProcessContext.here(resources.thread_limits())


class _Reply:
    """One blob with all the answers to a call, and for each worker either which of its parts or how it died."""

    def __init__(self, future: Future[Any], workers: int) -> None:
        self._future, self._workers = future, workers
        self._bytes = bytearray()
        self._sizes: list[int] = []
        self._answers: dict[int, range | WorkerDied] = {}

    def add(self, number: int, worker: ProcessWorker) -> None:
        try:
            parts = worker.answer()
        except WorkerDied as death:
            self._answers[number] = death
        else:
            self._answers[number] = range(len(self._sizes), len(self._sizes) + len(parts))
            for part in parts:
                self._bytes += part
                self._sizes.append(len(part))
            worker.give_back()
        if len(self._answers) == self._workers:
            self._future.set_result(((np.frombuffer(self._bytes, np.uint8), self._sizes), self._answers))


class Relay:
    """It passes bytes on, and unpickles nothing of the user's. One thread does all that touches a worker."""

    def __init__(self, preload: Sequence[str], resources: Resources) -> None:
        self._pool = ProcessPool(preload, resources, detached=True)
        self._workers: dict[int, ProcessWorker] = {}
        self._owed: dict[int, deque[_Reply]] = {}  # only of the workers that owe any
        self._orders: dict[int, tuple[str, tuple[Any, ...], Future[Any]]] = {}
        self._bell, self._ringer = connection.Pipe(duplex=False)
        threading.Thread(target=self._serve, daemon=True).start()

    async def run(self, turn: int, method: str, *args: Any) -> Any:
        """Calls are carried out by `turn`, since Ray keeps no order among those of an async actor."""
        self._orders[turn] = method, args, (future := Future[Any]())
        self._ringer.send_bytes(b"")
        return await asyncio.wrap_future(future)

    def _serve(self) -> None:
        turn = 0
        try:
            while True:
                by_pipe = {self._workers[number].channel.pipe: number for number in self._owed}
                for pipe in system.readable([*by_pipe, self._bell], None):
                    if pipe is self._bell:
                        pipe.recv_bytes()
                    else:
                        self._workers[by_pipe[pipe]].receive()
                        self._pass_on(by_pipe[pipe])
                while order := self._orders.pop(turn, None):
                    method, args, future = order
                    getattr(self, f"_{method}")(future, *args)
                    turn += 1
        finally:  # so that the driver sees lost workers, and does not wait for ever
            traceback.print_exc()
            os._exit(1)

    def _start(self, future: Future[Any], number: int, name: str, factory: Blob, context: ProcessContext) -> None:
        self._workers[number] = self._pool.start_packed(name, split(factory), context)
        future.set_result(None)

    def _pid(self, future: Future[Any], number: int) -> None:
        try:
            future.set_result((joined([]), {number: self._workers[number].pid}))
        except WorkerDied as death:
            future.set_result((joined([]), {number: death}))
        self._pass_on(number)

    def _call(self, future: Future[Any], numbers: list[int], call: Blob) -> None:
        self._pool.broadcast_packed([self._workers[number] for number in numbers], split(call))
        reply = _Reply(future, len(numbers))
        for number in numbers:
            self._owed.setdefault(number, deque()).append(reply)
            self._pass_on(number)

    def _kill(self, future: Future[Any], number: int) -> None:
        self._workers[number].kill()
        self._pass_on(number)
        del self._workers[number]
        future.set_result(None)

    def _pass_on(self, number: int) -> None:
        worker = self._workers[number]
        while number in self._owed and worker.is_ready():
            self._owed[number].popleft().add(number, worker)
            if not self._owed[number]:
                del self._owed[number]
