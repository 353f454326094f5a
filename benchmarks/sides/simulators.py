"""One measurement of ../simulators.py, named with its arguments in a JSON list. It writes result.json."""

import json
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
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


def rate(work, seconds=SECONDS):
    """Calls of `work` a second, after a first one that is not timed."""
    work()
    calls, began, until = 0, time.perf_counter(), time.perf_counter() + seconds
    while time.perf_counter() < until:
        work()
        calls += 1
    return calls / (time.perf_counter() - began)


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


class Wide(gym.Env):
    """It costs next to nothing, whatever the size of its observation."""

    def __init__(self, size):
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (size,)), gym.spaces.Discrete(4)
        self._observations = np.random.default_rng(0).random((7, size), np.float32)

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return self._observations[0], {}

    def step(self, action):
        self._time += 1
        return self._observations[self._time % 7], float(action), False, self._time == 200, {}


def iteration(backend, workers, ticks, size, hidden, algorithm=None, envs=None):
    """The driver's CPU time in one iteration of PPO, and the bytes of the weights. It learns only with `algorithm`."""
    envs = envs or workers
    config = {"env": Wide, "env_config": {"size": size}, "num_envs": envs, "collect_steps": envs * ticks}
    config |= {"model": {"hidden": hidden}, "algorithm": algorithm or {}, "observations": {"normalize": False}}
    config |= {"resources": {"workers": workers, "backend": backend}, "stop": {"steps": 10**12}}
    config |= {"report_every": 10**12, "checkpoint": {"every": None}}
    config["numerics"] = {"threads": 1, "device": "cpu", "compile": bool(algorithm)}
    with tempfile.TemporaryDirectory() as out, rl.Trainer(config, out=out) as trainer:
        trainer.set({"frozen": not algorithm})
        laps, until = [], time.perf_counter() + 1.5
        while len(laps) < 6 or time.perf_counter() < until:
            began = time.process_time()
            trainer._session.run.iterate()
            laps.append(time.process_time() - began)
        return np.median(laps[2:]), sum(it.nbytes for it in trainer._learner(None).weights.snapshot().values())


def messages(backend, ticks):
    """Seconds: for an iteration with one worker, for each further worker, and for each byte."""
    workers, size = 8, 8192
    (one, _), (many, _) = (iteration(backend, count, ticks, 8, [8]) for count in (1, workers))
    (light, _), (heavy, weights) = (iteration(backend, workers, 2, 8, hidden) for hidden in ([8], [512] * 3))
    wide, its_weights = iteration(backend, workers, ticks, size, [8])
    costs = {"first": one, "worker": (many - one) / (workers - 1), "weights": (heavy - light) / weights}
    return costs | {"rows": (wide - many - its_weights * costs["weights"]) / (workers * (ticks + 1) * size * 4)}


def learning(size, hidden, shard):
    """Seconds for each step: in an epoch, which learners share, and once, which they do not."""
    settings = ({"epochs": epochs, "minibatch_size": shard, "target_kl": None} for epochs in (1, 3))
    steps, seconds = 64 * 32, [iteration("process", 1, 32, size, hidden, it, envs=64) for it in (None, *settings)]
    (frozen, weights), (once, _), (thrice, _) = seconds
    epoch = (thrice - once) / 2 / steps
    return {"epoch": epoch, "once": max(0, (once - frozen) / steps - epoch), "weights": weights}


def exchange():
    sys.path.append(str(Path(__file__).parents[1]))
    from learners import exchange_costs

    return dict(zip(("update", "byte"), exchange_costs("ray")))


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    Path("result.json").write_text(json.dumps(globals()[name](*arguments)))
