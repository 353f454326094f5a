"""What an algorithm is fed from stored episodes, against sums worked out step by step."""

from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.logs import LENGTHS, LIMIT, columns, log, saved, true_transitions

import steadyrl as rl
from steadyrl.algorithms.dqn import DQN
from steadyrl.core.spaces import Spaces
from steadyrl.data import columns as column_module
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.actor import ActionCodec
from steadyrl.nets.columns import fetch

GAMMA = 0.5


class WithReturns(DQN):
    needs_returns = True


@pytest.fixture
def learner_of(tmp_path):
    trainers = []

    def opened(algorithm=None, validation=0, **sections):
        data = {"path": saved(tmp_path, columns("next_obs done")), "share": 1, "validation": validation}
        algorithm = {"name": "dqn", "gamma": GAMMA, "batch_size": 32, "n_step": 1} | (algorithm or {})
        config = {"data": data, "algorithm": algorithm, "model": {"hidden": [4]}, "numerics": {"compile": False}}
        trainers.append(rl.Trainer(config | sections, out=tmp_path / "run"))
        run = trainers[-1]._session.run
        return run.learners["default"], run.schedules.at("default", 0)

    yield opened
    for trainer in trainers:
        trainer.close()


def drawn(learner, live, updates=8):
    stacks = [fetch(it) for it in learner._feed.batches(None, range(updates), live)]
    return {path: np.concatenate([it[path] for it in stacks]) for path in stacks[0]}


def rows_of(stack, *paths):
    return zip(*(stack[path].reshape(-1, *stack[path].shape[2:]).tolist() for path in paths))


def test_every_transition_is_drawn_as_often(learner_of):
    stack = drawn(*learner_of(), updates=200)
    counts = Counter(tuple(obs) for (obs,) in rows_of(stack, "obs/obs"))
    assert sorted(map(list, counts)) == [it[0] for it in true_transitions()]
    assert all(abs(count - 6400 / 30) < 4 * (6400 / 30) ** 0.5 for count in counts.values())
    assert np.allclose(stack["weight"].sum(1), 1)


def test_returns_and_frames_stay_within_their_episode(learner_of, monkeypatch):
    monkeypatch.setattr(column_module, "CHUNK_BYTES", 300)
    algorithm = {"name": WithReturns, "n_step": 3, "reward_scale": 2}
    stack = drawn(*learner_of(algorithm, observations={"frame_stack": 2}))
    paths = ("obs/obs", "next_obs/obs", "action/discrete", "reward", "discount")
    for obs, after, action, reward, discount, *rest in rows_of(stack, *paths, "return_to_go", "final_discount"):
        episode, t = map(int, obs[-1])
        rewards = [2 * (10 * episode + step) * GAMMA ** (step - t) for step in range(t, LENGTHS[episode])]
        steps, is_cut = min(3, len(rewards)), LENGTHS[episode] == LIMIT
        assert obs[0] == ([episode, t - 1] if t else [0, 0]) and action == [(episode + t) % 3]
        assert after == [[episode, t + steps - 1], [episode, t + steps]]
        assert (reward, discount) == (sum(rewards[:3]), GAMMA**steps * (is_cut or len(rewards) > 3))
        assert rest == [sum(rewards), GAMMA ** len(rewards) * is_cut]


def test_a_memorys_window_has_the_earlier_steps_and_their_actions(learner_of):
    stack = drawn(*learner_of(model={"hidden": [4], "memory": "gru", "sequence_length": 2, "burn_in": 2}))
    for (episode, t), before in rows_of(stack, "window/obs", "memory/previous_action"):
        assert before == [float(t > 0 and action == (episode + t - 1) % 3) for action in range(3)]
    window = stack["window/obs"].reshape(8, -1, 16, 2)[:, 2:]
    at_times = np.take_along_axis(window, stack["times/obs"][..., None], 1)
    assert np.array_equal(at_times.reshape(8, 32, 2), stack["obs/obs"]) and not stack["memory/recurrent"].any()


def test_validation_episodes_reach_neither_batches_nor_the_normaliser(learner_of):
    learner, live = learner_of(validation=0.3, observations={"normalize": True})
    stored = learner._feed._stored
    held_out = fetch(stored.draw(stored.buffer.validation, 4, np.random.default_rng(0), live))["obs/obs"]
    trained, held_out = set(drawn(learner, live)["obs/obs"][..., 0].flat), set(held_out[..., 0].flat)
    assert len(held_out) == 2 and trained == set(range(7)) - held_out
    seen, (normalizer,) = log()["obs"][np.isin(log()["episode"], list(trained))], learner._normalizers().values()
    assert np.allclose(normalizer.mean, seen.mean(0)) and np.allclose(normalizer.deviation, seen.std(0))


def test_targets_are_synced_by_the_count_of_updates(learner_of):
    stack = drawn(*learner_of({"target_sync_every": 50, "tau": 1}), updates=130)
    assert stack["target_mix"].nonzero()[0].tolist() == [49, 99]


@pytest.mark.parametrize("scale", ["linear", "log"])
def test_an_action_is_the_same_after_going_to_the_policys_units_and_back(scale):
    space = spaces.Dict(push=spaces.Box(np.float32([-1, 2]), np.float32([5, 3])), gear=spaces.Discrete(3, start=-1))
    codec = ActionCodec(Spaces.of(spaces.Discrete(2), space), ActionSettings(scale=scale))
    given = {"push": np.float32([[-1, 2.5], [0.01, 3]]), "gear": np.array([-1, 1])}
    back = codec({kind: torch.from_numpy(codec.inverse(given, kind)) for kind in ("discrete", "continuous")})
    assert all(np.allclose(back[key], given[key], 1e-4) for key in given)
