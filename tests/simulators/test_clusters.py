import json
import os
import signal
import sys

import pytest
from processes import loopback_ray_environment, start_script, wait_until
from support import events, outcome, read_lines, rows, script, small, start_command, summary, train
from support.commands import call

import steadyrl as rl
from steadyrl.core.errors import InputError

SIMULATOR = """
import pathlib, shutil
import gymnasium
from physics import GRAVITY

if pathlib.Path(__file__).with_name("vanish").exists():  # as soon as the driver has read them
    shutil.rmtree(pathlib.Path(__file__).parent)

def make(log):
    with open(log, "a") as file:
        print(__file__, file=file)
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.gravity = GRAVITY
    return env
"""
THREE_NODES = """
    import json, sys
    import pytest, ray
    from ray.cluster_utils import Cluster
    import steadyrl as rl
    from steadyrl.workers import NoRoom
    from steadyrl.workers.ray_pool import RayPool

    node = {"num_cpus": 1, "resources": {"licence": 1}}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    others = [cluster.add_node(**node), cluster.add_node(**node)]
    resources = {"workers": 3, "backend": "ray", "address": cluster.address, "custom": {"licence": 1}}

    with rl.Trainer(json.loads(sys.argv[1]) | {"resources": resources}, out="ray") as trainer:
        trainer.train()
        # Only a worker that cannot fit is given up on soon, however slow this machine is.
        living = lambda pool: sum(not worker.failure for worker in pool._workers)
        RayPool._patience = property(lambda pool: 0 if living(pool) > pool.capacity() else 120, lambda *_: None)
        here = ray.get_runtime_context().get_node_id()  # an older Ray may attach the driver to any node
        cluster.remove_node(next(other for other in others if other.node_id != here))
        trainer.train(), trainer.train()
    with pytest.raises(NoRoom, match="needs 1 CPU, 2 licence on one node"):
        rl.Trainer.resume("ray", {"resources.custom.licence": 2})
    ray.shutdown()
    cluster.shutdown()
"""


def test_a_ray_cluster_that_loses_a_node_and_never_sees_the_files_gives_the_same_run(tmp_path):
    pytest.importorskip("ray")
    (own := tmp_path / "own").mkdir()
    (own / "sim.py").write_text(SIMULATOR)
    (own / "physics.py").write_text("GRAVITY = 3.7")
    config = small(f"{own}/sim.py:make", env_config={"log": str(log := tmp_path / "log")}, policy_lag=1)
    train(config, tmp_path / "inline")
    log.unlink()
    (own / "vanish").touch()

    driver = start_script(
        tmp_path, THREE_NODES, json.dumps(config), environment=loopback_ray_environment(tmp_path / "home")
    )
    _, errors = driver.communicate(timeout=600)
    assert driver.returncode == 0, errors
    loaded = log.read_text().splitlines()
    assert len(loaded) >= 8 and not any(path.startswith(str(own)) for path in loaded)
    run = tmp_path / "ray"
    assert "lost" in events(run, "restart")[0]["message"]
    assert "2 of 3 workers" in events(run, "fewer_workers")[0]["message"]
    rl.Trainer.resume(run, workers=0).run()
    assert outcome(run) == outcome(tmp_path / "inline")


def test_a_setting_for_ray_is_refused_on_processes(tmp_path):
    with pytest.raises(InputError, match=r"resources\.gpus has no effect without workers on Ray"):
        rl.Trainer(small("CartPole-v1", resources={"workers": 1, "gpus": 1}), out=tmp_path / "run")


@pytest.mark.skipif(sys.platform == "win32", reason="There is no SIGUSR1")
def test_a_requeued_job_repeats_one_command_through_a_signal_a_kill_and_a_time_limit(tmp_path):
    config = small("CartPole-v1", stop={"steps": 10**9}, checkpoint={"every": 128})
    (tmp_path / "job.json").write_text(json.dumps(config))
    run = tmp_path / "run"

    command = "train", tmp_path / "job.json", "--out", run, "--resume"

    def job(ended_by):
        before = len(read_lines(run / "metrics.jsonl"))
        process = start_command(*command)
        lines = run / "metrics.jsonl"
        wait_until(lambda: lines.exists() and lines.read_text().count("\n") > before + 3, 300)
        process.send_signal(ended_by)
        process.communicate(timeout=300)
        return process.returncode

    assert job(ended_by=signal.SIGUSR1) == 130
    assert (summary(run)["status"], summary(run)["steps"]) == ("interrupted", rows(run)[-1]["steps"])
    assert job(ended_by=signal.SIGKILL) == -signal.SIGKILL  # which leaves its lock file behind
    assert call(*command, "resources.time_limit_minutes=0.0001").returncode == 130
    (limit,) = events(run, "time_limit")
    assert limit["steps"] == summary(run)["steps"]

    config["stop"]["steps"] = limit["steps"] + 64
    train(config, run, resume=True)
    train(config, tmp_path / "unbroken")
    assert outcome(run) == outcome(tmp_path / "unbroken")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="There is no CPU affinity")
def test_the_learner_takes_no_more_threads_than_its_job_has_cpus(tmp_path):
    code = """
import os
import steadyrl as rl
config = {"env": "CartPole-v1", "model": {"hidden": [512, 512]}, "numerics": {"compile": False}}
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(rl.Trainer(config, out="run").config.numerics.threads)
"""
    assert script(code, tmp_path).stdout == "1\n"
