"""RL Zoo's files. The entries are written here in its format, and the expected values are worked by hand."""

import math

import pytest
import torch
from typer.testing import CliRunner

import steadyrl as rl
from steadyrl.cli import app
from steadyrl.core.documents import Document

PPO = """\
default:
  n_timesteps: !!float 1e3
  policy: 'MlpPolicy'
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {frame_skip: 2}
  frame_stack: 4
  policy: 'CnnPolicy'
  n_timesteps: !!float 1e7
CartPole-v1: &shared
  n_envs: 2
  n_timesteps: !!float 1e5
  n_steps: 16
  learning_rate: lin_3e-4
  normalize: "{'norm_obs': True, 'norm_reward': False}"
Pendulum-v1:
  <<: *shared
  env_wrapper:
    - gymnasium.wrappers.stateful_observation.DelayObservation: {delay: 1}
  policy_kwargs: "dict(
      log_std_init=-2, ortho_init=False, activation_fn=nn.ReLU,
      net_arch=[dict(pi=[8], vf=[6, 6])])"
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "ppo.yml").write_text(PPO)
    return tmp_path / "ppo.yml"


def test_the_config_that_a_run_saved_is_read_as_data(file):
    pairs = "- - - n_timesteps\n    - 100.0\n  - - train_freq\n    - !!python/tuple\n      - 8\n      - step\n"
    file.write_text(f"!!python/object/apply:collections.OrderedDict\n{pairs}")
    config = rl.from_zoo(file, "CartPole-v1", "dqn").config
    assert (config["stop"], config["collect_steps"]) == ({"steps": 100}, 8)
    for name, content, message in (
        ("collections.OrderedDict", "[[[[a], 1]]]", "names and"),
        ("os.getpid", "[]", "tag"),
    ):
        file.write_text(f"!!python/object/apply:{name} {content}")
        with pytest.raises(rl.InputError, match=message):
            rl.from_zoo(file, "CartPole-v1")


def test_the_gaussian_may_be_as_wide_as_stable_baselines3_makes_it(tmp_path):
    conversion = rl.from_zoo({"n_timesteps": 9, "policy_kwargs": {"log_std_init": 3}}, "Pendulum-v1", "ppo")
    model = conversion.config["model"]
    assert 2 < model["initial_log_std"] < model["log_std_bounds"][1]


def test_the_algorithm_may_be_a_class_and_the_env_must_be_named():
    assert rl.from_zoo({"n_timesteps": 9}, "CartPole-v1", type("DQN", (), {})).config["algorithm"]["name"] == "dqn"
    with pytest.raises(rl.InputError, match="takes the env as an id"):
        rl.from_zoo({"n_timesteps": 9}, lambda: None, "ppo")


def test_an_entry_builds_the_networks_and_the_noise_that_it_describes(file, tmp_path):
    conversion = rl.from_zoo(file, "Pendulum-v1")
    config = conversion.config
    assert not conversion.unsupported and config["wrappers"] == [{"gymnasium.wrappers:DelayObservation": {"delay": 1}}]
    assert (config["collect_steps"], config["algorithm"]["minibatch_size"]) == (32, 32)
    assert config["algorithm"]["lr"] == [[0, 3e-4], [100_000, 0]]
    assert (config["observations"]["normalize"], config["algorithm"]["normalize_returns"]) == (True, False)
    with rl.Trainer(config | {"numerics": {"compile": False}}, out=tmp_path / "run") as trainer:
        weights = trainer.weights()
    matrices = [tuple(it.shape) for it in weights.values() if it.ndim == 2]
    assert sorted(matrices) == [(1, 6), (1, 8), (6, 3), (6, 6), (8, 3)]
    assert weights["model.log_std"].exp().item() * 2 == pytest.approx(math.exp(-2), rel=1e-5)  # torques are within ±2
    square = next(it for it in weights.values() if it.shape == (6, 6))
    assert not torch.allclose(square @ square.T, 2 * torch.eye(6), atol=0.1)  # as orthogonal weights would be


def test_an_env_without_an_entry_gets_the_one_that_rl_zoo_would_choose(file):
    pong, other = rl.from_zoo(file, "PongNoFrameskip-v4"), rl.from_zoo(file, "Acrobot-v1").config
    assert (pong.config["env_config"], pong.config["algorithm"]["reward_clip"]) == ({"frame_skip": 2}, 1)
    assert pong.config["model"]["hidden"] == [512] and "a lost life ends no episode" in " ".join(str(pong).split())
    assert (other["stop"], other["collect_steps"], other["algorithm"]["target_kl"]) == ({"steps": 1000}, 2048, None)


@pytest.mark.parametrize(
    ("algorithm", "entry", "expected"),
    [
        ("dqn", {}, {"updates_per_step": 0.25, "target_sync_every": 10_000, "epsilon": [[0, 1], [100, 0.05]]}),
        ("dqn", {"train_freq": 256, "gradient_steps": 128, "target_update_interval": 10}, {"target_sync_every": 256}),
        ("dqn", {"n_steps": 3}, {"n_step": 3, "double": False, "dueling": False, "loss": "huber"}),
        ("sac", {"n_envs": 4, "train_freq": 2, "gradient_steps": 4}, {"updates_per_step": 0.5, "noise_exponent": 0}),
        ("sac", {"train_freq": 8, "gradient_steps": -1, "target_update_interval": 2}, {"target_sync_every": 2}),
        ("sac", {"ent_coef": "auto_0.1"}, {"initial_alpha": 0.1, "lr": 3e-4}),
        ("sac", {"ent_coef": 0.2, "target_entropy": -3}, {"alpha": 0.2}),
        ("td3", {}, {"exploration_noise": 0, "policy_delay": 2, "learning_starts": 100}),
        ("ddpg", {"noise_type": "normal", "noise_std": 0.3}, {"exploration_noise": 0.3, "twin_critics": False}),
    ],
)
def test_off_policy_entries_keep_their_meaning(algorithm, entry, expected):
    conversion = rl.from_zoo(
        {"n_timesteps": 1000} | entry, "CartPole-v1" if algorithm == "dqn" else "Pendulum-v1", algorithm
    )
    assert {key: conversion.config["algorithm"][key] for key in expected} == expected and not conversion.unsupported
    rl.Config(conversion.config)


def test_code_is_never_run_and_no_key_is_dropped(tmp_path):
    touch = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    entry = {"n_timesteps": 10, "use_sde": True, "gama": 0.9, "normalize": touch, "learning_rate": lambda left: left}
    entry["policy_kwargs"] = f"dict(net_arch=[{touch}], activation_fn=nn.Mish)"
    details = {it.key: it.detail for it in rl.from_zoo(entry, "Pendulum-v1", "ppo").unsupported}
    assert details.keys() == {*entry, "policy_kwargs.net_arch", "policy_kwargs.activation_fn"} - {
        "n_timesteps",
        "policy_kwargs",
    }
    assert "Did you mean gamma" in details["gama"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("ppo.yml", "lin_3e-4", "cos_3e-4", r"ppo.yml:14: learning_rate has 'cos_3e-4'"),
        ("ppo.yml", "False}", "False", r"ppo.yml:15: normalize is not valid Python"),
        ("ppo.yml", "n_steps: 16", "n_steps: -16", r"ppo.yml:13: n_steps is -16"),
        ("tqc.yml", "", "", "The nearest is sac"),
        ("mine.yml", "", "", "does not tell the algorithm"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, name, old, new, message):
    (tmp_path / name).write_text(PPO.replace(old, new))
    with pytest.raises(rl.InputError, match=message):
        rl.from_zoo(tmp_path / name, "CartPole-v1")


def test_the_command_writes_a_config_for_each_entry(file, tmp_path):
    result = CliRunner().invoke(app, ["import-zoo", str(file), "--out", str(tmp_path / "new.yaml")])
    assert result.exit_code == 0 and "Carried over" in result.output
    for env in ("CartPole-v1", "Pendulum-v1"):
        assert Document.read(tmp_path / f"new-ppo-{env}.yaml").data == rl.from_zoo(file, env).config
