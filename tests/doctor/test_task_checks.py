"""The kinds of hard task are told apart, on real envs, and every algorithm takes the advice that it is given."""

import pkgutil
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
from support import small, train

import steadyrl as rl
from steadyrl.algorithms import BUILT_IN
from steadyrl.doctor import task_checks
from steadyrl.doctor.diagnosis import diagnose
from steadyrl.doctor.settings import DoctorSettings
from steadyrl.driver.assembly import start_source
from steadyrl.driver.dry_run import describe
from steadyrl.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LEDGE = "support.goals:Ledge"
CURIOSITY, PINK = {"algorithm.curiosity": 1}, {"algorithm.noise_exponent": 1}


class Lottery(gym.Env):
    """Episodes of 20 steps, of which a share ends early, with `prize`. Every other step pays `usual`."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, share, usual=0, prize=1):
        self.share, self.usual, self.prize = share, usual, prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.wins = 0, self.np_random.random() < self.share
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        won = self.wins and self.steps == 19
        return np.zeros(1, np.float32), self.prize if won else self.usual, won, self.steps == 20, {}


class Echo(Lottery):
    """Pays for naming the bit that was shown `lag` steps ago."""

    observation_space = gym.spaces.Discrete(2)

    def __init__(self, lag):
        self.lag = lag

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.steps, self.bits = 0, self.np_random.integers(2, size=51).tolist()
        return self.bits[0], {}

    def step(self, action):
        reward, self.steps = action == self.bits[self.steps - self.lag], self.steps + 1
        return self.bits[self.steps], float(reward), False, self.steps == 50, {}


def positions_only():
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda seen: seen[::2], gym.spaces.Box(-5, 5, (2,)))


@pytest.fixture
def advice(tmp_path, monkeypatch):
    """By code, from a short run of a policy that stays random."""
    monkeypatch.setattr(task_checks, "PATIENCE", 1000)
    monkeypatch.setattr(task_checks, "_SPARSE_PATIENCE", 3000)
    monkeypatch.setattr("steadyrl.doctor.rollout_stats._FIRST_COMPARISON", 1000)

    def advice(env, **env_config):
        sizes = {"num_envs": 16, "collect_steps": 1024, "report_every": 1024, "stop": {"steps": 3072}}
        config = small(env, env_config=env_config, algorithm={"lr": 0, "epochs": 1, "minibatch_size": 1024}, **sizes)
        return {it["code"]: it["overrides"] for it in train(config, tmp_path)["findings"]}

    return advice


@pytest.mark.parametrize(
    ("env", "env_config", "expected"),
    [
        ("MountainCar-v0", {}, {"no_reward_signal": CURIOSITY}),
        ("MountainCarContinuous-v0", {}, {"deceptive_reward": PINK | CURIOSITY}),
        (Lottery, {"share": 0.04}, {"sparse_reward": CURIOSITY}),
        (Lottery, {"share": 0.04, "usual": -1, "prize": -1}, {"sparse_reward": CURIOSITY}),
        (Lottery, {"share": 0.3}, {}),
        (Lottery, {"share": 0.04, "prize": -1}, {}),
        (LEDGE, {}, {"goal_not_reached": {"algorithm.name": "dqn"}}),
        (Echo, {"lag": 3}, {"partial_observability": {"observations.frame_stack": 4}}),
        (Echo, {"lag": 0}, {}),
        (positions_only, {}, {"partial_observability": {"observations.frame_stack": 2}}),
        ("CartPole-v1", {}, {}),
    ],
)
def test_a_hard_task_is_named_and_an_ordinary_one_is_not(advice, env, env_config, expected):
    assert advice(env, **env_config) == expected


class LateLottery(Lottery):
    """It pays in every episode but the first few."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.share = self.episodes > 5
        return super().reset(seed=seed)


@pytest.mark.parametrize(("env", "severity"), [(Lottery, "warning"), (LateLottery, "note")])
def test_a_finding_that_training_has_overcome_is_only_a_note_afterwards(advice, tmp_path, env, severity, monkeypatch):
    monkeypatch.setattr(task_checks, "_LEAST_EPISODES", 10)
    assert advice(env, share=0) == {"no_reward_signal": CURIOSITY}
    (finding,) = diagnose(RunFolder.open(tmp_path))
    assert (finding["severity"], bool(finding["overrides"])) == (severity, severity == "warning")


class Block(Lottery):
    """Its speed is a jitter of about 0.001, until a push, of which friction leaves `kept` at each step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, kept):
        super().__init__(share=0.5)
        self.kept = kept

    def step(self, action):
        _, *rest = super().step(action)
        speed = 20 * self.kept ** (self.steps - 12) if self.wins and self.steps >= 12 else 0
        return np.float32([speed + self.np_random.normal(0, 0.001)]), *rest


@pytest.mark.parametrize(("kept", "is_outlier"), [(0.2, False), (0, True)])
def test_a_spike_is_an_outlier_and_a_motion_that_dies_away_is_not(advice, kept, is_outlier):
    assert ("observation_outliers" in advice(Block, kept=kept)) == is_outlier


def resolved(config):
    with ExitStack() as cleanup:
        return start_source(config, cleanup)[0].written.data


@pytest.mark.parametrize("name", [name for name, path in BUILT_IN.items() if not pkgutil.resolve_name(path).offline])
def test_every_online_algorithm_takes_the_overrides_that_it_is_given(name):
    env = "Pendulum-v1" if name in ("sac", "td3", "td7") else "CartPole-v1"
    config = rl.Config(env, {"algorithm.name": name, "model.hidden": [4], "numerics.compile": False})
    settings = resolved(config)
    runner = DoctorSettings().runner(settings)
    health = {"reward_min": 0.0, "reward_max": 0.0, "continuous": int(env == "Pendulum-v1")}
    live = {key: it for key, it in settings["algorithm"].items() if not isinstance(it, list | dict)}
    for row in range(1, 11):
        wild = {"kl_max": 3.0, "grad_norm": 1e4 if row > 5 else 1.0, "q_mean": 1e6, "updates": 1, "episodes": 900}
        runner.add_row({"steps": 3000 * row, "policies": {"default": live | wild | {"health": health}}})
    found = runner.examine()
    assert {"no_reward_signal", "kl_spike", "gradient_explosion", "value_divergence"} <= {it["code"] for it in found}
    overrides = {key: value for it in found for key, value in it["overrides"].items()}
    assert resolved(rl.Config(config, overrides))["algorithm"]["curiosity"] == 1


def mixed_actions():
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformAction(env, lambda action: action[0], gym.spaces.MultiDiscrete([2, 3]))


@pytest.mark.parametrize(
    ("env", "env_config", "told"),
    [
        ("Pendulum-v1", {}, ["ppo suits this env, since its actions are continuous", "algorithm.name=sac"]),
        (mixed_actions, {}, ["ppo suits this env, since its action has several discrete parts"]),
        (LEDGE, {"continuous": True}, ["sac suits this env, since it has goals", "For that one: algorithm.name=sac"]),
        ("support.crowds:RockPaperScissors", {}, ["ppo suits this env, since its agents", "self_play=true"]),
    ],
)
def test_a_dry_run_says_which_algorithm_suits_and_why(env, env_config, told):
    text = describe(rl.Config(small(env, env_config=env_config)))
    assert [it for it in told if it not in text] == []
