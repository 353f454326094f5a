"""Returns and advantages, as pure functions of a rollout and the values of its rows.

Every array is [row], and t counts one agent's own turns. V_t+1 is 0 after a termination. After a truncation, and where
the rollout ends, it is the value of the row that closes the transition, and no trace reaches beyond that row.
"""

from typing import NamedTuple

import numpy as np

from steadyrl.core.envs import TERMINATED
from steadyrl.core.experience import Rollout


class VTrace(NamedTuple):
    targets: np.ndarray  # v_t
    advantages: np.ndarray  # r_t + γ v_t+1 - V_t, which the policy gradient weights by ρ_t
    rhos: np.ndarray


def generalized_advantages(rollout: Rollout, values: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
    """GAE (Schulman et al., 2016); 0 where the row is no transition.

    A_t = δ_t + γλ A_t+1, with δ_t = r_t + γ V_t+1 - V_t.
    """
    return _discounted_sums(rollout, _errors(rollout, values, values, gamma), gamma * gae_lambda)


def lambda_returns(rollout: Rollout, values: np.ndarray, gamma: float, trace_lambda: float) -> np.ndarray:
    """The λ-return (Sutton, 1988). With V = max_a Q it is that of Q(λ) (Peng and Williams, 1996).

    G_t = r_t + γ ((1 - λ) V_t+1 + λ G_t+1), which is V_t plus GAE's A_t.
    """
    return values + generalized_advantages(rollout, values, gamma, trace_lambda)


def v_trace(
    rollout: Rollout,
    values: np.ndarray,
    ratios: np.ndarray,
    gamma: float,
    trace_lambda: float = 1.0,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> VTrace:
    """V-trace (Espeholt et al., 2018), for the policy π from actions that μ took. `ratios` is π / μ of those actions.

    v_t = V_t + ρ_t δ_t + γ c_t (v_t+1 - V_t+1), with ρ_t = min(ρ̄, π / μ) and c_t = λ min(c̄, π / μ).
    """
    rhos, traces = np.minimum(ratios, rho_clip), trace_lambda * np.minimum(ratios, c_clip)
    targets = values + _discounted_sums(rollout, rhos * _errors(rollout, values, values, gamma), gamma * traces)
    return VTrace(targets, _errors(rollout, values, targets, gamma), rhos)


def _errors(rollout: Rollout, values: np.ndarray, bootstraps: np.ndarray, gamma: float) -> np.ndarray:
    """r_t + γ bootstraps_t+1 - values_t; 0 where the row is no transition."""
    after = np.append(bootstraps[1:], np.float64(0))
    after[:-1][rollout.end[1:] == TERMINATED] = 0
    return np.where(rollout.acted, rollout.reward + gamma * after - values, 0.0)


def _discounted_sums(rollout: Rollout, terms: np.ndarray, discount: np.ndarray | float) -> np.ndarray:
    """Solves x_t = terms_t + discount_t x_t+1 in place. Each pass doubles the reach, so there are few of them."""
    discounts, reach = np.where(rollout.acted, discount, 0.0), 1
    while reach < len(terms) and discounts[:-reach].any():
        terms[:-reach] += discounts[:-reach] * terms[reach:]
        discounts[:-reach] *= discounts[reach:]
        reach *= 2
    return terms
