"""Code in a run from someone else waits for the opt-in. Each piece of it leaves a file when it runs."""

import json
import shutil
import socket
import sys

import pytest
from support import small, train
from support.commands import call
from support.envs import Walk

import steadyrl as rl
from steadyrl.core import references
from steadyrl.core.documents import Document, to_yaml
from steadyrl.runs import trust
from steadyrl.runs.state import load_state, save_state

SOURCE = """
from pathlib import Path
import os, gymnasium, torch

Path({mark!r}).touch()

def make():
    return gymnasium.make("CartPole-v1")

def encoder(input_size):
    return torch.nn.Linear(input_size, 4)

def flat():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(4))

def check(chart):
    return []
"""


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Changes the user: the home, and what this process remembers."""

    def switch(user):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "homes" / user))
        monkeypatch.setattr(trust, "_trained_with", set())
        references._run_file.cache_clear()
        (tmp_path / "ran").unlink(missing_ok=True)

    monkeypatch.chdir(tmp_path)
    switch("author")
    return switch


@pytest.fixture
def run(tmp_path, become):
    """Its author's file is in `project/`."""
    (tmp_path / "project").mkdir()
    (file := tmp_path / "project" / "parts.py").write_text(SOURCE.format(mark=str(tmp_path / "ran")))
    own = {"model": {"encoder": f"{file}:encoder"}, "doctor": {"checks": [f"{file}:check"]}}
    train(small(f"{file}:make", stop={"steps": 64}, **own), tmp_path / "run")
    return tmp_path / "run"


def edit_config(run, changes):
    (run / "config.yaml").write_text(to_yaml(Document.read(run / "config.yaml").data | changes))


def test_each_command_waits_for_the_opt_in(run, become, tmp_path):
    shutil.rmtree(tmp_path / "project")
    for command in (
        ["eval", run, "--episodes", 1],
        ["export", run, "--state-dict", "weights.pt"],
        ["export", shutil.copytree(run / "policy", "alone"), "--state-dict", "weights.pt"],
        ["doctor", run],
        ["doctor", run, run],
        ["train", run / "config.yaml", "--dry-run"],
        ["resume", run],
    ):
        become(f"reader-{len(list(tmp_path.glob('homes/*')))}")
        refused = call(*command)
        assert (refused.returncode, "--trust-code" in refused.stderr) == (2, True), command
        assert not (tmp_path / "ran").exists()
        call(*command, "--trust-code")
        assert (tmp_path / "ran").exists()


def test_a_report_and_initial_weights_run_nothing(run, become, tmp_path):
    from torch import nn

    shutil.rmtree(tmp_path / "project")
    become("reader")
    rl.make_report(run)
    config = small("CartPole-v1", model={"encoder": lambda input_size: nn.Linear(input_size, 4)}, initial_weights=run)
    rl.Trainer(config, out="warm").close()
    assert not (tmp_path / "ran").exists()


def test_an_opponent_waits_too(become, tmp_path):
    (file := tmp_path / "net.py").write_text(SOURCE.format(mark=str(tmp_path / "ran")))
    game = small("steadyrl.tasks:FiveInARow", stop={"steps": 64}, num_envs=1)
    rl.Trainer(game | {"model": {"encoder": "net.py:flat"}}, out="theirs").close()
    file.unlink()
    become("reader")
    config = game | {"evaluation": {"every": 64, "episodes": 1, "opponent": "theirs"}}
    with pytest.raises(rl.InputError, match="trust_code=True"):
        rl.Trainer(config, out="ours")
    assert not (tmp_path / "ran").exists()
    rl.Trainer(config, out="ours", trust_code=True).close()
    with pytest.raises(rl.InputError, match="trust_code=True"):
        rl.evaluate("ours")


def test_the_author_needs_no_opt_in_wherever_the_run_and_the_file_go(run, become, tmp_path):
    become("author-in-a-new-container")
    rl.load_policy(run)
    shutil.rmtree(tmp_path / "project")
    moved = run.rename(tmp_path / "moved")
    become("author")
    rl.load_policy(shutil.copytree(moved / "policy", "alone"))
    assert rl.evaluate(moved, episodes=1)["episodes"] == 1
    assert rl.Trainer.resume(moved, {"stop.steps": 128}).run()["exact"]
    become("author")
    rl.load_policy(moved)


def test_the_authors_run_is_not_trusted_once_its_code_has_been_tampered_with(run, become, tmp_path):
    state = load_state(run / "policy")
    state["policies"]["default"]["config"]["model"]["encoder"]["source files"]["parts.py"] += b"\nprint('hello')"
    save_state(run / "policy", state)
    (copy,) = run.glob("code/*/parts.py")
    copy.write_text(copy.read_text() + "\nprint('hello')")
    become("author")
    for load in (rl.load_policy, rl.evaluate, rl.Trainer.resume):
        with pytest.raises(rl.InputError, match=r"parts\.py:\w+, which .* holds"):
            load(run)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_names_and_commands_in_a_stored_config_are_code(version, become, tmp_path, monkeypatch):
    train(small("CartPole-v1", stop={"steps": 64}), run := tmp_path / "run")
    (run / "run.json").write_text(json.dumps({"format_version": version}))
    (run / "brought.py").write_text(SOURCE.format(mark=str(tmp_path / "ran")))
    monkeypatch.syspath_prepend(run)
    honest, touch = (run / "config.yaml").read_text(), [sys.executable, "-c", "open('ran', 'w')"]
    for changes in (
        {"env": "subprocess:run", "env_config": {"args": touch}},
        {"env": "torch.optim:os.system"},
        {"env": {"command": touch, "folder": str(tmp_path)}},
        {"env": "brought:make"},
        {"env": "brought.py:make"},
        {"env": "brought:Thing-v0"},
        {"callbacks": ["brought:make"]},
        {"wrappers": [{"brought:make": {}}]},
        {"wrappers": [["TransformReward", {"func": "builtins:eval"}]]},
        {"env_config": {"x": [{"$tuple": [{"$import": ["brought:make"]}]}]}},
    ):
        (run / "config.yaml").write_text(honest)
        edit_config(run, changes)
        for load in (rl.evaluate, rl.Trainer.resume):
            with pytest.raises(rl.InputError, match="--trust-code"):
                load(run)
    assert not (tmp_path / "ran").exists()


def test_a_run_without_code_of_its_own_needs_no_opt_in(become, tmp_path):
    config = small("steadyrl.tasks:Docking", stop={"steps": 64}, algorithm={"optimizer": "torch.optim:SGD"})
    train(config, tmp_path / "run")
    become("reader")
    assert rl.Trainer.resume(tmp_path / "run", {"stop.steps": 128}).run()["steps"] == 128


def test_code_that_is_given_again_needs_no_opt_in(become, tmp_path):
    train(small(Walk, stop={"steps": 64}), "run")
    become("reader")
    with pytest.raises(rl.InputError, match=r"support\.envs:Walk"):
        rl.evaluate("run")
    assert rl.evaluate("run", {"env": Walk}, episodes=1)["episodes"] == 1
    assert train(small("support.envs:Walk", stop={"steps": 128}), "run", resume=True)["steps"] == 128


@pytest.mark.filterwarnings("ignore:.*has changed")
def test_a_run_from_before_the_record_is_known_by_its_host_and_its_folder(run, become, tmp_path):
    (run / "run.json").write_text('{"format_version": 1}')
    (tmp_path / "project/parts.py").write_text("edited = True")
    become("author-without-a-record")
    (run / ".writer").write_text("process 1 on another-host")
    with pytest.raises(rl.InputError, match="--trust-code"):
        rl.load_policy(run)
    (run / ".writer").write_text(f"process 1 on {socket.gethostname()}")
    rl.load_policy(run)
    shutil.rmtree(tmp_path / "project")
    with pytest.raises(rl.InputError, match="--trust-code"):
        rl.load_policy(run)
