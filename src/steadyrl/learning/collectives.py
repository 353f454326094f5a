"""What learners exchange, through `torch.distributed`: weights one way, and the sum of the gradients the other."""

import ipaddress
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from steadyrl.core.errors import RunError

distributed: Any = torch.distributed  # what is used here is missing from some builds, and from the stubs
_ALIGNMENT = 64


class Disconnected(RunError):
    """An exchange failed: another learner is gone, or took too long."""


@dataclass(frozen=True)
class Rendezvous:
    """Where learners find each other: in a file if they share a machine, or else at a port of the first."""

    host: str
    port: int
    file: str | None
    size: int
    timeout: timedelta

    @classmethod
    def open(cls, host: str, size: int, seconds: float, cleanup: ExitStack) -> tuple["Rendezvous", Any]:
        """With the first learner's store."""
        timeout = timedelta(seconds=seconds)
        if ipaddress.ip_address(host).is_loopback:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="steadyrl-learners-"))
            return (rendezvous := cls(host, 0, f"{folder}/store", size, timeout)), rendezvous.store()
        listener = socket.create_server((host, 0), family=_family(host))  # torch's own would listen on all interfaces
        port, options = listener.getsockname()[1], {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        return cls(host, port, None, size, timeout), distributed.TCPStore(host, port, size, True, timeout, **options)

    def store(self) -> Any:
        if self.file:
            return distributed.FileStore(self.file)
        return distributed.TCPStore(self.host, self.port, self.size, False, self.timeout)

    def own_address(self) -> str:
        """That of the interface which leads to the first learner. Connecting a UDP socket sends nothing."""
        with socket.socket(_family(self.host), socket.SOCK_DGRAM) as probe:
            probe.connect((self.host, self.port or 1))
            return probe.getsockname()[0]


class Collectives:
    """One learner's end of a process group, which is not the process's default one: that is left to the user.

    A group cannot lose a member. Once one is closed, the exchanges of the others fail, and a new group is formed.
    """

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self._group: Any = None

    def join(self, rendezvous: Rendezvous, store: Any, rank: int, device: str) -> None:
        self.rank, self.size, self._timeout = rank, rendezvous.size, rendezvous.timeout
        if device.startswith("cuda"):
            backend, options = distributed.ProcessGroupNCCL, distributed.ProcessGroupNCCL.Options()
        else:
            backend, options = distributed.ProcessGroupGloo, distributed.ProcessGroupGloo._Options()
            with _threads_that_never_preempt():
                options._devices, options._threads = [backend.create_device(hostname=rendezvous.own_address())], 1
        options._timeout = rendezvous.timeout
        try:
            self._group = backend(store, rank, self.size, options)
        except RuntimeError as error:
            raise Disconnected(str(error)) from None

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.abort()

    def exchange(self, name: str, *arguments: Any) -> None:
        try:
            getattr(self._group, name)(*arguments).wait(self._timeout)
        except RuntimeError as error:
            raise Disconnected(str(error)) from None


class Broadcast:
    """Gives every learner the first one's tensors, packed into one block."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [it for it in tensors if it.numel()]
        *starts, size = accumulate((it.nbytes + -it.nbytes % _ALIGNMENT for it in self._tensors), initial=0)
        self._block = torch.zeros(size, dtype=torch.uint8, device=self._tensors[0].device)
        places = zip(starts, self._tensors)
        self._views = [self._block[start : start + it.nbytes].view(it.dtype).view(it.shape) for start, it in places]

    def __call__(self, peers: Collectives) -> None:
        if peers.rank == 0:
            torch._foreach_copy_(self._views, self._tensors)
        peers.exchange("broadcast", self._block, 0)
        if peers.rank > 0:
            torch._foreach_copy_(self._tensors, self._views)


class OrderedSum:
    """((g₀ + g₁) + g₂) + ... over the shards, whoever computes them. An all-reduce would add in an order of its own.

    Shard s falls to learner s % N. In each round every learner computes one shard into `term`, and sends slice n of it
    to learner n, which adds what it gets in order. At the end the first learner gathers the slices into `total`.
    """

    def __init__(self, size: int, shards: int, device: str) -> None:
        self._size, self._shards = max(size, 1), shards
        self.term, self.total, self._received = (torch.zeros(size + shards, device=device) for _ in range(3))

    def __call__(self, compute: Callable[[int], None], peers: Collectives) -> None:
        count, rank = peers.size, peers.rank
        padded = self._size + -self._size % count
        term, slices = self.term[:padded], self.total[:padded].view(count, -1)
        received = self._received[:padded] if count > 1 else term
        for first in range(0, self._shards, count):
            if first + rank < self._shards:
                compute(first + rank)
            if count > 1:
                peers.exchange("alltoall_base", received, term, [], [])
            for shard, piece in zip(range(first, self._shards), received.view(count, -1)):
                slices[rank].add_(piece) if shard else slices[rank].copy_(piece)
        if count > 1:
            peers.exchange("gather", [*slices] if rank == 0 else [], slices[rank], 0)


@contextmanager
def _threads_that_never_preempt() -> Iterator[None]:
    """gloo's polling thread would interrupt the one that sends, and then spin on its lock for a whole time slice."""
    with ExitStack() as cleanup:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # as in some sandboxes
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # new threads inherit it
                cleanup.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
