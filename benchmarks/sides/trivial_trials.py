"""Seconds and bytes for each trivial trial: trivial_trials.py steadyrl|ray TRIALS.

Start-up is left out. After an untimed study, the time of a small one is taken from that of one with TRIALS more.
"""

import json
import sys
import time
from pathlib import Path

import psutil

SMALL = 10


def ours(trials, out):
    from steadyrl import tune

    def function(config):
        tune.report({"score": config["x"]})

    space = {"x": tune.uniform(0, 1)}
    study = tune.run(function, space, num_samples=trials, metric="score", mode="max", parallel=2, out=out)
    return [trial for trial in study.trials if trial.status == "done"]


def rays(trials, out):
    import ray
    from ray import tune

    def function(config):
        tune.report({"score": config["x"]})

    ray.init(address="local", include_dashboard=False, num_cpus=2, object_store_memory=2**28, ignore_reinit_error=True)
    results = tune.Tuner(
        function,
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(num_samples=trials, metric="score", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(Path(out).absolute()), verbose=0),
    ).fit()
    return [result for result in results if not result.error]


def measure(study, trials, out):
    began, memory = time.perf_counter(), psutil.Process().memory_info().rss
    finished = study(trials, out)
    assert len(finished) == trials
    return time.perf_counter() - began, psutil.Process().memory_info().rss - memory


if __name__ == "__main__":
    study, trials = {"steadyrl": ours, "ray": rays}[sys.argv[1]], int(sys.argv[2])
    measure(study, SMALL, "warm")
    small_seconds, _ = measure(study, SMALL, "small")
    seconds, memory = measure(study, SMALL + trials, "large")
    Path("result.json").write_text(json.dumps([(seconds - small_seconds) / trials, memory / trials]))
