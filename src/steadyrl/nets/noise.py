"""A tensor env's random numbers. They are computed, not drawn, so they need no generator and no Python."""

import math
from functools import cached_property
from numbers import Integral, Real

import torch
from torch import Tensor

from steadyrl.core.errors import InputError

# SplitMix64 (Steele et al., 2014), whose nth number is a hash of seed + n × gamma. PyTorch's integers are signed.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_FACTORS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


class Noise:
    """The random numbers of a `TensorEnv`, for `rows` envs on a `device`.

    Each call gives new numbers, shaped `[row, *shape]`. A row's numbers depend only on its seed, its `step` and the
    calls before, so they are the same in any batch.
    """

    rows: int
    device: torch.device

    def __init__(self, seeds: Tensor, step: Tensor | int = 0) -> None:
        self.rows, self.device = len(seeds), seeds.device
        self._seeds, self._step, self.used = seeds.long(), step, 0

    def uniform(self, *shape: int, low: float | Tensor = 0.0, high: float | Tensor = 1.0) -> Tensor:
        """Floats from `low` up to `high`, all equally likely."""
        if not all(isinstance(it, Real | Tensor) for it in (low, high)):
            raise InputError(f"noise.uniform has the bounds {low!r} and {high!r}. Give numbers or tensors.")
        return low + (high - low) * _fraction(self._bits(shape))

    def normal(self, *shape: int) -> Tensor:
        """Standard normal, by the Box-Muller transform."""
        bits = self._bits(shape)
        return (-2 * (1 - _fraction(bits)).log()).sqrt() * (2 * math.pi * _fraction(bits << 24)).cos()

    def integers(self, *shape: int, low: int | Tensor = 0, high: int | Tensor) -> Tensor:
        """From `low` up to, but without, `high`. They may be up to 2³¹ apart."""
        span = high - low
        if span.is_floating_point() if isinstance(span, Tensor) else not (isinstance(span, Integral) and span > 0):
            raise InputError("noise.integers needs whole numbers as bounds, with high above low.")
        return low + _shifted(_shifted(self._bits(shape), 32) * span, 32)

    @cached_property
    def _start(self) -> Tensor:
        """Each step has 2³² numbers of its episode's sequence."""
        step = torch.zeros_like(self._seeds) + self._step
        return _hashed(self._seeds * _GAMMA) + (step << 32) * _GAMMA

    def _bits(self, shape: tuple[int, ...]) -> Tensor:
        if not all(isinstance(size, Integral) and size >= 0 for size in shape):
            remedy = "Give one row's sizes, and name the bounds, as in noise.uniform(3, low=-1, high=1)."
            raise InputError(f"The noise was asked for the shape {shape}. {remedy}")
        first, self.used = self.used + 1, self.used + math.prod(shape)
        places = torch.arange(first, self.used + 1, device=self.device)
        return _hashed(self._start[:, None] + places * _GAMMA).view(self.rows, *shape)


def _hashed(bits: Tensor) -> Tensor:
    for shift, factor in zip((30, 27), _FACTORS):
        bits = (bits ^ _shifted(bits, shift)) * factor
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, by: int) -> Tensor:
    """To the right, without the sign."""
    return (bits >> by) & (2 ** (64 - by) - 1)


def _fraction(bits: Tensor) -> Tensor:
    """In [0, 1), from the top 24 bits."""
    return _shifted(bits, 40).int().float() * 2.0**-24
