import itertools
import os
import runpy
import statistics
import time
from pathlib import Path

import pytest

from steadyrl import tune
from steadyrl.core.errors import InputError
from steadyrl.workers import NoRoom
from steadyrl.workers.process import ProcessPool

quality = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/tune_quality.py"))


def test_the_test_functions_have_their_published_minima():
    assert quality["branin"]({"x": 9.42478, "y": 2.475}) == pytest.approx(0.397887, abs=1e-5)
    least = [0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573]
    assert quality["hartmann"]({"x": least}) == pytest.approx(-3.32237, abs=1e-5)


def test_tpe_beats_random_search():
    random, tpe = (
        statistics.fmean(quality["searched"]("Hartmann-6", search, seed, trials=60) for seed in range(3))
        for search in ("random", "tpe")
    )
    assert tpe < random


def test_asha_nears_the_full_search_on_a_part_of_the_steps():
    loss, steps = quality["halved"](seed=0)
    assert loss <= 1.05 and steps <= 0.4


def test_population_based_training_rescues_bad_learning_rates():
    alone, together = quality["rescued"](seed=0)
    assert together < 1.5 and alone > 5


@pytest.mark.parametrize("parallel", [1, 4])
def test_asha_decides_in_trial_order_whichever_trial_is_faster(parallel):
    def function(config):
        time.sleep(0.1 * (config["level"] == 5))
        try:
            while True:
                tune.report(score=config["level"])
        except Exception:
            return 99

    ended = []
    study = tune.run(
        function,
        {"level": tune.grid_search([5, 1, 7, 6, 2, 6.5])},
        metric="score",
        parallel=parallel,
        scheduler=tune.ASHAScheduler(grace_period=2, reduction_factor=2, max_t=8),
        after_trial=lambda trial: ended.append(trial.id),
    )
    # At each rung, a trial must be in the better half of those that have come so far, itself included.
    assert [len(trial.reports) for trial in study.trials] == [8, 2, 8, 8, 2, 8]
    assert [trial.status for trial in study.trials] == ["done", "stopped", "done", "done", "stopped", "done"]
    assert sorted(ended) == list(range(6))


def test_a_copied_trial_has_its_donors_state_and_its_own_new_values_at_any_parallel():
    def function(config):
        state = tune.get_checkpoint() or {"step": 0, "weight": 0}
        for step in range(state["step"] + 1, 4):
            state = {"step": step, "weight": state["weight"] + config["lr"]}
            tune.report(weight=state["weight"], used=[config["lr"], config["half"], config["url"]], checkpoint=state)

    def run(parallel):
        return tune.run(
            function,
            {"lr": tune.grid_search([1, 8]), "half": tune.sample_from(lambda spec: spec["lr"] / 2)},
            metric="weight",
            parallel=parallel,
            scheduler=tune.PopulationBasedTraining(perturbation_interval=2, hyperparam_mutations={"lr": [0]}),
            before_trial=lambda trial: {**trial.config, "url": f"{trial.id}/{trial.starts}"},
        )

    for copied, donor in (run(1).trials, run(2).trials):
        assert copied.result == {"weight": 16, "used": [0, 0, "0/2"]}
        assert donor.result == {"weight": 24, "used": [8, 4, "1/2"]}
        assert copied.lineage == [{"donor": 1, "reports": 2, "values": {"lr": 0}}]


@pytest.mark.parametrize(
    ("domain", "first", "factor", "expected"),
    [
        (tune.uniform(0, 1), 0.75, 2, [1.5, 3]),
        (tune.loguniform(1, 10), 1, 0.5, [0.5, 0.25]),
        (tune.randint(1, 4), 3, 2, [6, 12]),
        (tune.qrandint(8, 16, 8), 16, 1.4, [24, 32]),
        (tune.randint(1, 4), 1, 0.25, [1, 1]),
    ],
)
def test_a_perturbed_value_is_scaled_whatever_the_bounds_for_fresh_draws(domain, first, factor, expected):
    def function(config):
        for step in range((tune.get_checkpoint() or 0) + 1, 4):
            tune.report(score=config["is_copy"], used=config["x"], checkpoint=step)

    settings = {"resample_probability": 0, "perturbation_factors": (factor, factor), "perturbation_interval": 1}
    study = tune.run(
        function,
        {"x": first},
        metric="score",
        num_samples=2,
        scheduler=tune.PopulationBasedTraining(hyperparam_mutations={"x": domain}, **settings),
        before_trial=lambda trial: trial.config.update(is_copy=len(trial.lineage)),
    )
    twice_copied = next(trial for trial in study.trials if len(trial.lineage) == 2)
    assert [report["used"] for report in twice_copied.reports] == [first, *expected]


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        ({"name": "pbt", "perturbation_interval": 1}, "no checkpoint"),
        ({"name": "pbt", "perturbation_interval": 1, "hyperparam_mutations": {"rat": [1]}}, "Did you mean rate"),
        ({"name": "asha", "time_attr": "epocs"}, "Did you mean epochs"),
    ],
)
def test_a_scheduler_that_could_do_nothing_is_an_error(scheduler, message):
    settings = {"metric": "score", "num_samples": 2, "scheduler": scheduler}
    with pytest.raises(InputError, match=message):
        tune.run(lambda config: tune.report(score=1, epochs=1), {"rate": tune.uniform(0, 1)}, **settings)


def test_a_study_goes_on_with_fewer_workers_when_a_lost_one_cannot_be_replaced(monkeypatch, tmp_path):
    def no_room():
        raise NoRoom("The cluster is full.")

    def function(config):
        if config["first_start"] and config["level"] == 1:
            while not (tmp_path / "second runs").exists():
                time.sleep(0.01)
            os._exit(1)
        (tmp_path / "second runs").touch()
        tune.report(score=config["level"])

    start, starts = ProcessPool.start, itertools.count()
    monkeypatch.setattr(
        ProcessPool, "start", lambda pool, made, name: start(pool, made if next(starts) < 2 else no_room, name=name)
    )
    study = tune.run(
        function,
        {"level": tune.grid_search([1, 2])},
        metric="score",
        parallel=2,
        retries=1,
        scheduler="asha",
        before_trial=lambda trial: trial.config.update(first_start=trial.starts == 1),
    )
    # The second trial waited at its rung for the first, and so had to give up the only worker left.
    assert [(trial.status, trial.starts) for trial in study.trials] == [("done", 2), ("done", 2)]
