"""Rollouts written by hand."""

import numpy as np
from hypothesis import strategies as st

from steadyrl.core.experience import Rollout

STRETCHES = st.lists(
    st.tuples(st.lists(st.floats(-9, 9), max_size=40), st.sampled_from([0, 1, 2])), min_size=1, max_size=5
)


def rollout_of(*stretches):
    """Each stretch is its rewards and how it ends."""
    acted = [flag for rewards, _ in stretches for flag in [True] * len(rewards) + [False]]
    end = [flag for rewards, how in stretches for flag in [0] * len(rewards) + [how]]
    reward = [value for rewards, _ in stretches for value in [*rewards, 0]]
    return Rollout(np.zeros(len(end), int), np.array(acted), np.array(end), {}, {}, {}, {}, np.array(reward, float))
