"""Random streams. Each is named by the run's seed and a purpose, so none belongs to a worker."""

import hashlib
from typing import Literal, TypeAlias

import numpy as np

from steadyrl.core.tree import Tree

NoiseSpec: TypeAlias = dict[str, tuple[Literal["normal", "uniform", "gumbel"], tuple[int, ...]]]


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A seed below 2³¹, which every simulator and torch take whole."""
    return _digest(seed, purpose) >> 97


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_digest(seed, purpose)))


def draw_noise(spec: NoiseSpec, generator: np.random.Generator, rows: tuple[int, ...] = ()) -> Tree:
    noise = {}
    for name, (kind, shape) in spec.items():
        if kind == "normal":
            noise[name] = generator.standard_normal(rows + shape, np.float32)
        elif kind == "uniform":
            noise[name] = generator.random(rows + shape, np.float32)
        else:
            noise[name] = generator.gumbel(size=rows + shape).astype(np.float32)
    return noise


def _digest(seed: int, purpose: tuple[str | int, ...]) -> int:
    name = "\0".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=16).digest(), "little")
