import itertools
import json
import runpy

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import PROJECT
from support.commands import call
from support.stored_runs import write_run, write_seeds

import steadyrl as rl
from steadyrl.runs.seeds import SeedsFolder

HIGH, LOW = [60, 70, 80, 90, 400], [10, 20, 30, 40, 50]
BENCHMARK = runpy.run_path(PROJECT / "benchmarks" / "comparing.py")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_name(comparison):
    return {config["name"]: config for config in comparison.configs}


def test_the_command_gives_figures_worked_by_hand(tmp_path):
    write_seeds(tmp_path / "low", LOW), write_seeds(tmp_path / "high", HIGH, algorithm={"lr": 0.01})
    found = json.loads(call("compare", "low", "high", "--json").stdout)
    assert (found["winner"], found["metric"], found["step"], found["notes"]) == ("high", "return_mean", 1000, [])
    assert [it["interquartile_mean"] for it in found["configs"]] == [80, 30]
    assert [it["settings"] for it in found["configs"]] == [{"algorithm.lr": 0.01}, {"algorithm.lr": 0.001}]
    assert found["pairs"][0]["p_value"] == pytest.approx(2 / 252)
    assert "high is better than low." in call("compare", "low", "high").stdout


@pytest.mark.parametrize("name", ["normal", "skewed (log-normal)", "20% of seeds fail"])
def test_with_five_seeds_the_interval_covers_the_truth_and_equal_configs_seldom_have_a_winner(name):
    covered, plain, false, _, power = BENCHMARK["measure"](BENCHMARK["DISTRIBUTIONS"][name], seeds=5, trials=120)
    assert 0.9 <= covered < 1 and plain < covered
    assert false <= 0.07 and power > 0.25


def test_with_many_seeds_the_interval_is_that_of_scipys_bootstrap():
    scores = np.random.default_rng(0).normal(size=100)
    plain = stats.bootstrap([scores], lambda it, axis: stats.trim_mean(it, 0.25, axis), n_resamples=2000, rng=1)
    assert rl.compare(scores).configs[0]["interval"] == pytest.approx(plain.confidence_interval, abs=0.04)


def test_ties_count_half_and_their_p_value_is_exact():
    first, second = [500, 500, 500, 480, 300], [500, 480, 200, 100, 100]

    def wins(chosen):
        both = first + second
        return sum(np.sign(both[a] - both[b]) for a in chosen for b in range(10) if b not in chosen)

    as_many = np.mean([wins(chosen) >= wins(range(5)) for chosen in itertools.combinations(range(10), 5)])
    [pair] = rl.compare(first, second).pairs
    assert pair["probability_of_improvement"] == pytest.approx((3 * 4.5 + 3.5 + 3) / 25)
    assert pair["p_value"] == pytest.approx(2 * as_many)
    same = rl.compare([500] * 5, [500] * 5)
    assert same.winner is None and "scored the same" in same.notes[0]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_too_few_seeds_name_no_winner_however_far_apart(count):
    found = rl.compare(HIGH[:count], LOW[:count])
    assert found.winner is None and "too few seeds" in found.verdict and "at least 4" in found.verdict
    assert found.verdict.endswith("Try 5 seeds of each.")
    assert rl.compare(HIGH[:4], LOW[:4]).winner == "config 1"


def test_the_verdict_gives_the_commands_that_add_seeds(tmp_path):
    for name, scores in {"high lr": HIGH[:2], "low": LOW[:2]}.items():
        SeedsFolder(write_seeds(tmp_path / name, scores, algorithm={"lr": scores[0]}), [0, 1]).write()
    commands = "steadyrl resume 'high lr' --seeds 5 && steadyrl resume low --seeds 5"
    assert rl.compare("low", "high lr").verdict.endswith(commands)


def test_more_configs_need_more_evidence():
    def ladder(count):
        return rl.compare({f"rung {rung}": [score + 100 * rung for score in LOW] for rung in range(count)})

    assert ladder(4).winner == "rung 3"
    assert [pair["p_value"] for pair in ladder(3).pairs] == pytest.approx([3 * 2 / 252] * 3)
    assert ladder(5).winner is None and "at least 6" in ladder(5).verdict
    partly = rl.compare({"a": HIGH, "b": [it - 1 for it in HIGH], "c": LOW})
    assert partly.winner is None and "a is better than c. These seeds cannot tell a from b." in partly.verdict


def test_a_metric_of_unknown_direction_must_be_given_one(tmp_path):
    folders = write_seeds(tmp_path / "low", LOW).name, write_seeds(tmp_path / "high", HIGH, num_envs=2).name
    with pytest.raises(rl.InputError, match="--mode min"):
        rl.compare(*folders, metric="custom.cost")
    found = rl.compare(*folders, metric="custom.cost", mode="min")
    assert (found.winner, found.configs[0]["interquartile_mean"]) == ("low", 30)
    assert found.pairs[0]["probability_of_improvement"] == 1


def test_longer_training_is_no_advantage(tmp_path):
    for seed in range(5):
        write_run(tmp_path / "long" / f"seed-{seed}", {950: seed, 1050: seed + 10, 9000: 900}, seed=seed, num_envs=2)
    write_seeds(tmp_path / "short", LOW)
    found = rl.compare("long", "short")
    assert (found.winner, found.step, by_name(found)["long"]["scores"]) == ("short", 1000, [5, 6, 7, 8, 9])
    assert "went on to 9,000" in found.notes[0]
    assert rl.compare("long", "short", step="last").winner == "long"
    assert "short of 2,000" in call("compare", "long", "short", "--step", "2e3").stderr


def test_an_evaluation_counts_at_its_own_step_and_only_if_all_were_evaluated_alike(tmp_path):
    for seed in range(5):
        curve = {400: 1, 800: 1, 1000: 1}
        write_run(tmp_path / "often" / f"seed-{seed}", curve, evaluations={400: 5, 800: 6, 1000: 99}, seed=seed)
        for name, sample in (("seldom", None), ("sampled", True)):
            own = {"seed": seed, "evaluation": {"sample": sample}}
            write_run(tmp_path / name / f"seed-{seed}", curve, evaluations={800: 7}, **own)
    found = rl.compare("often", "seldom")
    assert (found.metric, found.step, found.winner) == ("evaluation.return_mean", 800, "seldom")
    assert rl.compare("often", "sampled").metric == "return_mean"
    assert "evaluated differently" in rl.compare("often", "sampled", metric="evaluation.return_mean").verdict


@pytest.mark.parametrize(("curve", "status"), [({100: 95}, "failed"), ({500: 95, 1000: None}, "finished")])
def test_a_seed_without_a_score_counts_against_the_verdict(tmp_path, curve, status):
    write_seeds(tmp_path / "low", LOW), write_seeds(tmp_path / "high", HIGH[:4], num_envs=2)
    assert rl.compare("high", "low").winner == "high"
    write_run(tmp_path / "high" / "seed-4", curve, status, seed=4, num_envs=2)
    found = rl.compare("high", "low")
    assert (found.winner, found.step, found.configs[0]["scores"][4]) == (None, 1000, None)
    assert "high/seed-4" in found.notes[0] and "4 of 5" in str(found)
    assert rl.compare([*range(100, 120), float("nan")], range(20)).winner == "config 1"


def test_different_envs_get_no_verdict_and_a_changed_task_a_note(tmp_path):
    write_seeds(tmp_path / "low", LOW), write_seeds(tmp_path / "other", HIGH, env="Acrobot-v1")
    write_seeds(tmp_path / "easier", HIGH, env_config={"gravity": 1})
    found = rl.compare("low", "other")
    assert found.winner is None and not found.pairs and "different envs" in found.verdict
    assert "env_config.gravity" in rl.compare("low", "easier").notes[0]


def test_single_runs_are_sorted_into_configs_and_a_seed_counts_once(tmp_path):
    for seed in range(5):
        write_run(tmp_path / "runs" / f"a{seed}", {1000: HIGH[seed]}, seed=seed, resources={"workers": seed})
        write_run(tmp_path / "runs" / f"b{seed}", {1000: LOW[seed]}, seed=seed % 2, algorithm={"lr": 0.1})
    found = rl.compare("runs")
    assert [it["scores"] for it in found.configs] == [HIGH, LOW[:2]] and found.winner is None
    assert sum("is left out" in note for note in found.notes) == 3
    assert rl.compare(*sorted(tmp_path.glob("runs/*"))).pairs[0]["p_value"] == found.pairs[0]["p_value"]


def test_configs_that_differ_only_in_a_hidden_setting_are_told_apart(tmp_path):
    for seed, score in enumerate(HIGH + LOW):
        style = "overhead" if score in HIGH else "grounded"
        write_run(tmp_path / "runs" / f"r{seed}", {10: score}, seed=seed, env_config={"pass_style": style})
    found = rl.compare("runs")
    assert [it["scores"] for it in found.configs] == [HIGH, LOW]
    assert "env_config.pass_style" in found.notes[0] and "overhead" not in str(found.to_dict())


def test_seeds_of_an_edited_config_are_not_pooled_with_the_earlier_ones(tmp_path):
    write_run(write_seeds(tmp_path / "a", LOW) / "seed-5", {1000: 999}, seed=5, algorithm={"lr": 0.1})
    assert list(by_name(rl.compare("a"))) == ["a algorithm.lr=0.1", "a algorithm.lr=0.001"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "./a/"], "given 2 times"),
        (["a", "a/seed-1"], "given 2 times"),
        (["a", "absent"], "does not exist"),
        (["a", "empty"], "holds no runs"),
        (["a", "study"], "best.yaml --seeds 5"),
        (["a", "torn"], "torn/seed-0 is damaged"),
        (["a", "--metric", "retrun_mean"], "Did you mean return_mean?"),
        (["early"], "No episode has ended"),
        (["a", "--mode", "low"], "Give max"),
        (["a", "--step", "soon"], "Give a number"),
        (["a", "--step", "10"], "first reports"),
    ],
)
def test_what_cannot_be_compared_is_refused(tmp_path, arguments, message):
    write_seeds(tmp_path / "a", LOW[:2]), (tmp_path / "empty").mkdir(), (tmp_path / "study").mkdir()
    (tmp_path / "study" / "study.json").write_text("{}")
    (write_seeds(tmp_path / "torn", [1]) / "seed-0" / "config.yaml").write_text("env: [")
    write_run(tmp_path / "early", {10: None})
    done = call("compare", *arguments)
    assert done.returncode == 2 and message in done.stderr


def test_a_name_stays_text():
    found = rl.compare({"<img src=x>\x1b[2J": HIGH, "b": LOW})
    assert "<img" not in found._repr_html_() and "&lt;img" in found._repr_html_()
    assert "\x1b" not in str(found)


def test_the_curves_are_drawn_under_the_configs_names(tmp_path):
    found = rl.compare({"a": write_seeds(tmp_path / "low", LOW), "b": write_seeds(tmp_path / "high", HIGH)})
    ax = found.plot(ax=Figure().subplots())
    assert {line.get_label()[0]: line.get_ydata()[-1] for line in ax.lines} == {"a": 30, "b": 80}
