"""Tasks whose values are known in closed form, learned from start to end."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import rows, train
from support.probes import Chain, NameTheBit, PaysTheAction, PaysWhatItShows, Peak, SometimesLegal, one_hot

import steadyrl as rl
from steadyrl.core.tree import merged
from steadyrl.driver.saved_policies import read_policies_state, read_policy

STEPS = 1600
PROBE = {
    "num_envs": 4,
    "collect_steps": 100,
    "report_every": 400,
    "stop": {"steps": STEPS},
    "algorithm": {"name": "sac", "gamma": 0.9, "alpha": 0.001, "lr": [[STEPS / 2, 5e-3], [STEPS, 1e-4]], "tau": 0.2}
    | {"batch_size": 64, "updates_per_step": 1, "learning_starts": 200, "n_step": 1},
    "model": {"hidden": [32, 32], "layer_norm": False},
    "numerics": {"threads": 1},
}


@pytest.fixture
def learn(tmp_path):
    def learn(env, limit=None, **algorithm):
        train(merged(PROBE, {"env": env, "max_episode_steps": limit, "algorithm": algorithm}), tmp_path / "run")
        return rl.load_policy(tmp_path / "run")

    return learn


@pytest.fixture
def networks(tmp_path):
    return lambda: read_policy(read_policies_state(tmp_path / "run", "last"), None, {}).actor().algorithm


def q_values(sac, obs, *actions):
    with torch.no_grad():
        features = {"obs": torch.tensor([obs], dtype=torch.float32)}
        return torch.stack(sac.critics(features, *(torch.tensor([[a]]) for a in actions))).amin(0)[0].tolist()


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(
    ("rewards", "limit", "n_step", "values"),
    [
        ([1], None, 1, [1]),
        ([0, 1], None, 1, [0.9, 1]),
        ([1], 5, 1, [10]),
        ([0, 1], 2, 1, [9, 10]),
        ([1, 2, 3, 4], None, 3, [8.146, 7.94, 6.6, 4]),
        ([1], 2, 3, [10]),
    ],
)
def test_values_are_right_at_terminations_and_truncations(learn, continuous, rewards, limit, n_step, values):
    policy = learn(lambda: Chain(rewards, stay=bool(limit), continuous=continuous), limit, n_step=n_step)
    assert [policy.value(one_hot(place, len(values))) for place in range(len(values))] == pytest.approx(
        values, abs=0.05
    )


def test_values_follow_the_observation(learn):
    policy = learn(PaysWhatItShows)
    assert [policy.value([-1]), policy.value([1])] == pytest.approx([-1, 1], abs=0.02)


def test_the_better_action_is_taken(learn, networks):
    assert learn(PaysTheAction).act([1]) == 1
    assert q_values(networks(), [1]) == pytest.approx([0, 1], abs=0.02)


def test_the_action_follows_the_observation(learn, networks):
    policy = learn(NameTheBit)
    assert [policy.act([-1]), policy.act([1])] == [0, 1]
    assert q_values(networks(), [-1]) + q_values(networks(), [1]) == pytest.approx([1, -1, -1, 1], abs=0.02)


def test_rewards_are_clipped_for_learning_and_reported_whole(learn, tmp_path):
    assert learn(lambda: Chain([5]), reward_clip=1).value([1]) == pytest.approx(1, abs=0.02)
    assert rows(tmp_path / "run")[-1]["return_mean"] == 5


def test_actions_are_rescaled_to_the_bounds(learn, networks):
    assert learn(Peak, epsilon=0.5).act([1]) == pytest.approx([2], abs=0.1)
    assert [q_values(networks(), [1], unit)[0] for unit in (-0.5, 0.0, 0.5)] == pytest.approx([-4, -1, 0], abs=0.05)


def test_uneven_bounds_hold_from_the_first_step(learn):
    policy = learn(lambda: Peak([0, -3], [5, -1], [4, -2.5]), alpha=0.05)
    assert policy.act([1]) == pytest.approx([4, -2.5], abs=0.15)


def test_a_best_action_beyond_the_bounds_ends_on_the_bound_and_shows_in_the_logits(learn, tmp_path):
    policy = learn(lambda: Peak([-0.1], [0.1], [0.5]), alpha=1e-4)
    assert policy.act([1]) == pytest.approx([0.1], abs=1e-3)
    assert policy.value([1]) == pytest.approx(-0.16, abs=0.005)
    assert rows(tmp_path / "run")[-1]["policies"]["default"]["logit_size"] > 3


def test_the_penalty_keeps_the_logits_off_the_flat_of_the_squash(learn, tmp_path):
    learn(lambda: Peak([-0.1], [0.1], [0.5]), alpha=1e-4, logit_penalty=0.01)
    # The u that maximises -(0.1 tanh u - 0.5)² - 0.01 u².
    assert rows(tmp_path / "run")[-1]["policies"]["default"]["logit_size"] == pytest.approx(1.195, abs=0.05)


def test_masks_hold_in_acting_exploring_and_targets(learn):
    policy = learn(SometimesLegal, epsilon=0.3, batch_size=256)
    assert [policy.act([0, 1], mask=[1, 1, legal]) for legal in (0, 1)] == [1, 2]
    assert policy.value([1, 0], [1, 1, 1]) == pytest.approx(5.4, abs=0.4)  # a third of the mean of 270 coin tosses


class PaysForTheFirstAction(Chain):
    def step(self, action):
        return one_hot(0, 1), 1.0 - action, False, False, {}


def test_discrete_targets_count_the_entropy(learn, networks):
    learn(PaysForTheFirstAction, 5, alpha=0.5)
    probabilities = networks().actor({"obs": torch.ones(1, 1)})["logits"].softmax(-1)[0].tolist()
    assert probabilities == pytest.approx([0.8808, 0.1192], abs=0.005)
    assert q_values(networks(), [1]) == pytest.approx([10.571, 9.571], abs=0.02)


@pytest.mark.parametrize("bound", [0.1, 50])
def test_continuous_targets_count_the_entropy_in_the_unit_box(learn, tmp_path, bound):
    def idle():
        env = Chain([0], stay=True)
        env.action_space = spaces.Box(-bound, bound, (1,))
        return env

    policy = learn(idle, 5, alpha=0.5)
    report = rows(tmp_path / "run")[-1]["policies"]["default"]
    assert policy.act([1]) / bound == pytest.approx([0], abs=0.03)
    assert (math.exp(report["log_std_mean"]), report["entropy"]) == pytest.approx((0.874, 0.6836), abs=0.02)
    assert policy.value([1]) == pytest.approx(3.076, abs=0.03)


@pytest.mark.parametrize(
    ("env", "settings", "entropy", "temperature"),
    [
        # A policy of (0.1, 0.9) has this entropy, and is the best one where exp(1 / α) is 9.
        (PaysTheAction, {"target_entropy_share": 0.469}, 0.325, 1 / math.log(9)),
        # The best Gaussian for a reward of -(2u)² has a variance of α / 8.
        (lambda: Peak([-2], [2], [0]), {}, -1, 8 * math.exp(-2) / (2 * math.pi * math.e)),
    ],
)
def test_the_temperature_finds_the_entropy_target(learn, tmp_path, env, settings, entropy, temperature):
    learn(env, alpha=None, alpha_lr=0.01, **settings)
    report = rows(tmp_path / "run")[-1]["policies"]["default"]
    assert (report["entropy"], report["entropy_target"]) == pytest.approx((entropy, entropy), abs=0.03)
    assert report["temperature"] == pytest.approx(temperature, rel=0.1)


def test_a_target_out_of_reach_leaves_training_finite(learn, tmp_path):
    learn(Peak, alpha=None, alpha_lr=1, target_entropy=5)
    report = rows(tmp_path / "run")[-1]["policies"]["default"]
    assert (report["skipped_updates"], report["temperature"]) == pytest.approx((0, 1e6), rel=1e-4)


class Lottery(PaysTheAction):
    """Every tenth episode pays 1, so that replay holds exactly that share."""

    played = 0

    def reward(self, action):
        self.played += 1
        return self.played % 10 == 0


def test_importance_weights_undo_the_priorities(learn, networks):
    learn(Lottery, alpha=1, replay={"prioritized": True, "importance_exponent": 1})
    assert np.mean(q_values(networks(), [-1]) + q_values(networks(), [1])) == pytest.approx(0.1, abs=0.02)
