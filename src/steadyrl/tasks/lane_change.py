"""A car that must find a gap in traffic."""

import bisect
from typing import Any

import gymnasium as gym
import numpy as np

from steadyrl.tasks.options import check_delay, delay

KEEP, LEFT, RIGHT, FASTER, SLOWER = range(5)
KINDS = ("left", "right", "across")

# Metres and seconds. A step is one second, and lane 0 is the rightmost.
_LANES = 3
_ROAD = 400.0
_SLOWEST, _FASTEST, _ACCELERATION = 16.0, 28.0, 2.0
_TRAFFIC_SPEEDS = 19.0, 25.0
_SPACINGS = 20.0, 60.0
_CARS_IN_A_LANE = 32  # they reach further than the car can gain or lose on them
_CLEARANCE = 6.0  # between centres. Twice this is more than any closing speed, so no car can pass through another
_SIGHT = 30.0
_LANE_REWARD = 0.25


class LaneChange(gym.Env):
    """Be in the goal lane when a three-lane road ends, without touching another car.

    The goal is one lane to the left, one to the right, or across the road. Each lane's traffic keeps a speed of its
    own and never gives way. Success pays 1, a crash -1, and each lane nearer the goal 0.25. Every episode terminates.

    The observation is the lanes to go, the lane, the speed and the road left; then, for the lanes to the right, here
    and to the left, the gaps ahead and behind and the traffic's relative speed. All lie within ±1.
    """

    def __init__(self, step_delay: float = 0.0, delay_distribution: str = "fixed") -> None:
        check_delay(step_delay, delay_distribution)
        self.step_delay, self.delay_distribution = step_delay, delay_distribution
        self.observation_space = gym.spaces.Box(-1, 1, (4 + 3 * 3,), np.float32)
        self.action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        random = self.np_random
        self._kind, side = KINDS[random.integers(len(KINDS))], int(random.integers(2))
        routes = {"left": (side, side + 1), "right": (side + 1, side), "across": (2 * side, 2 - 2 * side)}
        self._lane, self._goal = routes[self._kind]
        cars = random.uniform(*_SPACINGS, (_LANES, _CARS_IN_A_LANE)).cumsum(1)
        place_in_gap = random.random(_LANES)
        place_in_gap[self._lane] = 0.5
        behind, ahead = cars[:, _CARS_IN_A_LANE // 2 - 1], cars[:, _CARS_IN_A_LANE // 2]
        self._cars = (cars - (behind + place_in_gap * (ahead - behind))[:, None]).tolist()  # where they started
        self._traffic_speeds = random.uniform(*_TRAFFIC_SPEEDS, _LANES).tolist()
        self._speed, self._position, self._seconds = self._traffic_speeds[self._lane], 0.0, 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        delay(self.step_delay, self.delay_distribution, self.np_random)
        action, lanes_to_go = int(action), abs(self._goal - self._lane)
        self._lane = min(max(self._lane + (action == LEFT) - (action == RIGHT), 0), _LANES - 1)
        speed = self._speed + _ACCELERATION * ((action == FASTER) - (action == SLOWER))
        self._speed = min(max(speed, _SLOWEST), _FASTEST)
        self._position += self._speed
        self._seconds += 1

        crashed = min(self._gaps(self._lane)) < _CLEARANCE
        reward = _LANE_REWARD * (lanes_to_go - abs(self._goal - self._lane))
        if not crashed and self._position < _ROAD:
            return self._observe(), reward, False, False, {}
        success = float(not crashed and self._lane == self._goal)
        metrics = {"success": success, f"success_{self._kind}": success, "crash": float(crashed)}
        return self._observe(), reward + success - crashed, True, False, {"metrics": metrics}

    def _gaps(self, lane: int) -> tuple[float, float]:
        """The distances to the next car ahead and behind."""
        cars, place = self._cars[lane], self._position - self._traffic_speeds[lane] * self._seconds
        ahead = bisect.bisect(cars, place)
        return cars[ahead] - place, place - cars[ahead - 1]

    def _observe(self) -> np.ndarray:
        speed = 2 * (self._speed - _SLOWEST) / (_FASTEST - _SLOWEST) - 1
        values = [(self._goal - self._lane) / 2, self._lane - 1, speed, max(1 - 2 * self._position / _ROAD, -1)]
        for lane in range(self._lane - 1, self._lane + 2):
            if 0 <= lane < _LANES:
                values += [min(2 * gap / _SIGHT - 1, 1) for gap in self._gaps(lane)]
                values.append((self._traffic_speeds[lane] - self._speed) / (_FASTEST - _TRAFFIC_SPEEDS[0]))
            else:
                values += [-1, -1, 0]  # the barrier reads as a lane with no gap
        return np.array(values, np.float32)
