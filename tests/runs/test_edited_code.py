"""A run never mixes two versions of the user's code unasked."""

import shlex
import sys

import gymnasium
import pytest
from support import events, rows, small, summary, train
from support.commands import call

import steadyrl as rl

ENV = """
import gymnasium
from support.envs import Walk
from {} import PAY

def make():
    return gymnasium.wrappers.TransformReward(Walk(length=2), lambda _: PAY)
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes a file of the package `orchard`, as between two processes."""
    (package := tmp_path / "library" / "orchard").mkdir(parents=True)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, text):
        (package / name).write_text(text)
        for module in [it for it in sys.modules if it.partition(".")[0] == "orchard"]:
            del sys.modules[module]

    for name, text in {"__init__.py": "", "pay.py": "PAY = 1", "env.py": ENV.format(".pay"), "plots.py": ""}.items():
        write(name, text)
    yield write
    write("plots.py", "")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("env", ["orchard.env:make", "Orchard-v0", "outer.py:make"])
def test_an_edited_module_is_refused_until_it_is_named(env, edit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(
        gymnasium.registry, "Orchard-v0", gymnasium.envs.registration.EnvSpec("Orchard-v0", "orchard.env:make")
    )
    (tmp_path / "outer.py").write_text("def make():\n    from orchard import env\n    return env.make()\n")
    train(small(env, stop={"steps": 64}), "run")
    edit("plots.py", "unrelated = True")
    edit("pay.py", "PAY = 1  # for each step")
    assert rl.Trainer.resume("run", {"stop.steps": 128}).run()["exact"]

    edit("pay.py", "PAY = 30")
    with pytest.warns(RuntimeWarning, match=r"orchard\.pay has changed"):
        assert rl.evaluate("run", episodes=1)["return_mean"] == 60
    refused = call("resume", "run", "stop.steps=256")
    assert (refused.returncode, "orchard.pay" in refused.stderr) == (2, True)
    with pytest.raises(rl.InputError, match=r"orchard\.pay"):
        train(small(env, stop={"steps": 256}), "run", resume=True)
    advice = shlex.split(refused.stderr.partition("resume RUN ")[2])
    assert call("resume", "run", "stop.steps=256", *advice).returncode == 0
    assert (rows(tmp_path / "run")[-1]["return_mean"], summary(tmp_path / "run")["exact"]) == (60, False)
    assert len(events(tmp_path / "run", "code_changed")) == 1


def test_an_evaluation_plays_with_the_edited_file_or_with_the_copy_that_is_named(tmp_path):
    (file := tmp_path / "own.py").write_text(ENV.replace("from {} import PAY", "PAY = 1"))
    train(small(f"{file}:make", stop={"steps": 64}), run := tmp_path / "run")
    file.write_text(ENV.replace("from {} import PAY", "PAY = 30"))
    with pytest.warns(RuntimeWarning, match=r"own\.py, or a file that it imports, has changed") as told:
        assert rl.evaluate(run)["return_mean"] == 60
    assert rl.evaluate(run, {"env": str(told[0].message).partition("env=")[2]})["return_mean"] == 2
    file.unlink()
    assert rl.evaluate(run)["return_mean"] == 2


def test_a_run_copies_what_its_file_imports_from_a_folder_without_an_init_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "loose").mkdir()
    (tmp_path / "loose" / "pay.py").write_text("PAY = 1")
    (tmp_path / "loose" / "unused.py").write_text("")
    (tmp_path / "task.py").write_text(ENV.replace("{} import PAY", "loose import pay").replace("PAY", "pay.PAY"))
    train(small("task.py:make", stop={"steps": 64}), "run")
    assert sorted(path.name for path in (tmp_path / "run" / "code").rglob("*.py")) == ["pay.py", "task.py"]
