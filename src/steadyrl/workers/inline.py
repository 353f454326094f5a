"""Workers in the driver's own process. A call runs when its result is asked for, and nothing is copied."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from steadyrl.workers.base import Pool, Worker, WorkerDied


class InlineWorker(Worker):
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

    def share(self, value: Any) -> Any:
        return value

    def wait(self, workers: Sequence[Worker], timeout: float | None = None) -> list[Worker]:
        return [worker for worker in workers if worker.pending or worker.ended]

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
