"""Craft whose best moves run from 0.5 down to 0.00001."""

import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from steadyrl.tasks.options import check_delay, check_number, delay

TOLERANCE = 1e-5
_THRUST_ERROR = 0.1
_RESOLUTION = 1e-6  # of the sensor, whose reading is linear below this
_OUTLIERS = 50.0, 500.0


class Docking(gym.Env):
    """Bring a craft within 0.00001 of its port, on two axes.

    An action is a move, which the thrusters get wrong by up to a tenth. So the best move is always the whole offset,
    and each is about twenty times smaller than the last. The sensor reads the signed logarithm of each offset, scaled
    so that an offset of 1 reads 1. A step pays minus the mean size of the true readings. Docking terminates the
    episode, and `episode_steps` truncates it.

    On a share `outlier_rate` of the steps the sensor's gain jumps: the readings keep their ratio, but the larger one is
    between 50 and 500.
    """

    def __init__(
        self,
        max_thrust: float = 1.0,
        start_offset: float = 0.5,
        episode_steps: int = 12,
        outlier_rate: float = 0.0,
        step_delay: float = 0.0,
        delay_distribution: str = "fixed",
    ) -> None:
        check_number("max_thrust", max_thrust, TOLERANCE, 1e6)
        check_number("start_offset", start_offset, TOLERANCE, 1e6)
        check_number("episode_steps", episode_steps, 1)
        check_number("outlier_rate", outlier_rate, 0, 1)
        check_delay(step_delay, delay_distribution)
        self._max_thrust = max_thrust  # fixed, since the action space is
        self.start_offset, self.episode_steps, self.outlier_rate = start_offset, episode_steps, outlier_rate
        self.step_delay, self.delay_distribution = step_delay, delay_distribution
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(-max_thrust, max_thrust, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        draws = self.np_random.uniform(-0.5, 0.5, 2).tolist()
        self.offset = [self.start_offset * (math.copysign(0.5, draw) + draw) for draw in draws]
        self._steps = 0
        return self._sense(self._readings()), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        delay(self.step_delay, self.delay_distribution, self.np_random)
        for axis, move in enumerate(np.asarray(action).tolist()):
            gain = 1 + _THRUST_ERROR * (2 * self.np_random.random() - 1)
            self.offset[axis] += gain * min(max(move, -self._max_thrust), self._max_thrust)
        self._steps += 1

        readings, distance = self._readings(), math.hypot(*self.offset)
        docked = distance < TOLERANCE
        out_of_time = not docked and self._steps >= self.episode_steps
        info = {"metrics": {"success": float(docked), "distance": distance}} if docked or out_of_time else {}
        return self._sense(readings), -sum(map(abs, readings)) / len(readings), docked, out_of_time, info

    def _readings(self) -> list[float]:
        return [math.copysign(math.log1p(abs(x) / _RESOLUTION), x) / math.log1p(1 / _RESOLUTION) for x in self.offset]

    def _sense(self, readings: list[float]) -> np.ndarray:
        # Both are always drawn, so that outliers change what is seen and nothing else.
        chance, size = self.np_random.random(), self.np_random.uniform(*_OUTLIERS)
        gain = size / (max(map(abs, readings)) or 1) if chance < self.outlier_rate else 1
        return np.array([gain * reading for reading in readings], np.float32)


class FleetDocking:
    """Identical craft, each with a port of its own, as a PettingZoo parallel env. A craft leaves once it has docked.

    It takes the settings of `Docking`. The delay is for a step of the whole fleet.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "fleet_docking", "render_modes": []}

    def __init__(self, craft: int = 5, step_delay: float = 0.0, delay_distribution: str = "fixed", **each: Any) -> None:
        check_number("craft", craft, 1, 1000)
        check_delay(step_delay, delay_distribution)
        self.step_delay, self.delay_distribution = step_delay, delay_distribution
        self._craft = {f"craft_{number}": Docking(**each) for number in range(int(craft))}
        self._random = np.random.default_rng()
        self.possible_agents = list(self._craft)
        self.agents: list[str] = []

    @property
    def unwrapped(self) -> "FleetDocking":
        return self

    def observation_space(self, agent: str) -> gym.Space:
        return self._craft[agent].observation_space

    def action_space(self, agent: str) -> gym.Space:
        return self._craft[agent].action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        for craft in self._craft.values():
            craft.np_random = self._random
        self.agents = list(self.possible_agents)
        return {agent: self._craft[agent].reset()[0] for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        delay(self.step_delay, self.delay_distribution, self._random)
        results = {agent: self._craft[agent].step(actions[agent]) for agent in self.agents}
        self.agents = [agent for agent, (_, _, docked, late, _) in results.items() if not (docked or late)]
        return tuple({agent: result[field] for agent, result in results.items()} for field in range(5))

    def close(self) -> None:
        pass
