"""Whole runs on tasks whose values are known in closed form, with a discount of 0.9."""

import numpy as np
import pytest
import torch
from support import train
from support.games import TakeTurns
from support.probes import (
    Chain,
    NameTheBit,
    OneStep,
    PaysTheAction,
    PaysWhatItShows,
    RememberTheBit,
    SometimesLegal,
    one_hot,
)

import steadyrl as rl
from steadyrl.core.errors import InputError
from steadyrl.core.tree import merged

every_algorithm = pytest.mark.parametrize("name", ["dqn", "rainbow", "apex"])


def learnt(folder, name, env, **settings):
    algorithm = {
        "name": name,
        "gamma": 0.9,
        "lr": [[750, 0.03], [1500, 0.005], [2000, 0.001]],
        "n_step": 1,
        "batch_size": 128,
    }
    algorithm |= {"learning_starts": 500, "updates_per_step": 0.16, "target_sync_every": 0}
    config = {
        "env": env,
        "num_envs": 25,
        "collect_steps": 250,
        "stop": {"steps": 2000},
        "algorithm": algorithm | ({"support": [-2, 12], "atoms": 15} if name == "rainbow" else {}),
        "model": {"hidden": [16], "layer_norm": False},
        "observations": {"normalize": False},
        "numerics": {"compile": False, "threads": 1},
    }
    train(merged(config, settings), folder)
    return lambda policy=None: rl.load_policy(folder, policy)


def action_values(policy, obs, actions=2):
    return [policy.value(obs, mask=one_hot(action, actions)) for action in range(actions)]


@pytest.mark.parametrize("name", ["dqn", "rainbow"])  # Ape-X has DQN's targets
@pytest.mark.parametrize(
    ("rewards", "limit", "n_step", "values"),
    [
        pytest.param([1], None, 1, [1], id="stops at a termination"),
        pytest.param([0, 1], None, 1, [0.9, 1], id="discounts"),
        pytest.param([1], 5, 1, [10], id="goes on past a truncation"),
        pytest.param([0, 1], 2, 1, [9, 10], id="bootstraps from the observation before a truncation"),
        pytest.param([1, 2, 3, 4], None, 3, [8.146, 7.94, 6.6, 4], id="sums no reward of the next episode"),
        pytest.param([1], 2, 3, [10], id="discounts a short window by its length"),
    ],
)
def test_the_value_of_a_chain(tmp_path, name, rewards, limit, n_step, values):
    settings = {"env_config": {"rewards": rewards, "stay": bool(limit)}, "max_episode_steps": limit}
    policy = learnt(tmp_path, name, Chain, algorithm={"n_step": n_step}, **settings)()
    found = [policy.value(one_hot(place, len(rewards))) for place in range(len(rewards))]
    assert found == pytest.approx(values, rel=0.03, abs=0.02)


@every_algorithm
@pytest.mark.parametrize(
    ("env", "values"), [(PaysWhatItShows, [-1, -1, 1, 1]), (PaysTheAction, [0, 1, 0, 1]), (NameTheBit, [1, -1, -1, 1])]
)
def test_rewards_line_up_with_observations_and_actions(tmp_path, name, env, values):
    policy = learnt(tmp_path, name, env)()
    found = [action_values(policy, [sign]) for sign in (-1, 1)]
    assert np.ravel(found) == pytest.approx(values, abs=0.05)
    assert [policy.act([sign]) for sign in (-1, 1)] == np.argmax(found, 1).tolist()


@every_algorithm
def test_masks_hold_in_exploring_acting_and_targets(tmp_path, name):
    policy = learnt(tmp_path, name, SometimesLegal, algorithm=unbiased(name) | {"epsilon": 0.9})()
    assert policy.value(one_hot(0, 2), mask=[1, 1, 1]) == pytest.approx(5.4, abs=0.5)
    assert [policy.act(one_hot(1, 2), mask=[1, 1, legal]) for legal in (0, 1)] == [1, 2]


def unbiased(name):
    """Huber's loss leans to the median, and priorities that are not weighted away to what is rare."""
    return ({} if name == "rainbow" else {"loss": "squared"}) | (
        {} if name == "dqn" else {"replay": {"importance_exponent": 1}}
    )


def test_munchausen_widens_the_action_gap_by_one_over_one_minus_its_weight(tmp_path):
    policy = learnt(tmp_path, "dqn", PaysTheAction, algorithm={"munchausen": 0.5, "reward_scale": 0.25, "epsilon": 1})()
    assert action_values(policy, [1]) == pytest.approx([1 - 1 / (1 - 0.5), 1], abs=0.05)
    with pytest.raises(InputError, match="or use iqn"):
        learnt(tmp_path / "refused", "rainbow", PaysTheAction, algorithm={"munchausen": 0.5})


def test_a_frame_stack_remembers(tmp_path):
    policy = learnt(tmp_path, "dqn", RememberTheBit, observations={"frame_stack": 4})()
    for bit in (0, 1):
        policy.reset()
        seen = [RememberTheBit.seen((2 * bit - 1) * (place == 0), place) for place in range(4)]
        assert policy.value(seen[0]) == pytest.approx(0.729, abs=0.05)
        assert [policy.act(obs) for obs in seen][-1] == bit


def test_a_reward_on_anothers_turn_reaches_the_agent_that_earned_it(tmp_path):
    policy = learnt(tmp_path, "dqn", TakeTurns, policies={"a": {}, "b": {}})("a")
    assert action_values(policy, one_hot(0, 3)) == pytest.approx([-1, 1], abs=0.05)


class PaysTwoEitherWay(OneStep):
    def reward(self, action):
        return self.np_random.choice([-2, 2])


def test_rainbow_puts_its_mass_on_the_atoms_where_the_returns_fall(tmp_path):
    actor = learnt(tmp_path, "rainbow", PaysTwoEitherWay, algorithm=unbiased("rainbow"))()._actor
    with torch.no_grad():
        chances = actor.algorithm.model(actor.algorithm.observe({"obs": torch.tensor([[-1.0], [1.0]])})).softmax(-1)
    assert chances.mean((0, 1)).numpy() == pytest.approx((one_hot(0, 15) + one_hot(4, 15)) / 2, abs=0.05)


class PaysSeldom(OneStep):
    """One step in ten, exactly."""

    steps = 0

    def reward(self, action):
        self.steps += 1
        return self.steps % 10 == 0


@pytest.mark.parametrize(("importance_exponent", "value"), [(1, 0.1), (0.4, 0.166)])
def test_importance_weights_undo_the_bias_of_priorities(tmp_path, importance_exponent, value):
    replay = {"prioritized": True, "importance_exponent": importance_exponent}
    policy = learnt(tmp_path, "dqn", PaysSeldom, algorithm={"loss": "squared", "epsilon": 1, "replay": replay})()
    assert np.mean([action_values(policy, [sign]) for sign in (-1, 1)]) == pytest.approx(value, abs=0.025)
