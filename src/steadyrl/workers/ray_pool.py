"""Workers on Ray, as the driver sees them. Ray places each, and its node's relay runs it (`ray_relay.py`)."""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from steadyrl.workers.base import NoRoom, Pool, Resources, Worker, WorkerDied, WorkerTimeout
from steadyrl.workers.calls import Parts, open_answer, pack
from steadyrl.workers.ray_relay import Blob, Relay, Reservation, joined, split
from steadyrl.workers.server import ProcessContext

_NOTICE_SECONDS = 10.0  # of waiting for room, before the user is told
_INLINE_BYTES = 100_000  # Ray sends a smaller argument with its call, and stores a larger one
_LOST = "was lost with its Ray actor or node"
_log = logging.getLogger("steadyrl")

_Relay: Any = ray.remote(Relay)
_Reservation: Any = ray.remote(Reservation)


class _Node:
    """The driver's end of a relay. It ends with its last worker, so that an autoscaler can take the node away."""

    def __init__(self, node: str, preload: Sequence[str], resources: Resources) -> None:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"num_cpus": 0, "max_concurrency": 1_000_000, "scheduling_strategy": there}
        self._actor, self._turn = _Relay.options(**options).remote(preload, resources), 0
        self.workers: set[int] = set()

    def send(self, method: str, *args: Any) -> "_Reply":
        reply = _Reply(self, self._actor.run.remote(self._turn, method, *args))
        self._turn += 1
        return reply

    def remove(self, number: int) -> None:
        if self.workers == {number}:
            self.end()
        elif number in self.workers:
            self.workers.remove(number)
            self.send("kill", number)

    def end(self) -> None:
        self.workers = set()
        ray.kill(self._actor)


class _Reply:
    """To one call, for all the workers of a node that it went to."""

    def __init__(self, node: _Node, reference: Any) -> None:
        self._node, self.reference = node, reference
        self.has_come, self._loss = False, ""
        self._answers: dict[int, Any] = {}

    def of(self, worker: "RayWorker") -> Any:
        if not self.has_come:
            try:
                blob, self._answers = ray.get(self.reference)
                self._parts = split(blob)
            except RayError as error:
                self._loss = str(error)
                self._node.end()
            self.has_come = True
        answer = self._answers.get(worker.number) or WorkerDied(worker.name, _LOST, self._loss)
        if isinstance(answer, WorkerDied):
            worker.fail(answer)
            raise answer
        return self._parts[answer.start : answer.stop] if isinstance(answer, range) else answer


class RayWorker(Worker):
    def __init__(self, pool: "RayPool", name: str, number: int, factory: Blob, context: ProcessContext) -> None:
        super().__init__(name)
        self._pool, self.number, self._factory = pool, number, factory
        self.drivers_context = context  # as it was when the worker was asked for
        self.reservation: Any = None
        self.node: _Node | None = None  # once it has been placed
        self.unsent: list[Any] = []  # its calls until then
        self.replies: deque[_Reply] = deque()
        self.failure: WorkerDied | NoRoom | None = None
        self._pid = 0

    @property
    def pid(self) -> int:
        while not (self.node or self.failure):
            self._pool.watch([self], None)
        if not self._pid:
            if self.failure:
                raise self.failure
            self._pid = cast(_Node, self.node).send("pid", self.number).of(self)
        return self._pid

    def submit(self, method: str, *args: Any) -> None:
        self._pool.broadcast([self], method, *args)

    def result(self, timeout: float | None = None) -> Any:
        return open_answer(self._answer(timeout))

    def borrow(self) -> Any:
        return open_answer(self._answer(None), borrow=True)

    def kill(self) -> None:
        self.fail(WorkerDied(self.name, "was ended"))
        self.ended = True

    def arrive(self, node: _Node, context: ProcessContext) -> None:
        self.node = node
        node.workers.add(self.number)
        node.send("start", self.number, self.name, self._factory, context)
        self.replies.extend(node.send("call", [self.number], call) for call in self.unsent)
        self.unsent.clear()

    def fail(self, failure: WorkerDied | NoRoom) -> None:
        if not self.failure:
            self.failure = failure
            self.replies.clear()
            if self.node and ray.is_initialized():
                self.node.remove(self.number)
            if self.reservation and ray.is_initialized():
                ray.kill(self.reservation)

    def _answer(self, timeout: float | None) -> Parts:
        if not self.failure:
            self._expect_a_call()
            if (not self.node or timeout is not None) and not self._pool.wait([self], timeout):
                raise WorkerTimeout(self.name, timeout or 0.0)
        if self.failure:
            raise self.failure
        answer = self.replies[0].of(self)
        self.replies.popleft()
        self.pending -= 1
        return answer


class RayPool(Pool):
    """A worker that needs placing begins when the driver next waits for any of the pool's."""

    def __init__(self, preload: Sequence[str], resources: Resources, is_own: bool, patience: float) -> None:
        super().__init__()
        self._preload, self._resources, self._is_own, self._patience = preload, resources, is_own, patience
        # Our own Ray lets workers outnumber CPUs, as processes do: simulators often only wait.
        wanted = {"CPU": 0 if is_own else resources.cpus, "GPU": resources.gpus, **resources.custom}
        self._wanted = {name: amount for name, amount in wanted.items() if amount}
        self._progress_at, self._has_warned = time.monotonic(), False
        self._drivers_node = ray.get_runtime_context().get_node_id()
        self._numbers = itertools.count()
        self._nodes: dict[str, _Node] = {}
        self._unplaced: dict[Any, RayWorker] = {}  # by the reference of its place

    def _start(self, factory: Callable[[], object], name: str) -> Worker:
        context = ProcessContext.here(self._resources.thread_limits())
        worker = RayWorker(self, name, next(self._numbers), joined(pack(factory)), context)
        if self._is_own and not self._wanted:  # there is one node, and nothing to hold
            worker.arrive(self._node(self._drivers_node), context)
            return worker
        worker.reservation = _Reservation.options(
            num_cpus=self._wanted.get("CPU", 0), num_gpus=self._resources.gpus, resources=dict(self._resources.custom)
        ).remote()
        self._unplaced[worker.reservation.place.remote(self._resources)] = worker
        self._progress_at = time.monotonic()
        if self._is_own:  # it has no autoscaler to wait for
            living = sum(not cast(RayWorker, other).failure for other in self._workers)
            if living >= (self.capacity() or 0):
                worker.fail(self._no_room(name))
        return worker

    def broadcast(self, workers: Sequence[Worker], method: str, *args: Any) -> None:
        call: Any = joined(pack((method, args)))
        if len(workers) > 1 and call[0].nbytes > _INLINE_BYTES:
            call = ray.put(call)  # once, whatever the number of nodes
        by_node: dict[_Node, list[RayWorker]] = {}
        for worker in cast(Sequence[RayWorker], workers):
            worker.pending += 1
            if worker.node and not worker.failure:
                by_node.setdefault(worker.node, []).append(worker)
            elif not worker.failure:
                worker.unsent.append(call)
        for node, own in by_node.items():
            reply = node.send("call", [worker.number for worker in own], call)
            for worker in own:
                worker.replies.append(reply)

    def host(self) -> str:
        return next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == self._drivers_node)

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
        """Like wait(), but it also returns when a worker is placed, and each second while one is yet to be."""
        if known := [it for it in workers if it.failure or (it.replies and it.replies[0].has_come)]:
            return known
        self._unplaced = {place: worker for place, worker in self._unplaced.items() if not worker.failure}
        awaited = list({*self._unplaced, *(worker.replies[0].reference for worker in workers if worker.replies)})
        unplaced = [worker for worker in workers if not worker.node]
        if unplaced or not awaited:
            timeout = min(1.0, math.inf if timeout is None else timeout)
        if not awaited:
            time.sleep(timeout or 0.0)
            return []
        done = ray.wait(awaited, timeout=timeout)[0]
        if done and self._unplaced:
            done = ray.wait(awaited, num_returns=len(awaited), timeout=0)[0]
        for place in (placed := [it for it in done if it in self._unplaced]):
            self._place(self._unplaced.pop(place), place)
        if unplaced and not placed:
            self._check_wait(unplaced[-1])
        return [worker for worker in workers if worker.replies and worker.replies[0].reference in done]

    def _place(self, worker: RayWorker, place: Any) -> None:
        self._progress_at = time.monotonic()
        try:
            node, context = ray.get(place)
        except RayError as error:
            worker.fail(WorkerDied(worker.name, _LOST, str(error)))
        else:
            worker.arrive(self._node(node), self._context_on(node, context, worker.drivers_context))

    def _context_on(self, node: str, rays: ProcessContext, drivers: ProcessContext) -> ProcessContext:
        """The driver's environment may hold credentials, so it never leaves the driver's machine."""
        # Through Ray Client, the driver's node is the cluster's head.
        if node != self._drivers_node or ray.util.client.ray.is_connected():
            return replace(rays, path=rays.path + drivers.path)  # of use where nodes share a disk
        devices = {name: value for name, value in rays.environment.items() if name.endswith("_VISIBLE_DEVICES")}
        return replace(drivers, environment=drivers.environment | devices)

    def _node(self, node: str) -> _Node:
        if node not in self._nodes or not self._nodes[node].workers:
            self._nodes[node] = _Node(node, self._preload, self._resources)
        return self._nodes[node]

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
