"""Curves that fit a page: thinned without losing their extremes, and pooled over seeds."""

from collections.abc import Sequence

import numpy as np

_GRID_POINTS, _RESAMPLES = 120, 500
_FEWEST_FOR_AN_INTERVAL = 6


def extremes(values: np.ndarray, most: int) -> np.ndarray:
    """At most `most` indices, in order: the ends, and the least and greatest value of each stretch."""
    if len(values) <= most:
        return np.arange(len(values))
    width = -(-len(values) // ((most - 2) // 2))
    whole = (len(values) - 1) // width * width
    stretches, starts, rest = values[:whole].reshape(-1, width), np.arange(0, whole, width), values[whole:]
    ends = np.array([0, len(values) - 1, whole + rest.argmin(), whole + rest.argmax()])
    return np.unique(np.concatenate([ends, starts + stretches.argmin(1), starts + stretches.argmax(1)]))


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, without its lowest and highest quarter (Agarwal et al., 2021)."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def pooled(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> dict[str, list[float]] | None:
    """The interquartile mean and its 95% bootstrap interval, wherever every one of the curves has values.

    With few curves that interval would be too narrow, so their range stands in for it.
    """
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if first > last:
        return None
    grid = np.unique(np.linspace(first, last, _GRID_POINTS))
    values = np.stack([np.interp(grid, x, y) for x, y in curves], 1)
    low, high = values.min(1), values.max(1)
    if len(curves) >= _FEWEST_FOR_AN_INTERVAL:
        draws = np.random.default_rng(0).integers(len(curves), size=(_RESAMPLES, len(curves)))
        low, high = np.quantile(interquartile_mean(values[:, draws]), [0.025, 0.975], axis=1)
    return {"x": short(grid, 9), "y": short(interquartile_mean(values)), "low": short(low), "high": short(high)}


def short(values: np.ndarray, digits: int = 6) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
