"""Offline algorithms against d3rlpy, on the episodes that offline_data.py records.

    python benchmarks/offline.py scores halfcheetah-mixed.npz --peer PYTHON
    python benchmarks/offline.py speed halfcheetah-mixed.npz --peer PYTHON

PYTHON is that of a venv with d3rlpy 2.8.1 and mujoco: d3rlpy pins another Gymnasium. Both sides get all the episodes,
the same networks and hyperparameters, standardised observations, and one thread. A score is the mean return of the last
weights' best actions, in the same episodes. A speed is that of the whole training loop, after a warm-up, and
with one-step returns, since d3rlpy sums longer ones slowly.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import gymnasium
import numpy as np

ENV, EPISODES, LENGTH = "HalfCheetah-v5", 10, 1000
UPDATES, CHUNK, BATCH, WIDTH = 3000, 250, 256, 256
LR, TAU, N_STEP, ALPHA = 1e-3, 0.02, 5, 1.0  # for so few updates; the papers take a million
TIMED_SECONDS = 10

Act = Callable[[np.ndarray], np.ndarray]
Training = Iterator[Callable[[], Act]]  # after each `CHUNK` of updates: how to get the policy


def steadyrl(algorithm: str, data: str, seed: int, n_step: int) -> Training:
    import steadyrl as rl

    of_q = {"tau": TAU, "n_step": n_step}
    own = {"bc": {}, "iql": of_q, "td3_bc": of_q | {"alpha": ALPHA}}[algorithm]
    config = {
        "data": {"path": data, "validation": 0},
        "env": ENV,
        "seed": seed,
        "collect_steps": CHUNK,
        "report_every": CHUNK,
        "stop": {"steps": 1_000_000},
        "evaluation": {"every": None},
        "algorithm": {"name": algorithm, "lr": LR, "batch_size": BATCH} | own,
        "model": {"hidden": [WIDTH, WIDTH], "activation": "relu", "layer_norm": True},
        "numerics": {"threads": 1},
    }

    def latest() -> Act:
        trainer.save()
        policy = rl.load_policy("run")
        return lambda obs: policy.act_batch(obs)[0]

    with rl.Trainer(config, out="run") as trainer:
        while trainer.train():
            yield latest


def d3rlpy(algorithm: str, data: str, seed: int, n_step: int) -> Training:
    import d3rlpy as peer
    import torch
    from torch import nn

    class Layers(nn.Module):
        """d3rlpy's own put the layer norm after the activation."""

        def __init__(self, inputs: int) -> None:
            super().__init__()
            layers = ((nn.Linear(size, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU()) for size in (inputs, WIDTH))
            self.layers = nn.Sequential(*itertools.chain(*layers))

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.layers(torch.cat(inputs, -1))

    class Factory(peer.models.EncoderFactory):
        def create(self, shape: tuple[int]) -> Layers:
            return Layers(shape[0])

        def create_with_action(self, shape: tuple[int], action_size: int, discrete_action: bool = False) -> Layers:
            return Layers(shape[0] + action_size)

        @staticmethod
        def get_type() -> str:
            return "layers"

    peer.seed(seed)
    arrays = np.load(data)
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    picker = peer.dataset.MultiStepTransitionPicker(n_step, gamma=0.99) if n_step > 1 else None
    dataset = peer.dataset.MDPDataset(*(arrays[name] for name in names), transition_picker=picker)
    layers = dataclasses.dataclass(Factory)()
    settings = {"batch_size": BATCH, "observation_scaler": peer.preprocessing.StandardObservationScaler(), "tau": TAU}
    for network in ("actor", "critic"):
        settings |= {f"{network}_learning_rate": LR, f"{network}_encoder_factory": layers}
    if algorithm == "iql":
        learner = peer.algos.IQLConfig(**settings, value_encoder_factory=layers).create()
    else:
        learner = peer.algos.TD3PlusBCConfig(**settings, alpha=ALPHA).create()
    silent = {"logger_adapter": peer.logging.NoopAdapterFactory(), "show_progress": False}
    for _ in learner.fitter(dataset, 1_000_000, CHUNK, **silent):
        yield lambda: lambda obs: learner.predict(obs.astype(np.float32))


SIDES = {"steadyrl": (steadyrl, ["bc", "iql", "td3_bc"]), "d3rlpy": (d3rlpy, ["iql", "td3_bc"])}


def score(training: Training) -> float:
    for _ in range(UPDATES // CHUNK):
        latest = next(training)
    act, envs, total = latest(), gymnasium.make_vec(ENV, EPISODES), 0.0
    obs = envs.reset(seed=1000)[0]
    for _ in range(LENGTH):
        obs, reward, *_ = envs.step(act(obs))
        total += reward.mean()
    return total


def speed(training: Training) -> float:
    next(training)
    began, updates = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < TIMED_SECONDS:
        next(training)
        updates += CHUNK
    return updates / seconds


def measure(arguments: argparse.Namespace, side: str, algorithm: str, seed: int) -> float:
    """In a process of that side's own."""
    python = arguments.peer if side == "d3rlpy" else sys.executable
    with tempfile.TemporaryDirectory() as folder:  # MuJoCo leaves a log
        command = [python, __file__, arguments.mode, arguments.data]
        command += ["--one", side, algorithm, str(seed)]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("scores", "speed"))
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("--peer", type=os.path.abspath, default=sys.executable, metavar="PYTHON")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        side, algorithm, seed = arguments.one
        measured, n_step = (score, N_STEP) if arguments.mode == "scores" else (speed, 1)
        with contextlib.closing(SIDES[side][0](algorithm, arguments.data, int(seed), n_step)) as training:
            result = measured(training)
        print(result)
        return
    sides = arguments.sides
    if arguments.mode == "speed":
        for algorithm in SIDES["d3rlpy"][1]:
            rates = [measure(arguments, side, algorithm, 0) for side in sides]
            each = ", ".join(f"{side} {rate:,.0f}" for side, rate in zip(sides, rates))
            print(f"{algorithm}: {each} updates a second" + f", ratio {rates[0] / rates[-1]:.2f}" * (len(rates) > 1))
        return
    print(f"data: mean return {np.load(arguments.data)['rewards'].mean() * LENGTH:,.0f}; {UPDATES:,} updates")
    for side in sides:
        for algorithm in SIDES[side][1]:
            scores = [measure(arguments, side, algorithm, seed) for seed in arguments.seeds]
            each = ", ".join(f"{it:,.0f}" for it in scores)
            print(f"{side} {algorithm}: {each}; mean {statistics.fmean(scores):,.0f}", flush=True)


if __name__ == "__main__":
    main()
