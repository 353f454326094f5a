"""Runs with `data` keep the promises, and refuse what would have no effect."""

import json
import re
import shutil

import gymnasium as gym
import numpy as np
import pytest
from support import PROJECT, events, off_policy, outcome, rows, summary, train
from support.commands import call
from support.logs import columns, saved, stored, transitions

import steadyrl as rl
from steadyrl import tune
from steadyrl.core.errors import InputError
from steadyrl.core.tree import merged
from steadyrl.nets.columns import fetch

OFFLINE = {
    "data": {"path": "log.npz", "share": 1},
    "algorithm": {"name": "dqn", "batch_size": 8, "target_sync_every": 3},
    "model": {"hidden": [4]},
    "numerics": {"compile": False, "threads": 1},
    "collect_steps": 4,
    "report_every": 4,
    "stop": {"steps": 12},
}


class Elsewhere(gym.Env):
    """Has the stored episodes' spaces, and observations that none of them has."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([-1, 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([-1, self.t]), float(action), self.t == 5, False, {}


def offline(**settings):
    return merged(OFFLINE, settings)


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, columns("next_obs done"))


@pytest.mark.parametrize(
    "config",
    [
        offline(policy_lag=1, algorithm={"updates_per_step": 0.6}),
        off_policy("dqn", Elsewhere, data="log.npz", stop={"steps": 128}, algorithm={"replay": {"prioritized": True}}),
    ],
    ids=["offline", "mixed"],
)
def test_a_resume_is_exact_even_if_the_data_has_moved(config, tmp_path):
    train(config, "whole")
    train(merged(config, {"stop": {"steps": config["collect_steps"]}}), "parts")
    shutil.move("log.npz", "moved.npz")
    again = {"stop.steps": config["stop"]["steps"], "data": "moved.npz"}
    rl.Trainer.resume("parts", again, env=config.get("env")).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole") and summary(tmp_path / "parts")["exact"]


def test_changed_data_is_noticed(tmp_path):
    (tmp_path / "a.yaml").write_text(json.dumps(offline()))
    assert call("train", "a.yaml", "--out", "run").returncode == 0
    assert call("train", "a.yaml", "stop.steps=16", "--out", "run", "--resume").returncode == 0
    saved(tmp_path, columns("next_obs done") | {"rewards": np.ones(30)})
    refused = call("train", "a.yaml", "stop.steps=20", "--out", "run", "--resume")
    assert refused.returncode == 2 and "has changed since the run was saved" in refused.stderr
    assert summary(tmp_path / "run")["exact"]
    assert not rl.Trainer.resume("run", {"stop.steps": 20, "data": "log.npz"}, verbose=True).run()["exact"]
    saved(tmp_path, columns("next_obs done") | {"actions": np.arange(30) % 4})
    with pytest.raises(InputError, match="other spaces"):
        rl.Trainer.resume("run", {"stop.steps": 24, "data": "log.npz"})


def test_a_step_is_an_update_and_settings_are_live():
    with rl.Trainer(offline(), out="run") as trainer:
        assert trainer.train()["policies"]["default"]["updates"] == trainer.steps == 4
        trainer.set(lr=0)
        before = trainer.weights()
        assert trainer.train()["policies"]["default"]["updates"] == 8
        assert all(it.equal(before[name]) for name, it in trainer.weights().items())


def test_a_policy_without_an_env_acts_and_is_evaluated_once_it_is_given_one():
    call(
        "train",
        "data=log.npz",
        "algorithm=bc",
        "collect_steps=2",
        "stop.steps=2",
        "numerics.compile=false",
        "--out=run",
    )
    action = rl.load_policy("run").act(np.float32([-1, 0]))
    with pytest.raises(InputError, match="env is missing, so there is nothing to play in"):
        rl.evaluate("run")
    assert action <= rl.evaluate("run", {"env": Elsewhere}, episodes=1)["return_mean"] <= 10


def test_actions_whose_bounds_followed_from_the_data_are_not_stretched_to_an_envs(tmp_path):
    def cloned(scale, out):
        saved(tmp_path, {"obs": np.eye(3).repeat(4, 0), "actions": scale * np.linspace(0.1, 0.9, 12)})
        return call("train", "algorithm=bc", "data=log.npz", *short, "--out", out).stdout

    short = "collect_steps=2", "stop.steps=2", "numerics.compile=false", "model.hidden=[4]"
    assert "eval run --data PATH" in cloned(2, "run")
    rl.record("run", "set", {"env": "Pendulum-v1", "max_episode_steps": 3}, episodes=1)
    first, action = transitions(stored("set"))[0][:2]
    assert action == pytest.approx(rl.load_policy("run").act(np.float32(first)), abs=1e-5)
    assert "would be stretched" in call("train", "env=Pendulum-v1", "initial_weights=run").stderr
    assert "Changed" not in call("resume", "run", "stop.steps=4").stdout
    cloned(1, "unit")
    assert "Train with this env named" in call("eval", "unit", "env=Pendulum-v1").stderr


def test_the_last_words_of_a_run_without_an_env_need_none(tmp_path):
    (tmp_path / "plant.json").write_text(json.dumps(OFFLINE))
    printed = call("train", "plant.json", "--out", "run").stdout
    assert "eval run --data PATH" in printed and "finished episode" not in printed


def test_an_env_is_only_evaluated_on(tmp_path):
    assert rl.Config(offline(env=Elsewhere)).evaluation.every == 5000
    with_env = train(offline(env=Elsewhere, evaluation={"every": 8, "episodes": 1}), "run")
    assert with_env["episodes"] == 0 and rows(tmp_path / "run")[-1]["evaluation"]["length_mean"] == 5
    assert "time limit" in events(tmp_path / "run", "data")[0]["message"]


def test_the_doctor_sees_the_data_and_misses_no_episodes(tmp_path):
    saved(tmp_path, columns("next_obs done") | {"rewards": np.full(30, 1e5)})
    long = {"collect_steps": 6000, "report_every": 6000, "stop": {"steps": 60_000}}
    found = train(offline(algorithm={"updates_per_step": 0}, **long), "run", verbose=True)["findings"]
    assert [finding["code"] for finding in found] == ["reward_scale"]


def test_a_dry_run_and_the_tuner_find_the_data_beside_the_config(tmp_path, monkeypatch):
    tuned = offline(algorithm={"lr": {"grid_search": [0.1]}})
    (tmp_path / "a.yaml").write_text(json.dumps(offline()))
    (tmp_path / "b.yaml").write_text(json.dumps(tuned))
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    plan = call("train", "../a.yaml", "--dry-run").stdout
    assert "12 updates in batches of 8" in plan and "in 6 episodes (1 more" in plan and "replay buffer" not in plan
    assert "an offline run plays no episodes" in call("tune", "../b.yaml").stderr
    study = tune.run("../b.yaml", metric="policies.default.loss", mode="min", out="study")
    assert rl.Config(study.path / "best.yaml").data.path == rl.Config(str(tmp_path / "other/../a.yaml")).data.path


@pytest.mark.parametrize("model", [{}, {"memory": "gru", "sequence_length": 2, "burn_in": 1}], ids=["plain", "memory"])
def test_every_mixed_batch_has_its_share_of_stored_rows(model):
    config = off_policy("dqn", Elsewhere, data={"path": "log.npz", "share": 0.25}, model=model)
    with rl.Trainer(config, out="run") as trainer:
        assert trainer.train()["policies"]["default"]["data_share"] == 0.25
        run = trainer._session.run
        (stack,) = map(
            fetch, run.learners["default"]._feed.batches(None, range(64, 128), run.schedules.at("default", 64))
        )
    is_stored = stack["obs/obs"][..., 0] >= 0
    assert (is_stored.sum(1) == 4).all() and np.allclose(stack["weight"], 1 / 16)
    assert np.array_equal(stack["next_obs/obs"][..., 0], stack["obs/obs"][..., 0])
    if model:
        window = stack["window/obs"].reshape(4, -1, 8, 2)[:, 1:]
        assert np.array_equal(
            np.take_along_axis(window, stack["times/obs"][..., None], 1).reshape(4, 16, 2), stack["obs/obs"]
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "ppo"}, "cannot be learned from by an on-policy algorithm"),
        ({"data": {"share": 0.5}}, "env is missing, and the stored episodes are only 50%"),
        ({"data": {"path": "log.np"}}, "does not exist. Did you mean log.npz"),
        ({"data": {"path": "s3://bucket/log.npz"}}, "is a URL"),
        ({"data": {"columns": {"reward": False}}}, "data.columns.reward is needed"),
        ({"evaluation": {"every": 4}}, "evaluation.every needs an env"),
        ({"stop": {"return_mean": 1}}, "an offline run plays no episodes"),
        ({"algorithm": {"replay": {"prioritized": True}}}, "prioritized would have no effect"),
        ({"resources": {"workers": 2}}, "resources.workers would have no effect"),
        ({"env": "Pendulum-v1"}, r"gives obs the shape \[2\]"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rl.Trainer(offline(**settings), out="run")
    assert not (tmp_path / "run").exists()


def test_the_manuals_examples_run(tmp_path):
    page = (PROJECT / "docs" / "data.md").read_text()
    python, yaml = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("python", "yaml"))
    exec(python.replace('"collect_steps"', '"numerics": {"compile": False}, "collect_steps"'), {})
    (tmp_path / "plant").mkdir()
    lines = [f"B{t // 4},2025-03-01T08:0{t},{20 + t},1.5,{t},2,{9 * t},0.5" for t in range(7)]
    (tmp_path / "plant/march.csv").write_text(
        "\n".join(["batch,time,temperature,pressure,flow_a,flow_b,valve,yield", *lines])
    )
    (tmp_path / "plant.yaml").write_text(yaml)
    assert "7 transitions in 2 episodes" in call("train", "plant.yaml", "--dry-run").stdout
