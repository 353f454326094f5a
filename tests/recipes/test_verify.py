"""A user's own recipe is verified, recorded, and found stale for the right reasons."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from support import environment, read_lines, summary, train, wait_for
from support.commands import call

import steadyrl as rl
from steadyrl.algorithms.dqn import DQN
from steadyrl.recipes.first_updates import unmeasured, why_stale
from steadyrl.recipes.recipe import Claim, Outcome, Recipe

# An episode is one step, which pays 1 for action 1. A file beside the env makes it fail, or wait at its 200th step.
ENV = """
import os, pathlib, time
import gymnasium as gym

class Lever(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, "float32"), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 200 and (here := os.environ.get("LEVER")):
            if pathlib.Path(here, "fail").exists():
                os._exit(1)
            pathlib.Path(here, "reached").touch()
            while pathlib.Path(here, "wait").exists():
                time.sleep(0.02)
        return self.np_random.random(1, "float32"), float(action), True, False, {}
"""
CONFIG = """
env: lever.py:Lever
num_envs: 2
collect_steps: 64
stop: {steps: 640}
algorithm: {name: dqn, learning_starts: 64, updates_per_step: 0.125, batch_size: 16, lr: 0.01}
model: {hidden: [8]}
numerics: {compile: false, threads: 1}
"""


def write(folder, config=CONFIG, claim="at_least: 1\nsteps: 640\nepisodes: 10\nseeds: [1, 2]\n"):
    (folder / "lever.py").write_text(ENV)
    (folder / "lever.claim.yaml").write_text(claim)
    (folder / "lever.yaml").write_bytes(config.encode())
    return folder / "lever.yaml"


def status(path, *flags):
    return json.loads(call("recipes", path, "--json", *flags).stdout)[0]["status"]


def recorded(folder):
    return json.loads((folder / "lever.measured.json").read_text())["runs"]


def test_runs_are_recorded_one_by_one_with_their_failures_until_the_config_changes(tmp_path, monkeypatch):
    path, out = write(tmp_path), tmp_path / "out"
    assert status(path) == "unmeasured"
    for _ in range(2):  # the second finds the run done
        assert call("verify", path, "--seeds", 1, "--out", out, "--record").returncode == 0
    (run,) = recorded(tmp_path)
    assert (run["seed"], run["score"], run["steps"], run["precision"]) == (1, 1, 640, "fp32")
    assert run["seconds"] > summary(out / "seed-1")["seconds"]
    assert (status(path), status(path, "--check")) == ("incomplete", "incomplete")
    assert str(tmp_path) not in (tmp_path / "lever.measured.json").read_text()

    write(tmp_path, claim="at_least: 1.5\nsteps: 640\nepisodes: 10\n")
    assert status(path) == "fails"
    missed = call("verify", path, "--seeds", 1, "--out", out, "--json")
    assert (missed.returncode, json.loads(missed.stdout)["holds"]) == (1, False)

    write(tmp_path)
    monkeypatch.setenv("LEVER", str(tmp_path))
    (tmp_path / "fail").touch()
    assert call("verify", path, "--seeds", "1", "2", "--out", out, "--record").returncode == 1
    assert [(run["seed"], run["score"]) for run in recorded(tmp_path)] == [(1, 1), (2, None)]
    assert status(path) == "fails"

    monkeypatch.delenv("LEVER")
    stops = CONFIG.replace("{steps: 640}", "{steps: 640, evaluation.return_mean: 1}\nevaluation: {every: 256}")
    write(tmp_path, stops, "at_least: 1\nsteps: 640\nepisodes: 10\nscored_by: own_evaluation\nseeds: [3]\n")
    assert (status(path), call("recipes", path, "--check").returncode) == ("stale", 1)
    assert "Use another --out" in call("verify", path, "--out", out).stderr
    assert call("verify", path, "--out", tmp_path / "new", "--record", "--workers", 2).returncode == 0
    assert [(run["seed"], run["steps"], run["workers"]) for run in recorded(tmp_path)] == [(3, 256, 2)]
    assert status(path) == "holds"


def test_a_training_score_is_the_mean_return_of_the_episodes_after_a_step(tmp_path):
    config = CONFIG.replace("Lever", "Rising") + "report_every: 128\nepisode_window: 7\n"
    path = write(tmp_path, config, "at_least: 1\nsteps: 640\nscored_by: training\nfrom_step: 384\nseeds: [1]\n")
    rising = "class Rising(Lever):\n    def step(self, a):\n        return super().step(self.steps + 1)\n"
    (tmp_path / "lever.py").write_text(ENV + rising)

    def verified(from_step):
        claim = path.with_suffix(".claim.yaml")
        claim.write_text(claim.read_text().replace("384", str(from_step)))
        return json.loads(call("verify", path, "--out", tmp_path / str(from_step), "--json").stdout)["measured"][0]

    assert verified(384)["score"] == (193 + 320) / 2  # each of two envs pays the number of its step
    assert "No episode ended after the report at step 640" in verified(600)["failure"]


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ("scored_by: training", "need each other"),
        ("from_step: 64", "need each other"),
        ("scored_by: training\nfrom_step: 640", "less than the 640 steps"),
        ("scored_by: training\nfrom_step: 64\nmetric: return_min", "only return_mean"),
        ("scored_by: training\nfrom_step: 64\nepisodes: 5", "has no effect"),
    ],
)
def test_a_claim_on_training_is_checked(tmp_path, claim, message):
    refused = call("recipes", write(tmp_path, claim=f"at_least: 1\nsteps: 640\n{claim}\n"))
    assert refused.returncode == 2 and message in refused.stderr


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs process groups")
def test_an_interrupted_verification_goes_on(tmp_path):
    path, out = write(tmp_path), tmp_path / "out"
    (tmp_path / "wait").touch()
    arguments = ["verify", str(path), "--seeds", "1", "--out", str(out), "--json"]
    command = [sys.executable, "-m", "steadyrl", *arguments]
    with subprocess.Popen(command, env=environment(LEVER=str(tmp_path)), start_new_session=True) as process:
        try:
            wait_for(lambda: (tmp_path / "reached").exists() or process.poll() is not None)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        finally:
            (tmp_path / "wait").unlink()
    assert process.returncode == 130
    assert 0 < summary(out / "seed-1")["steps"] < 640
    (run,) = json.loads(call(*arguments).stdout)["measured"]
    first, second = read_lines(out / "seed-1.json")[0]["processes"]
    assert run["seconds"] == pytest.approx(first["seconds"] + second["seconds"], abs=0.1)
    assert summary(out / "seed-1")["policies"] == train(rl.Config(path, seed=1), tmp_path / "whole")["policies"]


def test_only_what_affects_a_score_changes_the_hash(tmp_path):
    def hashed(*texts):
        return Recipe.find(str(write(tmp_path, *texts))).config_sha256

    first = hashed(CONFIG)
    reordered = "\r\n".join(["# a comment", *reversed(CONFIG.replace("640", "6.4e2").splitlines())])
    assert hashed(reordered + "seed: 4\nresources: {workers: 2}\nevaluation: {video: true}\n") == first
    assert hashed(CONFIG, "at_least: 0.5\nsteps: 1000\nepisodes: 10\n") == first
    assert hashed(CONFIG.replace("0.01", "0.02")) != first
    assert hashed(CONFIG, "at_least: 1\nsteps: 640\nepisodes: 10\nmetric: return_min\n") != first


def test_a_changed_default_loss_or_env_is_noticed(tmp_path, monkeypatch):
    recipe = Recipe.find(str(write(tmp_path)))
    before, defaults, loss = unmeasured(recipe), DQN.defaults, DQN.loss
    assert why_stale(before, unmeasured(recipe)) is None

    def rarer_syncs(*arguments):  # of no effect on the first updates
        return (config := defaults(*arguments)) | {"algorithm": config["algorithm"] | {"target_sync_every": 999}}

    with monkeypatch.context() as patch:
        patch.setattr(DQN, "defaults", staticmethod(rarer_syncs))
        assert "algorithm.target_sync_every" in why_stale(before, unmeasured(recipe))
    with monkeypatch.context() as patch:
        patch.setattr(DQN, "loss", lambda *arguments: replace(it := loss(*arguments), total=1.01 * it.total))
        assert "first updates gave" in why_stale(before, unmeasured(recipe))
    (tmp_path / "lever.py").write_text(ENV.replace("float(action)", "2.0 * action"))
    assert "first updates gave" in why_stale(before, unmeasured(recipe))


@pytest.mark.parametrize(
    ("claim", "runs", "holds"),
    [
        ({"at_least": 5}, [(5, 100), (9, 50)], True),
        ({"at_least": 5}, [(4, 100), (9, 100)], False),
        ({"at_least": 5, "holds_for": "mean"}, [(4, 100), (9, 100)], True),
        ({"at_least": 5, "holds_for": "mean"}, [(None, 100), (99, 100)], False),
        ({"at_least": 5}, [(9, 101)], False),
        ({"at_most": 0}, [(0, 100), (-1, 100)], True),
        ({"at_most": 0}, [(0.1, 100)], False),
    ],
)
def test_the_verdict(claim, runs, holds):
    outcomes = [Outcome.model_construct(score=score, steps=steps) for score, steps in runs]
    assert Claim(steps=100, **claim).is_met_by(outcomes) == holds


@pytest.mark.parametrize(
    ("claim", "arguments", "message"),
    [
        ("steps: 640\nat_lest: 1", [], "lever.claim.yaml:2: at_lest is not a setting. Did you mean at_least?"),
        ("steps: 640", [], "at_least or else at_most"),
        ("format_version: 2", [], "Upgrade"),
        ("steps: 640\nat_least: 1\nscored_by: own_evaluation", [], "Set evaluation.every"),
        ("steps: 640\nat_least: 1", ["--seeds", "3-1"], "--seeds has '3-1'"),
        ("steps: 640\nat_least: 1", ["seed=3"], "Choose seeds with --seeds"),
        ("steps: 640\nat_least: 1", ["--backend", "rey"], "Did you mean ray?"),
    ],
)
def test_bad_input_is_refused_before_any_training(tmp_path, claim, arguments, message):
    refused = call("verify", write(tmp_path, claim=claim), *arguments, "--out", tmp_path / "out")
    assert (refused.returncode, message in refused.stderr) == (2, True), refused.stderr
    assert not (tmp_path / "out").exists()
