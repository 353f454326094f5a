"""Each test is a script with a Ray of its own, since Ray keeps its state for the life of a process."""

import json
import textwrap

import psutil
import pytest
from processes import is_gone, loopback_ray_environment, start_script, wait_until

pytest.importorskip("ray")

PRELUDE = """
    import ctypes, json, os, signal, subprocess, time
    import numpy as np, pytest, ray
    from steadyrl.workers import *

    class Runner:
        def run(self, function, *args):
            return function(*args)

    def call(worker, function, *args):
        worker.submit("run", function, *args)
        return worker.result(120)

    def launch():
        return os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid
"""


def start(folder, code):
    script = textwrap.dedent(PRELUDE) + textwrap.dedent(code)
    return start_script(folder, script, environment=loopback_ray_environment(folder / "home"))


def test_a_local_ray_behaves_like_processes_stays_on_loopback_and_ends_with_the_driver(tmp_path):
    driver = start(
        tmp_path,
        """
        signal.signal(signal.SIGTERM, launch)
        pool = open_pool("ray")
        assert signal.getsignal(signal.SIGTERM) is launch
        first, second, third = (pool.start(Runner, name="runner") for _ in range(3))

        for size in (100_000, 3, 100_000):  # a large call takes another way through Ray, and must not be overtaken
            pool.broadcast([first, second, third], "run", lambda array: array.__iadd__(os.getpid()), np.zeros(size))
        for worker in (third, first, second):
            answers = [worker.result(120) for _ in range(3)]
            assert [it.sum() / worker.pid for it in answers] == [100_000, 3, 100_000] and answers[0].flags.writeable
        for size in (100_000, 3):
            first.submit("run", lambda array: time.monotonic(), np.zeros(size))
        assert first.result(120) < first.result(120)
        assert call(first, os.getpid) == first.pid and call(first, os.getcwd) == os.getcwd()
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            call(first, lambda: 1 / 0)
        pool.broadcast([first, second], "run", lambda pid: os.getpid() == pid and ctypes.string_at(0), first.pid)
        with pytest.raises(WorkerDied, match="(?s)SIGSEGV.*string_at"):
            first.result(120)
        assert second.result(120) is False

        pids = [call(second, launch), call(third, launch)]
        for worker in (second, third):
            worker.submit("run", lambda: ctypes.PyDLL(None).sleep(600))
        with pytest.raises(WorkerTimeout):
            second.result(0.01)
        second.kill()

        with pytest.raises(NoRoom, match="needs 1 licence.*has 0 licence"):
            call(open_pool("ray", resources=Resources(custom={"licence": 1})).start(Runner, name="runner"), int)
        print(json.dumps(pids), flush=True)
        time.sleep(600)
        """,
    )
    try:
        line = driver.stdout.readline()
        assert line, driver.stderr.read()
        killed, living = json.loads(line)
        wait_until(lambda: all(map(is_gone, killed)))
        assert not any(map(is_gone, living))
        family = psutil.Process(driver.pid).children(recursive=True)
        pids = {driver.pid, *(process.pid for process in family)}
        listening = {end.laddr.ip for end in psutil.net_connections() if end.pid in pids and end.status == "LISTEN"}
        assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        children = psutil.Process(driver.pid).children()
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in children)
    finally:
        driver.kill()
    wait_until(lambda: all(map(is_gone, pids)), 45)
    driver.communicate(timeout=60)


def test_a_joined_cluster_reserves_resources_gets_no_secrets_and_may_lose_a_node(tmp_path):
    driver = start(
        tmp_path,
        """
        from ray.cluster_utils import Cluster
        head = {"num_cpus": 0, "resources": {"head": 1}, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        node = cluster.add_node(num_cpus=1, num_gpus=1, resources={"licence": 1})
        resources = Resources(cpus=1, gpus=1, custom={"licence": 1})
        pool = open_pool("ray", address=cluster.address, resources=resources)
        os.environ["AWS_SECRET_ACCESS_KEY"] = "only-the-drivers"
        sent, send = [], ray.actor.ActorMethod.remote
        ray.actor.ActorMethod.remote = lambda method, *args: sent.append(args) or send(method, *args)
        worker = pool.start(Runner, name="runner")
        assert pool.capacity() == 1 and call(worker, lambda: os.environ["CUDA_VISIBLE_DEVICES"]) == "0"
        assert call(worker, os.getenv, "AWS_SECRET_ACCESS_KEY") != "only-the-drivers"
        assert sent and b"only-the-drivers" not in ray.cloudpickle.dumps(sent)
        with open_pool("ray", resources=Resources(cpus=0, custom={"head": 1})) as at_home:
            assert call(at_home.start(Runner, name="runner"), os.getenv, "AWS_SECRET_ACCESS_KEY") == "only-the-drivers"
        with pytest.raises(NoRoom, match="needs 1 CPU, 1 GPU, 1 licence"):
            call(open_pool("ray", resources=resources, patience=0.1).start(Runner, name="runner"), int)

        print(json.dumps(call(worker, launch)), flush=True)
        worker.submit("run", time.sleep, 600)
        cluster.remove_node(node)
        with pytest.raises(WorkerDied, match="lost"):
            worker.result(120)
        pool.close()
        ray.shutdown()
        cluster.shutdown()
        """,
    )
    output, errors = driver.communicate(timeout=300)
    assert driver.returncode == 0, errors
    pids = json.loads(next(line for line in output.splitlines() if line.startswith("[")))
    wait_until(lambda: all(map(is_gone, pids)))


def test_a_ray_that_cannot_start_gets_one_message(tmp_path):
    code = f"""
    from steadyrl.core.errors import RunError
    os.environ["RAY_TMPDIR"] = {str(tmp_path / ("long" * 30))!r}
    with pytest.raises(RunError, match="Could not start Ray on this machine: .*path length"):
        open_pool("ray")
    """
    assert start(tmp_path, code).wait(120) == 0
