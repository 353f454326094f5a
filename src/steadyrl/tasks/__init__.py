"""Small simulators that ship with steadyrl. A config names one as `steadyrl.tasks:LaneChange`."""

from steadyrl.tasks.docking import Docking, FleetDocking
from steadyrl.tasks.lane_change import LaneChange

__all__ = ["Docking", "FleetDocking", "LaneChange"]
