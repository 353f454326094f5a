"""Simulators that are foreign, vectorised or slow, and what workers cost on processes and on Ray."""

import json
import shutil
import sys
from contextlib import closing

from processes import HERE, run, scratch
from speed import Way
from works import WORKS

STEP_SECONDS, TICKS = 0.02, 64


def bridge() -> None:
    print("\nbridge: a trivial Julia env, in batches of 16")
    if not shutil.which("julia"):
        print("not measured, since Julia is not on the path")
        return
    print(_against(_measure("bridge")["rate"], 50_000))


def vector() -> None:
    print("\nvector: collecting from Gymnasium's NumPy CartPole, 4,096 envs, with an untrained policy")
    print(_against(_measure("vector")["rate"], 500_000))


def efficiency(workers: int = 32) -> None:
    print(f"\nefficiency: PPO, {workers} envs × {TICKS} steps of {STEP_SECONDS * 1000:g} ms, {workers} workers")
    for backend in ("process", "ray"):
        rate = _measure("scaling", backend, workers, STEP_SECONDS, TICKS)["rate"]
        share = rate * STEP_SECONDS / workers
        verdict = "meets" if share >= 0.9 else "MISSES"
        print(f"{backend:8}{rate:8,.0f} steps/s, {share:.1%} of what the steps alone allow ({verdict} 90%)", flush=True)


def ray_cost() -> None:
    print("\nray: PPO on HalfCheetah with two workers")
    keys = ("env", "num_envs", "collect_steps", "algorithm", "model")
    config = {key: getattr(WORKS["ppo-halfcheetah"], key) for key in keys}
    rates = {backend: _measure("halfcheetah", backend, config)["rate"] for backend in ("process", "ray")}
    with scratch() as cache, closing(Way("ppo-halfcheetah", "rllib", 1, 2, cache)) as rllib:
        rllib.wait()
        rates["RLlib"] = rllib.time(3)["rate"]
    for name, rate in rates.items():
        print(f"{name:8}{rate:8,.0f} steps/s")
    for other, target in (("process", 0.75), ("RLlib", 5)):
        ratio = rates["ray"] / rates[other]
        print(f"Ray is {ratio:.2f}× {other} ({'meets' if ratio >= target else 'MISSES'} {target:g}×)")


def messages() -> None:
    print(f"\nmessages: the driver's CPU time in an iteration of {TICKS} steps a worker, with PPO's default network")
    for backend in ("process", "ray"):
        cost = _measure("messages", backend, TICKS)
        serial = cost["worker"] + TICKS * cost["step"]
        print(f"{backend:8}{cost['worker'] * 1e6:6.0f} µs a worker, and {cost['step'] * 1e6:.1f} µs a step to learn")
        for workers in (100, 1000):
            least = workers * serial / TICKS * 1000
            print(f"{'':8}{workers:6,} workers: the driver is the limit below {least:.1f} ms a step")


def _measure(*arguments: object) -> dict[str, float]:
    with scratch() as folder:
        run([sys.executable, HERE / "sides/simulators.py", json.dumps(arguments)], folder, folder, 1)
        return json.loads((folder / "result.json").read_text())


def _against(rate: float, target: int) -> str:
    return f"{rate:,.0f} steps/s ({'meets' if rate >= target else 'MISSES'} {target:,})"


JOBS = {"bridge": bridge, "vector": vector, "efficiency": efficiency, "ray": ray_cost, "messages": messages}
