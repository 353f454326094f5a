"""Workers on Ray. An actor holds the resources and supervises one process worker on its node.

So a crash, a hang and a simulator's children are handled, and reported, exactly as on one machine.
"""

import itertools
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import ray
from ray.exceptions import RayError

from steadyrl.workers.base import NoRoom, Pool, Resources, Worker, WorkerDied, WorkerTimeout
from steadyrl.workers.calls import Parts, Shared, copied, open_answer, pack
from steadyrl.workers.process import ProcessWorker, ServerLink
from steadyrl.workers.server import ProcessContext

_NOTICE_SECONDS = 10.0  # of waiting for room, before the user is told
_log = logging.getLogger("steadyrl")

_Blob = tuple[bytes, list[int]]  # a packed value's parts, joined, and their sizes


def _joined(parts: Parts) -> _Blob:
    return b"".join(parts), [len(part) for part in parts]


def _split(blob: _Blob) -> Parts:
    view, ends = memoryview(blob[0]), itertools.accumulate(blob[1], initial=0)
    return [view[start:end] for start, end in itertools.pairwise(ends)]


class _Supervisor:
    """The actor. It passes bytes on, and unpickles nothing of the user's."""

    def start(self, name: str, factory: _Blob, driver: ProcessContext, driver_node: str, resources: Resources) -> int:
        context = ray.get_runtime_context()
        inherited = ProcessContext.here(resources.thread_limits())
        if context.get_node_id() == driver_node:
            devices = {key: value for key, value in os.environ.items() if key.endswith("_VISIBLE_DEVICES")}
            inherited, driver.environment = driver, driver.environment | devices
        else:
            inherited.path += driver.path  # of use where nodes share a disk
        server = ServerLink((), resources.thread_limits(), detached=True)
        self._worker = ProcessWorker(server, name, _split(factory), inherited)
        return self._worker.pid

    def call(self, method: str, *args: _Blob) -> _Blob | WorkerDied:
        self._worker.submit(method, *(Shared(_split(arg)) for arg in args))
        try:
            return _joined(self._worker.answer())
        except WorkerDied as death:
            return death


_Actor: Any = ray.remote(_Supervisor)


class RayWorker(Worker):
    def __init__(self, pool: "RayPool", name: str, actor: Any, started: Any) -> None:
        super().__init__(name)
        self._pool, self._actor = pool, actor
        self.started = started  # the reference of its start, until that has happened
        self.calls: deque[Any] = deque()
        self.failure: WorkerDied | NoRoom | None = None
        self._pid = 0

    @property
    def pid(self) -> int:
        while self.started and not self.failure:
            self._pool.watch([self], None)
        if not self._pid and self.failure:
            raise self.failure
        return self._pid

    def submit(self, method: str, *args: Any) -> None:
        blobs = [arg if isinstance(arg, ray.ObjectRef) else _joined(pack(arg)) for arg in args]
        self.pending += 1
        if not self.failure:
            self.calls.append(self._actor.call.remote(method, *blobs))

    def result(self, timeout: float | None = None) -> Any:
        if not self.failure:
            self._expect_a_call()
            if (self.started or timeout is not None) and not self._pool.wait([self], timeout):
                raise WorkerTimeout(self.name, timeout or 0.0)
        answer = None if self.failure else self._get(self.calls[0])
        if self.failure:
            raise self.failure
        self.calls.popleft()
        self.pending -= 1
        return open_answer(copied(_split(cast(_Blob, answer))))

    def kill(self) -> None:
        self.fail(WorkerDied(self.name, "was ended"))
        self.ended = True

    def arrive(self) -> None:
        self._pid, self.started = self._get(self.started), None

    def fail(self, failure: WorkerDied | NoRoom) -> None:
        if not self.failure:
            self.failure = failure
            self.calls.clear()
            if ray.is_initialized():
                ray.kill(self._actor)

    def _get(self, reference: Any) -> Any:
        try:
            answer = ray.get(reference)
        except RayError as error:
            answer = WorkerDied(self.name, "was lost with its Ray actor or node", str(error))
        if isinstance(answer, WorkerDied):
            self.fail(answer)
            return None
        return answer


class RayPool(Pool):
    def __init__(self, resources: Resources, is_own: bool, patience: float) -> None:
        super().__init__()
        self._resources, self._is_own, self._patience = resources, is_own, patience
        # Our own Ray lets workers outnumber CPUs, as processes do: simulators often only wait.
        wanted = {"CPU": 0 if is_own else resources.cpus, "GPU": resources.gpus, **resources.custom}
        self._wanted = {name: amount for name, amount in wanted.items() if amount}
        self._progress_at, self._has_warned = time.monotonic(), False

    def _start(self, factory: Callable[[], object], name: str) -> Worker:
        blob = _joined(pack(factory))
        actor = _Actor.options(
            num_cpus=self._wanted.get("CPU", 0), num_gpus=self._resources.gpus, resources=dict(self._resources.custom)
        ).remote()
        inherited = ProcessContext.here(self._resources.thread_limits())
        node = ray.get_runtime_context().get_node_id()
        worker = RayWorker(self, name, actor, actor.start.remote(name, blob, inherited, node, self._resources))
        self._progress_at = time.monotonic()
        if self._is_own and self._wanted:  # it has no autoscaler to wait for
            living = sum(not cast(RayWorker, other).failure for other in self._workers)
            if living >= (self.capacity() or 0):
                worker.fail(self._no_room(name))
        return worker

    def share(self, value: Any) -> Any:
        return ray.put(_joined(pack(value)))

    def host(self) -> str:
        here = ray.get_runtime_context().get_node_id()
        return next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == here)

    def capacity(self) -> int | None:
        if not self._wanted:
            return None
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return sum(
            min(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in self._wanted.items())
            for node in nodes
        )

    def wait(self, workers: Sequence[Worker], timeout: float | None = None) -> list[Worker]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = None if timeout is None else max(0.0, deadline - time.monotonic())
            ready = self.watch(cast(Sequence[RayWorker], workers), left)
            if ready or not workers or time.monotonic() >= deadline:
                return list(ready)

    def watch(self, workers: Sequence[RayWorker], timeout: float | None) -> list[RayWorker]:
        """Like wait(), but it also returns when a worker starts, and each second while one is yet to."""
        if failed := [worker for worker in workers if worker.failure]:
            return failed
        awaited = {worker.started or worker.calls[0]: worker for worker in workers if worker.started or worker.calls}
        unplaced = [worker for worker in workers if worker.started]
        if unplaced or not awaited:
            timeout = min(1.0, math.inf if timeout is None else timeout)
        if not awaited:
            time.sleep(timeout or 0.0)
            return []
        done = [awaited[reference] for reference in ray.wait(list(awaited), timeout=timeout)[0]]
        if done and done[0].started:
            done.pop().arrive()
            self._progress_at = time.monotonic()
        elif unplaced:
            self._check_wait(unplaced[-1])
        return done

    def _check_wait(self, worker: RayWorker) -> None:
        waited = time.monotonic() - self._progress_at
        if waited > self._patience:
            worker.fail(self._no_room(worker.name))
        elif waited > _NOTICE_SECONDS and not self._has_warned and not self._is_own:
            self._has_warned = True
            _log.warning(f"{self._shortage(worker.name)} Waiting up to {self._patience:g} s for it.")

    def _no_room(self, name: str) -> NoRoom:
        return NoRoom(f"{self._shortage(name)} Ask for fewer workers or less for each, or add a node.")

    def _shortage(self, name: str) -> str:
        total, free = ray.cluster_resources(), ray.available_resources()
        needs = ", ".join(f"{amount:g} {resource}" for resource, amount in self._wanted.items()) or "no resource"
        has = ", ".join(f"{total.get(each, 0):g} {each} ({free.get(each, 0):g} free)" for each in self._wanted)
        return f"Ray has not placed {name}, which needs {needs} on one node. The cluster has {has or 'nodes'}."
