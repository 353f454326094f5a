"""A rendezvous in low orbit. examples/spacecraft.jl is the same task in Julia."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from steadyrl.core.errors import SettingError
from steadyrl.tasks.options import check_number

# The station's orbit has radius 1 and takes 2π, so the planet's gravitational parameter is 1.
PLANET_RADIUS = 0.94
ARRIVAL_GAP = 0.005
MAX_BURN = 0.035
COAST_TIME, COAST_RANGE = 0.15, 0.05
_SCALE = 0.05  # of the distances and speeds that are observed
_SUBSTEPS = 2


class Spacecraft(gym.Env):
    """Reach a station in a circular orbit, and match its speed, within `burns` burns.

    The state is position and velocity in the frame that turns with the station: up, along its track, and across it.
    An action is a burn on those three axes, a throttle, and the length of the coast that follows, all within ±1. A step
    pays for the share of the gap that it closes, less its fuel: from -3 to 5. Arrival adds 10, and impact takes 2.
    `start` fixes the first state, which is otherwise drawn.
    """

    def __init__(self, burns: int = 8, start: Sequence[float] | None = None) -> None:
        check_number("burns", burns, 1)
        if start is not None and np.shape(start) != (6,):
            raise SettingError("env_config.start", f"is {start!r}. Give six numbers: a position and a velocity.")
        self.burns, self.start = burns, start
        self.observation_space = gym.spaces.Box(-1, 1, (12,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (5,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        direction, distance = self.np_random.normal(size=3), self.np_random.uniform(0.03, 0.05)
        drawn = [*(distance * direction / np.linalg.norm(direction)), *self.np_random.uniform(-0.01, 0.01, 3)]
        self.state = [float(value) for value in (drawn if self.start is None else self.start)]
        self._burnt = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        *axes, throttle, wait = (min(max(value, -1.0), 1.0) for value in np.asarray(action).tolist())
        burn = [MAX_BURN * (0.75 + throttle / 4) * axis for axis in axes]
        before = gap(self.state)
        self.state = coast(_moved(self.state, [0, 0, 0, *burn], 1), COAST_TIME + COAST_RANGE * wait)
        self._burnt += 1

        after = gap(self.state)
        arrived, impact = after < ARRIVAL_GAP, altitude(self.state) <= 0
        progress = 3 * math.log((before + 1e-9) / (after + 1e-9)) - 5 * math.hypot(*burn)
        reward = min(max(progress, -3.0), 5.0) + 10 * arrived - 2 * impact
        over = arrived or impact or self._burnt >= self.burns
        info = {"metrics": {"arrival": float(arrived), "impact": float(impact), "gap": after}} if over else {}
        return self._observe(), reward, over, False, info

    def _observe(self) -> np.ndarray:
        size = gap(self.state)
        lengths = [math.tanh(value / _SCALE) for value in (*self.state, size, altitude(self.state))]
        bearing = [value / (size + 1e-9) for value in self.state[:3]]
        return np.array([*lengths, *bearing, 1 - 2 * self._burnt / self.burns], np.float32)


def gap(state: Sequence[float]) -> float:
    """How far the craft is from resting at the station. A speed counts as the way that it covers in one coast."""
    return math.hypot(*state[:3], *(COAST_TIME * speed for speed in state[3:]))


def altitude(state: Sequence[float]) -> float:
    return math.hypot(1 + state[0], state[1], state[2]) - PLANET_RADIUS


def coast(state: Sequence[float], time: float) -> list[float]:
    """Two-body motion, by the classical Runge-Kutta method."""
    step, now = time / _SUBSTEPS, list(state)
    for _ in range(_SUBSTEPS):
        first = _rates(now)
        second = _rates(_moved(now, first, step / 2))
        third = _rates(_moved(now, second, step / 2))
        fourth = _rates(_moved(now, third, step))
        now = _moved(now, [a + 2 * b + 2 * c + d for a, b, c, d in zip(first, second, third, fourth)], step / 6)
    return now


def _rates(state: Sequence[float]) -> list[float]:
    """Gravity, with the Coriolis and centrifugal terms of the turning frame."""
    x, y, z, vx, vy, vz = state
    pull = math.hypot(1 + x, y, z) ** -3
    return [vx, vy, vz, 2 * vy + (1 + x) * (1 - pull), -2 * vx + y * (1 - pull), -z * pull]


def _moved(state: Sequence[float], rates: Sequence[float], time: float) -> list[float]:
    return [value + rate * time for value, rate in zip(state, rates)]
