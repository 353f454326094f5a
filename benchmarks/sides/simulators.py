"""One measurement of ../simulators.py, named with its arguments in a JSON list. It writes result.json."""

import json
import sys
import time
from pathlib import Path

import numpy as np

import steadyrl as rl
from steadyrl.envs.opening import open_envs
from steadyrl.envs.source import EnvSource

SECONDS = 3
TRIVIAL_JULIA = """
make() = zeros(4)
observation_space(env) = Box(-1, 1, 4)
action_space(env) = Discrete(2)
reset!(env) = env
step!(env, action) = (env, 1.0, false, false)
"""


def rate(work, clock=time.perf_counter, seconds=SECONDS):
    """Calls of `work` a second, after a first one that is not timed."""
    work()
    calls, began, until = 0, clock(), time.perf_counter() + seconds
    while time.perf_counter() < until:
        work()
        calls += 1
    return calls / (clock() - began)


def phases(config, name, *, frozen=False, **timing):
    config = config | {
        "report_every": config["collect_steps"],
        "stop": {"steps": 10**12},
        "checkpoint": {"every": None},
    }
    with rl.Trainer(config | {"numerics": {"threads": 1, "device": "cpu"}}, out=name) as trainer:
        if frozen:
            trainer.freeze()
        return rate(trainer.train, **timing)


def bridge():
    Path("trivial.jl").write_text(TRIVIAL_JULIA)
    envs, which = open_envs(EnvSource.find("trivial.jl", {}, Path.cwd()), range(16), 0, isolate_all=False), range(16)
    envs.reset(which, which)
    actions = {"agent": {"action": np.ones(16, np.int64)}}
    try:
        return {"rate": 16 * rate(lambda: envs.step(which, actions))}
    finally:
        envs.close()


def vector():
    config = {"env": "gymnasium:make_vec", "env_config": {"id": "CartPole-v1", "num_envs": 4096}}
    return {"rate": 4096 * 32 * phases(config | {"collect_steps": 4096 * 32}, "run", frozen=True)}


def scaling(backend, workers, step_seconds, ticks):
    config = {"env": "steadyrl.tasks:Docking", "env_config": {"step_delay": step_seconds}, "num_envs": workers}
    config |= {"collect_steps": workers * ticks, "resources": {"workers": workers, "backend": backend}}
    return {"rate": workers * ticks * phases(config, "run", seconds=2 * SECONDS)}


def halfcheetah(backend, config):
    config |= {"observations": {"normalize": False}, "resources": {"workers": 2, "backend": backend}}
    return {"rate": config["collect_steps"] * phases(config, "run")}


def messages(backend, ticks):
    def seconds(workers, *, frozen):
        config = {"env": "steadyrl.tasks:Spacecraft", "num_envs": workers, "collect_steps": workers * ticks}
        config |= {"resources": {"workers": workers, "backend": backend}, "algorithm": {"target_kl": None}}
        return 1 / phases(config, f"run-{workers}-{frozen}", frozen=frozen, clock=time.process_time, seconds=2)

    one, five, learning = seconds(1, frozen=True), seconds(5, frozen=True), seconds(5, frozen=False)
    return {"worker": (five - one) / 4, "step": (learning - five) / (5 * ticks)}


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    Path("result.json").write_text(json.dumps(globals()[name](*arguments)))
