"""What an env says in `info` is reported, or named once; and its close() runs to its end."""

import logging
import time

import gymnasium as gym
import numpy as np
import pytest
from support import events, rows, small, summary, train

import steadyrl as rl
from steadyrl.collect.env_group import EnvGroupSpec
from steadyrl.collect.env_pool import EnvPool
from steadyrl.collect.episode_stats import EpisodeStats
from steadyrl.core.experience import Episode
from steadyrl.workers import base, open_pool

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Goal(gym.Env):
    """Of four envs, the first always succeeds. `ending(success)` is the info of the last step."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, env_index, ending, on_the_way=None):
        self.success, self.ending, self.on_the_way = env_index % 4 == 0, ending, on_the_way or {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = self.ending(self.success) if self.time == 3 else self.on_the_way
        return np.float32([self.time]), 1.0, self.time == 3, False, info


def vector(mode):
    return lambda make: lambda: gym.vector.SyncVectorEnv([lambda n=n: make(n) for n in range(4)], autoreset_mode=mode)


@pytest.mark.parametrize("kind", [lambda make: make, *map(vector, ("NextStep", "SameStep"))])
@pytest.mark.parametrize(
    "ending", [lambda it: {"is_success": np.float32(it)}, lambda it: {"is_success": True} if it else {}]
)
def test_success_rate_is_the_share_of_episodes_that_end_in_success(tmp_path, kind, ending):
    evaluation = {"every": 64, "episodes": 4, "best_by": "success_rate"}
    config = small(kind(lambda env_index: Goal(env_index, ending)), evaluation=evaluation)
    train(config | {"stop": {"success_rate": 0.25, "steps": 999}}, tmp_path)
    (row,) = rows(tmp_path)
    assert (
        row["success_rate"] == row["policies"]["default"]["success_rate"] == row["evaluation"]["success_rate"] == 0.25
    )
    assert "success_rate" in summary(tmp_path)["reason"] and (tmp_path / "policy-best").exists()


def test_whatever_no_report_holds_is_named_once_in_a_run(tmp_path):
    def make(env_index):
        metrics = {"path": np.zeros(3), "town": np.str_("Oslo"), "deep": {"gap": np.nan}, "fuel": np.ones((1, 1))}
        return Goal(env_index, lambda _: {"metrics": metrics, "is_success": [1, 0]}, {"metrics": {"speed": 1}})

    train(small(make, stop={"steps": 128}, evaluation={"every": 64, "episodes": 1}), tmp_path)
    rl.Trainer.resume(tmp_path, {"stop.steps": 256}, env=make).run()
    named = sorted(event["name"] for event in events(tmp_path, "left_out"))
    assert named == ["deep.gap", "is_success", "path", "speed", "town"]
    assert rows(tmp_path)[-1]["custom"] == {"fuel": 1} and "success_rate" not in rows(tmp_path)[-1]


def test_an_async_vector_without_shared_memory_makes_no_false_transition(tmp_path):
    def make():
        return gym.vector.AsyncVectorEnv([lambda: Goal(0, lambda _: {})] * 4, shared_memory=False)

    train(small(make, stop={"steps": 64}), tmp_path)
    assert (rows(tmp_path)[-1]["length_mean"], rows(tmp_path)[-1]["return_mean"]) == (3, 3)


def closing(action):
    return lambda: type("Closing", (Goal,), {"close": lambda self: action()})(0, lambda _: {})


def test_close_runs_to_its_end_on_a_worker_whatever_the_step_timeout(tmp_path):
    env = closing(lambda: (time.sleep(base.CLOSE_SECONDS + 0.5), (tmp_path / "written").touch()))
    train(small(env, num_envs=1, stop={"steps": 64}, resources={"step_timeout": 1}), tmp_path / "run", workers=1)
    assert (tmp_path / "written").exists()


@pytest.mark.parametrize(
    ("backend", "action", "told"),
    [
        ("process", lambda: time.sleep(99), "resources.close_timeout"),
        ("inline", lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_close_that_is_cut_off_or_fails_is_told(caplog, backend, action, told):
    with caplog.at_level(logging.WARNING), open_pool(backend) as pool:
        EnvPool(pool, EnvGroupSpec(rl.Config(env=closing(action))._env, 0, 1, close_timeout=0.2), 1).env_info()
    assert told in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_many_episodes_at_once_leave_the_windows_that_they_leave_one_by_one(seed):
    draw, episodes = np.random.default_rng(seed), []
    for step in range(200):
        env, (other, metric, success, infinite) = int(draw.integers(3)), draw.random(4) < [0.02, 0.02, 0.02, 0.3]
        returns, players = {"x": np.inf if infinite else draw.random()}, {"x": "b" if other else "a"}
        metrics, successes = {"x": {"m": draw.random()}} if metric else {}, {"x": 1.0} if success else {}
        episodes.append(Episode(step, env, 0, step, returns, players, metrics, [], successes))
    at_once, one_by_one = (EpisodeStats(10, {"a": range(2)}) for _ in range(2))
    at_once.add(episodes)
    for episode in episodes:
        one_by_one.add([episode])
    assert at_once.state() == one_by_one.state()
