"""How much memory replay takes when it is full, and whether the machine has that much."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from steadyrl.buffers.replay import example_row
from steadyrl.buffers.replay_feed import FeedSettings, ReplaySettings
from steadyrl.buffers.ring import row_bytes
from steadyrl.core.errors import SettingError
from steadyrl.core.spaces import Spaces
from steadyrl.nets.policy_spec import PolicySpec

_LINK_BYTES, _PRIORITY_BYTES = 17, 5
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def replay_bytes(spaces: Spaces, settings: ReplaySettings) -> int:
    row = row_bytes(example_row(spaces, with_q=False)) + _LINK_BYTES + settings.prioritized * _PRIORITY_BYTES
    return settings.capacity * row


def check_memory(policy: PolicySpec, policies: Iterable[PolicySpec]) -> None:
    """Refuses `policy` if the replay of all `policies` does not fit together, and its own is the largest."""
    if not isinstance(policy.settings, FeedSettings):
        return
    capacity, own = policy.settings.replay.capacity, replay_bytes(policy.spaces, policy.settings.replay)
    sizes = [replay_bytes(it.spaces, it.settings.replay) for it in policies if isinstance(it.settings, FeedSettings)]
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
