import importlib.util
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import pytest
from processes import loopback_ray_environment, wait_until

import steadyrl as rl
from steadyrl import tune
from steadyrl.core.documents import Document

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/generator_pool"
SMALL = {"num_envs": 2, "collect_steps": 128, "report_every": 128, "numerics": {"compile": False}}


def weights_hash(run):
    return json.loads((run / "summary.json").read_text())["policies"]["default"]["weights_sha256"]


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def pool(monkeypatch):
    server = runpy.run_path(str(EXAMPLE / "server.py"))["Pool"](port=0, capacity=2)
    monkeypatch.setenv("GENERATOR_POOL", server.url)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def start_example(folder, *overrides):
    small = ["num_envs=2", "collect_steps=128", "report_every=128", "stop.steps=256", "numerics.compile=false"]
    return subprocess.Popen(
        [sys.executable, "-m", "steadyrl", "tune", EXAMPLE / "tune.yaml", *small, *overrides],
        cwd=folder,
        env=os.environ | loopback_ray_environment(folder / "home"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_each_trial_trains_from_its_own_generator_and_the_pool_ends_empty(tmp_path, pool):
    """It starts on Ray, where that is installed, and goes on in processes after a Ctrl-C."""
    driver = start_example(tmp_path, f"tune.backend={'ray' if importlib.util.find_spec('ray') else 'process'}")
    wait_until(lambda: len(pool.served) >= 5 or driver.poll() is not None, 240)
    driver.send_signal(signal.SIGINT)
    errors = driver.communicate(timeout=240)[1]
    assert (driver.returncode, pool.held) == (130, {}), errors

    driver = start_example(tmp_path)
    output, errors = driver.communicate(timeout=240)
    assert (driver.returncode, pool.held, pool.most_held <= 2) == (0, {}, True), errors
    study = tune.load(tmp_path / "runs/tune-tune")
    urls = [Document.read(trial.folder / "config.yaml").data["env_config"]["url"] for trial in study.trials]
    assert urls == [trial.config["env_config"]["url"] for trial in study.trials] and len(set(urls)) == 12
    for trial, url in zip(study.trials, urls):
        assert trial.status == "done" and [row["steps"] for row in trial.reports] == [128, 256]
        assert pool.served[url.removeprefix(pool.url)] > 0
    best = Document.read(study.path / "best.yaml").data
    assert best["env_config"] == study.best.sampled["env_config"] and "url" not in best["env_config"]
    assert (study.path / best["env"]).resolve() == EXAMPLE / "tracking.py:Tracking"
    assert f"Best: trial {study.best.id}," in output


def test_generators_come_back_from_trials_that_fail(tmp_path, pool):
    overrides = SMALL | {"stop.steps": 128, "algorithm.epochs": 1, "algorithm.gamma": tune.grid_search([7, 0.9])}
    study = tune.run(EXAMPLE / "tune.yaml", overrides, num_samples=1, out=tmp_path)
    assert [trial.status for trial in study.trials] == ["error", "error", "done", "done"]
    assert "algorithm.gamma is 7" in study.trials[0].error and len(pool.served) == 4 and pool.held == {}


def test_trials_are_ordinary_runs_that_share_one_compiled_update(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYRL_CACHE", str(tmp_path / "cache"))
    config = SMALL | {"env": "CartPole-v1", "stop": {"steps": 256}, "numerics": {}}
    config["algorithm"] = {"lr": {"loguniform": [1e-4, 1e-2]}}
    built = []
    study = tune.run(
        config,
        seeds=2,
        num_samples=2,
        out=tmp_path / "study",
        after_trial=lambda _: built.append(set((tmp_path / "cache").rglob("*.so"))),
    )
    assert built[0] and built == [built[0]] * 4
    rl.Trainer(study.path / "best.yaml", out=tmp_path / "again").run()
    assert weights_hash(tmp_path / "again") == weights_hash(study.best.folder)
    assert study.best.reports == rows(study.best.folder)


def test_a_copied_run_goes_on_from_its_donors_checkpoint_with_the_new_rate(tmp_path):
    def run(steps, out, **settings):
        config = SMALL | {"env": "CartPole-v1", "stop": {"steps": steps}}
        config["algorithm"] = {"lr": tune.grid_search([0, 1e-3])}
        return tune.run(config, metric="policies.default.lr", out=tmp_path / out, **settings)

    pbt = tune.PopulationBasedTraining(perturbation_interval=256, hyperparam_mutations={"algorithm.lr": [0]})
    copied, donor = run(384, "pbt", scheduler=pbt).trials
    assert [row["policies"]["default"]["lr"] for row in copied.reports] == pytest.approx([1e-3, 1e-3, 0])
    assert copied.reports == rows(copied.folder)
    assert weights_hash(donor.folder) == weights_hash(run(384, "unbroken").trials[1].folder)
    with (
        rl.Trainer.resume(run(256, "short").trials[1].folder, {"stop.steps": 999}) as at_the_copy,
        rl.Trainer.resume(copied.folder, {"stop.steps": 999}) as at_the_end,
    ):
        assert all(at_the_end.weights()[name].equal(tensor) for name, tensor in at_the_copy.weights().items())


def test_a_crashed_run_resumes_from_its_checkpoint_under_the_hooks_new_env_config(tmp_path):
    class Fragile(gymnasium.Wrapper):
        def __init__(self, start):
            super().__init__(gymnasium.make("CartPole-v1"))
            self.start, self.steps = start, 0

        def step(self, action):
            self.steps += 1
            if self.start == 1 and self.steps > 5 * 64:  # each of the two envs takes 64 steps an iteration
                os._exit(1)
            return *self.env.step(action)[:4], {"metrics": {"start": self.start}}

    config = SMALL | {"env": Fragile, "stop": {"steps": 6 * 128}, "checkpoint": {"every": 3 * 128}, "episode_window": 1}
    study = tune.run(
        config,
        retries=1,
        out=tmp_path,
        before_trial=lambda trial: trial.config.update(env_config={"start": trial.starts}),
    )
    [trial] = study.trials
    assert trial.reports == rows(trial.folder)
    assert [row["custom"]["start"] for row in trial.reports] == [1, 1, 1, 2, 2, 2]


def test_a_perturbed_setting_stays_valid(tmp_path):
    config = SMALL | {"env": "CartPole-v1", "stop": {"steps": 256}, "algorithm": {"gamma": 0.9, "lr": 0.25}}
    domains = {"algorithm.gamma": tune.uniform(0.5, 0.95), "algorithm.lr": tune.uniform(0, 0.25)}
    settings = {"resample_probability": 0, "perturbation_factors": (2, 2), "perturbation_interval": 128}
    pbt = tune.PopulationBasedTraining(hyperparam_mutations=domains, **settings)
    study = tune.run(config, num_samples=2, scheduler=pbt, out=tmp_path)
    [copied] = [trial for trial in study.trials if trial.lineage]
    assert (copied.status, copied.config["algorithm"]) == ("done", {"gamma": 0.95, "lr": 0.5})


COUNTING_ENV = """
import os, sys
import gymnasium

def make(exits):
    env = gymnasium.make("CartPole-v1")
    reward = 1 + int(os.environ.get("SPOILT", 0)) + hasattr(gymnasium, "spoilt")

    def spoil(_):
        os.environ["SPOILT"] = gymnasium.spoilt = "1"
        return sys.exit(0) if exits else reward * 1

    return gymnasium.wrappers.TransformReward(env, spoil)
"""


def test_each_run_starts_afresh_from_the_code_that_the_study_began_with(tmp_path):
    def edit(trial):
        (tmp_path / "env.py").write_text(COUNTING_ENV.replace("reward * 1", "reward * 5"))

    (tmp_path / "env.py").write_text(COUNTING_ENV)
    config = SMALL | {"env": f"{tmp_path}/env.py:make", "stop": {"steps": 128}}
    config["env_config"] = {"exits": tune.grid_search([False, False, True])}
    first, second, cut_short = tune.run(config, out=tmp_path / "study", after_trial=edit).trials
    assert weights_hash(first.folder) == weights_hash(second.folder)
    assert first.result["return_mean"] == second.result["return_mean"]
    assert cut_short.status == "error"
    with pytest.raises(rl.InputError, match="the code that env names has changed"):
        tune.run(config, out=tmp_path / "study")


TYPED_ENV = """
import gymnasium

def make(size, names):
    assert (size, names) == ((2, 3), {1: "a"})
    return gymnasium.make("CartPole-v1")

def checked(env, sides):
    assert sides == {4}
    return env
"""


def test_the_best_config_keeps_its_types_also_when_written_from_the_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typed.py").write_text(TYPED_ENV)
    config = SMALL | {"env": "typed.py:make", "stop": {"steps": 128}}
    config["wrappers"] = [{"typed.py:checked": {"sides": {4}}}]
    config["env_config"] = {"size": tune.choice([(2, 3)]), "names": {1: "a"}}
    first = (tune.run(config, out="study").path / "best.yaml").read_text()
    study = tune.run(config, out="study")
    assert (study.path / "best.yaml").read_text() == first
    rl.Trainer(study.path / "best.yaml", out="again").run()
    assert weights_hash(tmp_path / "again") == weights_hash(study.best.folder)


def test_asha_stops_a_run_and_leaves_it_saved(tmp_path):
    config = SMALL | {"env": "CartPole-v1", "stop": {"steps": 512}, "algorithm": {"lr": {"grid_search": [1e-3, 1e-4]}}}
    config["tune"] = {"metric": "policies.default.lr", "scheduler": {"name": "ASHA", "grace_period": 256}}
    study = tune.run(config, out=tmp_path)
    assert [(trial.status, trial.result["steps"]) for trial in study.trials] == [("done", 512), ("stopped", 256)]
    assert rl.load_policy(study.trials[1].folder).act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algorithm: {lrr: {loguniform: [1e-4, 1]}}", "algorithm.lrr is not a setting. Did you mean lr"),
        ("algorithm: {lr: {log_uniform: [1e-4, 1]}}", "Did you mean loguniform"),
        ("algorithm: {lr: {uniform: 3}}", r"must be written {uniform: \[lower, upper\]}"),
        ("algorithm: {lr: {loguniform: [0, 1]}}", "bounds above 0"),
        ("algorithm: {lr: {sample_from: rates.py:pick}}", "names the file rates.py"),
        ("tune: {num_sample: 2}", "Did you mean num_samples"),
        ("tune: {metric: return_maen}", "is not a metric. Did you mean return_mean"),
        ("tune: {metric: evaluation.return_mean}", "Set evaluation.every"),
        ("tune: {before_trial: hooks.py:take}", "names the file hooks.py"),
        ("tune: {scheduler: {name: asha, grace_perod: 2}}", "Did you mean grace_period"),
        (
            "tune: {num_samples: 2, scheduler: {name: pbt, perturbation_interval: 9, "
            "hyperparam_mutations: {env: [a]}}}",
            "would change env, which cannot change mid-run",
        ),
    ],
)
def test_a_mistake_in_the_file_is_named_before_anything_starts(tmp_path, line, message):
    (tmp_path / "tune.yaml").write_text(f"env: CartPole-v1\n{line}\n")
    with pytest.raises(rl.InputError, match=rf"tune\.yaml:2: .*{message}"):
        tune.run(tmp_path / "tune.yaml", out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs/tuning.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(code, {"__name__": "__main__"})
    (tmp_path / "config.yaml").write_text(re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)[0])
    study = tune.run("config.yaml", SMALL | {"stop.steps": 128}, num_samples=1, seeds=2)
    assert [len(standing.trials) for standing in study.ranking] == [2, 2]
