"""Starts, calls and kills objects: inline, in processes or on Ray. No torch."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from steadyrl.workers.base import InlinePool, NoRoom, Pool, Resources, Worker, WorkerDied, WorkerError, WorkerTimeout
from steadyrl.workers.process import ProcessPool
from steadyrl.workers.system import usable_cpus

__all__ = [
    "BackendName",
    "NoRoom",
    "Pool",
    "Resources",
    "Worker",
    "WorkerDied",
    "WorkerError",
    "WorkerTimeout",
    "open_pool",
    "usable_cpus",
]

BackendName: TypeAlias = Literal["inline", "process", "ray"]


def open_pool(
    backend: BackendName,
    *,
    preload: Sequence[str] = (),
    resources: Resources | None = None,
    address: str | None = None,
    patience: float = 120.0,
) -> Pool:
    """`preload` names modules to import once for all processes.

    `address` is that of a Ray cluster to join, and `patience` the seconds to wait for it to find or make room.
    """
    resources = resources or Resources()
    if backend == "inline":
        return InlinePool()
    if backend == "process":
        return ProcessPool(preload, resources)
    from steadyrl.workers.ray_cluster import connect

    is_own = connect(address)  # it says how to install Ray, so it comes before the next import
    from steadyrl.workers.ray_pool import RayPool

    return RayPool(preload, resources, is_own, patience)
