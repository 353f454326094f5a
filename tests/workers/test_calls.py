import ctypes
import faulthandler
import mmap
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from processes import is_gone, wait_until

from steadyrl.core.errors import InputError, SettingError
from steadyrl.workers import Resources, WorkerDied, WorkerError, WorkerTimeout, open_pool, usable_cpus
from steadyrl.workers.calls import Lent
from steadyrl.workers.system import cpu_quota


@pytest.fixture(params=["inline", "fork", "spawn"])
def any_pool(request, monkeypatch):
    monkeypatch.setenv("STEADYRL_START_METHOD", "spawn" if request.param == "spawn" else "")
    with open_pool("inline" if request.param == "inline" else "process") as pool:
        yield pool


@pytest.fixture
def pool():
    with open_pool("process") as pool:
        yield pool


def runner(pool, closing=None):
    """A worker whose method `run` calls any function. The class is local, so it travels by value."""

    class Runner:
        def run(self, function, *args):
            return function(*args)

        def close(self):
            closing and closing()

    return pool.start(Runner, name="runner")


def call(worker, function, *args):
    worker.submit("run", function, *args)
    return worker.result(60)


def test_many_large_calls_queue_behind_a_blocked_one_and_come_back_in_order(any_pool, tmp_path):
    def wait_for(path):
        while not path.exists():
            time.sleep(0.01)

    worker = runner(any_pool)
    worker.submit("run", wait_for, tmp_path / "go")
    sizes = np.random.default_rng(0).integers(0, 10 ** np.resize([1, 3, 6], 40))
    for number, size in enumerate(sizes):
        worker.submit("run", lambda array, text: (array + 1, text), np.full(size, number), "x" * size)
    (tmp_path / "go").touch()
    results = [worker.result(60) for _ in range(41)][1:]
    for number, (size, (array, text)) in enumerate(zip(sizes, results)):
        assert np.array_equal(array, np.full(size, number + 1)) and text == "x" * size


def test_each_broadcast_reaches_a_worker_that_lags_far_behind_another(any_pool, tmp_path):
    quick, slow = workers = [runner(any_pool) for _ in range(2)]
    slow.submit("run", lambda: [time.sleep(0.01) for _ in iter((tmp_path / "go").exists, True)])
    for number in range(20):
        any_pool.broadcast(workers, "run", np.sum, np.full(1000, number))
        assert quick.result(60) == 1000 * number
    (tmp_path / "go").touch()
    assert [slow.result(60) for _ in range(21)][1:] == [1000 * number for number in range(20)]


def test_broadcasts_share_one_place_in_memory_and_no_worker_can_spoil_it(pool):
    workers, weights = [runner(pool) for _ in range(3)], np.zeros(100_000)
    for _ in range(10):
        pool.broadcast(workers, "run", lambda array: array.__iadd__(1).sum(), weights)
        assert [worker.result(60) for worker in workers] == [100_000] * 3
    assert weights.nbytes < os.fstat(pool._broadcasts.descriptor).st_size < 3 * weights.nbytes


def test_a_borrowed_result_lends_only_what_is_marked_and_holds_until_the_next(pool):
    def answer(number):
        return Lent({"rows": np.full((500, 2), number), "none": np.zeros((0, 3), bool)}), np.full(1000, number)

    worker, kept = runner(pool), []
    for number in range(20):
        worker.submit("run", answer, number)
    for number in range(20):
        lent, own = worker.borrow()
        pool.wait([worker], 60 if number < 19 else 0)
        assert (lent["rows"] == number).all() and lent["none"].shape == (0, 3)
        assert isinstance(lent["rows"].base, mmap.mmap)
        kept.append(own)
    assert [own.sum() for own in kept] == [1000 * number for number in range(20)]


def test_an_explained_error_is_raised_as_itself_and_the_worker_lives(any_pool):
    def refuse():
        raise SettingError("lr", "is negative.")

    worker = runner(any_pool)
    with pytest.raises(SettingError) as caught:
        call(worker, refuse)
    assert caught.value.key == "lr" and call(worker, abs, -2) == 2


def test_closing_calls_the_objects_close(any_pool, tmp_path):
    worker = runner(any_pool, (tmp_path / "closed").touch)
    call(worker, int)
    any_pool.close()
    assert (tmp_path / "closed").exists()
    with pytest.raises(WorkerDied, match="was ended"):
        call(worker, int)


def test_inline_calls_copy_nothing_and_raise_unchanged():
    worker, array = runner(open_pool("inline")), np.zeros(3)
    assert call(worker, lambda same: same, array) is array
    with pytest.raises(ZeroDivisionError):
        call(worker, divmod, 1, 0)


@pytest.mark.parametrize("size", [2, 5000])
def test_arrays_of_any_layout_arrive_writable(pool, size):
    def double(array):
        array *= 2
        array.flags.writeable = False
        return array

    worker, table = runner(pool), np.arange(size * 4).reshape(size, 4)
    for array in (table, table.T, table[:, ::2], np.broadcast_to(table[0], (3, 4)), np.array(3), table[:0]):
        answer = call(worker, double, array)
        assert answer.flags.writeable and np.array_equal(answer, 2 * array)


def test_arguments_are_taken_as_they_were_when_submitted(pool):
    worker, array = runner(pool), np.zeros(1000)
    for _ in range(20):
        worker.submit("run", np.sum, array)
        array += 1
    assert [worker.result(60) for _ in range(20)] == [1000 * number for number in range(20)]


def test_an_exception_comes_with_its_traceback(pool):
    def simulate():
        raise KeyError("thrust")

    with pytest.raises(WorkerError, match=r'(?s)test_calls.py.*in simulate\n +raise KeyError\("thrust"\)') as caught:
        call(runner(pool), simulate)
    assert caught.value.summary == "KeyError: 'thrust'"


def test_a_failing_factory_shows_at_the_first_result(pool):
    worker = pool.start(lambda: 1 / 0, name="broken")
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        call(worker, int)


def test_what_cannot_be_sent_is_named(pool):
    worker = runner(pool)
    with pytest.raises(InputError, match=r"cannot be sent.*lock"):
        worker.submit("run", threading.Lock())
    with pytest.raises(InputError, match=r"cannot be sent.*lock"):
        call(worker, lambda: threading.Lock())


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda: os._exit(7), "exited with code 7"),
        (lambda: ctypes.string_at(0), "(?s)killed by SIGSEGV.*string_at"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: (faulthandler.dump_traceback_later(0.01, exit=True), time.sleep(600)), r"(?s)code 1.*Timeout \("),
    ],
    ids=["exit", "segfault", "kill", "watchdog"],
)
def test_a_death_is_explained_after_the_answers_before_it(pool, capsys, ending, message):
    worker = runner(pool)
    worker.submit("run", print, "last words")
    for _ in range(10):
        worker.submit("run", ending)
    assert worker.result(60) is None
    with pytest.raises(WorkerDied, match=message) as caught:
        worker.result(60)
    assert "last words" in caught.value.output and "last words" in capsys.readouterr().out


def test_a_timeout_leaves_the_call_running_and_wait_finds_the_ready_worker(pool):
    stuck, quick = runner(pool), runner(pool)
    stuck.submit("run", time.sleep, 600)
    with pytest.raises(WorkerTimeout):
        stuck.result(0.01)
    assert pool.wait([stuck], 0) == []
    quick.submit("run", os.getpid)
    assert pool.wait([stuck, quick], 60) == [quick] and quick.result(0) == quick.pid
    pid = stuck.pid
    stuck.kill()
    assert is_gone(pid)


@pytest.mark.parametrize("any_pool", ["fork", "spawn"], indirect=True)
def test_workers_ignore_the_signals_sent_to_a_whole_job(any_pool):
    worker = runner(any_pool)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.kill(call(worker, os.getppid), number)
        os.kill(worker.pid, number)
    assert call(worker, abs, -1) == call(runner(any_pool), abs, -1) == 1


def test_a_worker_has_the_drivers_present_path_folder_and_environment(pool, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "3")
    seen = call(runner(pool), lambda: (__import__("late_module").ANSWER, Path.cwd(), os.environ["LEVEL"]))
    assert seen == (42, tmp_path.resolve(), "3")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_pools_share_a_preloaded_server_and_replace_one_that_was_killed():
    def look():
        loaded = "numpy.random" in sys.modules
        return os.getppid(), loaded, os.environ["OMP_NUM_THREADS"], sys.modules["numpy.random"].random()

    def open_preloaded():
        return open_pool("process", preload=["numpy.random"], resources=Resources(cpus=2))

    with open_preloaded() as first, open_preloaded() as second:
        worker = runner(first)
        one, two = call(worker, look), call(runner(second), look)
        assert one[:3] == two[:3] == (one[0], True, "2") and one[3] != two[3]
        os.kill(one[0], signal.SIGKILL)
        wait_until(lambda: is_gone(worker.pid) and is_gone(one[0]))
        with pytest.raises(WorkerDied):
            call(worker, int)
        assert call(runner(first), look)[0] != one[0]


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("3:cpu,cpuacct:/host/id", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_a_containers_quota_is_read(tmp_path, membership, files, quota):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path / "cgroup", tmp_path) == quota


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_usable_cpus_follows_affinity(pool):
    assert call(runner(pool), lambda: (os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]), usable_cpus()))[1] == 1
