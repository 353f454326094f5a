"""Tests whether observations are Markov: does an earlier one tell what the latest and the action do not?

Two least-squares fits predict the reward and the observation's change, one of them with an earlier observation as well.
Both are fitted on half the rows and scored on the others.
"""

from typing import Any

import numpy as np

from steadyrl.core.spaces import ONE_HOT_KINDS, Part, Spaces
from steadyrl.core.tree import Tree

LEAST_ROWS = 1000
_LAGS = range(1, 9)
_MOST_FEATURES, _MOST_PRODUCTS = 16, 80  # of an observation; of it and the action
_RIDGE = 1e-4


def is_small(spaces: Spaces) -> bool:
    """Whether so few rows can settle the fits."""
    parts = spaces.observation.parts.values()
    features = sum(sum(part.choices) if part.kind in ONE_HOT_KINDS else part.low.size for part in parts)
    return features <= _MOST_FEATURES and features * (sum(spaces.choices) + spaces.continuous) <= _MOST_PRODUCTS


def compare(
    spaces: Spaces,
    observations: Tree,
    choices: np.ndarray | None,
    controls: np.ndarray | None,
    rewards: np.ndarray,
    acted: np.ndarray,
) -> dict[str, Any] | None:
    """The greatest share of variance that an earlier observation adds, with its lag and its target."""
    seen = _standardized(
        np.hstack([_features(part, observations[key]) for key, part in spaces.observation.parts.items()])
    )
    actions = [] if choices is None else [_one_hot(choices, spaces.choices)]
    action = np.hstack(actions + ([] if controls is None else [controls.clip(-1, 1), np.ones((len(acted), 1))]))
    # Without the squares, any smooth dynamics would be better foretold by its last change, as a pendulum's angle is.
    first, second = np.triu_indices(seen.shape[1])
    present = np.hstack([action, _products(seen, action), seen[:, first] * seen[:, second]])
    targets = np.column_stack([rewards, np.diff(seen, axis=0, append=0)])
    gains, unbroken = [], acted
    for lag in _LAGS:
        unbroken = acted & np.append(False, unbroken[:-1])
        if len(rows := np.flatnonzero(unbroken)) < LEAST_ROWS // 2:
            break
        varies = np.ptp(targets[rows[len(rows) // 2 :]], axis=0) > 0
        both = np.hstack([present[rows], _products(seen[rows - lag], action[rows])])
        gain = _unexplained(present[rows], targets[rows]) - _unexplained(both, targets[rows])
        gains += [(gain[0], -lag, "reward")] if varies[0] else []
        gains += [(gain[1:][varies[1:]].mean(), -lag, "observation")] if varies[1:].any() else []
    if not gains:
        return None
    share, lag, target = max((max(0.0, round(float(share), 2)), lag, target) for share, lag, target in gains)
    return {"share": share, "lag": -lag, "of": target}


def _unexplained(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """By target, the share of the held-out variance. A fit that is worse than the mean counts as the mean."""
    half = len(features) // 2
    fitted = features[:half]
    weights = np.linalg.solve(fitted.T @ fitted + _RIDGE * half * np.eye(fitted.shape[1]), fitted.T @ targets[:half])
    error, variance = np.square(features[half:] @ weights - targets[half:]).mean(0), targets[half:].var(0)
    return np.divide(error, variance, out=np.ones_like(error), where=error < variance)


def _features(part: Part, values: np.ndarray) -> np.ndarray:
    flat = values.reshape(len(values), -1).astype(np.float64)
    return _one_hot(flat - part.low.ravel(), part.choices) if part.kind in ONE_HOT_KINDS else flat


def _one_hot(values: np.ndarray, counts: list[int]) -> np.ndarray:
    return np.hstack([values[:, [index]] == np.arange(count) for index, count in enumerate(counts)]).astype(np.float64)


def _standardized(columns: np.ndarray) -> np.ndarray:
    return (columns - columns.mean(0)) / np.where(np.ptp(columns, axis=0) > 0, columns.std(0), 1)


def _products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)
