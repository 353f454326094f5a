"""A registered id is here what `make` makes of it, in every process."""

import itertools

import gymnasium as gym
import pytest
from gymnasium.envs.registration import WrapperSpec
from support import rows, script, small, train

import steadyrl as rl
from steadyrl import tune

SCRIPT = """
import gymnasium as gym, pettingzoo, steadyrl as rl, torch
from gymnasium.envs.registration import WrapperSpec
from support import outcome, rows, small, train
from support.envs import Walk
from pathlib import Path

class Pay(gym.RewardWrapper):
    def __init__(self, env, amount):
        super().__init__(env)
        self.amount = amount
    def reward(self, reward):
        return self.amount * torch.ones(()).element_size() / 8

class Mine(Walk): ...

torch.set_default_dtype(torch.float64)

paid = WrapperSpec("Pay", "__main__:Pay", {"amount": 2.0})
gym.register("own/Inner-v0", "__main__:Mine", max_episode_steps=5, kwargs={"length": 50})
gym.register("own/Outer-v0", lambda: gym.make("own/Inner-v0"), additional_wrappers=(paid,))
train(small("own/Outer-v0", stop={"steps": 64}), "nested", workers=1)
print(rows(Path("nested"))[-1]["return_mean"])

pettingzoo.register("aec", "own/tictactoe-v3", pettingzoo.spec("aec", "classic/rps-v2").entry_point, max_cycles=3)
train(small("own/tictactoe-v3", stop={"steps": 64}), "game", workers=1)
print(rows(Path("game"))[-1]["length_mean"])
try:
    rl.Config("tictactoe_v3")
except rl.InputError as error:
    print("own/tictactoe-v3" in str(error))
"""


@pytest.fixture
def register():
    yield lambda *arguments, **keywords: gym.register("Mine-v0", *arguments, **keywords)
    del gym.registry["Mine-v0"]


def test_ids_of_a_script_reach_a_worker_with_namespace_arguments_wrappers_and_limit(tmp_path):
    pytest.importorskip("pettingzoo.classic.rps.rps")
    done = script(SCRIPT, tmp_path)
    assert done.stdout.split() == ["10.0", "6.0", "True"], done.stderr


def test_registered_wrappers_see_the_registered_limit(tmp_path, register):
    timed = WrapperSpec("TimeAwareObservation", "gymnasium.wrappers:TimeAwareObservation", {})
    register("support.envs:Walk", max_episode_steps=6, additional_wrappers=(timed,))
    train(small("Mine-v0", stop={"steps": 64}), tmp_path)
    assert rl.load_policy(tmp_path).observation_space == gym.make("Mine-v0").observation_space
    assert rows(tmp_path)[-1]["length_mean"] == 6


@pytest.mark.parametrize(
    "given", [{"full_action_space": True}, {"obs_type": "ram"}, {"frameskip": 2}, {"frameskip": (2, 5)}, {"mode": 1}]
)
def test_an_atari_id_keeps_its_arguments_and_limit(register, given):
    pytest.importorskip("ale_py")
    register("ale_py.env:AtariEnv", max_episode_steps=9, kwargs={"game": "pong"} | given)
    source, theirs = rl.Config("Mine-v0")._env, gym.make("Mine-v0").unwrapped
    ours = source.make(0).unwrapped
    ours.reset(seed=0), theirs.reset(seed=0)
    assert (source.time_limit, ours.action_space) == (9, theirs.action_space)
    if "obs_type" in given:
        assert ours.observation_space == theirs.observation_space
        return

    def skips(env, ale):
        frames = [(env.step(0), ale.getEpisodeFrameNumber())[1] for _ in range(30)]
        return {after - before for before, after in itertools.pairwise(frames)}

    assert skips(ours, ours._ale) == skips(theirs, theirs.ale)
    assert ours._ale.cloneState().getCurrentMode() == theirs.ale.cloneState().getCurrentMode()


@pytest.mark.parametrize(
    "space", [tune.uniform(0, 1), {"grid_search": [1]}, {"loguniform": [1, 2]}, [{"deep": tune.choice([1])}]]
)
def test_a_search_space_is_not_taken_for_a_value(space):
    with pytest.raises(rl.InputError, match=r"env_config.offset.* is a search space"):
        rl.Config(env="support.envs:Walk", env_config={"offset": space})
