"""Tests that keep their promises with few seeds. benchmarks/comparing.py measures how well."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

_PERMUTATIONS = 50_000
_NEARLY_NORMAL = 20  # scores of each, from which the sum of ranks needs no permutations


def probability_of_improvement(first: Sequence[float], second: Sequence[float]) -> float:
    """That a seed of the first scores above one of the second, with a tie as half (Agarwal et al., 2021)."""
    left, right = np.array(first)[:, None], np.array(second)
    return float(np.mean((left > right) + 0.5 * (left == right)))


def p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Of Mann and Whitney's two-sided test, by permutation, so that it holds with ties and any distribution."""
    ranks = stats.rankdata([*first, *second])
    if min(len(first), len(second)) >= _NEARLY_NORMAL and ranks.min() < ranks.max():
        return float(stats.mannwhitneyu(first, second, method="asymptotic").pvalue)
    return _rank_test(tuple(sorted(ranks[: len(first)])), tuple(sorted(ranks[len(first) :])))


@functools.lru_cache(4096)
def _rank_test(first: tuple[float, ...], second: tuple[float, ...]) -> float:
    if min(len(first), len(second)) < 2:  # SciPy permutes no single score, whose rank alone says how rare it is
        (own,), ranks = min(first, second, key=len), np.array([*first, *second])
        return min(1.0, 2 * float(min(np.mean(ranks <= own), np.mean(ranks >= own))))
    options = {"vectorized": True, "n_resamples": _PERMUTATIONS, "batch": 5000, "rng": 0}
    return float(stats.permutation_test((first, second), lambda ranks, _, axis: ranks.sum(axis), **options).pvalue)


def least_p_value(first: int, second: int) -> float:
    """What so many seeds give if every one of the first beats every one of the second."""
    return 2 / math.comb(first + second, first)


def adjusted(p_values: Sequence[float]) -> list[float]:
    """By Holm's method, so that the chance of any false winner among all the pairs stays within the level."""
    order = np.argsort(p_values, kind="stable")
    rising = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(rising, 1)[np.argsort(order)].tolist()
