import json
import random
import signal
from collections import Counter

import pytest
from processes import start_script, wait_until

from steadyrl import tune
from steadyrl.core.errors import InputError


def outcome(study):
    return [(trial.status, trial.config, trial.reports) for trial in study.trials]


def stopping_at(number, started):
    def before(trial):
        if trial.id == number:
            raise KeyboardInterrupt
        started.append(trial.id)

    return before


def test_a_stopped_grid_goes_on_and_a_larger_num_samples_extends_it(tmp_path):
    def run(**settings):
        space = {"a": tune.grid_search(range(6)), "x": tune.uniform(0, 1)}
        return tune.run(lambda config: config["a"] + config["x"], space, metric="score", **settings)

    started = []
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, before_trial=stopping_at(3, started))
    assert outcome(run(out=tmp_path, before_trial=stopping_at(None, started))) == outcome(run())
    assert outcome(run(out=tmp_path, before_trial=stopping_at(None, started), num_samples=2)) == outcome(
        run(num_samples=2)
    )
    assert started == list(range(12))


def test_tpe_goes_on_as_if_it_had_not_stopped(tmp_path):
    def run(**settings):
        space = {"x": tune.uniform(0, 1), "g": tune.grid_search([0, 1]), "c": tune.choice([0, tune.randint(0, 3)])}
        settings |= {"metric": "score", "search": "tpe", "num_samples": 9, "parallel": 2}
        return tune.run(lambda config: sum(config.values()), space, **settings)

    for number in (3, 14):
        with pytest.raises(KeyboardInterrupt):
            run(out=tmp_path, before_trial=stopping_at(number, []))
    study = run(out=tmp_path)
    assert outcome(study) == outcome(run())
    assert len({trial.config["x"] for trial in study.trials}) == 18
    assert [trial.config["g"] for trial in study.trials] == [0, 1] * 9


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"x": tune.uniform(0, 2)}, r"config\.x\.uniform was \[0.0, 1.0\] and is now \[0.0, 2.0\]"),
        ({"y": tune.sample_from(lambda spec: spec["x"] * 2)}, r"config\.y"),
        ({"z": 1}, r"config\.z was absent"),
    ],
)
def test_a_different_space_is_refused(tmp_path, change, named):
    space = {"x": tune.uniform(0, 1), "y": tune.sample_from(lambda spec: spec["x"] + 2)}
    tune.run(len, space, out=tmp_path)
    with pytest.raises(InputError, match=named):
        tune.run(len, space | change, out=tmp_path)
    assert len(tune.run(len, dict(reversed(space.items())), out=tmp_path).trials) == 1


def test_a_study_in_use_a_newer_format_and_another_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a study"):
        tune.load(tmp_path)
    study = tune.run(len, out=tmp_path, before_trial=lambda trial: tune.run(len, out=tmp_path))
    assert "is being written by process" in study.trials[0].error
    (tmp_path / "study.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        tune.load(tmp_path)


SCRIPT = """
    import sys, time
    from steadyrl import tune

    def function(config):
        state = tune.get_checkpoint() or {"step": 0, "sum": 0.0}
        for step in range(state["step"], 4):
            time.sleep(config["pause"])
            state = {"step": step + 1, "sum": state["sum"] + config["x"] * config["g"]}
            tune.report(score=state["sum"], checkpoint=state if step % 2 or sys.argv[3] == "pbt" else None)

    def log(word):
        def hook(trial):
            with open(sys.argv[1] + ".log", "a") as file:
                print(word, trial.id, trial.starts, trial.status, file=file)
        return hook

    tune.run(
        function, {"g": tune.grid_search([1, 2]), "x": tune.uniform(0, 1), "pause": float(sys.argv[2])},
        num_samples=10, metric="score", parallel=2, out=sys.argv[1], before_trial=log("take"), after_trial=log("free"),
        scheduler=tune.PopulationBasedTraining(perturbation_interval=2) if sys.argv[3] == "pbt" else None,
    )
"""


def size(path):
    return path.stat().st_size if path.exists() else 0


@pytest.mark.parametrize("scheduler", ["none", "pbt"])
def test_a_study_killed_at_random_moments_ends_like_an_unbroken_one(tmp_path, scheduler):
    def start(out):
        return start_script(tmp_path, SCRIPT, out, 0.003, scheduler)

    assert start("whole").communicate(timeout=300)[1] == ""
    journal, whole = tmp_path / "broken/trials.jsonl", size(tmp_path / "whole/trials.jsonl")
    for moment in sorted(random.Random(0).sample(range(1, whole * 3 // 4), 3)):
        driver, target = start("broken"), max(moment, size(journal) + 1)
        wait_until(lambda target=target, driver=driver: size(journal) >= target or driver.poll() is not None)
        driver.kill()
        driver.communicate(timeout=60)
    assert start("broken").communicate(timeout=300)[1] == ""
    assert outcome(tune.load(tmp_path / "broken")) == outcome(tune.load(tmp_path / "whole"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_whatever_was_taken_is_freed_once_after_a_signal(tmp_path, number):
    driver = start_script(tmp_path, SCRIPT, "study", 600, "none")
    wait_until(lambda: size(tmp_path / "study/trials.jsonl") and held(tmp_path / "study") == 2)
    driver.send_signal(number)
    errors = driver.communicate(timeout=60)[1]
    if number == signal.SIGKILL:
        driver = start_script(tmp_path, SCRIPT, "study", 600, "none")
        wait_until(lambda: (tmp_path / "study.log").read_text().count("take") == 4)
        driver.send_signal(signal.SIGINT)
        errors = driver.communicate(timeout=60)[1]
    assert errors.endswith("KeyboardInterrupt\n")
    lines = Counter((tmp_path / "study.log").read_text().splitlines())
    starts = [(trial, start) for trial in (0, 1) for start in range(1, 3 if number == signal.SIGKILL else 2)]
    assert lines == {line % start: 1 for start in starts for line in ("take %d %d running", "free %d %d interrupted")}


def held(path):
    return sum(trial._is_held for trial in tune.load(path).trials)
