"""A metric's curve: read from a run's columns, thinned without losing its extremes, and pooled over seeds."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from steadyrl.core.errors import import_extra

EVALUATION = "evaluation."
LEVEL = 0.05
_GRID_POINTS, _RESAMPLES = 120, 2000
_FEWEST_FOR_A_BAND = 3  # the interval of two is 12 times as wide as they are apart, and would flatten the chart

Curve = tuple[np.ndarray, np.ndarray]


def reported(columns: Mapping[str, np.ndarray], key: str, x: str = "steps") -> Curve:
    """The values of `x` and of a metric, which is NaN where it had none.

    Rows repeat the latest evaluation. It counts once, at the step at which it was made.
    """
    made_at = columns.get(f"{EVALUATION}steps") if key.startswith(EVALUATION) else None
    across = made_at if made_at is not None and x == "steps" else columns.get(x, np.empty(0))
    values = columns[key] if key in columns and len(across) else np.full(len(across), np.nan)
    kept = np.isfinite(across)
    if key.startswith(EVALUATION) and len(across):
        kept &= made_at is not None and np.isfinite(made_at) & (np.diff(made_at, prepend=np.nan) != 0)
    return (across, values) if kept.all() else (across[kept], values[kept])


def curve(columns: Mapping[str, np.ndarray], key: str, x: str = "steps") -> Curve | None:
    """Where the metric has a value, if it has any."""
    across, values = reported(columns, key, x)
    if not (known := np.isfinite(values)).any():
        return None
    return (across, values) if known.all() else (across[known], values[known])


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


def interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """95%, for the interquartile mean of two or more scores along the last axis.

    The plain percentile bootstrap is too narrow with few scores. So this spans two that are corrected for their number
    (Hesterberg, 2015): the expanded percentile interval, which follows a skew but cannot leave the scores' range, and
    Student's interval with the bootstrap's standard error, which can.
    """
    weights, width, tail = _bootstrap(scores.shape[-1])
    center = interquartile_mean(scores)
    errors = (np.sort(scores) - center[..., None]) @ weights  # [..., resample]
    margin = width * errors.std(-1)
    low, high = np.quantile(np.sort(errors), [tail, 1 - tail], axis=-1, overwrite_input=True)  # quicker once sorted
    return center + np.minimum(low, -margin), center + np.maximum(high, margin)


@functools.lru_cache(64)
def _bootstrap(count: int) -> tuple[np.ndarray, float, float]:
    """The weight [rank, resample] of each score in each resample's interquartile mean, which no value changes.

    Also the interval's half-width in standard errors, and the share of a normal distribution that lies beyond it.
    """
    special = import_extra("scipy.special", "report", "An interval over seeds")
    ranks = np.sort(np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)))
    middle = ranks[:, count // 4 : count - count // 4]
    weights = np.zeros((count, _RESAMPLES))
    np.add.at(weights, (middle, np.arange(_RESAMPLES)[:, None]), 1 / middle.shape[1])
    width = math.sqrt(count / (count - 1)) * special.stdtrit(count - 1, 1 - LEVEL / 2)
    return weights, width, special.ndtr(-width)


def pooled(curves: Sequence[Curve]) -> dict[str, list[float]] | None:
    """The interquartile mean and its `interval`, wherever every one of the curves has values."""
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if first > last or any((x[1:] < x[:-1]).any() for x, _ in curves):  # any metric may be chosen to go across
        return None
    grid = np.unique(np.linspace(first, last, _GRID_POINTS))
    values = np.stack([np.interp(grid, x, y) for x, y in curves], 1)
    center = interquartile_mean(values)
    low, high = interval(values) if len(curves) >= _FEWEST_FOR_A_BAND else (center, center)
    # With few seeds the interval reaches scores that the env cannot give, and would stretch the chart.
    low, high = np.clip((low, high), values.min(), values.max())
    return {"x": short(grid, 9), "y": short(center), "low": short(low), "high": short(high)}


def short(values: np.ndarray, digits: int = 6) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
