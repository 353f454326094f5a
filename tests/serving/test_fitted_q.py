"""Fitted Q evaluation against values that are worked out exactly."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import small, train
from support.commands import call
from support.probes import RememberTheBit

import steadyrl as rl

QUICK = {"fqe.hidden": [32], "fqe.updates": 4, "fqe.lr": 0.02, "fqe.gamma": 0.8, "fqe.compile": False}
# [state, action]. Each step ends the episode with the chance ENDS.
MOVES, REWARDS, ENDS = np.array([[1, 2], [2, 0], [0, 1]]), np.array([[1.0, -1], [0, 3], [-2, 2]]), 0.1


class Ring(gym.Env):
    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return np.float32([0]), {}

    def step(self, action):
        reward, self.state = REWARDS[self.state, action], MOVES[self.state, action]
        return np.float32([self.state]), reward, self.np_random.random() < ENDS, False, {}


def log(path, env, choose, episodes):
    """As a table. Episodes are cut after 4 steps, so the estimate must join pieces of several."""
    lines = ["episode,obs,action,reward,next_obs,terminated,truncated"]
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        for step in range(4):
            after, reward, terminated, *_ = env.step(action := choose(int(obs[0])))
            lines.append(f"{episode},{obs[0]},{action},{reward},{after[0]},{terminated:d},{step == 3:d}")
            obs = after
            if terminated:
                break
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    config = small(Ring, max_episode_steps=8, stop={"steps": 64}, algorithm={"reward_scale": 5})
    train(config, run := tmp_path_factory.mktemp("ring"))
    return run, [rl.load_policy(run).act([state]) for state in range(3)]


def test_the_estimate_is_the_value_under_the_time_limit(ring, tmp_path):
    (run, actions), random = ring, np.random.default_rng(0)
    values = np.zeros(3)
    for _ in range(8):
        values = REWARDS[range(3), actions] + 0.8 * (1 - ENDS) * values[MOVES[range(3), actions]]
    data = log(tmp_path / "log.csv", Ring(), lambda _: random.integers(2), 1000)
    found = rl.evaluate_on_data(run, data, QUICK | {"data.time_limit": None})
    (low, high), error = found["interval"], abs(found["discounted_return"] - values[0])
    assert low < values[0] < high and error < 0.25 and high - low < 1.2, (found, values)
    assert abs(found["data_discounted_return"] - values[0]) > 2
    assert (found["horizon"], found["outside_share"], found["leaves_data"]) == (8, 0, False)


def test_it_says_where_the_policy_leaves_the_data(ring, tmp_path):
    (run, actions), random = ring, np.random.default_rng(0)
    data = log(tmp_path / "log.csv", Ring(), lambda it: 1 - actions[2] if it == 2 else random.integers(2), 200)
    done = call("eval", run, "--data", data, "fqe.horizon=1", "fqe.updates=1", "fqe.compile=false")
    assert "leaves the data" in done.stdout and "100% of those where obs[0] is above 1" in done.stdout, done
    assert "95% interval" in done.stdout
    assert "--episodes has no effect" in call("eval", run, "--data", data, "--episodes", 3).stderr
    assert "Did you mean gamma?" in call("eval", run, "--data", data, "fqe.gama=1").stderr
    assert "needs 5" in call("eval", run, "--data", log(tmp_path / "few.csv", Ring(), lambda _: 0, 2)).stderr


def test_a_run_with_no_env_takes_the_datas_time_limit_and_a_minari_sets_units(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    np.savez(logs / "1.npz", obs=np.eye(3).repeat(6, 0), actions=np.linspace(-1, 1, 18), rewards=np.ones(18))
    config = {"data": {"path": logs, "time_limit": 3}, "model": {"hidden": [4]}, "numerics": {"compile": False}}
    train(config | {"collect_steps": 2, "stop": {"steps": 2}}, run := tmp_path / "run")
    assert rl.evaluate_on_data(run, logs, QUICK)["horizon"] == 3
    train(small("Pendulum-v1", max_episode_steps=4, stop={"steps": 64}), tmp_path / "other")
    rl.record(tmp_path / "other", tmp_path / "set", episodes=5)
    found = rl.evaluate_on_data(run, tmp_path / "set", QUICK | {"data.action_bounds": [-2, 2]})
    assert (found["horizon"], found["transitions"]) == (4, 20)


def test_a_policy_with_memory_is_followed_along_each_episode(tmp_path):
    """On its own episodes, which are certain once the bit is drawn, the estimate must be their mean."""
    train(small(RememberTheBit, model={"memory": "gru", "memory_size": 8}, stop={"steps": 64}), run := tmp_path / "run")
    played = rl.record(run, tmp_path / "set", {"env": RememberTheBit}, episodes=60)
    settings = "fqe.gamma=1", "fqe.horizon=4", "fqe.updates=8", "fqe.lr=0.02", "fqe.compile=false"
    found = json.loads(call("eval", run, "--data", tmp_path / "set", "--json", *settings).stdout)
    assert found["data_discounted_return"] == pytest.approx(played["return_mean"]) and found["outside_share"] == 0
    assert found["discounted_return"] == pytest.approx(played["return_mean"], abs=0.05)
