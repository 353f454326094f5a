import logging
import math
from pathlib import Path

import pytest
from faulty import Drift, FailsAt, flaky, flaky_drift, recorded
from processes import is_gone, wait_until
from support import events, outcome, rows, small, summary, train
from support.envs import Walk
from support.games import TakeTurns

import steadyrl as rl
from steadyrl.collect import recovery
from steadyrl.core.errors import InputError, RunError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ALWAYS = 1000
EVERY_KIND = ["raise"] * 10 + ["exit", "kill", "segfault"] * 3 + ["hang"]
SAC = {"name": "sac", "batch_size": 16, "updates_per_step": 0.1, "learning_starts": 32}


def failing(folder, workers=0, settings=None, **fault):
    """Trains on `FailsAt`, and returns the run."""
    folder.mkdir(exist_ok=True)
    config = small(FailsAt, env_config={"folder": str(folder), **fault}, **(settings or {}))
    train(config, folder / "run", workers=workers)
    return folder / "run"


@pytest.fixture(scope="module")
def faultless(tmp_path_factory):
    return outcome(failing(tmp_path_factory.mktemp("faultless"), times=0))


def test_fifty_random_faults_change_nothing_and_leave_nothing_behind(tmp_path):
    def run(name, rate, **resources):
        (folder := tmp_path / name).mkdir()
        faulty = {"folder": str(folder), "rate": rate, "kinds": EVERY_KIND}
        config = small(flaky_drift, env_config=faulty, policy_lag=1, stop={"steps": 1024}, resources=resources)
        config["evaluation"] = {"every": 512, "episodes": 4}
        train(config | {"algorithm": SAC}, folder / "run")
        return folder

    shared_memory = set(Path("/dev/shm").glob("*"))
    calm, stormy = run("calm", 0), run("stormy", 0.035, workers=2, step_timeout=1, start_timeout=1)
    assert outcome(stormy / "run") == outcome(calm / "run")
    happened = recorded(stormy, "faults")
    assert len(happened) >= 50 and set(happened) >= {"raise", "exit", "kill"}
    assert len(events(stormy / "run", "restart")) >= 40  # a worker that dies takes its unsent events with it
    wait_until(lambda: all(is_gone(int(pid)) for pid in recorded(stormy, "pids") + recorded(stormy, "servers")))
    assert not [path for path in set(Path("/dev/shm").glob("*")) - shared_memory if "steadyrl" in path.name]


@pytest.mark.parametrize(("workers", "kinds"), [(0, ["raise"]), (2, ["exit"])])
def test_a_turn_based_game_with_memory_survives_faults(tmp_path, workers, kinds):
    for name, rate in (("calm", 0), ("stormy", 0.02)):
        (folder := tmp_path / name).mkdir()
        config = small(
            lambda env_index, folder=folder, rate=rate: flaky(lambda: TakeTurns(5), folder, env_index, rate, kinds),
            collect_steps=66,
            model={"memory": "lstm"},
            observations={"frame_stack": 2},
        )
        train(config, folder / "run", workers=workers if rate else 0)
    assert len(recorded(folder, "faults")) > 3
    assert outcome(folder / "run") == outcome(tmp_path / "calm/run")


def test_a_game_that_forbids_replay_is_cut_for_both_players(tmp_path):
    game = type("Live", (TakeTurns,), {"replayable": False})
    config = small(lambda env_index: flaky(lambda: game(5), tmp_path, env_index, 0.05), collect_steps=512)
    with rl.Trainer(config, out=tmp_path / "run") as trainer:
        run = trainer._session.run
        run.source.submit(run._next_request())
        collection = run.source.take()
    rollout, cuts = collection.rollouts["default"], [it for it in collection.events if it["kind"] == "episode_cut"]
    moves, acted = rollout.obs["obs"].argmax(1), rollout.acted.nonzero()[0]
    assert len(cuts) > 10 and 0 <= 512 - len(cuts) - len(acted) <= 4  # in each env one player may still be waiting
    goes_on = acted[rollout.end[acted + 1] == 0]
    assert (moves[goes_on + 1] == moves[goes_on] + 2).all()
    assert not rollout.reward[acted[rollout.end[acted + 1] == 2]].any()
    assert {episode.length for episode in collection.episodes} == {5}


class Curriculum(Drift):
    """Its episodes grow longer, which no seed shows."""

    def reset(self, *, seed=None, options=None):
        self.length += 1
        return super().reset(seed=seed)

    def get_state(self):
        return [self.length, self.time, self.place]

    def set_state(self, state):
        self.length, self.time, self.place = state


def test_an_env_that_keeps_a_state_across_resets_gets_it_back(tmp_path):
    for name, rate in (("calm", 0), ("stormy", 0.02)):
        (folder := tmp_path / name).mkdir()
        config = small(lambda env_index, at=folder, rate=rate: flaky(lambda: Curriculum(2), at, env_index, rate))
        train(config, folder / "run")
    assert len(recorded(folder, "faults")) > 3
    assert outcome(folder / "run") == outcome(tmp_path / "calm/run")


def test_an_env_that_raises_is_rebuilt_alone_and_its_traceback_is_logged(tmp_path, faultless):
    run = failing(tmp_path, times=2)
    assert outcome(run) == faultless
    assert recorded(tmp_path, "made") == ["0", "1", "2", "3", "1", "1"]
    first, _ = events(run, "restart")
    assert first["env"] == 1 and "maybe_fail" in first["message"] and "the simulator went away" in first["message"]


@pytest.mark.parametrize(("kind", "step", "told"), [("hang", 0, "step_timeout"), ("segfault", 5, "SIGSEGV")])
def test_a_hang_or_a_crash_is_logged_with_the_last_output(tmp_path, faultless, kind, step, told):
    run = failing(tmp_path, 1, {"resources": {"step_timeout": 1}}, kind=kind, step=step)
    assert outcome(run) == faultless
    assert any(all(part in it["message"] for part in (told, "the last words", "maybe_fail")) for it in events(run))


def test_the_timeout_is_for_one_step_of_one_env(tmp_path):
    settings = {"num_envs": 32, "stop": {"steps": 32}, "collect_steps": 32, "resources": {"step_timeout": 1}}
    assert not events(failing(tmp_path, 1, settings, times=0, delay=0.05), "restart")


@pytest.mark.parametrize(("workers", "kind"), [(0, "raise"), (4, "exit")])
def test_an_env_that_does_not_replay_loses_its_episode_and_the_others_nothing(tmp_path, workers, kind):
    run = failing(tmp_path, workers, repeats=False, kind=kind, step=7)
    (cut,) = events(run, "episode_cut")
    assert cut["env"] == 1 and "another path" in cut["message"]
    assert not summary(run)["exact"] and summary(run)["steps"] == 256
    assert [len(recorded(tmp_path, f"seeds-{env}")) for env in (0, 2, 3)] == [math.ceil(64 / 12)] * 3
    assert {row["length_mean"] for row in rows(run)} == {12}


@pytest.mark.parametrize(("workers", "kind"), [(0, "raise"), (2, "exit")])
@pytest.mark.parametrize("step", [0, 5])
def test_a_fault_that_comes_back_costs_one_episode(tmp_path, workers, kind, step):
    run = failing(tmp_path, workers, kind=kind, step=step, episode=2, times=ALWAYS)
    assert {event["env"] for event in events(run, "episode_dropped")} == {1}
    assert len(recorded(tmp_path, "faults")) <= 7
    assert (summary(run)["status"], summary(run)["exact"]) == ("finished", False)
    assert {row["length_mean"] for row in rows(run)} == {12}


def test_a_step_that_was_never_taken_is_no_transition(tmp_path):
    config = small(FailsAt, env_config={"folder": str(tmp_path), "episode": 1, "step": 3, "times": ALWAYS})
    with rl.Trainer(config, out=tmp_path / "run") as trainer:
        run = trainer._session.run
        run.source.submit(run._next_request())
        rollout = run.source.take().rollouts["default"]
    own = rollout.slot == 1
    time = rollout.obs["obs"][own, 1].tolist()
    assert list(zip(time, rollout.acted[own], rollout.end[own]))[13:] == [
        (0, True, 0),
        (1, True, 0),
        (2, False, 2),
        (0, True, 0),
        (1, False, 0),
    ]


@pytest.mark.parametrize(("workers", "kind", "step"), [(0, "raise", 0), (0, "raise", 3), (2, "exit", 0)])
def test_past_the_budget_the_run_is_saved_and_stops_with_the_cause(tmp_path, faultless, workers, kind, step):
    with pytest.raises(RunError, match=r"(?s)max_faults is 4.*the (simulator went away|last words)"):
        failing(tmp_path, workers, {"resources": {"max_faults": 4}}, kind=kind, step=step, episode=-2, times=ALWAYS)
    run = tmp_path / "run"
    stopped = summary(run)
    assert stopped["status"] == "failed" and 0 < stopped["steps"] < 256 and events(run, "restart")
    (tmp_path / "faults").write_text("\n" * ALWAYS)  # the simulator is fixed
    assert rl.Trainer.resume(run).run()["steps"] == 256
    assert (outcome(run) == faultless) == stopped["exact"] == (step == 0)


def test_the_pause_doubles_while_an_env_keeps_failing(tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr(recovery.time, "sleep", pauses.append)
    with pytest.raises(RunError, match="11 times in a row"):
        failing(tmp_path, step=0, episode=-2, times=ALWAYS)
    assert [pause for pause in pauses if pause] == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10]


@pytest.mark.parametrize(("workers", "kind", "step"), [(0, "raise", 0), (0, "raise", 2), (1, "segfault", 2)])
def test_a_bug_on_the_first_steps_fails_at_once(tmp_path, workers, kind, step):
    with pytest.raises(RunError, match="maybe_fail"):
        failing(tmp_path, workers, kind=kind, step=step, episode=0, times=ALWAYS)
    assert len(recorded(tmp_path, "faults")) <= 4


def test_an_evaluation_that_cannot_finish_does_not_end_the_training(tmp_path, faultless):
    evaluation = {"every": 128, "episodes": 1, "env_config": {"env": 4, "episode": 0, "times": ALWAYS}}
    run = failing(tmp_path, settings={"evaluation": evaluation}, times=0)
    assert summary(run)["policies"] == faultless["policies"]
    assert ["went away" in event["message"] for event in events(run, "evaluation_failed")] == [True, True]


def test_the_processes_that_an_inline_env_holds_end_with_it(tmp_path):
    train(small(flaky_drift, env_config={"folder": str(tmp_path), "rate": 0.02}), tmp_path / "run")
    servers = [int(pid) for pid in recorded(tmp_path, "servers")]
    assert len(servers) > 4 and all(map(is_gone, servers))


def test_a_long_replay_shows_progress(tmp_path, monkeypatch, caplog):
    train(small(Walk), tmp_path / "run")
    monkeypatch.setattr(recovery, "_PROGRESS_SECONDS", -1)
    with caplog.at_level(logging.WARNING):
        rl.Trainer.resume(tmp_path / "run", {"stop.steps": 320}).close()
    assert "Restoring env 3: 20 of 27 steps replayed." in caplog.messages


def test_a_timeout_needs_workers_but_does_not_hold_a_resume_to_them(tmp_path):
    config = small(Walk, resources={"step_timeout": 60})
    with pytest.raises(InputError, match=r"resources\.step_timeout has no effect without workers"):
        rl.Trainer(config, out=tmp_path / "run")
    train(config, tmp_path / "run", workers=1)
    assert rl.Trainer.resume(tmp_path / "run", {"stop.steps": 320}, workers=0).run()["exact"]
