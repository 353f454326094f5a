"""Coloured noise has its spectrum and unit variance, and reaches the env in training only."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import off_policy, outcome, small, train

import steadyrl as rl
from steadyrl.algorithms.sac import SACSettings
from steadyrl.collect.actors import ActionNoise

SPEC = {"normal": ("normal", (2,)), "uniform": ("uniform", (1,)), "gumbel": ("gumbel", (1,))}
PINK = {"noise_exponent": 1}


def noise_of(exponent, envs, num_envs):
    noise = ActionNoise(SPEC, 0, "agent", envs, num_envs)
    noise.use_exponent(exponent)
    return noise


def spectrum(series):
    """Time is the first axis."""
    return np.square(abs(np.fft.rfft(series, axis=0))).reshape(len(series) // 2 + 1, -1).mean(1)


def correlation(series):
    """Of each step with the next."""
    series = np.array(series) - np.mean(series, 0)
    return (series[1:] * series[:-1]).sum() / np.square(series).sum()


def sum_of_waves(exponent, length, count):
    """Timmer and König, 1995: a sine and a cosine for each frequency, with normal amplitudes."""
    frequencies, generator = np.arange(length // 2 + 1) / length, np.random.default_rng(0)
    deviations = np.maximum(frequencies, 1 / length) ** (-exponent / 2)
    deviations[[0, -1]] /= np.sqrt(2)  # these have no mirror image
    angles = 2 * np.pi * np.outer(np.arange(length), frequencies)
    waves = (wave(angles) * deviations @ generator.normal(size=(len(deviations), count)) for wave in (np.sin, np.cos))
    return sum(waves) / np.linalg.norm(deviations)


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 2])
def test_the_spectrum_is_that_of_a_sum_of_waves_and_each_draw_keeps_its_distribution(exponent):
    noise = noise_of(exponent, range(1024), 1024).during(range(1024))
    np.testing.assert_allclose(spectrum(noise["normal"]), spectrum(sum_of_waves(exponent, 1024, 2048)), rtol=0.15)
    for kind, slope in (("normal", -exponent), ("gumbel", 0)):
        found = np.polyfit(np.log(np.arange(1, 513)), np.log(spectrum(noise[kind])[1:]), 1)[0]
        assert found == pytest.approx(slope, abs=0.01)
    assert np.square(noise["normal"]).mean() == pytest.approx(1, abs=0.04)
    assert np.histogram(noise["uniform"], 4, (0, 1), density=True)[0] == pytest.approx(1, abs=0.1)
    assert abs(np.corrcoef(noise["normal"].reshape(-1, 2).T)[0, 1]) < 0.05


def test_it_depends_only_on_the_env_the_step_and_the_exponent():
    share = noise_of(0, range(7, 18), 20)
    for exponent, tick in ((1, 2099), (1, 3), (2, 4), (0, 5), (1, 1024)):
        whole = noise_of(exponent, range(20), 20).during(range(2100))
        share.use_exponent(exponent)
        share.move_to(tick)
        assert all(np.array_equal(share.now[name], whole[name][tick, 7:18]) for name in SPEC)


class Still(gym.Env):
    """Keeps the actions that it gets."""

    observation_space = action_space = spaces.Box(-1, 1, (4,), np.float32)

    def __init__(self, actions):
        self.actions = actions

    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.actions.append(action.copy())
        return np.zeros(4, np.float32), 0.0, False, False, {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config",
    [
        small(None, algorithm=PINK),
        off_policy("td3", None, algorithm=PINK | {"learning_starts": 0}),
        off_policy("sac", None, algorithm={"learning_starts": 128}),
    ],
    ids=["ppo", "td3", "sac by default, and its random steps"],
)
def test_it_reaches_the_env_until_it_is_set_to_white(tmp_path, config):
    actions = []
    config = config | {"env": lambda: Still(actions), "num_envs": 1, "report_every": 256, "stop": {"steps": 512}}
    with rl.Trainer(config, out=tmp_path) as trainer:
        trainer.set(lr=0)
        trainer.train()
        assert correlation(actions[-256:-128]) > 0.4 < correlation(actions[-128:])
        trainer.set(noise_exponent=0)
        trainer.train()
        assert abs(correlation(actions[-256:])) < 0.15


@pytest.mark.filterwarnings("ignore")
def test_evaluations_and_saved_policies_sample_white_noise(tmp_path):
    actions = []
    evaluation = {"every": 64, "episodes": 1, "sample": True, "max_episode_steps": 256}
    config = off_policy("sac", lambda: Still(actions), num_envs=1, stop={"steps": 64}, evaluation=evaluation)
    train(config, tmp_path)
    policy = rl.load_policy(tmp_path, seed=0)
    assert abs(correlation(actions[-256:])) < 0.15
    assert abs(correlation([policy.act(np.zeros(4), sample=True) for _ in range(256)])) < 0.15


def test_a_lagged_tensor_env_follows_its_schedule_whatever_the_workers_and_the_resumes(tmp_path):
    white = small("steadyrl.tasks:TensorPendulum", stop={"steps": 192}, policy_lag=1)
    config = white | {"algorithm": white["algorithm"] | {"noise_exponent": [[0, 2], [192, 0]]}}
    train(white, tmp_path / "white")
    train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 64}}, tmp_path / "parts", workers=2)
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 192}, workers=0).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole") != outcome(tmp_path / "white")


def test_it_is_refused_for_discrete_actions(tmp_path):
    with pytest.raises(rl.InputError, match="noise_exponent would have no effect, since the actions are not contin"):
        train(small("CartPole-v1", algorithm=PINK), tmp_path)


def test_a_run_that_was_stored_without_the_setting_goes_on_with_white_noise(tmp_path, monkeypatch):
    config = off_policy("sac", "Pendulum-v1", algorithm={"noise_exponent": 0}, stop={"steps": 128})
    train(config, tmp_path / "whole")
    with monkeypatch.context() as patch:  # neither config.yaml nor a checkpoint holds a key that is unused
        patch.setattr(SACSettings, "unused", lambda *_: {"noise_exponent": "", "curiosity": ""})
        patch.setattr("steadyrl.config.resolve._refuse_unused_keys", lambda *_: None)
        train(config | {"stop": {"steps": 64}}, tmp_path / "parts")
    assert "noise_exponent" not in (tmp_path / "parts" / "config.yaml").read_text()
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 128}).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_sac_from_rllib_keeps_its_white_noise():
    assert rl.from_rllib({"env": "Pendulum-v1"}, "SAC").config["algorithm"]["noise_exponent"] == 0
