"""The quick parking task against highway-env's own."""

import gymnasium
import pytest
from gymnasium.utils.env_checker import data_equivalence

pytest.importorskip("highway_env")


def test_it_is_parking_v0_to_the_bit_through_a_crash():
    from steadyrl.tasks.parking import Parking

    ours, theirs = Parking(), gymnasium.make("parking-v0", disable_env_checker=True)
    assert ours.observation_space == theirs.observation_space
    assert data_equivalence(ours.reset(seed=0)[0], dict(theirs.reset(seed=0)[0]), exact=True)
    terminated = False
    while not terminated:
        (obs, *rest), (its_obs, *its_rest) = (env.step([1.0, 0.05]) for env in (ours, theirs))
        assert data_equivalence((obs, rest), (dict(its_obs), its_rest), exact=True)
        _, terminated, truncated, info = rest
        assert not truncated
    assert info["crashed"]
