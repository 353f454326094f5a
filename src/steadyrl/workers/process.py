"""Workers in processes of this machine, as the driver sees them."""

import atexit
import contextlib
import heapq
import itertools
import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any, cast

from steadyrl.workers import system
from steadyrl.workers.base import Pool, Resources, Worker, WorkerDied, WorkerTimeout
from steadyrl.workers.calls import Parts, copied, open_answer, pack
from steadyrl.workers.channel import SLOTS, Broadcast, Channel, Memory
from steadyrl.workers.output import Output
from steadyrl.workers.server import ProcessContext

_KILL_SECONDS = 30.0  # a server that is still importing cannot kill yet


class ServerLink:
    """The driver's end of a server, which is kept for the driver's life so that later pools start at once."""

    def __init__(self, preload: Sequence[str], thread_limits: dict[str, str], detached: bool = False) -> None:
        """A detached server outlives the killing of this process's children, which Ray does when it ends an actor."""
        method = system.start_method()
        system.allow_many_files()
        self._control, theirs = connection.Pipe()
        with theirs:
            self.process = system.start_python("steadyrl.workers.server:main", theirs, os.environ | thread_limits)
        self._control.send((os.getpid(), method, list(preload) if method == "fork" else [], detached))
        self._driver = os.getpid()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def start(self, pipe: Any, files: Sequence[int]) -> int:
        with self._lock, contextlib.suppress(OSError):  # a dead server shows as a dead worker
            number = next(self._numbers)
            self._control.send(("start", number))
            system.send_files(self._control, self.process.pid, pipe, files)
        return number

    def kill(self, number: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._control.send(("kill", number))

    def guard(self, pids: Sequence[int]) -> None:
        """Has other processes killed too, but only once this one is truly gone, so that they can first end well."""
        atexit.unregister(self._stop)
        atexit.register(lambda: self)  # keeps the link open
        for pid in pids:
            self._control.send(("guard", pid))

    def _stop(self) -> None:
        if os.getpid() == self._driver:
            self._control.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)


_servers: dict[tuple[Any, ...], ServerLink] = {}


class ProcessWorker(Worker):
    def __init__(
        self, server: ServerLink, broadcasts: Memory, name: str, factory: Parts, context: ProcessContext
    ) -> None:
        super().__init__(name)
        self._server = server
        self._pid: int | None = None
        self._death: str | None = None
        self._free_slots = list(range(SLOTS))
        self._unsent: deque[Parts | Broadcast] = deque()
        self._unanswered: dict[int, Broadcast] = {}  # by slot
        self._answers: deque[tuple[int, Parts]] = deque()  # each with its slot
        self._lent_slot: int | None = None

        ours, theirs = connection.Pipe()
        calls, answers = system.anonymous_file(), system.anonymous_file()
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        with theirs:
            self._number = server.start(theirs, [calls, answers, broadcasts.descriptor, their_stdout, their_stderr])
        os.close(their_stdout)
        os.close(their_stderr)
        self.channel = Channel(cast(Any, ours), outgoing=calls, incoming=answers)
        self._output = Output(stdout, stderr)
        self._send(pack((name, copied(factory), context)))

    @property
    def pid(self) -> int:
        while self._pid is None:
            if self._death:
                raise self._died()
            self.receive()
        return self._pid

    def submit(self, method: str, *args: Any) -> None:
        self.submit_packed(pack((method, args)))

    def submit_packed(self, call: Parts | Broadcast) -> None:
        self.pending += 1
        if self._free_slots:
            self._send(call)
        else:
            self._unsent.append(call if isinstance(call, Broadcast) else copied(call))

    def result(self, timeout: float | None = None) -> Any:
        try:
            return open_answer(self.answer(timeout))
        finally:
            self.give_back()

    def borrow(self) -> Any:
        return open_answer(self.answer(), borrow=True)

    def answer(self, timeout: float | None = None) -> Parts:
        """The result, still packed. It holds until `give_back`, or the next one."""
        if self.ended:
            raise self._died()
        self._expect_a_call()
        self.give_back()
        if timeout is not None and not _wait([self], timeout):
            raise WorkerTimeout(self.name, timeout)
        while not self.is_ready():
            self.receive()
        if not self._answers:
            raise self._died()
        self.pending -= 1
        self._lent_slot, parts = self._answers.popleft()
        return parts

    def give_back(self) -> None:
        if (slot := self._lent_slot) is not None:
            self._lent_slot = None
            self._free(slot)

    def kill(self) -> None:
        if self.ended:
            return
        self._unsent.clear()
        earlier_death = self._death
        self._server.kill(self._number)
        while not self._death and self.channel.pipe.poll(_KILL_SECONDS):
            self.receive()
        self._death, self.ended = earlier_death or "was ended", True
        self._answers.clear()
        self._unanswered.clear()
        self.channel.close()
        self._output.last()  # so that all it printed is out

    def is_ready(self) -> bool:
        return bool(self._answers or self._death)

    def _died(self) -> WorkerDied:
        return WorkerDied(self.name, self._death or "is gone", self._output.last())

    def _send(self, call: Parts | Broadcast) -> None:
        if not self._death:
            slot = heapq.heappop(self._free_slots)
            if isinstance(call, Broadcast):
                self._unanswered[slot] = call
            with contextlib.suppress(ConnectionError):  # result() will say how it died
                self.channel.send(slot, call)

    def _free(self, slot: int) -> None:
        heapq.heappush(self._free_slots, slot)
        if self._unsent:
            self._send(self._unsent.popleft())

    def receive(self) -> None:
        try:
            kind, number, parts = self.channel.receive()
        except ConnectionResetError:
            return  # it died with calls unread; what it sent before can still be read
        except (EOFError, OSError):
            self._death = "ended with the server that started it"
            if self._pid:
                system.kill_group(self._pid)
            return
        if kind == "started":
            self._pid = number
        elif kind == "exited":
            self._death = system.describe_exit(number)
        elif parts:
            self._answers.append((number, parts))
            self._unanswered.pop(number, None)
        else:  # the introduction's answer
            self._free(number)


def _wait(workers: Sequence[ProcessWorker], timeout: float | None) -> list[ProcessWorker]:
    deadline = None if timeout is None else time.monotonic() + timeout
    by_pipe: dict[Any, ProcessWorker] = {worker.channel.pipe: worker for worker in workers}
    while workers and not any(worker.is_ready() for worker in workers):
        readable = system.readable(by_pipe, None if deadline is None else max(0.0, deadline - time.monotonic()))
        if not readable:
            break
        for pipe in readable:
            by_pipe[pipe].receive()
    return [worker for worker in workers if worker.is_ready()]


class ProcessPool(Pool):
    def __init__(self, preload: Sequence[str], resources: Resources, *, detached: bool = False) -> None:
        super().__init__()
        self._preload, self._detached = tuple(preload), detached
        self._broadcasts = Memory(system.anonymous_file())
        self._free_regions: list[range] = []
        self._thread_limits = resources.thread_limits()
        self._server()  # it imports while the caller prepares

    def _server(self) -> ServerLink:
        key = (os.getpid(), system.start_method(), self._preload, *self._thread_limits.values())
        if key not in _servers or _servers[key].process.poll() is not None:
            _servers[key] = ServerLink(self._preload, self._thread_limits, self._detached)
        return _servers[key]

    def _start(self, factory: Callable[[], object], name: str) -> Worker:
        return self.start_packed(name, pack(factory), ProcessContext.here(self._thread_limits))

    def start_packed(self, name: str, factory: Parts, context: ProcessContext) -> ProcessWorker:
        return ProcessWorker(self._server(), self._broadcasts, name, factory, context)

    def broadcast(self, workers: Sequence[Worker], method: str, *args: Any) -> None:
        self.broadcast_packed(cast(Sequence[ProcessWorker], workers), pack((method, args)))

    def broadcast_packed(self, workers: Sequence[ProcessWorker], call: Parts) -> None:
        shared = Broadcast(self._broadcasts, self._free_regions, call)
        for worker in workers:
            worker.submit_packed(shared)

    def wait(self, workers: Sequence[Worker], timeout: float | None = None) -> list[Worker]:
        return list(_wait(cast(Sequence[ProcessWorker], workers), timeout))
