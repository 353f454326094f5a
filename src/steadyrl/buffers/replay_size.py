"""How much memory a replay buffer takes when it is full, and whether this machine has it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from steadyrl.buffers.replay import example_row, row_bytes
from steadyrl.buffers.settings import FeedSettings
from steadyrl.core.errors import SettingError
from steadyrl.core.tree import Tree
from steadyrl.nets.algorithm import Algorithm

_LINK_BYTES, _PRIORITY_BYTES = 17, 5
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_columns(algorithm: Algorithm) -> Tree:
    return {f"memory/{name}": np.zeros((1, size), np.float32) for name, size in algorithm.memory_sizes.items()}


def replay_bytes(algorithm: Algorithm) -> int:
    replay, row = algorithm.settings.replay, row_bytes(example_row(algorithm.spaces) | memory_columns(algorithm))
    return replay.capacity * (row + _LINK_BYTES + replay.prioritized * _PRIORITY_BYTES)


def check_memory(policy: Algorithm, policies: Iterable[Algorithm]) -> None:
    """Refuses `policy` if the replay of all `policies` does not fit together, and its own is the largest."""
    if not isinstance(policy.settings, FeedSettings):
        return
    capacity, own = policy.settings.replay.capacity, replay_bytes(policy)
    sizes = [replay_bytes(it) for it in policies if isinstance(it.settings, FeedSettings)]
    needed, present = sum(sizes), _machine_bytes()
    if needed > present and own == max(sizes):
        together = f", or {needed / 1e9:,.1f} GB with the other policies' replay buffers" if len(sizes) > 1 else ""
        others = " and theirs in proportion" if len(sizes) > 1 else ""
        raise SettingError(
            "algorithm.replay.capacity",
            f"is {capacity:,}, which needs {own / 1e9:,.1f} GB when full{together}, and this machine has "
            f"{present / 1e9:,.1f} GB. Lower it to {capacity * present // needed // 2:,}{others}, which takes half "
            "of that, or make the observations smaller.",
        )


def _machine_bytes() -> int:
    present = psutil.virtual_memory().total
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            present = min(present, int(Path(limit).read_text()))
    return present
