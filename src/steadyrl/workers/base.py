"""A pool of workers, each of which holds one object and runs its calls in order: the interface, and inline."""

import contextlib
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from steadyrl.core.errors import RunError

CLOSE_SECONDS = 3.0


class WorkerError(RunError):
    """A call raised in a worker, which lives on. `summary` is the exception's type and message."""

    def __init__(self, worker: str, summary: str, traceback: str) -> None:
        super().__init__(worker, summary, traceback)
        self.worker, self.summary, self.traceback = worker, summary, traceback

    def __str__(self) -> str:
        return f"{self.worker} raised an exception:\n{self.traceback.rstrip()}"


class WorkerDied(RunError):
    """A worker is gone. `how` reads like 'was killed by SIGSEGV'; `output` is the last that it printed."""

    def __init__(self, worker: str, how: str, output: str = "") -> None:
        super().__init__(worker, how, output)
        self.worker, self.how, self.output = worker, how, output

    def __str__(self) -> str:
        ending = f" Its last output:\n{self.output.rstrip()}" if self.output.strip() else ""
        return f"{self.worker} {self.how}.{ending}"


class NoRoom(RunError):
    """The cluster cannot give a worker its resources. That worker has been ended; the others go on."""


class WorkerTimeout(RunError):
    """No answer came in time. The call goes on: ask for its result again, or kill the worker."""

    def __init__(self, worker: str, seconds: float) -> None:
        super().__init__(worker, seconds)
        self.worker, self.seconds = worker, seconds

    def __str__(self) -> str:
        return f"{self.worker} gave no answer within {self.seconds:g} s."


@dataclass(frozen=True)
class Resources:
    """What each worker gets. `cpus` sets its BLAS and OpenMP threads; Ray also reserves all three."""

    cpus: float = 1
    gpus: float = 0
    custom: Mapping[str, float] = field(default_factory=dict)

    def thread_limits(self) -> dict[str, str]:
        libraries = ("OMP_NUM", "MKL_NUM", "OPENBLAS_NUM", "VECLIB_MAXIMUM")
        return {f"{library}_THREADS": str(max(1, int(self.cpus))) for library in libraries}


class Worker(ABC):
    """One object, somewhere. Use a worker from one thread at a time."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pending = 0  # calls whose results have not been taken
        self.ended = False  # by kill() or close()
        self.finish_seconds = CLOSE_SECONDS  # how long closing waits for the earlier calls
        self.close_seconds = CLOSE_SECONDS  # and then for the object's close()
        self.on_unclosed: Callable[[BaseException], None] = lambda error: None  # told why that did not end well

    @property
    @abstractmethod
    def pid(self) -> int:
        """The id of the process that holds the object, on its own machine. Waits for that process to start."""

    @abstractmethod
    def submit(self, method: str, *args: Any) -> None:
        """Queues a call of one of the object's methods, and returns at once, even if the worker is dead."""

    @abstractmethod
    def result(self, timeout: float | None = None) -> Any:
        """What the oldest call returned. If the factory failed, every call raises its error."""

    def borrow(self) -> Any:
        """As `result`, but its `Lent` arrays are not copied, and hold only until this worker's next result."""
        return self.result()

    @abstractmethod
    def kill(self) -> None:
        """Ends the worker and every process that it started, now."""

    def close(self) -> None:
        """Gives the object's own close() its time, if it has one, then kills."""
        _close([self])

    def _expect_a_call(self) -> None:
        if not self.pending:
            raise RuntimeError(f"{self.name} has no call to give the result of.")


class Pool(ABC):
    """Starts workers on one backend, and ends those that are left."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []

    def start(self, factory: Callable[[], object], *, name: str) -> Worker:
        """A new worker that holds `factory()`. It does not wait for the factory."""
        worker = self._start(factory, name)
        self._workers = [other for other in self._workers if not other.ended] + [worker]
        return worker

    @abstractmethod
    def _start(self, factory: Callable[[], object], name: str) -> Worker: ...

    def broadcast(self, workers: Sequence[Worker], method: str, *args: Any) -> None:
        """Submits one call to all `workers`. It is sent once to each machine, whose answers may come back together."""
        for worker in workers:
            worker.submit(method, *args)

    @abstractmethod
    def wait(self, workers: Sequence[Worker], timeout: float | None = None) -> list[Worker]:
        """Those of `workers` whose result() would not wait, as soon as there is one. Empty after `timeout`."""

    def capacity(self) -> int | None:
        """How many of this pool's workers the live nodes could hold, if nothing else ran. None: there is no limit."""
        return None

    def host(self) -> str:
        """The IP address at which workers can reach this process."""
        return "127.0.0.1"

    def close(self) -> None:
        _close(self._workers)

    def kill(self) -> None:
        """Ends the workers without waiting for their calls."""
        for worker in self._workers:
            worker.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close(workers: Sequence[Worker]) -> None:
    workers = [worker for worker in workers if not worker.ended]
    started = time.monotonic()
    try:
        for worker in workers:
            worker.submit("close")
        for worker in workers:
            deadline = started + worker.finish_seconds
            while worker.pending:
                if is_last := worker.pending == 1:
                    deadline = min(time.monotonic(), deadline) + worker.close_seconds
                try:
                    worker.result(max(0.0, deadline - time.monotonic()))
                except (WorkerTimeout, WorkerDied, NoRoom) as error:
                    worker.on_unclosed(error)
                    break
                except Exception as error:  # nobody is left to care about an earlier call's
                    if is_last:
                        worker.on_unclosed(error)
    finally:
        with contextlib.ExitStack() as kills:
            for worker in workers:
                kills.callback(worker.kill)


class InlineWorker(Worker):
    """In the driver's own process. A call runs when its result is asked for, and nothing is copied."""

    def __init__(self, factory: Callable[[], object], name: str) -> None:
        super().__init__(name)
        self._factory = factory
        self._object: Any = None
        self._calls: deque[tuple[str, tuple[Any, ...]]] = deque()

    @property
    def pid(self) -> int:
        return os.getpid()

    def submit(self, method: str, *args: Any) -> None:
        self._calls.append((method, args))
        self.pending += 1

    def result(self, timeout: float | None = None) -> Any:
        if self.ended:
            raise WorkerDied(self.name, "was ended")
        self._expect_a_call()
        method, args = self._calls.popleft()
        self.pending -= 1
        if self._object is None:
            self._object = self._factory()
        return getattr(self._object, method)(*args)

    def kill(self) -> None:
        """With no process to end, only the object's own close() can release what it holds."""
        held, self._object, self.ended = self._object, None, True
        self._calls.clear()
        if hasattr(held, "close"):
            try:
                held.close()
            except Exception as error:
                self.on_unclosed(error)

    def close(self) -> None:
        self.kill()


class InlinePool(Pool):
    def _start(self, factory: Callable[[], object], name: str) -> Worker:
        return InlineWorker(factory, name)

    def wait(self, workers: Sequence[Worker], timeout: float | None = None) -> list[Worker]:
        return [worker for worker in workers if worker.pending or worker.ended]

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
