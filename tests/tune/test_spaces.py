import random
from collections import Counter

import numpy as np
import pytest
import scipy.stats

from steadyrl import tune
from steadyrl.core.errors import InputError


def configs(space, **settings):
    study = tune.run(lambda config: None, space, **settings)
    assert {trial.status for trial in study.trials} == {"done"}
    return [trial.config for trial in study.trials]


def test_trials_are_the_grid_times_num_samples_each_with_its_own_draw():
    space = {"a": tune.grid_search([1, 2]), "b": [{"c": {"grid_search": ["x", "y", "z"]}}], "u": tune.uniform(0, 1)}
    found = configs(space, num_samples=2)
    assert Counter((c["a"], c["b"][0]["c"]) for c in found) == {(a, c): 2 for a in (1, 2) for c in "xyz"}
    assert len({config["u"] for config in found}) == 12


def test_a_seed_gives_the_same_trials_and_results_at_any_parallel():
    def space():
        noise = tune.sample_from(lambda _: np.random.rand() + random.random())
        return {"g": tune.grid_search([1, 2]), "x": tune.loguniform(1, 9), "noise": noise}

    def outcome(**settings):
        study = tune.run(lambda config: np.random.rand() + random.random(), space(), num_samples=4, **settings)
        return [(trial.config, trial.result) for trial in study.trials]

    state = random.getstate()
    assert outcome(parallel=1) == outcome(parallel=3) != outcome(seed=1)
    assert random.getstate() == state


def test_domains_follow_their_distributions():
    space = {
        "uniform": tune.uniform(-1, 3),
        "loguniform": tune.loguniform(1e-5, 1e-1),
        "randint": tune.randint(-1, 2),
        "qrandint": tune.qrandint(0, 10, 5),
        "quniform": tune.quniform(0.1, 0.4, 0.1),
        "qloguniform": tune.qloguniform(1, 7, 2),
        "lograndint": tune.lograndint(1, 4),
        "qlograndint": tune.qlograndint(16, 64, 16),
        "choice": tune.choice([[64], [64, 64]]),
    }
    found = configs(space, num_samples=300)
    drawn = {key: [config[key] for config in found] for key in space}
    assert scipy.stats.kstest(drawn["uniform"], scipy.stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert scipy.stats.kstest(drawn["loguniform"], scipy.stats.loguniform(1e-5, 1e-1).cdf).pvalue > 0.01
    assert {key: sorted(set(map(repr, values))) for key, values in list(drawn.items())[2:]} == {
        "randint": ["-1", "0", "1"],
        "qrandint": ["0", "10", "5"],
        "quniform": ["0.1", "0.2", "0.3", "0.4"],
        "qloguniform": ["2.0", "4.0", "6.0"],
        "lograndint": ["1", "2", "3"],
        "qlograndint": ["16", "32", "48", "64"],
        "choice": ["[64, 64]", "[64]"],
    }


def test_sample_from_runs_once_a_trial_in_dependency_order():
    calls = []
    space = {
        "total": tune.sample_from(lambda spec: spec["net"]["widths"][1] + spec.config.double),
        "double": tune.sample_from(lambda spec: calls.append(spec["a"]) or 2 * spec.config.a),
        "net": {
            "widths": [tune.sample_from(lambda spec: spec.config.double), tune.sample_from(lambda s: s.net.widths[0])],
            "last": tune.sample_from(lambda spec: spec.config.total),
        },
        "copy": tune.sample_from(lambda spec: spec.config.net),
        "drawn": tune.sample_from(lambda spec: tune.choice([spec.config.a])),
        "a": tune.grid_search([1, 5]),
    }
    net = {"widths": [10, 10], "last": 20}
    assert configs(space)[1:] == [{"total": 20, "double": 10, "net": net, "copy": net, "drawn": 5, "a": 5}]
    assert calls == [1, 5]


def test_an_option_may_hold_a_space_of_its_own():
    space = {"optimiser": tune.grid_search([{"name": "sgd", "momentum": tune.uniform(0.5, 1)}, {"name": "adam"}])}
    sgd, adam = (config["optimiser"] for config in configs(space))
    assert 0.5 <= sgd["momentum"] <= 1 and adam == {"name": "adam"}


def test_objects_reach_the_trial_and_are_recorded_by_name(tmp_path):
    space = {"f": tune.grid_search([abs, np.square]), "shape": (2, 3)}
    for _ in range(2):
        study = tune.run(lambda c: c["f"](-3) * (c["shape"] == (2, 3)), space, metric="score", out=tmp_path)
        assert [trial.result["score"] for trial in study.trials] == [3, 9]
    assert tune.load(tmp_path).trials[0].config == {"f": "builtins:abs", "shape": [2, 3]}


def test_a_cycle_is_named():
    space = {"a": tune.sample_from(lambda s: s.config.n.b), "n": {"b": tune.sample_from(lambda s: s["a"])}}
    with pytest.raises(InputError, match=r"a → n\.b → a"):
        configs(space)


def test_a_misspelt_key_in_sample_from_gets_the_nearest():
    study = tune.run(print, {"width": 1, "b": tune.sample_from(lambda spec: spec.config.widht)})
    assert study.trials[0].status == "error" and "Did you mean width?" in study.trials[0].error


def test_a_huge_grid_is_refused_with_its_size_and_a_huge_count_is_lazy():
    with pytest.raises(InputError, match="1,001,000 points"):
        configs({"a": tune.grid_search(range(1001)), "b": tune.grid_search(range(1000))})

    def stop(trial):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        configs({"a": tune.grid_search(range(10**6))}, num_samples=10**9, before_trial=stop)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tune.loguniform(-5, -2), "not exponents"),
        (lambda: tune.uniform(2, 1), "lower bound first"),
        (lambda: tune.randint(0.5, 3), "whole numbers"),
        (lambda: tune.quniform(0.1, 0.2, 1), "multiple between"),
        (lambda: tune.grid_search("abc"), "takes a list"),
        (lambda: tune.choice([]), "no values"),
        (lambda: configs({"a": tune.choice([tune.grid_search([1])])}), "a has a grid_search within"),
        (lambda: configs({}, num_sample=2), "Did you mean num_samples"),
        (lambda: configs({}, search="tpe"), "metric is missing"),
        (lambda: configs({}, metric="m", scheduler={"name": "asha", "grace": 1}), "tune.scheduler.grace is not a"),
        (lambda: configs({"a": tune.uniform(0, 1)}, search="grid"), "a is a range"),
        (lambda: configs({}, resources_per_trial={"gpu": 1}), "only Ray can give"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
