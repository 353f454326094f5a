"""Several learners.

python benchmarks/learners.py speed       updates a second of two learners against one, each on a core of its own
python benchmarks/learners.py exchange    what an exchange costs, at all and for each byte
python benchmarks/learners.py bits        the weights of 1, 2 and 4 learners, and after a kill and a resume

The last two take the backends as further arguments: process (the default) and ray.
"""

import os
import signal
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

import steadyrl as rl
from steadyrl.core.tree import merged

_ROUNDS, _TARGET = 5, 1.7
_REPLAY = {"learning_starts": 0, "updates_per_step": 1, "replay": {"capacity": 10_000}}
LARGE = {
    "ppo": {
        "env": "CartPole-v1",
        "num_envs": 64,
        "collect_steps": 4096,
        "algorithm": {"name": "ppo", "minibatch_size": 4096, "target_kl": None},
        "model": {"hidden": [512, 512, 512]},
    },
    "sac": {
        "env": "Pendulum-v1",
        "collect_steps": 3,
        "algorithm": {"name": "sac", "batch_size": 4096, **_REPLAY},
        "model": {"hidden": [512, 512, 512]},
    },
}
SMALL = {
    "ppo": {"env": "CartPole-v1", "collect_steps": 256, "algorithm": {"name": "ppo", "epochs": 4}},
    "sac": {"env": "Pendulum-v1", "algorithm": {"name": "sac"}, "model": {"hidden": [64, 64]}},
    "dqn": {"env": "CartPole-v1", "algorithm": {"name": "dqn", "replay": {"prioritized": True}}},
}


def config_of(base: dict, shards: int, learners: int, backend: str = "process") -> dict:
    resources = {"learners": learners, "backend": backend if learners > 1 else "process"}
    return merged(base, {"numerics": {"shards": shards, "threads": 1, "device": "cpu"}, "resources": resources})


def further_learners(trainer: rl.Trainer) -> list[int]:
    sharded = trainer._learner(None).sharded
    return [worker.pid for worker in sharded.group.workers] if sharded and sharded.group else []


def pin(pid: int, core: int) -> None:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), [core])


def seconds_an_update(configs: list[dict]) -> np.ndarray:
    """[config, 2]: of learning, and with collecting too.

    The trainers take turns, so that whatever else slows the machine slows all.
    """
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        trainers = []
        for config in configs:
            config = config | {"report_every": config["collect_steps"], "stop": {"steps": 10**9}}
            trainers.append(
                stack.enter_context(rl.Trainer(config, out=stack.enter_context(tempfile.TemporaryDirectory())))
            )
            for pid, core in zip(further_learners(trainers[-1]), cores[1:]):
                pin(pid, core)
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, cores[:1])
        done, laps = [0] * len(trainers), [[] for _ in trainers]
        for _ in range(1 + _ROUNDS):
            for index, trainer in enumerate(trainers):
                started, row = time.perf_counter(), trainer.train()
                seconds = row["time"]["learning_seconds"], time.perf_counter() - started
                updates = row["policies"]["default"]["updates"]
                laps[index].append(np.divide(seconds, updates - done[index]))
                done[index] = updates
    return np.median(np.array(laps)[:, 1:], 1)


def gain_of_a_second_core() -> float:
    """In bare matrix products. A virtual machine's two cores may be halves of one."""

    def products(core: int) -> float:
        os.sched_setaffinity(0, [core])  # of this thread
        torch.set_num_threads(1)
        matrix, started, count = torch.ones(512, 512), time.perf_counter(), 0
        while time.perf_counter() < started + 0.3:
            count += bool((matrix @ matrix)[0, 0])
        return count / (time.perf_counter() - started)

    cores = sorted(os.sched_getaffinity(0))[:2]
    with ThreadPoolExecutor(2) as threads:
        rates = [[sum(threads.map(products, cores[:count])) for count in (1, 2)] for _ in range(_ROUNDS)]
    return float(np.median([two / one for one, two in rates]))


def speed(names: list[str]) -> None:
    print(f"two cores multiply matrices {gain_of_a_second_core():.2f}× as fast as one")
    print("updates a second of learning: 1 learner, 1 learner with 2 shards, 2 learners")
    for name in names or LARGE:
        one, cut, two = seconds_an_update([config_of(LARGE[name], *it) for it in ((1, 1), (2, 1), (2, 2))])
        gain, overall = np.minimum(one, cut) / two  # against the faster way for one learner
        rates = ", ".join(f"{1 / it[0]:.2f}" for it in (one, cut, two))
        verdict = f"{'meets' if gain >= _TARGET else 'MISSES'} {_TARGET}"
        print(f"{name}: {rates}: {gain:.2f}× ({verdict}), or {overall:.2f}× with collecting", flush=True)


def exchange_costs(backend: str) -> tuple[float, float]:
    """Seconds for an update, and for each byte of gradient.

    Each of two learners has one row, so the time beyond that of one learner with one row is the exchange's.
    """
    sizes, costs = [], []
    for width in (8, 1024):
        base = {"env": "CartPole-v1", "collect_steps": 32, "model": {"hidden": [width] * 2, "layer_norm": False}}
        one, two = (base | {"algorithm": {"name": "dqn", "batch_size": rows, **_REPLAY}} for rows in (1, 2))
        alone, shared = seconds_an_update([config_of(one, 1, 1), config_of(two, 2, 2, backend)])[:, 0]
        sizes.append(4 * (width * (4 + width + 3) + 2 * width + 3))
        costs.append(shared - alone)
    return costs[0], (costs[1] - costs[0]) / (sizes[1] - sizes[0])


def exchange(backends: list[str]) -> None:
    for backend in backends or ["process"]:
        update, byte = exchange_costs(backend)
        print(f"{backend}: {update * 1e3:.2f} ms an update, and {byte * 1e9:.2f} ms for each MB of DQN's gradient")


def bits(backends: list[str]) -> None:
    are_same = True
    for name, base in SMALL.items():
        replay = {} if name == "ppo" else {"learning_starts": 128, "updates_per_step": 0.125}
        base = merged(base, {"algorithm": replay, "report_every": 256, "stop": {"steps": 1024}})
        found = {"1 learner": _digest(config_of(base, 4, 1))}
        for backend in backends or ["process"]:
            found |= {f"{count} on {backend}": _digest(config_of(base, 4, count, backend)) for count in (2, 4)}
            found[f"4 on {backend}, kill -9, resumed on 2"] = _digest(config_of(base, 4, 4, backend), is_broken=True)
        for how, digest in found.items():
            print(f"{name}  {digest[:16]}  {how}", flush=True)
        are_same &= len(set(found.values())) == 1
    print("All are bit-identical.") if are_same else sys.exit("They DIFFER.")


def _digest(config: dict, *, is_broken: bool = False) -> str:
    with tempfile.TemporaryDirectory() as out:
        trainer = rl.Trainer(config, out=out)
        if is_broken:
            trainer.train()
            os.kill(further_learners(trainer)[1], signal.SIGKILL)
            trainer.train()
            trainer.close()
            assert "learner_restart" in Path(out, "events.jsonl").read_text()
            trainer = rl.Trainer.resume(out, {"resources.learners": 2})
        summary = trainer.run()
    assert summary["exact"]
    return summary["policies"]["default"]["weights_sha256"]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Starting the further learners again")
    commands = {it.__name__: it for it in (speed, exchange, bits)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](sys.argv[2:])
