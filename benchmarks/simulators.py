"""Simulators that are foreign, vectorised or slow, and what workers cost on processes and on Ray."""

import json
import math
import shutil
import sys
from contextlib import closing

from processes import HERE, run, scratch
from speed import Way
from works import WORKS

STEP_SECONDS, TICKS = 0.02, 64
# What is projected: PPO with policy_lag 1, on nodes with links of 10 Gbit/s.
WORKERS, NODES, LEARNERS, LINK_BYTES_A_SECOND = 1000, 16, 8, 1.25e9
OBSERVATION, HIDDEN, MINIBATCH, EPOCHS = 128, [256] * 3, 8000, 4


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
    print(f"\nmessages: the driver's CPU time in an iteration of {TICKS} steps a worker\n")
    print(
        "| backend | with one worker | each further worker | a MB of weights | a MB of rollouts |\n" + "|---" * 5 + "|"
    )
    costs = {backend: _measure("messages", backend, TICKS) for backend in ("process", "ray")}
    for backend, cost in costs.items():
        cells = cost["first"] * 1e3, cost["worker"] * 1e3, cost["weights"] * 1e9, cost["rows"] * 1e9
        print(f"| {backend} | {' | '.join(f'{it:.2f} ms' for it in cells)} |")
    learning, exchange = _measure("learning", OBSERVATION, HIDDEN, MINIBATCH // LEARNERS), _measure("exchange")
    print(
        f"\nLearning costs {learning['epoch'] * 1e6:.1f} µs a step in each epoch, and {learning['once'] * 1e6:.1f} µs "
        f"a step once. The weights are {learning['weights'] / 1e6:.1f} MB.\nAn exchange between two learners costs "
        f"{exchange['update'] * 1e3:.2f} ms, and {exchange['byte'] * 1e9:.2f} ms for each MB of gradient.\n"
    )
    project(costs["ray"], learning, exchange)


def project(driver: dict[str, float], learning: dict[str, float], exchange: dict[str, float]) -> None:
    """The model of docs/clusters.md. All that enters or leaves the driver's node also crosses its one link."""
    steps, weights, wire = WORKERS * TICKS, learning["weights"], 1 / LINK_BYTES_A_SECOND
    observations = steps * OBSERVATION * 4
    collecting = NODES * (driver["first"] + weights * wire) + WORKERS * driver["worker"]
    collecting += weights * driver["weights"] + observations * (driver["rows"] + wire)
    times = [0.005, 0.02, 0.1]
    print(f"A projection, not a measurement: steps a second with {WORKERS:,} workers\n")
    print("| learners | driver | learning | " + " | ".join(f"a step of {it * 1000:g} ms" for it in times) + " |")
    print("|---" * (3 + len(times)) + "|")
    for learners in (1, LEARNERS):
        others = (learners - 1) / learners
        sent = math.log2(learners) + 2 * others  # in gradients, by the first learner. Two that run DQN send 3
        update = (learners - 1) * exchange["update"] + sent * weights * (exchange["byte"] / 3 + wire)
        epoch = steps * learning["epoch"] / learners + steps / MINIBATCH * update
        epoch += observations * others * (driver["weights"] + wire)  # the others' shards
        learning_time = steps * learning["once"] + EPOCHS * epoch
        periods = (max(TICKS * it, collecting + learning_time) for it in times)
        rates = (f"{round(steps / period, -2):,.0f} ({TICKS * it / period:.0%})" for it, period in zip(times, periods))
        print(f"| {learners} | {collecting:.2f} s | {learning_time:.2f} s | {' | '.join(rates)} |")


def _measure(*arguments: object) -> dict[str, float]:
    with scratch() as folder:
        run([sys.executable, HERE / "sides/simulators.py", json.dumps(arguments)], folder, folder, 1)
        return json.loads((folder / "result.json").read_text())


def _against(rate: float, target: int) -> str:
    return f"{rate:,.0f} steps/s ({'meets' if rate >= target else 'MISSES'} {target:,})"


JOBS = {"bridge": bridge, "vector": vector, "efficiency": efficiency, "ray": ray_cost, "messages": messages}
