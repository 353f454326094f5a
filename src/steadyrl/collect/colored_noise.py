"""Noise that is correlated over time, for exploring (Eberhard et al., 2023). Its power falls as 1 / f^exponent.

Each number on its own is distributed as white noise is, so an algorithm need not know of it.
"""

import numpy as np
import torch

from steadyrl.core.streams import NoiseSpec, draw_noise
from steadyrl.core.tree import Tree

_LONGEST_SERIES, _SHORTEST_SERIES = 1024, 32
_MOST_NUMBERS = 1 << 22  # in the series of all envs together
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def series_length(numbers: int) -> int:
    """The steps over which noise is correlated, if all envs together take so many numbers at each."""
    fitting = max(_SHORTEST_SERIES, min(_LONGEST_SERIES, _MOST_NUMBERS // (numbers or 1)))
    return 1 << (fitting.bit_length() - 1)  # the FFT is fastest on a power of two


def draw_series(spec: NoiseSpec, exponent: float, generator: np.random.Generator, rows: tuple[int, int]) -> Tree:
    """[step, env, ...]. Uniform draws are coloured too, since they are an off-policy algorithm's random actions."""
    if not exponent:
        return draw_noise(spec, generator, rows)
    series = draw_noise({name: it for name, it in spec.items() if it[0] == "gumbel"}, generator, rows)
    for name, (kind, shape) in spec.items():
        if kind != "gumbel":
            normal = _colored(generator.standard_normal(rows + shape, np.float32), exponent)
            series[name] = normal if kind == "normal" else _as_uniform(normal)
    return series


def _colored(white: np.ndarray, exponent: float) -> np.ndarray:
    """Filters along the first axis. The filter's mean power is 1, so the variance stays exactly 1 (Parseval)."""
    length = len(white)
    power = np.maximum(abs(np.fft.fftfreq(length)), 1 / length) ** -exponent
    gain = np.sqrt(power / power.mean())[: length // 2 + 1]
    return np.ascontiguousarray(np.fft.irfft(np.fft.rfft(white.T.astype(np.float64)) * gain, length).T, np.float32)


def _as_uniform(normal: np.ndarray) -> np.ndarray:
    return np.minimum(torch.special.ndtr(torch.from_numpy(normal)).numpy(), _BELOW_ONE)
