"""PPO against values worked out by hand. γ is 0.9."""

import numpy as np
import pytest
from support import rows, train
from support.envs import Catch, Walk
from support.games import TakeTurns
from support.probes import (
    Chain,
    NameTheBit,
    PaysTheAction,
    PaysWhatItShows,
    Peak,
    RememberTheBit,
    SometimesLegal,
    one_hot,
)

import steadyrl as rl
from steadyrl.core.tree import merged


@pytest.fixture
def learn(tmp_path):
    def learn(env, steps=8192, name=None, **settings):
        config = {
            "env": env,
            "num_envs": 16,
            "collect_steps": 256,
            "episode_window": 200,
            "stop": {"steps": steps},
            "algorithm": {"gamma": 0.9, "lr": [[0, 0.01], [steps, 0]], "minibatch_size": 256, "epochs": 4},
            "model": {"hidden": [16]},
            "numerics": {"compile": False, "threads": 1},
        }
        train(merged(config, settings), tmp_path)
        return rl.load_policy(tmp_path, name)

    return learn


def values(policy, states):
    return [policy.value(one_hot(state, states)) for state in range(states)]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("rewards", "expected"), [([1], [1]), ([0, 1], [0.9, 1]), ([1, 2, 3, 4], [8.146, 7.94, 6.6, 4])]
)
def test_a_chain_that_terminates(learn, rewards, expected, normalize):
    algorithm = {"normalize_returns": normalize, "grad_clip": None, "epochs": 8}
    policy = learn(Chain, env_config={"rewards": rewards}, algorithm=algorithm)
    assert values(policy, len(rewards)) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("rewards", "limit", "expected"), [([1], 5, [10]), ([0, 1], 2, [9, 10])])
def test_a_time_limit_bootstraps_from_the_last_observation(learn, rewards, limit, expected):
    policy = learn(Chain, 16384, env_config={"rewards": rewards, "stay": True}, max_episode_steps=limit)
    assert values(policy, len(rewards)) == pytest.approx(expected, abs=0.1)


def test_terminations_can_bootstrap_too(learn):
    policy = learn(Chain, 10_000, algorithm={"bootstrap_terminations": True, "gamma": 0.5})
    assert values(policy, 1) == pytest.approx([2], abs=0.03)


def test_clipped_rewards_are_learned_and_whole_ones_reported(learn, tmp_path):
    policy = learn(Chain, env_config={"rewards": [7]}, algorithm={"reward_clip": 1})
    assert (values(policy, 1), rows(tmp_path)[-1]["return_mean"]) == (pytest.approx([1], abs=0.03), 7)


def test_values_follow_their_own_rows(learn):
    policy = learn(PaysWhatItShows)
    assert [policy.value([-1]), policy.value([1])] == pytest.approx([-1, 1], abs=0.03)


def test_the_better_action_wins(learn):
    policy = learn(PaysTheAction)
    assert (policy.act([1]), policy.value([1])) == (1, pytest.approx(1, abs=0.03))


@pytest.mark.parametrize("lag", [0, 3])
def test_actions_follow_their_own_rows(learn, lag):
    policy = learn(NameTheBit, policy_lag=lag)
    assert [policy.act([-1]), policy.act([1])] == [0, 1]
    assert policy.value([1]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("low", "high", "peak", "best", "std"),
    [
        ([-1], [3], [2], [2], "free"),
        ([-0.1], [0.1], [0.5], [0.1], "free"),
        ([0, -3], [5, -1], [4, -2.5], [4, -2.5], "state"),
    ],
)
def test_continuous_actions_are_in_the_envs_units(learn, low, high, peak, best, std):
    policy = learn(Peak, 16384, env_config={"low": low, "high": high, "peak": peak}, model={"std": std})
    assert policy.act([1]) == pytest.approx(best, abs=0.05 * (high[0] - low[0]))


def test_a_mask_holds_in_acting_and_in_values(learn, tmp_path):
    policy = learn(SometimesLegal, 16384)
    assert [policy.act(one_hot(1, 2), mask) for mask in ([1, 1, 1], [1, 1, 0])] == [2, 1]
    assert policy.value(one_hot(0, 2)) == pytest.approx(5.4, abs=0.3)
    assert {policy.act(one_hot(1, 2), [1, 0, 0], sample=True) for _ in range(20)} == {0}


@pytest.mark.parametrize(
    "remembering",
    [{"model": {"memory": kind, "memory_size": 8, "sequence_length": 8}} for kind in ("lstm", "gru")]
    + [{"observations": {"frame_stack": 4}}],
    ids=["lstm", "gru", "frames"],
)
def test_memory_carries_a_bit_and_the_loaded_policy_carries_its_memory(learn, remembering):
    policy = learn(RememberTheBit, 12288, **remembering)
    for bit in (0, 1):
        policy.reset()
        assert policy.value(RememberTheBit.seen(2 * bit - 1, 0)) == pytest.approx(0.729, abs=0.05)
        actions = [policy.act(RememberTheBit.seen((2 * bit - 1) * (place == 0), place)) for place in range(4)]
        assert actions[-1] == bit


def test_without_memory_the_bit_is_lost(learn, tmp_path):
    learn(RememberTheBit)
    assert rl.evaluate(tmp_path, episodes=400)["return_mean"] == pytest.approx(0.5, abs=0.1)


def test_the_reward_that_comes_on_anothers_turn_reaches_the_right_player(learn, tmp_path):
    policy = learn(TakeTurns, name="a", policies={"a": {}, "b": {}})
    assert policy.act(one_hot(0, 3)) == 1
    assert policy.value(one_hot(0, 3)) == pytest.approx(1, abs=0.05)  # by env steps it would be 0.9
    scores = rows(tmp_path)[-1]["policies"]
    assert scores["b"]["return_mean"] == -scores["a"]["return_mean"] == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize("channels_first", [False, True])
def test_images_are_learned_either_way_round(learn, channels_first, tmp_path):
    model = {"conv": [[8, 3, 1]], "hidden": [32]}
    algorithm = {"lr": 0.003, "minibatch_size": 128, "clip": 0.2}
    learn(Catch, 16384, env_config={"channels_first": channels_first}, model=model, algorithm=algorithm)
    assert rl.evaluate(tmp_path, episodes=50)["return_mean"] >= 0.7  # a paddle that stays put catches an eighth


def test_the_normaliser_travels_with_the_policy_and_never_moves(learn, tmp_path):
    policy = learn(Walk, env_config={"offset": 1000.0, "length": 10})
    assert [policy.act([1001.0, 0.5]), policy.act([999.0, 0.5])] == [0, 1]
    before = policy.value([1001.0, 0.5])
    for observation in np.random.default_rng(0).normal(size=(100, 2)):
        policy.act(observation)
    assert policy.value([1001.0, 0.5]) == before
