"""Small simulators that ship with steadyrl. A config names one as `steadyrl.tasks:LaneChange`."""

from steadyrl.tasks.docking import Docking, FleetDocking
from steadyrl.tasks.lane_change import LaneChange
from steadyrl.tasks.spacecraft import Spacecraft

__all__ = ["Docking", "FleetDocking", "LaneChange", "Spacecraft"]
