"""The observations on which a policy's actions are compared: the same in every library's environment."""

import numpy as np
from gymnasium import spaces

COUNT = 1000


def observations(space, count=COUNT):
    rng = np.random.default_rng(0)
    return [_draw(space, rng) for _ in range(count)]


def flat(value):
    """An action's numbers, with a dict's in the order of its keys."""
    if isinstance(value, dict):
        return flat([value[key] for key in sorted(value)])
    return np.concatenate([flat(it) for it in value]) if isinstance(value, list | tuple) else np.ravel(value)


def _draw(space, rng):
    if isinstance(space, spaces.Dict):
        drawn = {key: _draw(space[key], rng) for key in sorted(space.spaces)}
        return {key: drawn[key] for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        return tuple(_draw(it, rng) for it in space.spaces)
    if isinstance(space, spaces.Discrete):
        return int(rng.integers(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return rng.integers(space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(2, size=space.shape).astype(np.int8)
    low, high = (
        np.clip(it, -255, 255) if space.dtype == np.uint8 else it.clip(-3, 3) for it in (space.low, space.high)
    )
    brightness = rng.random(space.shape[-1]) if len(space.shape) == 3 else 1  # noise alone averages out
    return (low + (high - low) * rng.random(space.shape) * brightness).astype(space.dtype)
