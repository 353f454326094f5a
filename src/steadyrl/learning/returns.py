"""Return estimators over a rollout's rows."""

import numpy as np

from steadyrl.core.envs import TERMINATED
from steadyrl.core.experience import Rollout


def generalized_advantages(
    rollout: Rollout, values: np.ndarray, gamma: float, gae_lambda: float, *, through_terminations: bool = False
) -> np.ndarray:
    """GAE (Schulman et al., 2016), [row]; 0 where the row is no transition.

    δ_t = r_t + γ V(s_t+1) - V(s_t), without V(s_t+1) after a termination, and A_t = δ_t + γλ A_t+1.
    """
    next_values = np.append(values[1:], 0.0)
    if not through_terminations:
        next_values[:-1][rollout.end[1:] == TERMINATED] = 0
    errors = np.where(rollout.acted, rollout.reward + gamma * next_values - values, 0.0)
    return _discounted_sums(errors, np.where(rollout.acted, gamma * gae_lambda, 0.0))


def _discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Solves x_t = terms_t + discounts_t x_t+1 in place. Each pass doubles the reach, so there are few of them."""
    reach = 1
    while reach < len(terms) and discounts[:-reach].any():
        terms[:-reach] += discounts[:-reach] * terms[reach:]
        discounts[:-reach] *= discounts[reach:]
        reach *= 2
    return terms
