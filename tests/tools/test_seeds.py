"""Seeds that train side by side have the bits that each has alone, however they are stopped."""

import json
import os
import shutil
import signal

import gymnasium
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from support import outcome, read_lines, small, start_command, summary, train, wait_for
from support.commands import call

import steadyrl as rl
from steadyrl.core.documents import to_yaml

CONFIG = small("CartPole-v1", stop={"steps": 128})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    (folder / "config.yaml").write_text(to_yaml(CONFIG))
    done = call("train", folder / "config.yaml", "seed=3", "--seeds", 2, "--parallel", 2, "--out", folder / "two")
    assert done.returncode == 0, done.stderr
    assert "--seeds 5   # compare needs at least 4" in done.stdout
    return folder / "two"


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "two")


def alone(tmp_path, seed, **settings):
    train(CONFIG | {"seed": seed, **settings}, tmp_path / f"alone-{seed}")
    return outcome(tmp_path / f"alone-{seed}")


def statuses(folder):
    [found] = json.loads(call("ls", folder, "--json").stdout)
    return [it["status"] for it in found["runs"]]


def test_each_seed_has_the_bits_that_it_has_alone(trained, tmp_path):
    assert outcome(trained / "seed-4") == alone(tmp_path, 4) != outcome(trained / "seed-3")


@pytest.mark.parametrize("is_edit", [False, True])
def test_a_seed_that_is_added_later_makes_the_same_changes_at_the_same_steps(folder, tmp_path, is_edit):
    later = {"stop.steps": 192, "algorithm.lr": 0.01}
    if is_edit:
        rl.train_seeds(rl.Config(CONFIG, later), 3, out=folder, resume=True)
    else:
        rl.resume_seeds(folder, later)
        assert call("resume", folder, "--seeds", 3).returncode == 0
    changes = [{"steps": 128, "set": {"algorithm.lr": 0.01}}]
    for seed in (4, 5):
        assert outcome(folder / f"seed-{seed}") == alone(tmp_path, seed, stop={"steps": 192}, changes=changes)
    assert [len(it["scores"]) for it in rl.compare(folder).configs] == [3]


def test_a_kill_leaves_no_process_and_an_override_still_reaches_the_seeds_that_waited(folder, tmp_path):
    process = start_command("resume", folder, "stop.steps=1e9", "report_every=128", "--parallel", 1, "--seeds", 3)
    wait_for(lambda: len(read_lines(folder / "seed-3" / "events.jsonl")) and statuses(folder)[0] == "running")
    wait_for(lambda: json.loads((folder / "seeds.json").read_text())["pending"])
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    wait_for(lambda: not any(it.is_running() and it.status() != psutil.STATUS_ZOMBIE for it in children))
    assert len(children) >= 2 and statuses(folder) == ["killed", "finished", "waiting"]
    rl.resume_seeds(folder, {"stop.steps": 256})
    assert [row["steps"] for row in read_lines(folder / "seed-4" / "metrics.jsonl")] == [64, 128, 256]
    assert outcome(folder / "seed-3")["policies"] == alone(tmp_path, 3, stop={"steps": 256})["policies"]
    assert statuses(folder) == ["finished"] * 3


def test_ctrl_c_saves_a_seed_between_two_reports(tmp_path):
    driver, out = os.getpid(), tmp_path / "out"

    class Interrupting(CartPoleEnv):
        count = 0

        def step(self, action):
            self.count += 1
            if self.count == 40 and not (out / "sent").exists():
                (out / "sent").touch()
                os.kill(driver, signal.SIGINT)
            return super().step(action)

    config = CONFIG | {"env": Interrupting, "report_every": 10**9, "stop": {"steps": 10**9}}
    with pytest.raises(KeyboardInterrupt):
        rl.train_seeds(config, 2, out=out, parallel=1)
    assert statuses(out) == ["interrupted", "waiting"]
    later = {"stop": {"steps": summary(out / "seed-0")["steps"] + 64}}
    runs = rl.train_seeds(config | later, [0], out=out, resume=True)
    assert runs[1].evaluate(episodes=1)["episodes"] == 1  # with the class that only this process has
    assert outcome(out / "seed-0") == alone(tmp_path, 0, **config | later)


def test_a_seed_that_crashes_loses_nothing_of_the_others(tmp_path, monkeypatch):
    class Crashing:
        def on_report(self, run, metrics):
            if not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                os._exit(7)

    spec = gymnasium.envs.registration.EnvSpec("OnlyHere-v0", CartPoleEnv)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    config = CONFIG | {"env": spec.id, "callbacks": [Crashing]}
    with pytest.raises(rl.RunError, match=r"(?s)1 of 2 seeds failed: 0\..*exited with code 7"):
        rl.train_seeds(config, 2, out=tmp_path / "out", parallel=1)
    assert statuses(tmp_path / "out") == ["failed", "finished"]
    rl.train_seeds(config, 2, out=tmp_path / "out", resume=True)
    assert statuses(tmp_path / "out") == ["finished", "finished"]


def test_a_mistake_is_reported_once_and_nothing_is_written(folder, tmp_path):
    done = call("train", "CartPole-v1", "algorithm.minibatch_size=99999", "--seeds", 9, "--out", tmp_path / "new")
    assert (done.returncode, done.stderr.count("Error"), (tmp_path / "new").exists()) == (2, 1, False)
    before = (folder / "seeds.json").read_text()
    assert call("resume", folder, "algorithm.lrr=1", "--seeds", 5).returncode == 2
    assert (folder / "seeds.json").read_text() == before


def test_seeds_at_different_steps_refuse_a_change_to_what_is_learned(folder):
    rl.Trainer.resume(folder / "seed-3", {"stop.steps": 192}).run()
    with pytest.raises(rl.InputError, match=r"stop\.steps=192"):
        rl.resume_seeds(folder, {"algorithm.lr": 0.1})
    edits = {"algorithm.lr": 0.1}, {"algorithm.lr": [[0, 0.1], [999, 0]]}, {"env_config.sutton_barto_reward": True}
    for edit in edits:
        with pytest.raises(rl.InputError, match=r"stop\.steps=192"):
            rl.train_seeds(rl.Config(CONFIG, edit), 2, out=folder, resume=True)


def test_seeds_at_different_steps_take_the_same_config_in_any_spelling_but_no_deleted_key(tmp_path):
    spelt = rl.Config(CONFIG, {"algorithm.lr": [[0, "1e-3"], ["1e3", 0]], "observations.normalize": "yes"})
    for seed, steps in enumerate((64, 128)):
        train(rl.Config(spelt, seed=seed, stop={"steps": steps}).to_dict(), tmp_path / f"seed-{seed}")
    with pytest.raises(rl.InputError, match=r"would take algorithm\.lr at another point"):
        rl.train_seeds(rl.Config(CONFIG, {"observations.normalize": True}), 2, out=tmp_path, resume=True)
    rl.train_seeds(spelt, 2, out=tmp_path, resume=True)
    assert summary(tmp_path / "seed-0")["steps"] == 128
    assert not rl.Config(tmp_path / "seed-0/config.yaml").changes


def test_eval_and_doctor_take_each_seed(trained):
    scores = json.loads(call("eval", trained, "--episodes", 2, "--json").stdout)
    assert list(scores) == ["seed-3", "seed-4"]
    assert scores["seed-4"]["return_mean"] == rl.evaluate(trained / "seed-4", episodes=2)["return_mean"]
    assert list(json.loads(call("doctor", trained, "--json").stdout)) == ["seed-3", "seed-4"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("set DIR lr=0", "folder of seeds"),
        ("export DIR --onnx a.onnx", "folder of seeds"),
        ("train CartPole-v1 --out DIR", "holds seeds"),
        ("train CartPole-v1 --seeds 2 --out DIR", "--resume"),
        ("train CartPole-v1 --seeds 2 --out DIR/seed-3 --resume", "single run"),
        ("train CartPole-v1 --seeds 0", "count from 1"),
        ("train CartPole-v1 --seeds five", "'five'"),
        ("train CartPole-v1 --seeds 1 2 seed=3", "no effect"),
        ("train CartPole-v1 --parallel 2", "Add --seeds"),
        ("resume DIR --parallel 0", "whole number"),
        ("resume DIR seed=9", "--seeds"),
        ("resume DIR/seed-3 --seeds 5", "single run"),
    ],
)
def test_bad_input_gets_a_remedy(trained, arguments, message):
    done = call(*(word.replace("DIR", str(trained)) for word in arguments.split()))
    assert done.returncode == 2 and message in done.stderr
