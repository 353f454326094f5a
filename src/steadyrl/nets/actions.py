"""From a policy's own action to the env's.

A policy gives `discrete` [row, component], counted from 0, and `continuous` [row, component], in which ±1 are the
bounds. So neither an env's units nor its offsets reach an algorithm.
"""

import math
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.core.errors import SettingError
from steadyrl.core.settings import Settings
from steadyrl.core.spaces import Part, Spaces
from steadyrl.nets.program import Tensors

DISCRETE, CONTINUOUS = "discrete", "continuous"


class ActionSettings(Settings):
    """How a policy's continuous outputs are spread over the env's bounds."""

    scale: Literal["linear", "log"] = Field("linear", description="log gives every power of ten an equal share.")
    smallest: float = Field(1e-6, gt=0, lt=1, description="The share of the bound below which the log scale is linear.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        if not spaces.continuous:
            return dict.fromkeys(("scale", "smallest"), "the actions are not continuous")
        return {"smallest": "actions.scale is linear"} if self.scale == "linear" else {}


class ActionCodec(nn.Module):
    def __init__(self, spaces: Spaces, settings: ActionSettings) -> None:
        super().__init__()
        self.writers = nn.ModuleList()
        self._plan: list[tuple[str, str, slice, nn.Module]] = []
        used = {DISCRETE: 0, CONTINUOUS: 0}
        for key, part in spaces.action.parts.items():
            kind, size = CONTINUOUS if part.kind == "box" else DISCRETE, math.prod(part.shape)
            self.writers.append(_Bounded(part, settings) if kind == CONTINUOUS else _Offset(part))
            self._plan.append((key, kind, slice(used[kind], used[kind] + size), self.writers[-1]))
            used[kind] += size

    def forward(self, action: Tensors) -> Tensors:
        return {key: writer.forward(action[kind][:, columns]) for key, kind, columns, writer in self._plan}


class _Offset(nn.Module):
    start: Tensor

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.register_buffer("start", torch.tensor(part.low), persistent=False)

    def forward(self, index: Tensor) -> Tensor:
        return (index.reshape(-1, *self.start.shape) + self.start.long()).to(self.start.dtype)


class _Bounded(nn.Module):
    """A component that lacks a bound is not rescaled, only clipped.

    The log scale spreads ±1 evenly over the signed logarithm of the action, so it is finest at 0 whatever the bounds.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    reach: Tensor
    finest: Tensor

    def __init__(self, part: Part, settings: ActionSettings) -> None:
        super().__init__()
        self.dtype = torch.tensor(part.low).dtype
        self.logarithmic = settings.scale == "log"
        low, high = part.low.astype(np.float64), part.high.astype(np.float64)
        bounded = is_bounded(part)
        buffers, (first, last) = {"low": low, "high": high}, (low, high)
        if self.logarithmic:
            if not bounded.all():
                problem = "is log, but the action space has no bounds to share out. Give it bounds, or use linear."
                raise SettingError("actions.scale", problem)
            largest = np.maximum(np.abs(low), np.abs(high))
            finest = buffers["finest"] = settings.smallest * np.where(largest > 0, largest, 1)
            first, last = (np.sign(bound) * np.log1p(np.abs(bound) / finest) for bound in (low, high))
        with np.errstate(invalid="ignore", over="ignore"):
            centre, reach = np.where(bounded, (last + first) / 2, 0), np.where(bounded, (last - first) / 2, 1)
        working = torch.float32 if self.dtype == torch.float32 else torch.float64
        for name, values in (buffers | {"centre": centre, "reach": reach}).items():
            self.register_buffer(name, torch.tensor(values, dtype=working), persistent=False)

    def forward(self, unit: Tensor) -> Tensor:
        unit = unit.reshape(-1, *self.low.shape).to(self.low.dtype)
        action = torch.addcmul(self.centre, unit, self.reach)
        if self.logarithmic:
            action = action.sign() * (action.abs().exp() - 1) * self.finest
        action = action.clamp(self.low, self.high)
        return (action if self.dtype.is_floating_point else action.round()).to(self.dtype)


def is_bounded(part: Part) -> np.ndarray:
    """By component. Many envs write "no bound" as the largest float32."""
    return (np.abs(part.low.astype(np.float64)) < 1e30) & (np.abs(part.high.astype(np.float64)) < 1e30)
