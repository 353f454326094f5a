"""Every trial starts as the first did. The truth is what plain Python gives in a process of its own."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest
from processes import loopback_ray_environment

import steadyrl as rl
from steadyrl import tune
from steadyrl.core.errors import RunError


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules of the user's, and forgets them afterwards."""
    written = []

    def write(name, code):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        importlib.invalidate_caches()
        written.append(name)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield write
    for name in written:
        sys.modules.pop(name, None)


def results(function, trials=3, **settings):
    study = tune.run(function, num_samples=trials, **settings)
    assert [(trial.status, trial.error) for trial in study.trials] == [("done", None)] * trials
    return [trial.result for trial in study.trials]


MEDDLER = """
import json, math, os, random, signal, sys
from random import gauss
import numpy as np
from numpy.random import rand
import shelf
from steadyrl import tune

class Model:
    built = 0

history, generator = [], np.random.default_rng(5)

def function(config):
    seen = {
        "state": [len(history), Model.built, len(shelf.items), math.pi, float(generator.random())],
        "process": [os.environ.get("LEFT"), os.getcwd(), os.umask(0o77), "left" in sys.path, "wave" in sys.modules],
        "draws": [random.random(), gauss(0, 1), np.random.random(), rand()],
        "at import": shelf.drawn,
    }
    __import__("wave")
    history.append(1), shelf.items.append(1), sys.path.append("left"), os.chdir("/")
    Model.built, math.pi, os.environ["LEFT"] = 1, 3, "behind"
    signal.signal(signal.SIGALRM, print)  # which only a main thread may do
    print("a trial's output")
    return seen

def run(**settings):
    study = tune.run(function, num_samples=3, **settings)
    return [trial.result or trial.error for trial in study.trials]

first = run(parallel=2)
random.seed(1), np.random.seed(1)
os.environ["STEADYRL_START_METHOD"] = sys.argv[1]
second = run(backend=sys.argv[2])
with open("seen.json", "w") as file:
    json.dump([first, second, function({})], file)
"""


@pytest.mark.parametrize(("method", "backend"), [("fork", "process"), ("spawn", "process"), ("fork", "ray")])
def test_nothing_that_a_trial_changes_reaches_the_next(project, tmp_path, method, backend):
    if backend == "ray" and not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    project("shelf", "import random\nitems, drawn = [], random.random()")
    project("meddler", MEDDLER)
    environment = os.environ | loopback_ray_environment(tmp_path / "home")
    command = [sys.executable, "meddler.py", method, backend]
    output = subprocess.check_output(command, env=environment, text=True, timeout=240)
    first, second, alone = json.loads((tmp_path / "seen.json").read_text())
    assert first == second
    assert [(seen["state"], seen["process"]) for seen in second] == [(alone["state"], alone["process"])] * 3
    assert len({draw for seen in second for draw in seen["draws"]}) == 12
    assert backend == "ray" or output.count("a trial's output") == 7


@pytest.mark.parametrize(
    ("setup", "use"),
    [
        ("file = open(__file__, 'rb', buffering=0)", "file.read(3).decode()"),
        ("import mmap; memory = mmap.mmap(-1, 1)", "[memory[0], memory.write(b'x')]"),
        (
            "import concurrent.futures as cf; pool = cf.ThreadPoolExecutor(1); pool.submit(int).result()",
            "pool.submit(abs, -4).result(5)",
        ),
    ],
)
def test_what_a_fork_cannot_copy_is_made_again_for_each_trial(project, setup, use):
    project("holder", f"{setup}\ndef function(config):\n    return {{'got': {use}}}")
    function = importlib.import_module("holder").function
    assert results(function) == [function({})] * 3


def test_what_the_script_set_in_its_modules_reaches_every_trial(project):
    project("knobs", "EPOCHS = 1\nOPTIONS: dict = {'a': 1, 'b': 2}\nDATA = None")
    code = """
        import knobs, threading
        from knobs import OPTIONS
        is_ready, lock = False, None
        def function(config):
            global is_ready, lock
            if not is_ready:
                is_ready, lock = True, threading.Lock()
            with lock:
                seen = {"epochs": knobs.EPOCHS, "options": dict(OPTIONS), "sum": int(knobs.DATA.sum())}
            knobs.EPOCHS += config.get("more", 1)
            return seen
    """
    project("learner", code)
    knobs, learner = map(importlib.import_module, ("knobs", "learner"))
    knobs.EPOCHS, knobs.DATA = 5, np.arange(4)
    del knobs.OPTIONS["b"]
    alone = learner.function({"more": 0})
    assert results(learner.function) == [alone] * 3 == [{"epochs": 5, "options": {"a": 1}, "sum": 6}] * 3


def test_a_module_that_has_left_the_path_travels_with_the_function(project, tmp_path, monkeypatch):
    project("passing", "def function(config): return 3")
    function = importlib.import_module("passing").function
    assert results(function, trials=1) == [{"score": 3}]
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", str(tmp_path))])
    assert results(function, trials=1) == [{"score": 3}]


def test_a_module_is_otherwise_imported_once(project, tmp_path):
    project("counted", "with open('imports', 'a') as log:\n    log.write('x')\ndef function(config): pass")
    results(importlib.import_module("counted").function)
    assert (tmp_path / "imports").read_text() == "xx"  # here and in the worker


def test_a_function_that_trains_does_not_import_the_trainer_in_every_trial():
    def function(config):
        return {"was_imported": "torch" in sys.modules, "name": rl.Trainer.__name__}

    assert results(function, trials=1) == [{"was_imported": True, "name": "Trainer"}]


def test_a_worker_that_replaces_another_has_nothing_of_what_the_hooks_did(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGE", "start")
    monkeypatch.chdir(tmp_path)
    ended = []

    def function(config):
        tune.report(seen=[len(ended), os.environ["STAGE"], os.getcwd()])  # noqa: PTH109
        os._exit(1)

    def after(trial):
        ended.append(trial.id)
        os.environ["STAGE"] = "later"
        os.chdir("/")

    study = tune.run(function, num_samples=2, after_trial=after)
    assert [trial.result["seen"] for trial in study.trials] == [[0, "start", str(tmp_path)]] * 2
    assert os.environ["STAGE"] == "later"


def test_a_file_that_is_edited_during_the_study_reaches_no_trial(project):
    project("outer", "from inner import value")
    project("inner", "value = 1")

    def function(config):
        from outer import value

        return value

    assert results(function, after_trial=lambda _: project("inner", "value = 222")) == [{"score": 1}] * 3


def test_a_trial_ends_as_a_script_does_before_it_is_released(tmp_path):
    def function(config):
        import atexit

        sys.left_open = (tmp_path / "unclosed").open("w")
        sys.left_open.write("all")
        threading.Timer(0.1, (tmp_path / "by a thread").write_text, ["all"]).start()
        atexit.register((tmp_path / "at exit").write_text, "all")
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    def after(trial):
        assert [file.read_text() for file in tmp_path.iterdir()] == ["all"] * 3
        assert not psutil.pid_exists(trial.result["score"])

    results(function, trials=1, after_trial=after)


def test_a_thread_that_never_ends_is_killed_and_the_study_goes_on():
    def function(config):
        threading.Thread(target=time.sleep, args=[config["seconds"]]).start()
        return os.getpid()

    first, second = results(function, trials=2, before_trial=lambda trial: {"seconds": 0 if trial.id else 600})
    assert first != second and not psutil.pid_exists(first["score"])


def test_a_crash_is_seen_although_the_trials_own_fork_lives_on():
    def function(config):
        if not os.fork():
            time.sleep(600)
        print("the last words", flush=True)
        os._exit(config["status"])

    study = tune.run(function, {"status": tune.grid_search([0, 7])})
    for trial in study.trials:
        assert trial.status == "crashed"
        assert f"exited with code {trial.config['status']}" in trial.error and "the last words" in trial.error


def test_sys_exit_means_what_it_means_to_a_shell():
    def function(config):
        tune.report(score=1)
        sys.exit(config["code"])

    study = tune.run(function, {"code": tune.grid_search([None, 0, 2, "no data"])}, metric="score")
    assert [trial.status for trial in study.trials] == ["done", "done", "error", "error"]
    assert "no data" in study.trials[3].error


def test_a_function_that_cannot_be_loaded_stops_the_study(project):
    project("fussy", f"import os\nassert os.getpid() == {os.getpid()}, 'not here'\ndef function(config): pass")
    with pytest.raises(RunError, match=r"(?s)could not be loaded.*not here"):
        tune.run(importlib.import_module("fussy").function)


def test_torch_is_seeded_wherever_it_is_imported():
    import torch

    def in_its_body(config):
        import torch

        return torch.rand(()).item()

    space = {"drawn": tune.sample_from(lambda: torch.rand(()).item())}
    before = torch.get_rng_state()
    [late] = tune.run(in_its_body, space).trials
    assert torch.get_rng_state().equal(before)
    torch.rand(())
    early = tune.run(lambda config: torch.rand(()).item(), space, num_samples=2).trials
    assert (late.result, late.config) == (early[0].result, early[0].config)
    assert early[0].result != early[1].result


def test_numpy_is_seeded_although_only_the_trial_imports_it():
    def late(config):
        return {"had_it": "numpy" in sys.modules, "draw": importlib.import_module("numpy").random.rand()}

    [early] = results(lambda config: {"draw": np.random.rand()}, trials=1)
    assert results(late, trials=1) == [{"had_it": False, **early}]
