"""Small simulators that ship with steadyrl. A config names one as `steadyrl.tasks:LaneChange`."""

import importlib
from typing import TYPE_CHECKING, Any

from steadyrl.tasks.docking import Docking, FleetDocking
from steadyrl.tasks.five_in_a_row import FiveInARow
from steadyrl.tasks.lane_change import LaneChange
from steadyrl.tasks.spacecraft import Spacecraft

if TYPE_CHECKING:
    from steadyrl.tasks.tensor_control import TensorCartPole, TensorPendulum

__all__ = ["Docking", "FiveInARow", "FleetDocking", "LaneChange", "Spacecraft", "TensorCartPole", "TensorPendulum"]


def __getattr__(name: str) -> Any:
    """The tensor envs load on first use, since torch takes seconds to."""
    if name not in __all__:
        raise AttributeError(f"module 'steadyrl.tasks' has no attribute {name!r}")
    return getattr(importlib.import_module("steadyrl.tasks.tensor_control"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
