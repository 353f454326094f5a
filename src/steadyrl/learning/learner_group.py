"""The further learners of `resources.learners`. They keep nothing between updates, so a lost one is simply replaced."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch

from steadyrl.core.errors import RunError
from steadyrl.core.experience import Batch
from steadyrl.core.references import Reference
from steadyrl.core.tree import Tree
from steadyrl.learning.collectives import Collectives, Disconnected, Rendezvous
from steadyrl.learning.learner import Learner
from steadyrl.learning.sharded_update import Task
from steadyrl.nets.columns import Storage, fetch
from steadyrl.nets.numerics import Numerics
from steadyrl.nets.reachable import Constants, read_constants, write_constants
from steadyrl.workers import NoRoom, Pool, Worker, WorkerDied, WorkerTimeout

_FAULTS = (Disconnected, WorkerDied, WorkerTimeout)
_SECONDS_TO_EXPLAIN = 5.0


class RemoteLearner:
    """What the process of a further learner holds: every policy's networks."""

    def __init__(
        self,
        builders: Mapping[str, Callable[..., Learner]],
        numerics: Numerics,
        losses: list[Reference],
        constants: Constants,
    ) -> None:
        write_constants(losses, constants)
        self._device, self._peers = numerics.device, Collectives()
        self._learners = {name: build(numerics, Storage()) for name, build in builders.items()}

    def ready(self) -> None: ...

    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        self._peers.join(rendezvous, rendezvous.store(), rank, self._device)

    def work(self, method: str, task: Task, shards: Any) -> Any:
        learner = self._learners[task.policy]
        try:
            with _on(self._device), learner.updating():
                return getattr(learner.sharded, method)(task, shards, self._peers)
        except BaseException:
            self._peers.close()  # so that nobody waits for this one
            raise

    def close(self) -> None:
        self._peers.close()


class LearnerGroup:
    """The further learners, as the first one drives them. `devices` has one for each further learner."""

    def __init__(
        self,
        pool: Pool,
        learners: Mapping[str, Learner],
        numerics: Numerics,
        devices: Sequence[str],
        timeout: float,
        max_faults: int,
        emit: Callable[..., None],
    ) -> None:
        self._pool, self._learners, self._numerics, self._devices = pool, learners, numerics, devices
        self._timeout, self._max_faults, self._emit = timeout, max_faults, emit
        self.workers: list[Worker] = []
        self._peers, self._cleanup = Collectives(), ExitStack()
        self._compared: set[tuple[str, int]] = set()  # the policies and stages in which all learners agree
        for learner in learners.values():
            assert learner.sharded
            learner.sharded.group = self

    def start(self, *, all_or_none: bool = True) -> None:
        self._cleanup.callback(self._compared.clear)
        builders = {name: learner.build_copy for name, learner in self._learners.items()}
        losses = [it for learner in self._learners.values() if (it := learner.policy_spec.settings.extra_loss)]
        for rank, device in enumerate(self._devices, 1):
            numerics = self._numerics.model_copy(update={"device": device})
            factory = partial(RemoteLearner, builders, numerics, losses, read_constants(losses))
            self.workers.append(worker := self._pool.start(factory, name=f"Learner {rank + 1}"))
            self._cleanup.callback(worker.kill)
            worker.submit("ready")
        for worker in list(self.workers):
            try:
                worker.result()
            except NoRoom as error:
                if all_or_none:
                    raise
                self.workers.remove(worker)
                self._devices = self._devices[:-1]
                self._emit("fewer_learners", f"{error} Going on with {len(self.workers) + 1}.", warning=True)
        rendezvous, store = Rendezvous.open(self._pool.host(), len(self.workers) + 1, self._timeout, self._cleanup)
        for rank, worker in enumerate(self.workers, 1):
            worker.submit("join", rendezvous, rank)
        self._peers.join(rendezvous, store, 0, self._numerics.device)
        for worker in self.workers:
            worker.result(self._timeout)

    def close(self) -> None:
        self._peers.close()
        self._cleanup.close()
        self.workers = []

    def gradients(self, task: Task, shards: list[Batch]) -> dict[int, Tree]:
        """Nothing has been applied until it returns, so after a fault it starts again with new learners."""
        for faults in count():
            try:
                if faults:
                    self.start(all_or_none=False)
                self._compare(task, shards[0])
                size = len(self.workers) + 1
                own = [{at: shards[at] for at in range(rank, len(shards), size)} for rank in range(size)]
                own[1:] = [{at: fetch(shard) for at, shard in share.items()} for share in own[1:]]
                return {at: it for share in self._together("gradients", task, own) for at, it in share.items()}
            except _FAULTS as fault:
                cause = self._cause_of(fault)
                self.close()
                if faults >= self._max_faults:
                    problem = f"Learners failed {faults + 1} times in a row, and resources.max_faults is {faults}."
                    raise RunError(f"{problem} The last fault: {cause}") from None
                self._emit("learner_restart", f"Starting the further learners again. {cause}", warning=True)
        raise AssertionError

    def _together(self, method: str, task: Task, by_rank: Sequence[Any]) -> list[Any]:
        for worker, share in zip(self.workers, by_rank[1:]):
            worker.submit("work", method, task, share)
        own = getattr(self._learners[task.policy].sharded, method)(task, by_rank[0], self._peers)
        return [own, *(worker.result(self._timeout) for worker in self.workers)]

    def _compare(self, task: Task, shard: Batch) -> None:
        if self._numerics.reproducible and (task.policy, task.stage) not in self._compared:
            own, *others = self._together("digest", task, [shard, *[fetch(shard)] * len(self.workers)])
            for worker in (worker for worker, its in zip(self.workers, others) if its != own):
                raise RunError(
                    f"{worker.name} computes another gradient of the same shard than this process, so the result would "
                    "depend on the learners. Give them the same processor, libraries and files, or set "
                    "numerics.reproducible to false."
                )
            self._compared.add((task.policy, task.stage))

    def _cause_of(self, fault: RunError) -> str:
        """An exchange says only that it failed. An error in the user's code is raised here, as with one learner."""
        self._peers.close()
        deadline = time.monotonic() + _SECONDS_TO_EXPLAIN
        while isinstance(fault, Disconnected) and (waiting := [it for it in self.workers if it.pending]):
            if not (ready := self._pool.wait(waiting, max(0.0, deadline - time.monotonic()))):
                return f"{waiting[0].name} gave no answer. If it only needs longer, raise resources.learner_timeout."
            try:
                ready[0].result()
            except _FAULTS as its:
                fault = fault if isinstance(its, Disconnected) else its
        return str(fault)


def _on(device: str) -> AbstractContextManager[Any]:
    """NCCL takes a process's current GPU for its own."""
    return torch.cuda.device(device if device.startswith("cuda") else -1)
