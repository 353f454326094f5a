"""A stopped run goes on as if it had not stopped, or says why it could not."""

import errno
import os
import random
import shutil
import signal
import time

import pytest
from support import outcome, rows, small, start_command, summary, train, wait_for
from support.commands import call
from support.envs import Catch, Walk
from support.games import TakeTurns

import steadyrl as rl
from steadyrl.core.documents import to_yaml


class Growing(Walk):
    """Keeps a count across resets, so only its own saved state can bring it back."""

    episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        self.offset = self.episodes
        return super().reset(**arguments)

    def get_state(self):
        return [self.episodes, self.time, self.place, self.np_random.bit_generator.state]

    def set_state(self, state):
        self.episodes, self.time, self.place, self.np_random.bit_generator.state = state
        self.offset = self.episodes


class Hardware(Walk):
    replayable = False


@pytest.fixture(autouse=True)
def _keep_simulators_logs_out_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stopped_at(steps, config, out, **arguments):
    return train(config | {"stop": {"steps": steps}}, out, **arguments)


@pytest.mark.parametrize(
    "config",
    [
        small("CartPole-v1", collect_steps=70, report_every=200, algorithm={"lr": [[0, 1e-3], [500, 0]]}),
        small("Pendulum-v1", policy_lag=1, algorithm={"kl_penalty": 0.2}),
        small("HalfCheetah-v5", policy_lag=1, max_episode_steps=20, numerics={"compile": True}),
        small(Walk, env_config={"source": "numpy"}, evaluation={"every": 100, "episodes": 2}),
        small(Walk, env_config={"source": "random"}, policy_lag=2),
        small(Growing, env_config={"source": "numpy", "length": 7}),
        small(Catch, observations={"frame_stack": 3}),
        small(Walk, model={"memory": "gru", "memory_size": 8}),
        small(TakeTurns, env_config={"moves": 7}, collect_steps=35, policies={"a": {}, "b": {}}),
    ],
    ids=[
        "schedule",
        "KL penalty",
        "compiled MuJoCo",
        "evaluated",
        "lag 2",
        "own state",
        "frames",
        "memory",
        "turn-based",
    ],
)
def test_a_run_stopped_mid_episode_ends_like_one_that_never_stopped(config, tmp_path):
    stopped_at(500, config, tmp_path / "whole")
    stopped_at(130, config, tmp_path / "parts", workers=2)
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 300}, workers=3, env=_if_object(config)).run()
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 500}, workers=0, env=_if_object(config)).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert summary(tmp_path / "parts")["exact"]


def _if_object(config):
    return config["env"] if callable(config["env"]) else None


def test_a_long_episode_is_brought_back_over_many_small_collections(tmp_path):
    config = small(Walk, env_config={"length": 1500}, num_envs=2, collect_steps=3, report_every=1000)
    config["algorithm"] = {"minibatch_size": 3, "epochs": 1}
    config["changes"] = [{"steps": 0, "set": {"frozen": True}}, {"steps": 2900, "set": {"frozen": False}}]
    stopped_at(3100, config, tmp_path / "whole")
    stopped_at(2600, config, tmp_path / "parts")
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 3100}).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_killed_at_random_moments_it_still_ends_the_same(tmp_path):
    config = small("HalfCheetah-v5", policy_lag=1, stop={"steps": None}, checkpoint={"every": 500})
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    run, moments = tmp_path / "killed", random.Random(0)
    for workers in (0, 2):
        before = len(rows(run))
        process = start_command("train", "config.yaml", "--workers", workers, "--out", run, "--resume")
        wait_for(lambda: (run / "metrics.jsonl").exists() and _lines(run) > before + 12)  # noqa: B023
        time.sleep(moments.uniform(0, 0.05))
        process.kill()
        process.communicate()
        assert summary(run)["status"] == "running"
    end = 64 * (_lines(run) + 2)
    stopped_at(end, config, run, resume=True, workers=1)
    stopped_at(end, config, tmp_path / "whole")
    assert outcome(run) == outcome(tmp_path / "whole")


def _lines(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(number, tmp_path):
    config, run = small("CartPole-v1", stop={"steps": None}), tmp_path / "run"
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    process = start_command("train", "config.yaml", "--out", run)
    wait_for(lambda: (run / "metrics.jsonl").exists())
    process.send_signal(number)
    try:
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()  # the run has no end of its own
    assert (process.returncode, summary(run)["status"]) == (130, "interrupted")
    assert "steadyrl resume" in errors
    assert "Traceback" not in errors
    end = summary(run)["steps"] + 128
    rl.Trainer.resume(run, {"stop.steps": end}).run()
    stopped_at(end, config, tmp_path / "whole")
    assert outcome(run) == outcome(tmp_path / "whole")


@pytest.mark.parametrize("presses", [1, 2])
def test_after_ctrl_c_the_trainer_is_still_usable(presses, tmp_path):
    calls = []

    class Interrupting(Walk):
        def step(self, action):
            calls.append(action)
            for _ in range(presses * (len(calls) == 100)):
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    trainer = rl.Trainer(small(Interrupting), out=tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    # The first press lets the iteration finish; a second gives up its collection.
    assert (summary(tmp_path / "run")["status"], trainer.steps) == ("interrupted", 128 if presses == 1 else 64)
    trainer.run()
    train(small(Walk), tmp_path / "whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_after_a_full_disk_the_last_whole_checkpoint_resumes(tmp_path, monkeypatch):
    config = small(Walk, checkpoint={"every": 128})
    trainer = rl.Trainer(config, out=tmp_path / "run")
    for _ in range(3):
        trainer.train()

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", no_space)
        with pytest.raises(rl.RunError, match=r"(?i)space|full"):
            trainer.run()
    rl.Trainer.resume(tmp_path / "run").run()
    train(config, tmp_path / "whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path):
    run = tmp_path / "run"
    train(small(Walk, checkpoint={"every": 64, "keep": 2}), run)
    whole = outcome(run)
    assert [path.name for path in sorted(run.glob("checkpoints/step-*"))] == ["step-000000000192", "step-000000000256"]
    arrays = next(run.glob("checkpoints/step-*256/*.safetensors"))
    content = bytearray(arrays.read_bytes())
    content[-1] ^= 1
    arrays.write_bytes(content)
    with pytest.warns(RuntimeWarning, match=f"{arrays.name}.*step 192"):
        rl.Trainer.resume(run).run()
    assert outcome(run) == whole


@pytest.mark.parametrize(
    ("config", "overrides", "cause"),
    [
        (small(Walk, env_config={"source": "system"}), {}, "another path"),
        (small(Hardware), {}, "forbids replay"),
        (small(Walk), {"num_envs": 6}, "num_envs from 4 to 6"),
    ],
)
def test_what_cannot_be_exact_goes_on_and_says_why(config, overrides, cause, tmp_path):
    stopped_at(128, config, tmp_path)
    with pytest.warns(RuntimeWarning, match=cause):
        ending = rl.Trainer.resume(tmp_path, {"stop.steps": 512, **overrides}, env=config["env"]).run()
    assert (ending["steps"], ending["exact"]) == (512, False)
    assert [row["steps"] for row in rows(tmp_path)] == list(range(64, 513, 64))
    assert rows(tmp_path)[-1]["length_mean"] == 37  # the episodes that were cut are not counted


def test_on_other_hardware_it_goes_on_inexactly(tmp_path, monkeypatch):
    stopped_at(64, small(Walk), tmp_path)
    monkeypatch.setattr("platform.machine", lambda: "another")
    with pytest.warns(RuntimeWarning, match="another"):
        assert not rl.Trainer.resume(tmp_path, {"stop.steps": 128}).run()["exact"]


def test_a_moved_run_goes_on_with_its_own_copy_of_files_that_changed(tmp_path):
    (tmp_path / "lengths.py").write_text("LENGTH = 9\n")
    (tmp_path / "own.py").write_text(
        "import lengths\nfrom support.envs import Walk\n\ndef make():\n    return Walk(length=lengths.LENGTH)\n"
    )
    train(small("own.py:make"), tmp_path / "whole")
    stopped_at(128, small("own.py:make"), tmp_path / "run")
    shutil.move(tmp_path / "run", tmp_path / "moved")
    (tmp_path / "lengths.py").write_text("LENGTH = 100\n")
    with pytest.warns(RuntimeWarning, match="own.py, or a file that it imports, has changed"):
        rl.Trainer.resume(tmp_path / "moved", {"stop.steps": 192}).run()
    (tmp_path / "own.py").unlink()
    rl.Trainer.resume(tmp_path / "moved", {"stop.steps": 256}, workers=1).run()
    assert outcome(tmp_path / "moved") == outcome(tmp_path / "whole")


def test_training_from_a_runs_config_repeats_it(tmp_path):
    train(small("Pendulum-v1"), tmp_path / "first")
    train(tmp_path / "first/config.yaml", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(tmp_path / "first")
    assert (tmp_path / "again/config.yaml").read_text() == (tmp_path / "first/config.yaml").read_text()


def test_what_was_a_python_object_is_asked_for_again(tmp_path):
    stopped_at(64, small(lambda thing: Walk(), env_config={"thing": object()}), tmp_path)
    with pytest.raises(rl.InputError, match=r"env_config\.thing was a Python object"):
        rl.Trainer.resume(tmp_path)
    overrides = {"env_config.thing": object(), "stop.steps": 128}
    with pytest.raises(rl.InputError, match="give it again in Python, with env="):
        rl.Trainer.resume(tmp_path, overrides)
    assert rl.Trainer.resume(tmp_path, overrides, env=lambda thing: Walk()).run()["exact"]


def test_a_time_limit_counts_across_resumes_and_a_finished_run_names_its_limit(tmp_path):
    ending = train(small("CartPole-v1", stop={"steps": 10**9, "minutes": 0.001}), tmp_path / "run")
    before = outcome(tmp_path / "run")
    result = call("resume", tmp_path / "run")
    assert result.returncode == 0
    assert "raise that limit" in result.stdout
    assert "stop.minutes=" in result.stdout
    assert outcome(tmp_path / "run") == before
    more = {"stop.minutes": None, "stop.steps": ending["steps"] + 64}
    assert rl.Trainer.resume(tmp_path / "run", more).run()["steps"] == ending["steps"] + 64


def test_a_folder_that_holds_a_run_or_is_being_written_is_refused(tmp_path):
    with rl.Trainer(small(Walk), out=tmp_path):
        for start in (lambda: rl.Trainer(small(Walk), out=tmp_path), lambda: rl.Trainer.resume(tmp_path)):
            with pytest.raises(rl.InputError, match="process"):
                start()
    with pytest.raises(rl.InputError, match="already holds a run"):
        rl.Trainer(small(Walk), out=tmp_path)
