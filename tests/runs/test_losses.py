"""What a kill, an interrupt, a resume or an export may cost, and what it may not."""

import errno
import fcntl
import shutil
import signal
import sys
import time

import gymnasium as gym
import pytest
from support import command, events, off_policy, outcome, rows, same_bits, script, small, train
from support.envs import Walk

import steadyrl as rl
from steadyrl.runs.folder import RunFolder


def weights(*where, **options):
    return rl.load_policy(*where, **options).state_dict()


@pytest.fixture
def slow(monkeypatch):
    """An env whose steps move the clock on. It notes how old the newest checkpoint is, in minutes."""
    ahead, real = [0.0], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + ahead[0])

    def config(seconds, out, ages, **settings):
        saved = {}

        class Slow(Walk):
            def step(self, action):
                ahead[0] += seconds
                newest = max((it.stat().st_mtime_ns for it in out.glob("checkpoints/*/state.json")), default=0)
                ages.append((ahead[0] - saved.setdefault(newest, ahead[0] - seconds)) / 60)
                return super().step(action)

        return small(Slow, num_envs=1, collect_steps=32, **settings)

    return config


@pytest.mark.parametrize(("seconds", "steps"), [(2, 512), (17, 128), (60, 64), (400, 32)])
def test_no_checkpoint_gets_older_than_ten_minutes(seconds, steps, slow, tmp_path):
    train(slow(seconds, tmp_path, ages := [], stop={"steps": steps}), tmp_path)
    assert 4 < max(ages) <= 10
    assert not events(tmp_path, "slow_iteration")


def test_saves_by_time_change_no_result_and_push_out_no_checkpoint_by_steps(slow, tmp_path):
    train(slow(20, tmp_path / "slow", [], checkpoint={"every": 96}), tmp_path / "slow")
    assert RunFolder(tmp_path / "slow").checkpoints.steps() == [96, 192, 224, 256]
    train(small(Walk, num_envs=1, collect_steps=32), tmp_path / "quick")
    assert outcome(tmp_path / "slow") == outcome(tmp_path / "quick")


def test_a_step_that_is_longer_than_the_limit_is_pointed_out(slow, tmp_path):
    with pytest.warns(RuntimeWarning, match=r"took 12 minutes.*checkpoint\.minutes"):
        train(slow(720, tmp_path, [], stop={"steps": 32}), tmp_path)


SLOW_JOB = """
import os, signal, time
ahead, real = [0], time.perf_counter
time.perf_counter = lambda: real() + 60 * ahead[0]

from support import small, train
from support.envs import Walk

class Slow(Walk):
    def step(self, action):
        ahead[0] += 1
        if ahead[0] == 50:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

train(small(Slow, num_envs=1, env_config={"length": 5}), "run")
"""


def counted(steps):
    class Counted(Walk):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    return Counted


def test_a_kill_in_the_middle_of_a_slow_collection_loses_ten_steps_of_a_minute_at_most(tmp_path):
    assert script(SLOW_JOB, tmp_path).returncode == -signal.SIGKILL
    with rl.Trainer.resume(tmp_path / "run", env=counted(steps := [])) as trainer:
        steps.clear()  # of the episode that was under way
        trainer.run()
    assert 256 - 50 < len(steps) <= 256 - 40
    train(small(Walk, num_envs=1, env_config={"length": 5}), tmp_path / "whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("by", ["Ctrl-C", "the time limit"])
def test_a_slow_collection_is_stopped_part_way_and_loses_nothing(by, slow, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", time.perf_counter)

    class Pressing(list):
        def append(self, age):
            super().append(age)
            if by == "Ctrl-C" and len(self) == 40:
                signal.raise_signal(signal.SIGINT)

    limit = {"time_limit_minutes": 40.9} if by == "the time limit" else {}
    with pytest.raises(SystemExit if limit else KeyboardInterrupt):
        train(slow(60, tmp_path / "run", taken := Pressing(), resources=limit), tmp_path / "run")
    assert 38 <= len(taken) <= 40
    with rl.Trainer.resume(tmp_path / "run", {"resources.time_limit_minutes": None}, env=counted(steps := [])) as rest:
        steps.clear()
        rest.run()
    assert len(taken) + len(steps) == 256
    train(small(Walk, num_envs=1, collect_steps=32), tmp_path / "whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_trained_run_without_checkpoints_is_left_as_it_is(tmp_path):
    train(small(Walk), run := tmp_path / "run")
    before = outcome(run), weights(run)
    shutil.rmtree(run / "checkpoints")
    for start in (lambda: rl.Trainer.resume(run), lambda: rl.Trainer(small(Walk), out=run, resume=True)):
        with pytest.raises(rl.InputError, match="initial_weights="):
            start()
    with pytest.raises(rl.InputError, match="holds a saved policy"):
        rl.Trainer(small(Walk), out=run / "policy")
    with rl.Trainer(small(Walk, seed=1, initial_weights=run), out=tmp_path / "next"):
        pass
    assert outcome(run) == before[0]
    assert same_bits(weights(run), before[1]) and same_bits(weights(tmp_path / "next"), before[1])


def test_a_policy_that_is_ahead_of_the_checkpoints_is_kept(tmp_path):
    train(small(Walk, checkpoint={"every": 128}), tmp_path)
    trained = weights(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-000000000256")
    rl.Trainer.resume(tmp_path).close()
    assert not same_bits(weights(tmp_path), trained)
    assert same_bits(weights(tmp_path / "policy-step-256"), trained)


def test_an_export_replaces_no_other_and_no_part_of_a_run(tmp_path):
    train(small(Walk, checkpoint={"every": 128}), run := tmp_path / "run")
    last, earlier = rl.load_policy(run), rl.load_policy(run, checkpoint=128)
    for _ in range(2):
        last.export_state_dict(file := tmp_path / "policy.safetensors")
    first = file.read_bytes()
    with pytest.warns(RuntimeWarning, match="kept as policy.earlier-1.safetensors"):
        earlier.export_state_dict(file)
    assert [it.read_bytes() for it in tmp_path.glob("*earlier*")] == [first] != [file.read_bytes()]
    alone = shutil.copytree(run / "policy", tmp_path / "alone")
    for own in (run / "config.yaml", *run.glob("policy/*"), *alone.iterdir()):
        with pytest.raises(rl.InputError, match="Name another place"):
            earlier.export_state_dict(own)


@pytest.mark.parametrize("source", ["run@best", "run/policy-best", "run@64", "best.pt", "best.weights"])
def test_a_new_run_starts_from_the_best_policy_with_its_normalizers_and_targets(source, best_run, tmp_path):
    config = off_policy("dqn", Walk, observations={"normalize": True}, seed=1, initial_weights=best_run / source)
    best = weights(best_run / "run", checkpoint="best")
    with rl.Trainer(config, out=tmp_path) as trainer:
        trainer.save()
        assert same_bits(weights(tmp_path), best) and not same_bits(best, weights(best_run / "run"))
        algorithm = trainer._session.run.learners["default"].algorithm
        for name, target in algorithm.targets.items() if source != "run@64" else ():
            assert same_bits(target.state_dict(), algorithm.get_submodule(name).state_dict())
        for normalizer in (it for it in algorithm.modules() if hasattr(it, "squares")):
            assert (normalizer.squares / normalizer.count) ** 0.5 == pytest.approx(normalizer.deviation, abs=2e-4)


@pytest.fixture(scope="module")
def best_run(tmp_path_factory):
    """Its first evaluation is its best."""
    folder = tmp_path_factory.mktemp("best")
    evaluation = {"every": 64, "episodes": 1, "best_by": "steps", "best_mode": "min"}
    own = {"observations": {"normalize": True}, "evaluation": evaluation, "checkpoint": {"every": 64, "keep": 9}}
    train(off_policy("dqn", Walk, **own), folder / "run")
    for name in ("best.pt", "best.weights"):
        rl.load_policy(folder / "run", checkpoint="best").export_state_dict(folder / name)
    return folder


class CtrlC:
    def __init__(self):
        self.pressed = False

    def on_report(self, run, row):
        if row["steps"] == 128 and not self.pressed:
            self.pressed = True
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("by", ["itself", "the same cell", "resume", "a shell"])
def test_an_interrupted_run_goes_on_while_its_trainer_lives(by, tmp_path):
    config, run = small("CartPole-v1", callbacks=[CtrlC()]), tmp_path / "run"
    first = rl.Trainer(config, out=run)
    with pytest.raises(KeyboardInterrupt):
        first.run()
    if by == "itself":
        first.train()
        assert RunFolder(run).is_being_written()
        first.run()
    else:
        if by == "a shell":
            assert command("resume", run, "callbacks=[]").returncode == 0
        else:
            (
                rl.Trainer.resume(run, {"callbacks": []})
                if by == "resume"
                else rl.Trainer(config, out=run, resume=True)
            ).run()
        with pytest.raises(rl.InputError, match=r"Trainer\.resume"):
            first.train()
    first.close()
    train(small("CartPole-v1"), tmp_path / "whole")
    assert outcome(run) == outcome(tmp_path / "whole")


def test_so_does_one_that_was_interrupted_in_the_users_own_loop(tmp_path, monkeypatch):
    first = rl.Trainer(small(Walk), out=tmp_path)
    first.train()
    monkeypatch.setattr(sys, "last_value", None, raising=False)
    with pytest.raises(rl.InputError, match=r"this one: close\(\)"):
        rl.Trainer.resume(tmp_path)
    sys.last_value = KeyboardInterrupt()  # as a notebook leaves it
    with rl.Trainer.resume(tmp_path) as second:
        assert second.steps == 64


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_in_the_file_system_a_file_stands_for_one(number, tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    run = RunFolder.create(tmp_path)
    assert run.is_being_written()
    with pytest.raises(rl.InputError, match=r"has no locks.*delete .*\.soft\.lock"):
        RunFolder.open(tmp_path, write=True)
    run.close()
    RunFolder.open(tmp_path, write=True).close()


def paid(env_index, pay=1.0, unused=0, nan_in=()):
    """Three steps, whatever the policy does."""
    return gym.wrappers.TransformReward(Walk(length=3), lambda _: float("nan") if env_index in nan_in else pay)


EVALUATED = {"stop": {"steps": 64}, "evaluation": {"every": 64, "episodes": 2}}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("change", "best"),
    [
        ({"env_config.pay": 0.5}, 128),
        ({"evaluation.env_config.pay": 0.5}, 128),
        ({"max_episode_steps": 2}, 128),
        ({"evaluation.seed": 1}, 128),
        ({"env_config.unused": 1}, 64),  # evaluation has its own
        ({"evaluation.every": 32, "algorithm.lr": 0.1}, 64),
    ],
    ids=repr,
)
def test_the_best_score_counts_as_long_as_the_evaluation_is_the_same(change, best, tmp_path):
    train(rl.Config(small(paid, **EVALUATED), {"evaluation.env_config.unused": 5}), tmp_path)
    first = weights(tmp_path, checkpoint="best")
    rl.Trainer.resume(tmp_path, change | {"stop.steps": 128}, env=paid).close()
    assert same_bits(weights(tmp_path, checkpoint="best"), first)
    rl.Trainer.resume(tmp_path, {"stop.steps": 192}, env=paid).run()
    assert rl.evaluate(tmp_path, {"env": paid}, checkpoint="best")["steps"] == best
    assert same_bits(weights(tmp_path / ("policy-best" if best == 64 else "policy-best-step-64")), first)


def test_the_best_policy_may_be_chosen_by_a_callbacks_metric(tmp_path):
    class Judge:
        def on_evaluation(self, run, evaluation):
            return {"closeness": -abs(run.steps - 128)}

    config = small(Walk, callbacks=[Judge], evaluation={"every": 64, "episodes": 1, "best_by": "custom.closeness"})
    with pytest.raises(rl.InputError, match=r"write custom\.closeness"):
        rl.Trainer(rl.Config(config, {"evaluation.best_by": "closeness"}), out=tmp_path)
    train(config, tmp_path)
    assert [it["best"] for it in events(tmp_path, "evaluation")] == [True, True, False, False]
    assert rl.evaluate(tmp_path, checkpoint="best")["steps"] == 128


@pytest.mark.parametrize(("broken", "scored"), [([4], 1), ([4, 5], None)])
def test_a_reward_that_is_not_finite_spoils_only_its_evaluation(broken, scored, tmp_path):
    with pytest.warns(RuntimeWarning, match="NaN or an infinity"):
        assert train(small(paid, env_config={"nan_in": broken}, **EVALUATED), tmp_path)["status"] == "finished"
    evaluation = rows(tmp_path)[-1]["evaluation"]
    assert (evaluation and evaluation["episodes"]) == scored
    assert not (tmp_path / "policy-best").exists()


def test_a_callback_whose_state_is_not_saved_makes_a_resume_inexact(tmp_path):
    class Patient:
        def __init__(self):
            self.reports = 0

        def on_report(self, run, row):
            self.reports += 1

    train(small(Walk, stop={"steps": 64}, callbacks=[first := Patient()]), tmp_path)
    assert rl.Trainer.resume(tmp_path, {"stop.steps": 128, "callbacks": [first]}).run()["exact"]
    with pytest.warns(RuntimeWarning, match="Patient had state.*state_dict"):
        assert not rl.Trainer.resume(tmp_path, {"stop.steps": 192, "callbacks": [Patient]}).run()["exact"]
