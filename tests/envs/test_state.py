"""What an env or a wrapper keeps across resets is saved, or the run is not called exact."""

import collections
import copy
import datetime
import itertools
import time
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from support import events, outcome, rows, small, summary, train
from support.envs import Walk

import steadyrl as rl
from steadyrl.envs.copies import copy_of, decoded, encoded
from steadyrl.runs.state import load_state, save_state

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Quiz(gym.Env):
    """Every episode starts alike, and only its last reward shows which item it took."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.item, self.time = self.take(), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), action * float(self.item) * (self.time == 5), self.time == 5, False, {}


class Cursor(Quiz):
    taken = 0

    def take(self):
        self.taken += 1
        return self.taken


class Loader:
    def __init__(self):
        self.order, self.place, self.random = np.arange(9000), 0, np.random.RandomState(0)
        self.table = {"big": np.ones((1000, 1000)), "visits": np.zeros(9000)}


class Loaded(Quiz):
    def __init__(self):
        self.loader = Loader()

    def take(self):
        own, self.began = self.loader, (datetime.datetime.now(), time.time_ns())[self.loader.place % 2]
        own.place = (own.place + 1) % 3
        if not own.place:
            own.random.shuffle(own.order)
        own.table["visits"][7] += 1
        return own.order[own.place] / 9000 + own.table["visits"][7]


class Streamed(Quiz):
    def __init__(self):
        self.items = (n / 2 for n in itertools.count())

    def take(self):
        return next(self.items)


class Shared(Quiz):
    taken = 0

    def take(self):
        Shared.taken += 1
        return Shared.taken / 2


class Replaced(Quiz):
    def __init__(self):
        self.level = types.SimpleNamespace(number=0)

    def take(self):
        self.level = types.SimpleNamespace(number=self.level.number + 1)
        return 1 + (self.level.number > 9)


class Bonus(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.visits = collections.defaultdict(lambda: 1)

    def step(self, action):
        observation, reward, *others = self.env.step(action)
        self.visits[int(action), "seen"] += 1
        return observation, reward + self.visits[int(action), "seen"] ** -0.5, *others


class Saving(Cursor):
    def get_state(self):
        return [self.taken, self.item, self.time]

    def set_state(self, state):
        self.taken, self.item, self.time = state


class Searchable(Cursor):
    def get_state(self):
        return copy.copy(self)

    def set_state(self, state):
        vars(self).update(vars(state))


def whole_and_resumed(folder, env, **settings):
    config = small(
        env, num_envs=2, collect_steps=32, report_every=32, evaluation={"every": 32, "episodes": 2}, **settings
    )
    train(config | {"stop": {"steps": 128}}, folder / "whole")
    train(config | {"stop": {"steps": 64}}, folder / "parts")
    for steps in (96, 128):
        rl.Trainer.resume(folder / "parts", {"stop.steps": steps}, env=env).run()
    return outcome(folder / "whole"), outcome(folder / "parts")


@pytest.mark.parametrize(
    "env",
    [
        Cursor,
        Loaded,
        Searchable,
        lambda: Bonus(Walk(length=4)),
        lambda: wrappers.FrameStackObservation(Bonus(Saving()), 3),
        lambda: wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")),
    ],
    ids=["cursor", "loader", "get_state of another kind", "wrapper", "wrappers round get_state", "clocks"],
)
def test_what_outlives_a_reset_is_restored_in_training_and_evaluation(tmp_path, env):
    whole, resumed = whole_and_resumed(tmp_path, env)
    assert resumed == whole and whole["exact"]


@pytest.mark.parametrize(("env", "name"), [(Streamed, "Streamed.items"), (Shared, "Shared.taken")])
def test_what_cannot_be_restored_is_named_and_the_run_is_not_exact(tmp_path, env, name):
    whole, resumed = whole_and_resumed(tmp_path, env)
    assert whole["exact"] and not resumed["exact"]
    assert name in events(tmp_path / "parts", "state_lost")[0]["message"]


@pytest.mark.parametrize("env", [Cursor, Loaded, Streamed, Saving, None])
def test_every_evaluation_plays_the_same_episodes(tmp_path, env):
    class Paid(gym.ActionWrapper):
        def action(self, action):
            return 1

    def make():
        return Paid(env()) if env else gym.vector.SyncVectorEnv([lambda: Paid(Cursor())])

    train(small(make, num_envs=1, evaluation={"every": 64, "episodes": 4}, stop={"steps": 192}), tmp_path)
    assert len({row["evaluation"]["return_mean"] for row in rows(tmp_path)}) == 1


@pytest.mark.parametrize("where", ["step", "reset"])
def test_an_env_that_is_rebuilt_after_a_fault_keeps_its_place(tmp_path, where):
    faults = []

    class Failing(Cursor):
        def take(self):
            return self.fail("reset") or super().take()

        def step(self, action):
            return self.fail("step") or super().step(action)

        def fail(self, here):
            if here == where and self.taken == 3 and faults:
                raise faults.pop()

    train(small(Failing, stop={"steps": 128}), tmp_path / "calm")
    faults.append(OSError("gone"))
    train(small(Failing, stop={"steps": 128}), tmp_path / "stormy")
    assert not faults and outcome(tmp_path / "stormy") == outcome(tmp_path / "calm")


def test_an_env_that_wears_out_goes_on_as_a_new_one(tmp_path):
    class Wearing(Walk):
        steps = 0

        def step(self, action):
            self.steps += 1
            assert self.steps < 23
            return super().step(action)

    settings = {"env_config": {"length": 5}, "stop": {"steps": 128}}
    assert (
        train(small(Wearing, **settings), tmp_path / "a")["policies"]
        == train(small(Walk, **settings), tmp_path / "b")["policies"]
    )
    assert "Wearing.steps" in events(tmp_path / "a", "state_lost")[0]["message"]


def test_an_env_that_forbids_replay_plays_every_episode_that_it_begins(tmp_path):
    begun, played = [], set()

    class Orders(Quiz):
        replayable = False

        def take(self):
            begun.append(len(begun))
            return begun[-1]

        def step(self, action):
            played.add(self.item)
            return super().step(action)

    train(small(Orders, stop={"steps": 64}), tmp_path)
    rl.Trainer.resume(tmp_path, {"stop.steps": 128}, env=Orders).run()
    assert played == set(begun) and not summary(tmp_path)["exact"]


def test_values_keep_their_types_through_a_checkpoint(tmp_path):
    values = [
        {(1, "a"): [2.5, None], 3: {4}},
        collections.deque([np.float32(1), b"x"], 5),
        collections.Counter("hello"),
        {"nested": collections.defaultdict(list, a=[2**80])},
        np.int8(3),
    ]
    save_state(tmp_path / "state", {"values": [encoded(copy_of(value, 9999)) for value in values]})
    back = [decoded(saved, None, in_place=False) for saved in load_state(tmp_path / "state")["values"]]
    assert repr(back) == repr(values)


@pytest.mark.parametrize("game", ["Qbert", "Tetris"])
def test_a_new_emulator_plays_its_first_episode_like_its_later_ones(game):
    pytest.importorskip("ale_py")
    env = rl.Config(f"ALE/{game}-v5")._env.make(0)
    first, second = (
        [env.reset(seed=1)[0], *(env.step(n % 3)[0] for n in range(60)), env._ale.getRAM()] for _ in range(2)
    )
    np.testing.assert_equal(first, second)


def test_an_object_that_cannot_be_saved_is_named_though_its_loss_shows_only_later(tmp_path):
    whole, resumed = whole_and_resumed(tmp_path, Replaced)
    assert (whole["exact"], resumed["exact"]) == (True, False)
    assert "Replaced.level" in events(tmp_path / "parts", "state_lost")[0]["message"]


def test_an_evaluation_leaves_alone_what_the_env_shares_with_the_script(tmp_path):
    curriculum, log = types.SimpleNamespace(level=1), []

    class Follows(Quiz):
        def __init__(self):
            self.curriculum, self.log = curriculum, log

        def take(self):
            self.log.append(self.curriculum.level)
            return self.curriculum.level

    with rl.Trainer(small(Follows, evaluation={"every": 64, "episodes": 2}), out=tmp_path) as trainer:
        while not trainer.done:
            trainer.train()
            curriculum.level += 1
    assert (curriculum.level, set(log)) == (5, {1, 2, 3, 4})
