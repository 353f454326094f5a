"""The CPU time of a step of Pong: steadyrl's env, the bare emulator, and the native batched envs, on one thread."""

import importlib.util
import statistics
import time
from collections.abc import Callable

import numpy as np

ENVS, ROUNDS, STEPS = 8, 20, 10
Step = Callable[[int], object]  # of all the envs, with one action


def cost() -> None:
    print(f"\natari: µs of CPU time for a step of Pong, as the median of {ROUNDS} rounds in turns")
    sides = {"steadyrl": _ours, "the bare emulator": _bare, "ale-py's vector env": _ale_vector}
    if importlib.util.find_spec("envpool"):
        sides["EnvPool"] = _envpool
    else:
        print("EnvPool is not measured, since it is not installed")
    for size in (84, 42):
        steps = [make(size) for make in sides.values()]
        rounds = [[_microseconds(step) for step in steps] for _ in range(ROUNDS)]
        for name, times in zip(sides, zip(*rounds)):
            print(f"{size}×{size}  {name:22}{statistics.median(times):5.0f}", flush=True)


def _microseconds(step: Step) -> float:
    """All the rounds together are shorter than a game, so no side resets."""
    began = time.process_time()
    for number in range(STEPS):
        step(number % 6)
    return (time.process_time() - began) / (STEPS * ENVS) * 1e6


def _ours(size: int) -> Step:
    from steadyrl.envs.atari import make_atari

    envs = [make_atari("PongNoFrameskip-v4", frame_size=size) for _ in range(ENVS)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    return lambda action: [env.step(action) for env in envs]


def _bare(size: int) -> Step:
    from ale_py import AtariEnv

    emulators = [AtariEnv("pong", repeat_action_probability=0).ale for _ in range(ENVS)]
    buttons = emulators[0].getMinimalActionSet()
    return lambda action: [ale.act(buttons[action]) for ale in emulators for _ in range(4)]


def _ale_vector(size: int) -> Step:
    from ale_py.vector_env import AtariVectorEnv

    return _batched(AtariVectorEnv("pong", **_settings(size)))


def _envpool(size: int) -> Step:
    return _batched(importlib.import_module("envpool").make_gymnasium("Pong-v5", **_settings(size)))


def _settings(size: int) -> dict[str, int]:
    return {"num_envs": ENVS, "num_threads": 1, "stack_num": 1, "img_height": size, "img_width": size}


def _batched(envs) -> Step:
    envs.reset()
    return lambda action: envs.step(np.full(ENVS, action))
