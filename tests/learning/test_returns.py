"""GAE, the λ-return and V-trace, each against worked figures and its paper's definition in plain loops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rollouts import STRETCHES, rollout_of

from steadyrl.core.envs import TERMINATED, TRUNCATED
from steadyrl.learning.returns import generalized_advantages, lambda_returns, v_trace


@pytest.mark.parametrize(("end", "expected"), [(TRUNCATED, [2.7824, 2.67, 2.5]), (TERMINATED, [1.84928, 1.374, 0.7])])
def test_advantages_match_the_worked_figures(end, expected):
    advantages = generalized_advantages(rollout_of(([1, 1, 1], end)), np.array([0.5, 0.4, 0.3, 2]), 0.9, 0.8)
    assert advantages[:3] == pytest.approx(expected)


@pytest.mark.parametrize(("end", "expected"), [(TRUNCATED, [2.5, 3]), (TERMINATED, [1.5, 1])])
def test_the_next_episode_never_leaks_into_a_target(end, expected):
    values = np.array([0, 0, 4, 0, 0.0])
    advantages = generalized_advantages(rollout_of(([1, 1], end), ([100], TERMINATED)), values, 0.5, 1)
    assert advantages[:2] == pytest.approx(expected)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(STRETCHES, st.floats(0, 1), st.floats(0, 1))
def test_advantages_match_a_backward_loop(stretches, gamma, trace):
    rollout = rollout_of(*stretches)
    values = np.random.default_rng(0).normal(size=len(rollout.acted))
    expected = np.zeros(len(values))
    for row in reversed(np.flatnonzero(rollout.acted)):
        after = 0 if rollout.end[row + 1] == TERMINATED else values[row + 1]
        expected[row] = rollout.reward[row] + gamma * after - values[row] + gamma * trace * expected[row + 1]
    assert generalized_advantages(rollout, values, gamma, trace) == pytest.approx(expected, abs=1e-9)


def stretches_of(stretches, values):
    """The first row of each, its rewards, and its values with the one that it bootstraps from."""
    first = 0
    for rewards, end in stretches:
        last = first + len(rewards)
        yield first, rewards, [*values[first:last], 0 if end == TERMINATED else values[last]]
        first = last + 1


@pytest.mark.parametrize(("end", "expected"), [(TRUNCATED, [3.2824, 3.07, 2.8]), (TERMINATED, [2.34928, 1.774, 1])])
def test_lambda_returns_match_the_worked_figures(end, expected):
    returns = lambda_returns(rollout_of(([1, 1, 1], end)), np.array([0.5, 0.4, 0.3, 2]), 0.9, 0.8)
    assert returns[:3] == pytest.approx(expected)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(STRETCHES, st.floats(0, 1), st.floats(0, 1))
def test_a_lambda_return_is_the_weighted_mean_of_the_n_step_returns(stretches, gamma, trace):
    rollout = rollout_of(*stretches)
    values = np.random.default_rng(0).normal(size=len(rollout.acted))
    returns = lambda_returns(rollout, values, gamma, trace)
    for first, rewards, own in stretches_of(stretches, values):
        for t in range(len(rewards)):
            expected, earned, left = 0, 0, len(rewards) - t
            for n in range(1, left + 1):
                earned += gamma ** (n - 1) * rewards[t + n - 1]
                expected += trace ** (n - 1) * (1 - trace if n < left else 1) * (earned + gamma**n * own[t + n])
            assert returns[first + t] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("end", "targets", "advantages"),
    [(TRUNCATED, [2.764, 1.96, 2.8], [2.264, 1.56, 2.5]), (TERMINATED, [2.035, 1.15, 1], [1.535, 0.75, 0.7])],
)
def test_v_trace_matches_the_worked_figures(end, targets, advantages):
    found = v_trace(rollout_of(([1, 1, 1], end)), np.array([0.5, 0.4, 0.3, 2]), np.array([2, 0.5, 1, 7]), 0.9)
    assert found.targets[:3] == pytest.approx(targets)
    assert (found.rhos * found.advantages)[:3] == pytest.approx(advantages)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(STRETCHES, st.floats(0, 1), st.floats(0, 1), st.floats(0.5, 3), st.floats(0.5, 1.5))
def test_v_trace_matches_the_papers_sum(stretches, gamma, trace, rho_clip, c_clip):
    rollout = rollout_of(*stretches)
    values, log_ratios = np.random.default_rng(0).normal(size=(2, len(rollout.acted)))
    found = v_trace(rollout, values, np.exp(log_ratios), gamma, trace, rho_clip, c_clip)
    for first, rewards, own in stretches_of(stretches, values):
        ratios, targets = np.exp(log_ratios[first:]), list(own)
        for start in range(len(rewards)):
            weight = 1
            for t in range(start, len(rewards)):
                targets[start] += weight * min(rho_clip, ratios[t]) * (rewards[t] + gamma * own[t + 1] - own[t])
                weight *= gamma * trace * min(c_clip, ratios[t])
        rows = slice(first, first + len(rewards))
        advantages = [reward + gamma * targets[t + 1] - own[t] for t, reward in enumerate(rewards)]
        assert found.targets[rows] == pytest.approx(targets[:-1], abs=1e-9)
        assert found.advantages[rows] == pytest.approx(advantages, abs=1e-9)
