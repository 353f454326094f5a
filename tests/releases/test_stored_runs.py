"""What users stored with a release opens whole, and goes on as it would have with that release."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import PROJECT, environment, events, rows, summary

import steadyrl as rl
from steadyrl import tune
from steadyrl.core.tree import Segment, dotted, section
from steadyrl.runs.folder import RunFolder

RELEASE = "6600cbe"
STORED = Path(__file__).with_name("format-1")
ANSWERS = json.loads((STORED / "answers.json").read_text())
SAVED_AT, RESUMED_TO = 96, 192

each_run = pytest.mark.parametrize("name", ANSWERS)


def copy_of(name, folder):
    return Path(shutil.copytree(STORED / name, folder / name))


@pytest.fixture(scope="module")
def resumed_by_the_release(tmp_path_factory):
    """Bits depend on the machine, so the release itself is the truth, here and now."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=PROJECT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("the release is not in this checkout's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    program = f"""
import sys, steadyrl as rl
assert rl.__file__.startswith({str(folder)!r})
for run in sys.argv[1:]:
    rl.Trainer.resume(run, {{"stop.steps": {RESUMED_TO}}}).run()
"""
    runs = [copy_of(name, folder) for name in ANSWERS]
    subprocess.run([sys.executable, "-c", program, *runs], env=environment(PYTHONPATH=str(folder / "src")), check=True)
    return folder


@each_run
def test_a_stored_policy_acts_as_it_did(name, tmp_path):
    policy = rl.load_policy(copy_of(name, tmp_path), trust_code=True)
    observations = safetensors.numpy.load_file(STORED / "observations.safetensors")
    for index, answer in enumerate(ANSWERS[name]):
        obs = section(f"{name}/{index}", observations)
        obs = obs.get("", obs)
        assert policy.value(obs, answer["mask"]) == pytest.approx(answer["value"], rel=1e-3, abs=1e-5)
        action = policy.act(obs, answer["mask"])
        parts = action if isinstance(action, dict) else {"": action}
        assert list(parts) == [key for key, _ in answer["action"]]
        for key, wanted in answer["action"]:
            np.testing.assert_allclose(parts[key], wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of another machine
@each_run
def test_a_stored_run_resumes_as_under_its_release(name, tmp_path, resumed_by_the_release):
    run, truth = copy_of(name, tmp_path), resumed_by_the_release / name
    for steps in (RESUMED_TO - 32, RESUMED_TO):  # the second resume is from what today's code has saved
        rl.Trainer.resume(run, {"stop.steps": steps}, trust_code=True).run()
    assert summary(run)["policies"] == summary(truth)["policies"]
    assert summary(run)["exact"] == summary(truth)["exact"]
    for ours, theirs in zip(rows(run), rows(truth), strict=True):
        # The release lost the state of evaluation's envs at each resume, so its evaluations are no truth.
        assert dotted(theirs | {"evaluation": {}}).items() <= dotted(ours).items()
    assert {it["kind"] for it in events(run)} <= {it["kind"] for it in events(truth)}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_run
def test_all_stored_state_has_an_owner(name, tmp_path):
    """Saved again before any step, every entry must come back as it was."""
    run = copy_of(name, tmp_path)
    before = leaves(RunFolder.open(run).checkpoints.load(SAVED_AT)["run"])
    with rl.Trainer.resume(run, {"stop.steps": RESUMED_TO}, trust_code=True) as trainer:
        trainer.save()
    after = leaves(RunFolder.open(run).checkpoints.load(SAVED_AT)["run"])
    moving = ("/exact", "/clock/", "/hooks/Records/")  # the machine, the time, and the length of the logs
    kept = {path: value for path, value in before.items() if value != "None" and not path.startswith(moving)}
    assert len(kept) > 50
    assert [path for path, value in kept.items() if after.get(path) != value] == []


def leaves(state, path=""):
    if isinstance(state, dict | list):
        items = state.items() if isinstance(state, dict) else enumerate(state)
        return {inner: leaf for key, it in items for inner, leaf in leaves(it, f"{path}/{key}").items()}
    if isinstance(state, Segment):
        return leaves(state.read(), path)
    return {path: state.tobytes() if isinstance(state, np.ndarray) else repr(state)}


@each_run
def test_a_stored_run_is_evaluated(name, tmp_path):
    scores = rl.evaluate(copy_of(name, tmp_path), {"max_episode_steps": 30}, episodes=2, trust_code=True)
    assert (scores["steps"], scores["episodes"]) == (SAVED_AT, 2)


def test_the_stored_best_policy_scores_what_it_scored(tmp_path):
    run = copy_of("evaluation-callbacks", tmp_path)
    best = max(row["evaluation"]["return_mean"] for row in rows(run))
    assert rl.evaluate(run, checkpoint="best", trust_code=True)["return_mean"] == best


def test_a_stored_study_of_a_function_loads_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STORED.parent)
    from parts import objective

    folder = copy_of("function-study", tmp_path)
    stored = tune.load(folder)
    assert [trial.result["score"] for trial in stored.trials] == [3 - (it.config["x"] - 1) ** 2 for it in stored.trials]
    longer = tune.run(objective, config={"x": tune.uniform(0, 2)}, num_samples=3, metric="score", out=folder)
    assert [it.config for it in longer.trials[:2]] == [it.config for it in stored.trials]
    assert [(it.status, it.starts) for it in longer.trials] == [(stored.trials[0].status, 1)] * 3


def test_a_stored_study_of_a_config_loads_and_goes_on(tmp_path):
    folder = copy_of("config-study", tmp_path)
    best = tune.load(folder).best
    assert best.result["steps"] == SAVED_AT
    assert rl.load_policy(best.folder).act([0, 0, 0, 0]) in (0, 1)
    config = json.loads((STORED / "study.yaml").read_text())
    config["tune"]["num_samples"] = 2
    (tmp_path / "study.yaml").write_text(json.dumps(config))
    longer = tune.run(str(tmp_path / "study.yaml"), out=folder)
    assert [(it.status, it.starts) for it in longer.trials] == [(best.status, 1)] * 2
