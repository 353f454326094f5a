"""A policy that was trained behind a normalising wrapper acts behind the same statistics everywhere."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from support import outcome, rows, small, train

import steadyrl as rl

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Far(gym.Env):
    """Shows `level` ± 1 in turn, and pays 10 a step."""

    observation_space, action_space = gym.spaces.Box(0, 999, (1,)), gym.spaces.Discrete(2)

    def __init__(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([self.level + 1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.level + (-1) ** self.time]), 10.0, self.time == 3, False, {}


class Whitened(wrappers.NormalizeObservation):
    def step(self, action):
        observation, *others, _ = super().step(action)
        return observation, *others, {"metrics": {"seen": observation[0]}}


def single(level=5):
    return wrappers.NormalizeReward(Whitened(Far(level)))


def vector(level=5):
    return gym.vector.SyncVectorEnv([lambda: single(level)] * 4)


@pytest.mark.parametrize("env", [single, vector])
def test_an_evaluation_sees_trainings_statistics_and_unscaled_rewards(tmp_path, env):
    train(small(env, evaluation={"every": 128, "episodes": 4, "env_config": {"level": 25}}), tmp_path)
    for scores in (rows(tmp_path)[-1]["evaluation"], rl.evaluate(tmp_path, {"env": env})):
        assert scores["custom"]["seen"] == pytest.approx((24 - 5) / 1, abs=0.3)
        assert scores["return_mean"] == pytest.approx(30)


def test_a_resume_keeps_the_statistics(tmp_path):
    config = small(single, evaluation={"every": 64, "episodes": 2})
    train(config | {"stop": {"steps": 192}}, tmp_path / "whole")
    train(config | {"stop": {"steps": 64}}, tmp_path / "parts")
    assert rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 192}, env=single).run()["exact"]
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_a_loaded_policy_acts_only_once_the_env_has_its_statistics(tmp_path):
    train(small(single), tmp_path)
    policy, env = rl.load_policy(tmp_path), single(25)
    with pytest.raises(rl.InputError, match="restore_statistics"):
        policy.act(env.reset()[0])
    with pytest.raises(rl.InputError, match="lacks the normalising wrapper"):
        policy.restore_statistics(Far(5))
    policy.restore_statistics(env)
    assert env.reset()[0] == env.reset()[0] == pytest.approx(26 - 5, abs=0.3)
    assert policy.act(env.reset()[0]) in env.action_space
