"""Small simulators that ship with steadyrl. A config names one as `steadyrl.tasks:LaneChange`."""

from steadyrl.tasks.docking import Docking, FleetDocking
from steadyrl.tasks.five_in_a_row import FiveInARow
from steadyrl.tasks.lane_change import LaneChange
from steadyrl.tasks.spacecraft import Spacecraft

__all__ = ["Docking", "FiveInARow", "FleetDocking", "LaneChange", "Spacecraft"]
