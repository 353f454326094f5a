"""Checkpoints of real RLlib and Stable-Baselines3, against the actions and values that those libraries gave."""

import json
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from importing.probes import COUNT, flat, observations
from support import PROJECT, train
from support.commands import call

import steadyrl as rl

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
EAGER = {"numerics": {"compile": False, "threads": 1}, "num_envs": 1, "collect_steps": 64, "stop": {"steps": 64}}


def members(archive):
    with tarfile.open(archive) as opened:
        return {it.name: opened.extractfile(it).read() for it in opened}


FILES = {name: content for archive in ARCHIVES for name, content in members(archive).items()}
# Those that need more than their path have tests of their own.
OTHERS = ("refused", "ppo-stacked", "ppo-maskable", "new-ppo-two-filtered")
CASES = [name.removesuffix(".npz") for name in FILES if name.endswith(".npz") and not name.startswith(OTHERS)]


def checkpoint(folder):
    return folder / "model.zip" if (folder / "model.zip").exists() else folder / "checkpoint"


def batch(values):
    if isinstance(values[0], dict):
        return {key: batch([it[key] for it in values]) for key in values[0]}
    return tuple(map(batch, zip(*values))) if isinstance(values[0], tuple) else np.array(values)


def assert_same_actions(policy, expected, *, in_turn=False, **mask):
    probes, actions = observations(policy.observation_space), np.load(expected)["actions"]
    assert len(np.unique(actions, axis=0)) > 1
    if in_turn:
        ours = np.array([flat(policy.act(obs)) for obs in probes])
    else:
        ours = policy.act_batch(batch(probes), **mask)[0]
        pieces = [ours[key] for key in sorted(ours)] if isinstance(ours, dict) else [ours]
        ours = np.hstack([it.reshape(COUNT, -1) for it in pieces])
    np.testing.assert_allclose(ours, actions, rtol=1e-5, atol=2e-5)


@pytest.mark.filterwarnings("ignore:.*does not show whether")
@pytest.mark.parametrize("case", CASES)
def test_it_takes_the_same_actions_and_gives_the_same_values(case, saved):
    folder, name = case.split("/")
    policy = rl.load_policy(checkpoint(saved / folder), None if name == "expected" else name)
    has_memory = "lstm" in case or "stacked" in case
    assert_same_actions(policy, saved / f"{case}.npz", in_turn=has_memory)
    policy.reset()
    values = np.load(saved / f"{case}.npz").get("values", ())
    for obs, value in zip(observations(policy.observation_space, len(values)), values):
        assert policy.value(obs) == pytest.approx(value, rel=1e-4, abs=1e-5)
        policy.act(obs)


def test_the_fixtures_hold_no_path():
    assert [name for name, content in FILES.items() if re.search(rb"/(home|root|tmp|usr|work)/", content)] == []


@pytest.mark.parametrize(
    ("case", "inside"),
    [
        ("new-ppo-filtered", "learner_group/learner/rl_module/default_policy"),
        ("new-ppo-filtered", "learner_group/learner/rl_module"),
        ("new-ppo-filtered", "rllib_checkpoint.json"),
        ("old-ppo-filtered", "policies/default_policy"),
    ],
)
def test_a_part_of_a_checkpoint_keeps_its_normaliser(case, inside, saved):
    assert_same_actions(rl.load_policy(saved / case / "checkpoint" / inside), saved / case / "expected.npz")


def test_a_module_alone_is_refused_if_it_had_a_filter(saved, tmp_path):
    for case in ("new-sac", "new-ppo-filtered"):
        shutil.copytree(saved / case / "checkpoint/learner_group/learner/rl_module/default_policy", tmp_path / case)
    assert_same_actions(rl.load_policy(tmp_path / "new-sac"), saved / "new-sac/expected.npz")
    with pytest.raises(rl.InputError, match="MeanStdFilter, which are not with it"):
        rl.load_policy(tmp_path / "new-ppo-filtered")


def test_a_filter_for_each_agent_needs_the_agents_name(saved, tmp_path):
    folder = saved / "new-ppo-two-filtered"
    with pytest.raises(rl.InputError, match="--policy left --normalizer AGENT"):
        rl.load_policy(folder / "checkpoint", "left")
    rl.import_policy(folder / "checkpoint", tmp_path / "run", policy="right", normalizer="1")
    assert_same_actions(rl.load_policy(tmp_path / "run"), folder / "right.npz")


def test_a_masked_policy_needs_its_mask(saved):
    policy = rl.load_policy(saved / "ppo-maskable/model.zip")
    assert_same_actions(policy, saved / "ppo-maskable/expected.npz", mask=np.ones((COUNT, 4), bool))
    with pytest.raises(rl.InputError, match="action mask"):
        policy.act(np.zeros(3))


def test_the_env_shows_that_frames_were_stacked(saved, tmp_path):
    rl.import_policy(saved / "ppo-stacked/model.zip", tmp_path / "run", env="CartPole-v1")
    assert_same_actions(rl.load_policy(tmp_path / "run"), saved / "ppo-stacked/expected.npz", in_turn=True)
    with pytest.raises(rl.InputError, match="but the env has"):
        rl.import_policy(saved / "ppo-stacked/model.zip", tmp_path / "other", env="Pendulum-v1")
    assert not (tmp_path / "other").exists()


class ChannelsFirst(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 255, (3, 36, 44), np.uint8), gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return np.zeros((3, 36, 44), np.uint8), {}


def test_a_picture_may_have_its_channels_at_either_end(saved, tmp_path):
    policy, expected = rl.load_policy(saved / "ppo-cnn/model.zip"), np.load(saved / "ppo-cnn/expected.npz")["actions"]
    pictures = np.moveaxis(observations(policy.observation_space, 100), -1, 1)
    rl.import_policy(saved / "ppo-cnn/model.zip", tmp_path / "run", env={"env": ChannelsFirst})
    for own in (policy, rl.load_policy(tmp_path / "run")):
        assert [[own.act(it)] for it in pictures] == expected[:100].tolist()


@pytest.mark.parametrize("case", ["ppo-normalized", "sac-normalized"])
def test_a_normaliser_that_is_not_beside_the_zip_is_asked_for(case, saved, tmp_path):
    lone = shutil.copy(saved / case / "model.zip", tmp_path)
    with pytest.raises(rl.InputError, match=r"VecNormalize, whose statistics are not in the zip.*--normalizer"):
        rl.load_policy(lone)
    rl.import_policy(lone, tmp_path / "run", normalizer=saved / case / "vec_normalize.pkl")
    assert_same_actions(rl.load_policy(tmp_path / "run"), saved / case / "expected.npz")
    assert "not normalised" in rl.import_policy(lone, tmp_path / "plain", normalizer="none")[0]


def test_a_zip_that_may_have_had_a_normaliser_says_so(saved, tmp_path):
    with pytest.warns(RuntimeWarning, match="does not show whether it was trained behind VecNormalize"):
        rl.load_policy(shutil.copy(saved / "dqn-normalized/model.zip", tmp_path))


@pytest.mark.parametrize(
    ("model", "statistics"),
    [
        ("rl_model_64_steps.zip", "rl_model_vecnormalize_64_steps.pkl"),
        ("Pendulum-v1.zip", "Pendulum-v1/vecnormalize.pkl"),
    ],
)
def test_a_normaliser_is_found_by_its_name_among_others(model, statistics, saved, tmp_path):
    (tmp_path / "Pendulum-v1").mkdir()
    shutil.copy(saved / "ppo-normalized/model.zip", tmp_path / model)
    shutil.copy(saved / "sac-normalized/vec_normalize.pkl", tmp_path / "rl_model_vecnormalize_32_steps.pkl")
    with pytest.raises(rl.InputError, match="not saved at one step"):
        rl.load_policy(tmp_path / model)
    shutil.copy(saved / "ppo-normalized/vec_normalize.pkl", tmp_path / statistics)
    assert_same_actions(rl.load_policy(tmp_path / model), saved / "ppo-normalized/expected.npz")


@pytest.mark.parametrize("case", ["ppo-sde", "td3"])
def test_another_models_normaliser_is_not_taken(case, saved, tmp_path):
    shutil.copy(saved / "sac-normalized/vec_normalize.pkl", tmp_path)
    shutil.copy(saved / "dqn-normalized/vec_normalize.pkl", tmp_path / "of_another_env.pkl")
    assert_same_actions(
        rl.load_policy(shutil.copy(saved / case / "model.zip", tmp_path)), saved / case / "expected.npz"
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("refused-extractor", r"features extractor __main__\.Doubled.*model\.custom"),
        ("refused-activation", "activation Softsign"),
        ("refused-connector", "connector PrevActionsPrevRewards"),
    ],
)
def test_what_would_act_differently_is_refused(case, message, saved, tmp_path):
    result = call("import-policy", checkpoint(saved / case), "--out", tmp_path / "run")
    assert (result.returncode, bool(re.search(message, result.stderr))) == (2, True)
    assert not (tmp_path / "run").exists()


def test_a_damaged_checkpoint_gets_one_message(saved, tmp_path):
    whole = (saved / "ppo/model.zip").read_bytes()
    (tmp_path / "cut.zip").write_bytes(whole[: len(whole) // 2])
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    shutil.copytree(saved / "old-ppo/checkpoint", tmp_path / "cut")
    state = tmp_path / "cut/policies/default_policy/policy_state.pkl"
    state.write_bytes(state.read_bytes()[:500])
    messages = {"cut.zip": "is damaged", "other.zip": "lacks `data`", "cut": "cut short", "": "Give one of them"}
    for name, message in messages.items():
        with pytest.raises(rl.InputError, match=message):
            rl.import_policy(tmp_path / name, tmp_path / "run")


def test_a_name_without_its_zip_gets_a_hint(saved):
    with pytest.raises(rl.InputError, match=r"Did you mean model\.zip"):
        rl.load_policy(saved / "ppo/model")


def test_a_learning_rate_that_does_not_come_along_is_named(saved, tmp_path):
    with zipfile.ZipFile(saved / "ppo/model.zip") as old, zipfile.ZipFile(tmp_path / "model.zip", "w") as new:
        data = json.loads(old.read("data"))
        new.writestr("data", json.dumps(data | {"learning_rate": data["lr_schedule"]}))
        new.writestr("policy.pth", old.read("policy.pth"))
    assert "algorithm.lr" in rl.import_policy(tmp_path / "model.zip", tmp_path / "falling")[-1]
    assert "algorithm.lr" not in rl.import_policy(saved / "ppo/model.zip", tmp_path / "fixed")[-1]


def test_an_imported_policy_is_evaluated_and_exported(saved, tmp_path):
    source, run = saved / "ppo-normalized", tmp_path / "run"
    assert call("import-policy", source / "model.zip", "--out", run, "--env", "Pendulum-v1").returncode == 0
    scores = json.loads(call("eval", run, "--episodes", 1, "--json").stdout)
    assert scores == rl.evaluate(source / "model.zip", {"env": "Pendulum-v1"}, episodes=1)
    exported = call("export", run, "--onnx", tmp_path / "policy.onnx")
    assert " ".join(exported.stdout.split()).endswith("input obs float32[batch, 3] output action float32[batch, 1]")
    probes = np.array(observations(gymnasium.make("Pendulum-v1").observation_space))
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": probes})
    np.testing.assert_allclose(actions, np.load(source / "expected.npz")["actions"], atol=1e-5)
    with pytest.raises(rl.InputError, match="names no env"):
        rl.evaluate(source / "model.zip")


@pytest.mark.parametrize(
    ("case", "env"), [("new-sac", None), ("old-dqn", None), ("new-ppo-lstm", None), ("ppo-stacked", "CartPole-v1")]
)
def test_its_config_trains_it_further(case, env, saved, tmp_path):
    rl.import_policy(checkpoint(saved / case), tmp_path / "run", env=env)
    overrides = EAGER | {"algorithm.lr": 0.0}
    rl.Trainer(rl.Config(tmp_path / "run/config.yaml", overrides), out=tmp_path / "further").run()
    assert_same_actions(rl.load_policy(tmp_path / "further"), saved / case / "expected.npz", in_turn="ppo" in case)


def test_the_manuals_example_runs(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved / "new-ppo-filtered/checkpoint", "checkpoint_000010")
    shutil.copy(saved / "ppo-sde/model.zip", "ppo_pendulum.zip")
    exec(re.search(r"```python\n(.*?)```", (PROJECT / "docs/importing.md").read_text(), re.DOTALL)[1], {})


def test_initial_weights_take_a_checkpoint_with_its_critic_and_its_own_activation(saved, tmp_path):
    config = EAGER | {"env": "Pendulum-v1", "algorithm": "td3", "initial_weights": str(saved / "td3/model.zip")}
    train(config, tmp_path / "run")
    policy = rl.load_policy(tmp_path / "run")
    assert_same_actions(policy, saved / "td3/expected.npz")
    (obs,) = observations(policy.observation_space, 1)
    assert policy.value(obs) == pytest.approx(np.load(saved / "td3/expected.npz")["values"][0], abs=1e-5)
    with pytest.raises(rl.InputError, match=r"model\.activation relu, not tanh"):
        train(config | {"model": {"activation": "tanh"}}, tmp_path / "other")
