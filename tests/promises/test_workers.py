"""Workers change the wall clock and nothing else."""

import numpy as np
import psutil
import pytest
from support import events, outcome, script, small, start_command, train, wait_for
from support.commands import call
from support.envs import Catch, Walk
from support.games import TakeTurns

import steadyrl as rl

TASKS = {
    "cartpole": {"env": "CartPole-v1"},
    "halfcheetah": {"env": "HalfCheetah-v5", "max_episode_steps": 20},
    "images": {"env": Catch},
    "global numpy": {"env": Walk, "env_config": {"source": "numpy", "length": 11}},
}


@pytest.fixture(autouse=True)
def _keep_simulators_logs_out_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcomes(config, folder, counts):
    for workers in counts:
        train(config, folder / str(workers), workers=workers)
    return [outcome(folder / str(workers)) for workers in counts]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("task", TASKS)
def test_any_worker_count_gives_the_same_bits(task, compiled, tmp_path):
    lag = (list(TASKS).index(task) + compiled) % 2  # each task meets both lags, and so does each kind of update
    # 70 steps do not divide among 8 envs, nor 8 envs among 7 workers.
    config = small(**TASKS[task], num_envs=8, collect_steps=70, policy_lag=lag, numerics={"compile": compiled})
    first, *others = outcomes(config, tmp_path, (0, 1 + compiled, 7))
    assert first["policies"]["default"]["updates"] > 0
    assert not events(tmp_path / "7", "eager")
    assert others == [first] * len(others)


@pytest.mark.parametrize(
    "config",
    [
        small(Walk, env_config={"source": "random"}),
        small(Walk, env_config={"source": "torch"}),
        small(Walk, env_config={"source": "random", "length": 150, "calm_steps": 100}, stop={"steps": 700}),
        small(TakeTurns, env_config={"moves": 5}, collect_steps=35, policies={"a": {}, "b": {}}),
        small(Walk, model={"memory": "lstm", "memory_size": 8}, observations={"frame_stack": 2}),
        small(Walk, num_envs=20, model={"hidden": [512, 512]}, stop={"steps": 128}),
    ],
    ids=["random", "torch", "random, first used late", "turn-based", "memory", "several tiles"],
)
def test_the_same_bits_in_the_awkward_cases(config, tmp_path):
    inline, on_workers = outcomes(config, tmp_path, (0, 3))
    assert inline["exact"]
    assert inline == on_workers


def test_seeds_and_lags_do_change_the_bits(tmp_path):
    configs = [small(Walk), small(Walk, seed=1), small(Walk, policy_lag=1)]
    hashes = {train(it, tmp_path / str(i))["policies"]["default"]["weights_sha256"] for i, it in enumerate(configs)}
    assert len(hashes) == 3


def test_reports_checkpoints_and_evaluations_change_nothing(tmp_path):
    watched = small(
        Walk,
        env_config={"source": "numpy"},
        report_every=200,
        checkpoint={"every": 64},
        evaluation={"every": 64, "episodes": 3, "sample": True},
    )
    plain = train(small(Walk, env_config={"source": "numpy"}), tmp_path / "plain")
    assert train(watched, tmp_path / "watched")["policies"] == plain["policies"]


def test_an_env_that_reuses_its_array_trains_like_one_that_copies(tmp_path):
    copying = train(small(Walk), tmp_path / "copying")
    for workers in (0, 2):
        reusing = train(small(Walk, env_config={"reuse": True}), tmp_path / str(workers), workers=workers)
        assert reusing["policies"] == copying["policies"]


@pytest.mark.parametrize("source", ["own", "numpy"])
def test_each_env_has_its_own_stream_and_number(source, tmp_path):
    class Telling(Walk):
        def __init__(self, env_index):
            super().__init__(source, length=1)
            self.index = env_index

        def step(self, action):
            metrics = {f"start{self.index}": self.place}
            return *super().step(action)[:4], {"metrics": metrics}

    config = small(Telling, collect_steps=4, stop={"steps": 4}, algorithm={"minibatch_size": 4})
    inline, on_workers = (it["rows"][0]["custom"] for it in outcomes(config, tmp_path, (0, 2)))
    assert list(inline) == ["start0", "start1", "start2", "start3"]
    assert len(set(inline.values())) == 4
    assert inline == on_workers


def test_training_leaves_the_scripts_generators_alone(tmp_path):
    np.random.seed(5)
    expected = np.random.random()
    np.random.seed(5)
    train(small(Walk, env_config={"source": "numpy"}), tmp_path)
    assert np.random.random() == expected


def test_more_workers_than_envs_says_so_and_goes_on(tmp_path):
    with pytest.warns(RuntimeWarning, match="num_envs is 4, so only 4 are used"):
        assert train(small(Walk), tmp_path, workers=6)["status"] == "finished"


SCRIPT = """
print("first line")
import gymnasium as gym
import steadyrl as rl
from support import small
from support.envs import Walk

class Defined(Walk):
    pass

gym.register("Registered-v0", entry_point=Defined)
for name, env, workers in [("a", "Registered-v0", 0), ("b", "Registered-v0", 1), ("c", Defined, 1)]:
    print(rl.Trainer(small(env), workers=workers, out=name).run()["policies"]["default"]["weights_sha256"])
"""


def test_a_script_with_no_guard_trains_its_own_envs_on_spawned_workers(tmp_path):
    result = script(SCRIPT, tmp_path, STEADYRL_START_METHOD="spawn")
    first, *hashes = result.stdout.splitlines()
    assert (result.returncode, first, len(hashes), len(set(hashes))) == (0, "first line", 3, 1), result.stderr


def test_no_worker_outlives_a_trainer_that_is_killed(tmp_path):
    process = start_command("train", "CartPole-v1", "numerics.compile=false", "--workers", 2, "--out", tmp_path / "run")
    wait_for(lambda: (tmp_path / "run/metrics.jsonl").exists())
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    assert len(children) >= 2
    wait_for(lambda: not any(it.is_running() and it.status() != psutil.STATUS_ZOMBIE for it in children))


def test_without_a_compiler_it_trains_eagerly_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "/no/such/compiler")
    result = call("train", "CartPole-v1", "stop.steps=1024", "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert "no working C compiler" in result.stdout
    assert rl.Config(tmp_path / "run/config.yaml").numerics.compile is False
