"""`new`, the dry run, the schema, the settings page, and what a missing extra says."""

import json
import re
import runpy
import sys
from unittest import mock

import jsonschema
import pytest
from support import PROJECT, small, summary, train
from support.commands import call

import steadyrl as rl
from steadyrl.core.documents import Document, shipped_recipes, to_yaml

EAGER = ("numerics.compile=false", "numerics.threads=1")
DQN = {"name": "dqn", "batch_size": 8, "learning_starts": 100, "updates_per_step": [[0, 0], [300, 0.3]]}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(call("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_new_writes_a_project_whose_tests_pass_and_that_is_never_overwritten(tmp_path, validator):
    assert call("new", tmp_path).returncode == 0
    validator.validate(Document.read(tmp_path / "config.yaml").data)
    assert json.loads((tmp_path / "steadyrl.schema.json").read_text()) == validator.schema
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(tmp_path), *sys.path]):
        sys.modules.pop("env", None)
        tests = runpy.run_path(tmp_path / "test_env.py")
    tests["test_the_env_keeps_to_gymnasiums_api"]()
    tests["test_a_simple_controller_reaches_the_target"]()
    tests["test_the_config_trains"](tmp_path)
    assert summary(tmp_path / "run")["policies"]["default"]["updates"] > 0
    (tmp_path / "env.py").write_text("mine")
    assert (call("new", tmp_path).returncode, (tmp_path / "env.py").read_text()) == (2, "mine")


def test_help_has_whole_summaries_and_the_usage_that_the_manual_has():
    assert "..." not in call("--help").stdout.partition("Commands:")[2]
    assert call("train", "--help").stdout.startswith(
        "Usage: steadyrl train [OPTIONS] CONFIG|RECIPE|ENV [a.b=value ...]"
    )


@pytest.mark.parametrize("algorithm", [{"minibatch_size": 24, "epochs": 2, "target_kl": None}, DQN])
def test_a_dry_run_foretells_the_config_and_the_updates_and_writes_nothing(algorithm, tmp_path, monkeypatch, validator):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "c.yaml").write_text(to_yaml(small("CartPole-v1") | {"algorithm": algorithm}))
    told = call("train", file, "--dry-run").stdout
    assert list(tmp_path.iterdir()) == [file]
    updates = train(file, tmp_path / "run")["policies"]["default"]["updates"]
    assert told.startswith((tmp_path / "run" / "config.yaml").read_text())
    assert f"# {updates} updates in" in told
    validator.validate(Document.read(tmp_path / "run" / "config.yaml").data)
    if algorithm is DQN:  # a million rows of four floats, an action, a reward and a few links
        assert 28 <= float(re.search(r"([\d.]+) MB for the replay buffer", told)[1]) <= 60


def test_a_dry_run_keeps_what_the_env_prints_out_of_its_yaml(tmp_path, capfd):
    (tmp_path / "loud.py").write_text(
        "import os, gymnasium\n\ndef make():\n    os.write(1, b'banner')\n    return gymnasium.make('CartPole-v1')\n"
    )
    assert call("train", f"{tmp_path}/loud.py:make", *EAGER, "--dry-run").stdout.startswith("env: ")
    printed = capfd.readouterr()
    assert "banner" in printed.err and not printed.out


def test_a_runs_bare_name_is_pointed_to_the_runs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(small("CartPole-v1", stop={"steps": 64}), tmp_path / "runs" / "pole")
    assert "pole does not exist. Did you mean runs/pole?" in call("eval", "pole").stderr


def test_the_schema_accepts_the_examples(validator):
    examples = [*(PROJECT / "examples").rglob("*.yaml"), *shipped_recipes().values()]
    assert examples
    for path in examples:
        validator.validate(Document.read(path).data)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_env": 4},
        {"seed": "abc"},
        {"algorithm": "ppo2"},
        {"algorithm": {"tau": 0.1}},
        {"algorithm": {"name": "sac", "clip": 0.1}},
        {"algorithm": {"gamma": 1.5}},
        {"algorithm": "dqn", "model": {"shared": True}},
        {"loggers": ["tensorbord"]},
    ],
)
def test_the_schema_refuses_what_steadyrl_does(settings, validator):
    assert not validator.is_valid({"env": "CartPole-v1", **settings})
    with pytest.raises(rl.InputError):
        rl.Config(env="CartPole-v1", **settings)


def test_the_settings_page_is_current():
    page = (PROJECT / "docs" / "settings.md").read_text("utf-8")
    assert call("schema", "--markdown").stdout == page, "Run: steadyrl schema --markdown > docs/settings.md"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(small("CartPole-v1"), out := tmp_path_factory.mktemp("run"))
    return out


@pytest.mark.parametrize(
    ("module", "extra", "command"),
    [
        ("tensorboardX", "tensorboard", "train CartPole-v1 loggers=tensorboard"),
        ("wandb", "wandb", "train CartPole-v1 loggers=wandb"),
        ("mlflow", "mlflow", "train CartPole-v1 loggers=mlflow"),
        ("imageio_ffmpeg", "video", "eval RUN --video a.mp4"),
        ("plotly", "report", "report RUN"),
        ("onnxscript", "onnx", "export RUN --onnx a.onnx"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(module, extra, command, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    result = call(*(run if word == "RUN" else word for word in command.split()))
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert f"pip install 'steadyrl[{extra}]'" in result.stderr
