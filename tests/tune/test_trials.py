import copy
import csv
import ctypes
import math
import os
import subprocess
import sys
import time
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import scipy.stats

from steadyrl import tune
from steadyrl.core.errors import InputError, RunError
from steadyrl.runs import codec
from steadyrl.tune.checkpoint import from_tree, to_tree


def in_place(trial):
    trial.config["env"]["url"] = f"url{trial.config['a']}"


def by_assignment(trial):
    trial.config = {**trial.config, "env": {"url": f"url{trial.config['a']}"}}


def by_return(trial):
    return {**trial.config, "env": {"url": f"url{trial.config['a']}"}}


@pytest.mark.parametrize("edit", [in_place, by_assignment, by_return])
def test_a_hooks_edit_reaches_the_trial_and_the_records(tmp_path, edit):
    space = {"a": tune.grid_search([1, 2]), "env": {}}
    study = tune.run(lambda config: {"seen": config["env"]["url"]}, space, before_trial=edit, out=tmp_path)
    for trials in (study.trials, tune.load(tmp_path).trials):
        assert [(t.result["seen"], t.config["env"]["url"], t.sampled["env"]) for t in trials] == [
            ("url1", "url1", {}),
            ("url2", "url2", {}),
        ]
    assert space["env"] == {}


def test_every_ending_is_recorded_retried_released_and_never_the_best():
    def function(config):
        match config["ending"]:
            case "error":
                tune.report(score=9)
                raise KeyError("thrust")
            case "crashed":
                tune.report(score=9)
                ctypes.string_at(0)
            case "nan":
                tune.report({"score": np.float32("nan")})
        return 1

    held, log = set(), []

    def before(trial):
        held.add(trial.id)
        log.append(len(held))
        if trial.config["ending"] == "before":
            held.remove(trial.id)
            raise ConnectionError("no generator")

    def after(trial):
        held.remove(trial.id)
        if trial.config["ending"] == "after":
            raise ConnectionError("no release")

    space = {"ending": tune.grid_search(["error", "crashed", "nan", "before", "after", "done"])}
    study = tune.run(function, space, metric="score", parallel=2, retries=1, before_trial=before, after_trial=after)
    assert [trial.status for trial in study.trials] == ["error", "crashed", "nan", "error", "error", "done"]
    for trial, cause in zip(study.trials, ['raise KeyError("thrust")', "SIGSEGV", "NaN", "no generator", "no release"]):
        assert cause in trial.error and trial.starts == 2
    assert study.best.id == 5 and not held and len(log) == 11 and max(log) <= 2


def test_a_dict_keeps_its_type_on_the_way_to_a_trial():
    space = {"counts": Counter(a=tune.grid_search([2])), "lists": defaultdict(list), "order": OrderedDict(b=1, a=2)}
    [trial] = tune.run(lambda config: {"seen": repr(config)}, space).trials
    assert trial.result["seen"] == repr(space | {"counts": Counter(a=2)})


def test_a_hung_trial_is_killed_before_it_is_released():
    seen = []
    study = tune.run(lambda config: time.sleep(600), timeout=0.05, after_trial=lambda trial: seen.append(trial.status))
    assert seen == ["timeout"] and "timeout of 0.05 s" in study.trials[0].error


def test_a_retry_goes_on_from_its_checkpoint_under_the_hooks_new_config():
    def function(config):
        state = tune.get_checkpoint() or {"step": 0, "sum": np.zeros(1), "by_number": {1: (2, 3)}}
        assert state["by_number"] == {1: (2, 3)}
        for step in range(state["step"] + 1, 6):
            state |= {"step": step, "sum": state["sum"] + step}
            tune.report(sum=state["sum"][0], start=config["start"], checkpoint=state if step == 2 else None)
            if step == 3 and config["start"] == 1:
                os._exit(1)

    study = tune.run(function, retries=1, before_trial=lambda trial: {"start": trial.starts})
    [trial] = study.trials
    assert [tuple(report.values()) for report in trial.reports] == [(1, 1), (3, 1), (6, 2), (10, 2), (15, 2)]
    assert study.checkpoint(trial)["step"] == 2


def test_a_models_and_an_optimisers_state_are_checkpoints():
    import torch

    model = torch.nn.Linear(2, 1).bfloat16()
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.ones(2).bfloat16()).backward()
    optimiser.step()
    state = {"model": dict(model.state_dict()), "optimiser": optimiser.state_dict()}
    assert repr(from_tree(codec.decode(*codec.encode(to_tree(state), None), None))) == repr(state)


def test_a_change_that_could_have_no_effect_raises():
    kept = []
    study = tune.run(
        lambda config: None,
        {"env": {"sizes": [1]}, "case": tune.grid_search(["fine", "after", "sampled"])},
        before_trial=lambda t: t.sampled.update(a=1) if t.config["case"] == "sampled" else kept.append(t.config),
        after_trial=lambda trial: trial.config["case"] == "after" and trial.config["env"]["sizes"].append(2),
    )
    fine, *others = study.trials
    assert fine.status == "done" and all("would never reach the trial" in trial.error for trial in others)
    for change in (lambda: kept[0]["env"].clear(), lambda: fine.config.pop("env"), lambda: setattr(fine, "config", {})):
        with pytest.raises(InputError, match="would never reach the trial"):
            change()
    copy.deepcopy(fine.config)["env"]["sizes"].append(2)
    with pytest.raises(InputError, match="would never reach the trial"):
        tune.run(print, {"a": tune.sample_from(lambda spec: setattr(spec.config, "b", 1))})


def test_nan_and_null_are_never_the_best():
    def run(scores, mode):
        return tune.run(lambda c: {"gain": c["s"]}, {"s": tune.grid_search(scores)}, metric="gain", mode=mode)

    scores = [math.nan, 1, 3, None, 2]
    assert run(scores, "max").best.result == {"gain": 3} and run(scores, "min").best.result == {"gain": 1}
    with pytest.raises(RunError, match=r"no best trial.*'gain'"):
        print(run([math.nan, None, math.inf], "max").best)


def test_a_metric_that_is_never_reported_fails_at_the_first_trial_and_can_be_corrected(tmp_path):
    def run(metric):
        settings = {"num_samples": 3, "search": "tpe", "out": tmp_path}
        return tune.run(lambda c: {"loss": {"test": c["x"]}}, {"x": tune.uniform(0, 1)}, metric=metric, **settings)

    with pytest.raises(InputError, match=r"'los\.test' was never reported. Did you mean loss\.test"):
        run("los.test")
    assert len(tune.load(tmp_path).trials) == 1
    assert len(run("loss.test").ranking) == 3


@pytest.mark.parametrize("seeds", [3, 6])
def test_configs_are_ranked_by_their_mean_over_seeds(seeds):
    scores = {"lucky": [0, 9, 0, 0, 0, 0], "steady": [4, 6, 5, 4, 5, 5], "failing": [99, math.nan, 99, 99, 99, 99]}
    pairs = []
    study = tune.run(
        lambda config: scores[config["kind"]][config["seed"]],
        {"kind": tune.grid_search(list(scores)), "x": tune.uniform(0, 1)},
        metric="score",
        seeds=seeds,
        after_trial=pairs.append,
    )
    first, second = study.ranking
    steady = scores["steady"][:seeds]
    assert (study.best.config["kind"], study.best.config["seed"], second.mean) == ("steady", 1, 9 / seeds)
    expected = scipy.stats.t.interval(0.95, seeds - 1, np.mean(steady), scipy.stats.sem(steady))
    assert first.interval == pytest.approx(expected, abs=1e-3)
    assert len(pairs) == 3 * seeds and len({trial.config["x"] for trial in study.trials}) == 3


def test_exports_keep_text_as_text(tmp_path):
    names = ['=HYPERLINK("x")', " -1+1", 'a,"b"\nc', "007", "größe"]
    study = tune.run(lambda config: -1.5, {"name": tune.grid_search(names)}, metric="score")
    study.to_csv(tmp_path / "trials.csv")
    with (tmp_path / "trials.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert [row["config.name"] for row in rows] == ["'" + names[0], "'" + names[1], *names[2:]]
    assert rows[0]["result.score"] == -1.5
    assert list(study.dataframe()["sampled.name"]) == names


def test_a_secret_reaches_the_trial_but_neither_the_table_nor_the_csv(tmp_path, capsys):
    def function(config):
        if config["server"]["password"] == "second-sesame":
            raise PermissionError(f"{config['server']['password']} is wrong")
        return {"score": len(config["server"]["password"]), "said": f"used {config['server']['password']}"}

    space = {"server": {"password": tune.grid_search(["first-sesame", "second-sesame"])}}
    study = tune.run(function, space, metric="score", verbose=True)
    study.to_csv(tmp_path / "trials.csv")
    assert study.best.result["score"] == 12
    for text in (capsys.readouterr().out, (tmp_path / "trials.csv").read_text()):
        assert "<hidden>" in text and "-sesame" not in text


@pytest.mark.parametrize("terminal", ["", "1"])
def test_a_function_is_tuned_in_new_processes_without_torch_and_shown(terminal):
    code = """if True:
        import os, sys
        from steadyrl import tune
        def function(config):
            return {"score": len(config["name"]), "pid": os.getpid(), "torch": "torch" in sys.modules}
        study = tune.run(function, {"name": tune.grid_search(["a", "[/red]"])}, metric="score", verbose=True)
        first, second = (trial.result for trial in study.trials)
        assert len({first["pid"], second["pid"], os.getpid()}) == 3
        assert not first["torch"] and "torch" not in sys.modules
    """
    environment = os.environ | {"TTY_COMPATIBLE": terminal or "0", "TERM": "xterm"}
    environment |= {"FORCE_COLOR": "1"} if terminal else {}  # for rich before 14
    output = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120, env=environment)
    assert ("2 of 2 trials have ended" if terminal else "[2/2] trial 1 done: name=[/red]") in output
    assert output.endswith("Best: trial 1, with score 6\n  name: [/red]\n")
