import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import is_gone, start_script, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can find a child that left its session")

SCRIPT = """
    print("first line")
    import ctypes, os, subprocess, sys, time
    from steadyrl.workers import WorkerDied, open_pool

    class Simulator:
        def launch(self):
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            daemon = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
            return os.getpid(), child.pid, int(daemon)
        def hold_the_gil(self):
            ctypes.PyDLL(None).sleep(600)
        def crash(self):
            os._exit(3)

    pool = open_pool("process")
    worker, bystander = (pool.start(Simulator, name="simulator") for _ in range(2))
    for each in (worker, bystander):
        each.submit("launch")
        print(*each.result(), flush=True)
    ending = sys.argv[1]
    worker.submit("crash" if ending == "worker crashes" else "hold_the_gil")
    if ending == "driver raises":
        raise KeyError("the script's own error")
    if ending == "worker is killed":
        worker.kill()
    if ending == "driver forks" and (fork := os.fork()):
        print(fork, flush=True)
    time.sleep(600)
"""


def start(folder, ending, method):
    driver = start_script(folder, SCRIPT, ending, environment={"STEADYRL_START_METHOD": method})
    assert driver.stdout.readline() == "first line\n"
    return driver, *([int(pid) for pid in driver.stdout.readline().split()] for _ in range(2))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("ending", ["driver raises", "driver is killed"])
def test_nothing_outlives_the_driver_and_its_script_runs_once(tmp_path, ending, method):
    driver, pids, other_pids = start(tmp_path, ending, method)

    if ending == "driver is killed":
        assert "/dev/shm" not in Path(f"/proc/{pids[0]}/maps").read_text()
        os.killpg(driver.pid, signal.SIGKILL)
    output, errors = driver.communicate(timeout=60)
    assert output == "" and errors.count("Traceback") == (ending == "driver raises")
    wait_until(lambda: all(map(is_gone, pids + other_pids)))


def test_a_fork_of_the_driver_does_not_keep_workers_alive(tmp_path):
    driver, pids, _ = start(tmp_path, "driver forks", "fork")
    fork = int(driver.stdout.readline())
    driver.kill()
    wait_until(lambda: all(map(is_gone, pids)))
    os.kill(fork, signal.SIGKILL)
    driver.communicate(timeout=60)


@pytest.mark.parametrize("ending", ["worker is killed", "worker crashes"])
def test_a_workers_children_die_with_it_and_anothers_do_not(tmp_path, ending):
    driver, pids, other_pids = start(tmp_path, ending, "fork")
    try:
        wait_until(lambda: all(map(is_gone, pids)))
        assert not any(map(is_gone, other_pids))
    finally:
        driver.kill()
        driver.communicate(timeout=60)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_killed_worker_and_driver_leave_no_copy_of_the_users_files(tmp_path, method):
    code = """
        import pathlib, time
        from steadyrl.core.references import Reference
        from steadyrl.workers import open_pool
        (own := pathlib.Path("own.py")).write_text("class Own:\\n    def file(self): return __file__")
        reference = Reference.find("env", "own.py:Own", pathlib.Path.cwd())
        own.unlink()
        worker = open_pool("process").start(reference.instance, name="own")
        worker.submit("file")
        print(worker.result(), flush=True)
        time.sleep(600)
    """
    (temporary := tmp_path / "temporary").mkdir()
    driver = start_script(tmp_path, code, environment={"TMPDIR": str(temporary), "STEADYRL_START_METHOD": method})
    copy = Path(driver.stdout.readline().strip())
    was_there = copy.is_file() and copy.is_relative_to(temporary)
    driver.kill()
    driver.communicate(timeout=60)
    assert was_there
    wait_until(lambda: not any(temporary.iterdir()))


def test_workers_start_from_a_command_with_no_file_and_import_no_torch():
    code = """if True:
        import sys
        from steadyrl.workers import open_pool
        class Point:
            def twin(self): return Point(), "torch" in sys.modules
        with open_pool("process") as pool:
            worker = pool.start(Point, name="point")
            worker.submit("twin")
            twin, has_torch = worker.result()
        print(type(twin) is Point, has_torch, "torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "True False False\n"
