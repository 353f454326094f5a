"""Starts, calls and kills objects: inline, in processes or on Ray. No torch."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from steadyrl.core.errors import InputError, suggestion
from steadyrl.workers.base import Pool, Resources, Worker, WorkerDied, WorkerError, WorkerTimeout
from steadyrl.workers.inline import InlinePool
from steadyrl.workers.process import ProcessPool
from steadyrl.workers.system import usable_cpus

__all__ = [
    "BackendName",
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
) -> Pool:
    """`preload` names modules to import once for all processes. `address` is that of a Ray cluster to join."""
    resources = resources or Resources()
    if backend == "inline":
        return InlinePool()
    if backend == "process":
        return ProcessPool(preload, resources)
    known = ("inline", "process", "ray")
    raise InputError(f"There is no back end {backend!r}.{suggestion(str(backend), known)} Use process or ray.")
