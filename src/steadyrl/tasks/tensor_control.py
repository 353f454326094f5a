"""Gymnasium's CartPole-v1 and Pendulum-v1 as tensor envs, in float32."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from steadyrl.core.tensor_env import TensorEnv
from steadyrl.tasks.options import check_number

if TYPE_CHECKING:
    from steadyrl.nets.noise import Noise

_CART_MASS, _POLE_MASS, _HALF_POLE, _FORCE, _GRAVITY, _CART_SECONDS = 1.0, 0.1, 0.5, 10.0, 9.8, 0.02
_FARTHEST, _STEEPEST = 2.4, math.radians(12)
_FASTEST, _TORQUE, _PENDULUM_SECONDS = 8.0, 2.0, 0.05


class TensorCartPole(TensorEnv):
    """The state is the cart's position and speed, and the pole's angle and angular speed."""

    max_episode_steps = 500

    def __init__(self, device: str = "cpu") -> None:
        high = np.array([2 * _FARTHEST, np.inf, 2 * _STEEPEST, np.inf], np.float32)
        self.observation_space, self.action_space, self.device = spaces.Box(-high, high), spaces.Discrete(2), device

    def reset(self, noise: "Noise") -> Tensor:
        return noise.uniform(4, low=-0.05, high=0.05)

    def step(self, state: Tensor, action: Tensor, noise: "Noise") -> tuple[Tensor, Tensor, Tensor]:
        _, speed, angle, spin = state.unbind(1)
        sin, cos, mass, moment = angle.sin(), angle.cos(), _CART_MASS + _POLE_MASS, _POLE_MASS * _HALF_POLE
        push = (torch.where(action == 1, _FORCE, -_FORCE) + moment * spin**2 * sin) / mass
        turning = (_GRAVITY * sin - cos * push) / (_HALF_POLE * (4 / 3 - _POLE_MASS * cos**2 / mass))
        state = state + _CART_SECONDS * torch.stack([speed, push - moment * turning * cos / mass, spin, turning], 1)
        return state, torch.ones_like(speed), (state[:, 0].abs() > _FARTHEST) | (state[:, 2].abs() > _STEEPEST)

    def render(self, state: Tensor) -> np.ndarray:
        return _rod(float(state[0]), float(state[2]), half_width=_FARTHEST)


class TensorPendulum(TensorEnv):
    """The state is the angle from upright, and the angular speed."""

    max_episode_steps = 200

    def __init__(self, g: float = 10.0, device: str = "cpu") -> None:
        check_number("g", g, 0)
        high = np.array([1, 1, _FASTEST], np.float32)
        self.observation_space, self.action_space = spaces.Box(-high, high), spaces.Box(-_TORQUE, _TORQUE, (1,))
        self.g, self.device = g, device

    def reset(self, noise: "Noise") -> Tensor:
        return torch.stack([noise.uniform(low=-math.pi, high=math.pi), noise.uniform(low=-1, high=1)], 1)

    def step(self, state: Tensor, action: Tensor, noise: "Noise") -> tuple[Tensor, Tensor, Tensor]:
        (angle, spin), torque = state.unbind(1), action[:, 0].clamp(-_TORQUE, _TORQUE)
        cost = ((angle + math.pi) % math.tau - math.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + (1.5 * self.g * angle.sin() + 3 * torque) * _PENDULUM_SECONDS).clamp(-_FASTEST, _FASTEST)
        return torch.stack([angle + spin * _PENDULUM_SECONDS, spin], 1), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], 1)

    def render(self, state: Tensor) -> np.ndarray:
        return _rod(0, -float(state[0]), half_width=1.2)


def _rod(foot: float, angle: float, half_width: float) -> np.ndarray:
    """A rod of length 1 that leans clockwise from upright, with a disc at its foot."""
    up, right = np.mgrid[1.2:-1.2:240j, -half_width : half_width : round(200 * half_width) * 1j]
    turned = (up + 1j * (right - foot)) * np.exp(-1j * angle)  # the rod lies along the real axis
    frame = np.full((*up.shape, 3), 255, np.uint8)
    frame[abs(turned - turned.real.clip(0, 1)) < 0.04] = 204, 77, 77
    frame[abs(turned) < 0.1] = 0
    return frame
