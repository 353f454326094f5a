"""The setting `wrappers`, against the same wrappers put on by hand."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from support import outcome, rows, small, train
from support.commands import call
from support.envs import Walk

import steadyrl as rl
from steadyrl.core.documents import Document, to_yaml

FILE = """
import gymnasium

class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, amount=0.0):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount

def halved(reward):
    return reward / 2
"""


def made(env, listed, **settings):
    return rl.Config(env=env, wrappers=listed, **settings)._env.make(0)


def episode_length(env):
    env.reset(seed=0)
    return next(n for n in range(1, 9999) if any(env.step(env.action_space.sample())[2:4]))


def test_wrappers_train_and_evaluate_as_those_put_on_by_hand(tmp_path):
    def by_hand():
        return wrappers.ClipReward(wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3), max_reward=0.5)

    listed = [{"FrameStackObservation": {"stack_size": 3}}, (wrappers.ClipReward, {"max_reward": 0.5})]
    settings = {"evaluation": {"every": 128, "episodes": 2}}
    train(small(by_hand, **settings), tmp_path / "hand")
    train(small("CartPole-v1", wrappers=listed, **settings) | {"stop": {"steps": 128}}, tmp_path / "run", workers=1)
    rl.Trainer.resume(tmp_path / "run", {"stop.steps": 256, "resources.workers": 0}).run()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "hand")
    assert rl.evaluate(tmp_path / "run") == rl.evaluate(tmp_path / "hand", {"env": by_hand})


def test_a_run_keeps_the_files_of_its_wrappers_and_of_their_functions(tmp_path):
    (tmp_path / "mine.py").write_text(FILE)
    listed = [{"mine.py:Bonus": {"amount": 5}}, {"TransformReward": {"func": "mine.py:halved"}}]
    (tmp_path / "c.yaml").write_text(to_yaml(small("CartPole-v1", wrappers=listed, stop={"steps": 64})))
    train(tmp_path / "c.yaml", tmp_path / "run")
    (tmp_path / "mine.py").unlink()
    scores = rl.evaluate(tmp_path / "run", episodes=2)
    assert scores["return_mean"] == 3 * scores["length_mean"]


def test_one_wrapper_on_the_command_line_needs_no_list(tmp_path):
    (tmp_path / "c.yaml").write_text(to_yaml(small("CartPole-v1", stop={"steps": 64})))
    assert (
        call("train", tmp_path / "c.yaml", "wrappers=TimeAwareObservation", "--out", tmp_path / "run").returncode == 0
    )
    assert rl.load_policy(tmp_path / "run").observation_space.shape == (5,)
    assert Document.read(tmp_path / "run" / "config.yaml").data["wrappers"] == ["TimeAwareObservation"]


def test_a_list_is_a_tuple_where_the_wrapper_asks_for_one_and_a_partial_is_its_arguments():
    assert made("CartPole-v1", [{"ReshapeObservation": {"shape": [2, 2]}}]).reset()[0].shape == (2, 2)
    assert made("CartPole-v1", functools.partial(wrappers.DelayObservation, delay=2)).delay == 2


def test_an_env_that_is_no_gymnasium_env_can_be_wrapped():
    class Old:
        observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

        def reset(self):
            return np.zeros(1, np.float32)

        def step(self, action):
            return np.ones(1, np.float32), 7.0, True, {}

    env = made(Old, {"ClipReward": {"max_reward": 2}})
    env.reset(seed=0)
    assert env.step(0)[1:4] == (2, True, False)


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_vector_takes_wrappers_of_single_envs_and_of_vectors(kind):
    listed = [{"FrameStackObservation": {"stack_size": 3}}, "FlattenObservation"]
    env = made(lambda: kind([Walk] * 2), listed)
    assert isinstance(env, wrappers.vector.FlattenObservation) and env.reset(seed=0)[0].shape == (2, 6)
    env.close()


def test_pettingzoo_wrappers_are_known_by_name():
    pettingzoo = pytest.importorskip("pettingzoo.utils.wrappers")
    assert isinstance(made("tictactoe_v3", [{"MultiEpisodeEnv": {"num_episodes": 2}}]), pettingzoo.MultiEpisodeEnv)


def test_a_registered_limit_lies_under_the_wrappers_and_max_episode_steps_counts_the_agents_steps():
    skip = {"MaxAndSkipObservation": {"skip": 4}}
    assert episode_length(made("Pendulum-v1", skip)) == 50
    assert episode_length(made("Pendulum-v1", skip, max_episode_steps=120)) == 120
    assert made("Pendulum-v1", "TimeAwareObservation", max_episode_steps=300).observation_space.high[-1] == 300


@pytest.mark.parametrize("steps", [3, 5, 8])
@pytest.mark.parametrize("vector", [False, True])
def test_max_episode_steps_replaces_a_limit_inside_a_factorys_env(tmp_path, steps, vector):
    def make():
        return wrappers.TimeLimit(Walk(), 5)

    env = (lambda: gym.vector.SyncVectorEnv([make] * 4)) if vector else make
    train(small(env, max_episode_steps=steps, stop={"steps": 64}), tmp_path)
    assert rows(tmp_path)[-1]["length_mean"] == steps


def test_a_limit_that_cannot_be_raised_is_refused():
    with pytest.raises(rl.InputError, match=r"max_episode_steps is 300.*limit of 200"):
        made(lambda: wrappers.TimeAwareObservation(gym.make("Pendulum-v1")), [], max_episode_steps=300)


@pytest.mark.parametrize(
    ("listed", "told"),
    [
        (["FlattenObservaton"], "Did you mean FlattenObservation"),
        (["gymnasium.wrappers.ClipAction"], "Did you mean gymnasium.wrappers:ClipAction"),
        ([{"DelayObservation": {"dely": 1}}], "Did you mean delay"),
        (["DelayObservation"], "cannot wrap(.|\n)*delay"),
        ([{"name": "DelayObservation", "delay": 1}], "no wrapper. Write each as"),
        ([lambda env: None], "returns a NoneType"),
    ],
)
def test_a_bad_wrapper_is_refused_before_anything_is_written(tmp_path, listed, told):
    with pytest.raises(rl.InputError, match=f"wrappers .*{told}"):
        rl.Trainer(small("CartPole-v1", wrappers=listed), out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_limit_in_the_envs_own_code_that_comes_first_is_named(tmp_path):
    pytest.importorskip("mpe2")
    config = small("simple_spread_v4", env_config={"max_cycles": 3}, max_episode_steps=9, stop={"steps": 64})
    with pytest.warns(RuntimeWarning, match="max_episode_steps is 9, but the env itself truncated an episode after 3"):
        train(config, tmp_path)
