"""Ray Tune's API. Each expected value is worked by hand from Ray's documented behaviour."""

import json
import math
import random
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import optuna
import pytest

from steadyrl import InputError, RunError, tune
from steadyrl.tune import algorithms, schedulers, stopper
from steadyrl.tune.records import from_record, to_record
from steadyrl.tune.schedulers.pb2 import PB2, upper_bounds
from steadyrl.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from steadyrl.tune.search.optuna import OptunaSearch


@pytest.fixture
def tuner(tmp_path):
    def make(trainable, space=None, run=None, **settings):
        run_config = tune.RunConfig(**{"name": "study", "storage_path": tmp_path, "verbose": 0} | (run or {}))
        return tune.Tuner(trainable, param_space=space, tune_config=tune.TuneConfig(**settings), run_config=run_config)

    return make


class Walker(tune.Trainable):
    def setup(self, config, start=0):
        self.position = start

    def step(self):
        self.position += self.config["stride"]
        if self.iteration == 2 and Path(self.config.get("broken", "/absent")).exists():
            raise OSError("The road is closed.")
        return {"position": self.position, "away": abs(self.position - 12)}

    def save_checkpoint(self, checkpoint_dir):
        return {"position": self.position}

    def load_checkpoint(self, checkpoint):
        self.position = checkpoint["position"]

    def cleanup(self):
        Path("cleaned").write_text(self.trial_name)


class Recorder(tune.Callback):
    def __init__(self):
        self.events, self.results = [], 0

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results += 1
        result["should_checkpoint"] = result["training_iteration"] == 1

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.events.append((str(trial), trial.status, trial.last_result["done"]))

    def on_trial_error(self, iteration, trials, trial, **info):
        self.events.append((str(trial), trial.status))

    def get_state(self):
        return {"results": self.results}

    def set_state(self, state):
        self.results = state["results"]


def test_a_class_is_saved_when_asked_keeps_its_best_and_is_restored_after_a_failure(tuner, tmp_path):
    (broken := tmp_path / "broken").touch()
    saving = tune.CheckpointConfig(
        checkpoint_frequency=2, num_to_keep=1, checkpoint_score_attribute="away", checkpoint_score_order="min"
    )
    run = {"stop": {"training_iteration": 5}, "checkpoint_config": saving, "callbacks": [first := Recorder()]}
    walker, space = tune.with_parameters(Walker, start=10), {"stride": 1, "broken": str(broken)}
    [failed] = tuner(walker, space, run, trial_name_creator=lambda trial: f"by{trial.config['stride']}").fit()
    assert "road is closed" in str(failed.error) and first.events == [("by1", "ERROR")]

    broken.unlink()
    with pytest.raises(InputError, match=r"trial_name_creator held .*tune_config=\.\.\."):
        tune.Tuner.restore(tmp_path / "study", walker, resume_errored=True).fit()
    run_config = tune.RunConfig(**run | {"callbacks": [second := Recorder()]})
    settings = {"resume_errored": True, "tune_config": tune.TuneConfig(), "run_config": run_config}
    [result] = tune.Tuner.restore(tmp_path / "study", walker, **settings).fit()
    assert list(result.metrics_dataframe["position"]) == [11, 12, 13, 14, 15]
    assert (second.results, second.events) == (5, [("by1", "TERMINATED", True)])
    assert [metrics["position"] for _, metrics in result.best_checkpoints] == [12, 15]  # the best, and the latest
    (again := Walker({"stride": 100})).restore(result.get_best_checkpoint("away", "min"))
    assert again.train() == {"training_iteration": 3, "position": 112, "away": 100}
    assert Path(result.path, "cleaned").read_text() == "by1"
    assert len(Path(result.path, "result.json").read_text().splitlines()) == 5
    assert not any(path.suffix == ".pkl" for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("resume", "status", "starts"),
    [(True, "error", 1), ("AUTO+ERRORED", "done", 2), ("AUTO+RESTART_ERRORED_ONLY", "done", 2), (False, "done", 1)],
)
def test_run_resumes_as_ray_does(tmp_path, resume, status, starts):
    def function(config):
        step = tune.get_checkpoint() or 0
        tune.report({"began": step}, checkpoint=step + 1)
        assert (tmp_path / "fixed").exists()

    tune.run(function, name="study", storage_path=tmp_path, resume="AUTO")
    (tmp_path / "fixed").touch()
    [trial] = tune.run(function, name="study", storage_path=tmp_path, resume=resume).trials
    assert (trial.status, trial.starts, trial.result["began"]) == (status, starts, resume == "AUTO+ERRORED")
    assert (tmp_path / "study_earlier_1").exists() == (resume is False)


def test_a_stored_study_is_read_by_rays_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a Walker writes where it works
    saving = {"checkpoint_freq": 1, "keep_checkpoints_num": 1, "checkpoint_score_attr": "min-away"}
    space = {"stride": tune.grid_search([2, 5]), "fixed": {"size": 1}}
    tune.run(Walker, space, out=tmp_path, stop={"training_iteration": 3}, **saving)
    analysis = tune.ExperimentAnalysis(tmp_path, default_metric="away", default_mode="min")
    assert list(analysis.best_dataframe["position"]) == [5, 10, 15]
    assert analysis.best_result_df.loc["00001", "away"] == 3 and analysis.best_trial.evaluated_params == {"stride": 5}
    assert analysis.get_all_configs(prefix=True)["00000"] == {"config/stride": 2, "config/fixed/size": 1}
    assert list(analysis.dataframe("away", "min")["away"]) == [6, 2]
    best, last = analysis.best_checkpoint, analysis.get_last_checkpoint(analysis.best_trial)
    assert [Path(best).name, Path(last).name] == ["checkpoint_000001", "checkpoint_000002"]
    assert tune.Result.from_path(analysis.best_path).checkpoint == last
    with pytest.raises(RunError, match=r"No trial has reported 'awya'.*away"):
        analysis.dataframe("awya", "min")
    with pytest.raises(InputError, match="Give one of `trials`"):
        analysis.get_best_checkpoint(analysis.best_path)
    with pytest.raises(InputError, match="not a trial's folder"):
        tune.Result.from_path(tmp_path)
    with pytest.raises(InputError, match="must be True, False or AUTO"):
        tune.run(Walker, space, out=tmp_path, resume="PROMPT")


def test_results_are_compared_as_in_ray_and_a_name_used_again_gets_a_new_study(tuner, tmp_path):
    def function(config):
        for loss in config["losses"]:
            yield {"loss": {"test": loss}}

    space = {"losses": tune.grid_search([[0, 9, 9], [3, 3, 3], [math.nan, 8, 2], [1, 1, math.nan]])}
    results = tuner(function, space, metric="loss/test", mode="min").fit()
    for grid in (results, tune.Tuner.restore(tmp_path / "study", function).get_results()):
        best = [grid.get_best_result(scope=scope).metrics["trial_id"] for scope in ("last", "all", "avg")]
        assert (best, grid.num_errors, grid.num_terminated) == (["00002", "00000", "00001"], 0, 4)
    assert math.isnan(results[3].metrics["loss"]["test"])
    assert list(results.get_dataframe("loss/test", "max")["loss/test"]) == [9, 3, 8, 1]
    assert tune.load(tmp_path / "study").best.id == 2
    assert len(tuner(function, {"losses": [1]}).fit()) == 1 and len(tune.load(tmp_path / "study_earlier_1").trials) == 4


def test_hyperband_keeps_the_best_of_each_bracket_at_any_parallel():
    def function(config):
        while True:
            tune.report(score=config["level"])

    # With max_t 4 and a factor of 2, the brackets have 3, 3 and 4 trials, which start with 4, 2 and 1 iterations.
    space, scheduler = {"level": tune.grid_search([1, 2, 3, 6, 4, 5, 9, 7, 10, 8])}, {"max_t": 4, "reduction_factor": 2}
    study = tune.run(function, space, metric="score", parallel=3, scheduler=schedulers.HyperBandScheduler(**scheduler))
    assert [len(trial.reports) for trial in study.trials] == [4, 4, 4, 4, 2, 4, 2, 1, 4, 1]
    assert study.best_config == {"level": 10}


def test_the_median_rule_and_a_stopper_end_trials_and_the_study():
    def function(config):
        for _ in range(4):
            tune.report(score=config["level"])

    rule = schedulers.MedianStoppingRule("training_iteration", "score", "max", grace_period=2, min_samples_required=2)
    plateau = stopper.ExperimentPlateauStopper("score", top=2, mode="max", patience=20)
    study = tune.run(function, {"level": tune.grid_search([9, 1, 4, 6])}, scheduler=rule, stop=plateau, num_samples=-1)
    # From the study's second result on its top two are level, so the 21st ends it.
    assert [len(trial.reports) for trial in study.trials] == [4, 4, 2, 4, 4, 2, 1]


def test_a_population_takes_folders_lambdas_and_an_explore_function(tuner):
    def function(config):
        step = 0
        if checkpoint := tune.get_checkpoint():
            step = json.loads(Path(checkpoint.path, "step.json").read_text())
        while True:
            step += 1
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step.json").write_text(str(step))
                saved = tune.Checkpoint.from_directory(folder) if step == 3 else None  # later than the interval
                tune.report({"score": config["size"], "step": step, "done": step == 4}, checkpoint=saved)

    scheduler = schedulers.PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        resample_probability=0,
        perturbation_factors=(2, 2),
        hyperparam_mutations={"size": lambda: random.randint(1, 10**6)},
        custom_explore_fn=lambda config: config | {"twin": config["size"] + 1},
    )
    results = tuner(function, {"twin": 0}, metric="score", mode="max", num_samples=2, scheduler=scheduler).fit()
    donor, copy = sorted(results, key=lambda result: result.config["size"])
    size = donor.config["size"]
    assert copy.config == {"twin": 2 * size + 1, "size": 2 * size}
    assert list(copy.metrics_dataframe["score"]) == [size, size, size, 2 * size] and copy.metrics["step"] == 4


def test_pb2_looks_where_the_gains_were_and_stays_in_its_bounds(tuner):
    shares = np.linspace(0, 1, 21)
    points = np.column_stack([0 * shares, 0 * shares, shares])
    assert shares[upper_bounds(points, -((shares - 0.7) ** 2), points, []).argmax()] == pytest.approx(0.7, abs=0.06)
    scheduler = PB2(time_attr="training_iteration", perturbation_interval=2, hyperparam_bounds={"stride": [1, 2]})
    settings = {"metric": "position", "mode": "max", "num_samples": 2, "scheduler": scheduler}
    results = tuner(Walker, {}, {"stop": {"training_iteration": 3}}, **settings).fit()
    assert len({result.metrics_dataframe["position"][1] for result in results}) == 1  # one is a copy of the other
    assert len({result.config["stride"] for result in results if 1 <= result.config["stride"] <= 2}) == 2


def test_optuna_takes_define_by_run_and_two_objectives_and_goes_on_as_if_never_stopped(tmp_path):
    def define(trial):
        if trial.suggest_categorical("net/kind", ["deep", "flat"]) == "deep":
            trial.suggest_int("net/layers", 2, 4)
        trial.suggest_float("x", 0, 1)
        return {"fixed": 7}

    def run(name, samples):
        sampler, points = optuna.samplers.RandomSampler(seed=3), [{"net/kind": "flat", "x": 0.5}]
        search = ConcurrencyLimiter(OptunaSearch(define, ["cost", "gain"], ["min", "max"], points, sampler), 2)
        settings = {"search_alg": search, "num_samples": samples, "out": tmp_path / name}
        return tune.run(lambda config: {"cost": config["x"], "gain": config["x"]}, **settings)

    run("stopped", 2)
    whole, configs = run("whole", 5), [trial.config for trial in run("stopped", 5).trials]
    assert configs == [trial.config for trial in whole.trials] and len({config["x"] for config in configs}) == 5
    assert configs[0] == {"net": {"kind": "flat"}, "x": 0.5, "fixed": 7}
    assert all(("layers" in config["net"]) == (config["net"]["kind"] == "deep") for config in configs)
    assert whole.get_best_config("gain", "max")["x"] == max(config["x"] for config in configs)


def test_given_points_come_first_and_fail_fast_ends_the_study(tuner):
    search = BasicVariantGenerator(points_to_evaluate=[{"a": 7, "x": 5}], constant_grid_search=True, max_concurrent=1)
    space = {"a": tune.grid_search([1, 0]), "x": tune.uniform(0, 1)}
    run = {"failure_config": tune.FailureConfig(fail_fast=True)}
    results = tuner(lambda config: {"y": 1 / config["a"]}, space, run, search_alg=search, num_samples=3).fit()
    given, first, second = (result.config for result in results)
    assert given == {"a": 7, "x": 5} and first["x"] == second["x"] and results.num_errors == 1


def test_an_rllib_config_is_searched_and_perturbed_in_its_own_keys(tuner):
    config = {"env": "CartPole-v1", "train_batch_size": 64, "minibatch_size": 32, "num_epochs": 1, "num_env_runners": 0}
    config |= {"lr": tune.grid_search([1e-3, 1e-4]), "model": {"fcnet_hiddens": [4]}}
    scheduler = schedulers.PopulationBasedTraining(
        time_attr="timesteps_total", perturbation_interval=64, hyperparam_mutations={"lr": [5e-3]}
    )
    settings = {"metric": "env_runners/episode_return_mean", "mode": "max", "max_concurrent_trials": 1}
    results = tuner("PPO", config, {"stop": {"training_iteration": 2}}, scheduler=scheduler, **settings).fit()
    assert results.num_terminated == 2 and 5e-3 in [result.config["lr"] for result in results]
    for result in results:
        assert result.metrics["num_env_steps_sampled_lifetime"] == 128
        assert result.metrics["env_runners"]["episode_return_mean"] == result.metrics["return_mean"]
        assert next(iter(result.metrics["policies"].values()))["lr"] == pytest.approx(result.config["lr"])


def test_samples_of_an_rllib_config_differ_in_seed_and_ours_takes_a_registered_env(tuner):
    config = {"env": "CartPole-v1", "train_batch_size": 32, "minibatch_size": 32, "num_env_runners": 0}
    convert = algorithms._Converter("PPO", seed=5)
    assert [convert(config, 0)["seed"], convert(config, 1)["seed"], convert(config | {"seed": 0}, 1)["seed"]] == [
        5,
        6,
        0,
    ]

    tune.register_env("short", lambda given: gymnasium.make("CartPole-v1", max_episode_steps=given["limit"]))
    config = {"env": "short", "env_config": {"limit": 3}, "collect_steps": 32, "report_every": 32}
    [result] = tuner("PPO", config | {"numerics": {"compile": False}}, {"stop": {"timesteps_total": 32}}).fit()
    assert result.metrics["episode_len_mean"] == 3 and Path(result.checkpoint, "policy").is_dir()


class Pair:
    """Each agent gets its own number as a reward, in episodes of one step."""

    possible_agents = agents = (1, 3)
    observation_spaces = action_spaces = dict.fromkeys(agents, gymnasium.spaces.Discrete(2))

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        return dict.fromkeys(self.agents, 0), {1: 1.0, 3: 3.0}, {"__all__": True}, {"__all__": False}, {}


def test_rllibs_return_is_the_sum_over_agents_and_each_policy_has_its_own(tuner):
    config = {"env": Pair, "train_batch_size": 8, "minibatch_size": 8, "num_epochs": 1, "num_env_runners": 0}
    config |= {"policies": {"p1", "p3"}, "policy_mapping_fn": lambda agent, episode: f"p{agent}"}
    stop = {"env_runners/episode_return_mean": 4, "training_iteration": 2}
    metric = "env_runners/module_episode_returns_mean/p3"
    [result] = tuner("PPO", config, {"stop": stop}, metric=metric, mode="max").fit()
    runners = result.metrics["env_runners"]
    assert (result.metrics["training_iteration"], result.metrics["return_mean"], runners["episode_return_max"]) == (
        1,
        2,
        4,
    )
    assert runners["module_episode_returns_mean"] == {"p1": 1, "p3": 3}


def test_metrics_may_be_a_keyword_and_steps_add_up(tuner):
    def count(config):
        tune.report(metrics=7)
        for steps in range(1, 9):
            tune.report(metrics={"timesteps_this_iter": steps})

    [result] = tuner(count, run={"stop": {"timesteps_total": 5}}).fit()
    assert result.metrics_dataframe["metrics"][0] == 7
    assert (result.metrics["timesteps_this_iter"], result.metrics["timesteps_total"]) == (3, 6)


def test_stored_arguments_come_back_equal():
    arguments = {
        "space": {"a": tune.grid_search([(1, 2), math.inf]), 3: tune.qloguniform(1, 9, 2), "path": Path("x")},
        "tune": tune.TuneConfig(scheduler=schedulers.ASHAScheduler(brackets=2), search_alg=OptunaSearch(seed=1)),
        "run": tune.RunConfig(stop=stopper.CombinedStopper(stopper.TrialPlateauStopper("loss", std=0.5))),
    }
    assert from_record(json.loads(json.dumps(to_record(arguments), allow_nan=False)), "param_space") == arguments


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.RunConfig(storage_filesystem=object()), "storage_filesystem is not supported. Give storage_path"),
        (lambda: tune.TuneConfig(num_sample=3), "Did you mean .*num_samples"),
        (lambda: tune.RunConfig(stop=5), "stop is 5, but it must be a dict"),
        (lambda: tune.TuneConfig(search_alg=object()), "search_alg is .* must be an OptunaSearch"),
        (lambda: OptunaSearch(storage="sqlite://"), "storage is not supported"),
        (lambda: schedulers.MedianStoppingRule(hard_stop=False), "hard_stop is not supported"),
        (lambda: tune.with_resources(print, lambda config: {}), "function and a placement group are not supported"),
        (lambda: tune.run(print, scheduler=object(), metric="a"), "scheduler is a builtins.object"),
        (lambda: tune.run(print, checkpoint_freq=2), "checkpoint_frequency is for a Trainable class"),
        (lambda: tune.run(print, resume=True), "resume"),
        (lambda: tune.run("PPO", {"env": "CartPole-v1", "no_such_key": 1}), "no_such_key"),
        (lambda: tune.run("PPO", {"env": "CartPole-v1", "algorithm": {"name": "sac"}}), "algorithm.name is sac"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        make()
