"""highway-env's `parking-v0`, with the same observations and rewards to the bit, at a fraction of the cost.

The original spends most of a step on eight pandas frames of one row each. Needs the `highway` extra.
"""

from typing import Any

import numpy as np

from steadyrl.core.errors import import_extra

_parking = import_extra("highway_env.envs.parking_env", "highway", "The parking task")
_observation = import_extra("highway_env.envs.common.observation", "highway", "The parking task")


class _GoalObservation(_observation.KinematicsGoalObservation):  # type: ignore[name-defined]
    def observe(self) -> dict[str, np.ndarray]:
        if not (vehicle := self.observer_vehicle):
            return super().observe()
        own, goal = self._features_of(vehicle), self._features_of(vehicle.goal)
        return {"observation": own, "achieved_goal": own.copy(), "desired_goal": goal}

    def _features_of(self, body: Any) -> np.ndarray:
        values = body.to_dict()
        return np.array([values[name] for name in self.features]) / self.scales


class Parking(_parking.ParkingEnv):  # type: ignore[name-defined]
    def define_spaces(self) -> None:
        super().define_spaces()
        self.observation_type_parking = _GoalObservation(self, **self.PARKING_OBS["observation"])
        if self.config["observation"]["type"] == "KinematicsGoal":
            self.observation_type = _GoalObservation(self, **self.config["observation"])
