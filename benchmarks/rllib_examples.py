"""Converts the configs of RLlib's installed example scripts, and trains those of CartPole and Pendulum.

    PYTHON_WITH_RLLIB benchmarks/rllib_examples.py                     # convert all
    PYTHON_WITH_RLLIB benchmarks/rllib_examples.py mean_std_filtering  # train these to their own limits

Each script runs with its default arguments, and `--num-agents=2` if its instructions say so, until it hands RLlib its
first config. No cluster is started. A script counts if that config names RLlib's own class of an algorithm that we
have, with that algorithm's own learner. One whose model, connector or callback is the script's own code counts too.
"""

import argparse
import contextlib
import io
import itertools
import json
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import ray.rllib.examples
from ray import tune
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

import steadyrl as rl
from steadyrl.tune.space import Space

EXAMPLES = Path(ray.rllib.examples.__file__).parent
OURS = ("PPO", "APPO", "IMPALA", "DQN", "SAC", "BC", "MARWIL", "CQL", "IQL")
NOT_RUN = {
    "self_play_footsies": "its env downloads a game",
    "attention_net_supervised": "it is supervised learning",
    "maml_lr_supervised_learning": "it is supervised learning",
    "utils": "it is no script",
}


class Handed(BaseException):
    """The algorithm, its config and its limits."""


def hand_to_tune(trainable, *, param_space=None, config=None, run_config=None, stop=None, **_):
    raise Handed(trainable, param_space or config, stop or getattr(run_config, "stop", None))


def hand_to_build(config, *_, **__):
    raise Handed(config.algo_class, config, None)


def first_config(script):
    arguments = ["--num-agents=2"] * ("[script file name].py --num-agents=2" in script.read_text())
    patches = [
        mock.patch.object(sys, "argv", [str(script), *arguments]),
        mock.patch.multiple(ray, init=lambda *_, **__: None, cluster_resources=dict),
        mock.patch.multiple(tune, Tuner=hand_to_tune, run=hand_to_tune),
        mock.patch.multiple(AlgorithmConfig, build=hand_to_build, build_algo=hand_to_build),
        contextlib.redirect_stdout(io.StringIO()),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        try:
            runpy.run_path(str(script), run_name="__main__")
        except Handed as handed:
            return handed.args
    raise LookupError("it hands RLlib no config")


def converted(script):
    """Raises LookupError for a script that does not count."""
    if script.stem in NOT_RUN:
        raise LookupError(NOT_RUN[script.stem])
    try:
        algorithm, config, stop = first_config(script)
    except (Exception, SystemExit) as error:
        raise LookupError(f"it fails here before it has a config: {str(error).strip().splitlines()[0][:90]}") from None
    name = getattr(algorithm, "__name__", algorithm)
    if name not in OURS:
        raise LookupError(f"it trains with its own {name}")
    if learner := getattr(config, "_learner_class", None):
        raise LookupError(f"it trains with its own {learner.__name__}")
    return rl.from_rllib(config, name, stop=stop)


def convert_all(scripts):
    groups = {"Clean": [], "With something unsupported": [], "Not counted": []}
    clean, unsupported, left_out = groups.values()
    for name, script in scripts.items():
        try:
            keys = [f"{it.key.removeprefix('config.')} ({it.detail})" for it in converted(script).unsupported]
            (unsupported if keys else clean).append(f"{name}{': ' * bool(keys)}{'; '.join(keys)}")
        except rl.InputError as error:
            unsupported.append(f"{name}: {error}")
        except LookupError as error:
            left_out.append(f"{name}: {error}")
    for heading, lines in groups.items():
        print(f"{heading} ({len(lines)})", *lines, sep="\n  ")
    print(f"{len(clean)} of {len(clean) + len(unsupported)} convert with nothing unsupported.")


def train(name, script, seed):
    """Workers change no result, so the envs are stepped in this process."""
    overrides = {"seed": seed, "resources.workers": 0, "numerics.threads": 1}
    config, start = converted(script).config, time.process_time()
    if config.pop("tune", None):  # the first trial of its search
        space, generator = Space(config, seed), np.random.default_rng(seed)
        config, _ = space.resolve(0, space.draw(lambda _, domain: domain.draw(generator)), {})
    with tempfile.TemporaryDirectory() as folder:
        with rl.Trainer(rl.Config(config, overrides), out=f"{folder}/run", verbose=False) as trainer:
            row = trainer.run()
        reason = json.loads(Path(folder, "run", "summary.json").read_text())["reason"]
        rows = list(map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines()))
    score, seconds = row["return_mean"], time.process_time() - start
    print(f"{name}: {score} at step {row['steps']:,}, in {seconds:.0f} s of CPU. Stopped by {reason}.", flush=True)
    if target := config["stop"].get("return_mean"):
        print(f"  One iteration's episodes first averaged {target} at step {first_iteration_at(target, rows)}.")


def first_iteration_at(target, rows):
    """This is where Ray 2.61's new API stack would stop, since it empties its window at each report."""
    for before, row in itertools.pairwise([{"episodes": 0, "return_sum": 0}, *rows]):
        episodes = row["episodes"] - before["episodes"]
        if episodes and (row["return_sum"] - before["return_sum"]) / episodes >= target:
            return row["steps"]
    return None


if __name__ == "__main__":
    found = (it for it in sorted(EXAMPLES.rglob("*.py")) if "classes" not in it.parts and "__main__" in it.read_text())
    scripts = {script.stem: script for script in found}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=11)
    asked = parser.parse_args()
    for name in asked.names:
        train(name, scripts[name], asked.seed)
    if not asked.names:
        convert_all(scripts)
