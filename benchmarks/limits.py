"""What one core could do at a work if only its env and its matrix products took any time: limits.py WORK RESULT.json.

The env is stepped bare, with actions drawn beforehand; a tensor env counts as free. The products are counted by PyTorch
in an eager run, and priced at the fastest rate that PyTorch or steadyrl reaches on matrices that fit the cache.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import gymnasium
import torch
from sides.ours import config_of
from torch.utils.flop_counter import FlopCounterMode
from works import WORKS, Variant, Work

import steadyrl as rl
from steadyrl.compiler import compile_step
from steadyrl.envs.atari import make_atari


def least_seconds(function: Callable[[], object], calls: int) -> float:
    """For one call, in the fastest of several rounds."""
    rounds = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        rounds.append((time.perf_counter() - start) / calls)
    return min(rounds)


def env_seconds(work: Work) -> float:
    if work.kind == "tensor":
        return 0
    if work.kind == "pettingzoo":
        module, factory = work.env.split(":")
        env = getattr(importlib.import_module(module), factory)()
        env.reset(seed=0)
        actions = [{agent: env.action_space(agent).sample() for agent in env.agents} for _ in range(97)]
    else:
        env = make_atari(work.env) if work.kind == "atari" else gymnasium.make(work.env, disable_env_checker=True)
        env.reset(seed=0)
        actions = [env.action_space.sample() for _ in range(97)]

    def play() -> None:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if not env.agents if work.kind == "pettingzoo" else terminated or truncated:
                env.reset()

    return least_seconds(play, 3) / len(actions)


def operations_per_step(work: Work) -> float:
    """In a collection of at most eight minibatches, since counting is slow."""
    collect_steps = min(work.collect_steps, 8 * work.algorithm.get("minibatch_size", work.collect_steps))
    work = replace(work, collect_steps=collect_steps, chunk_steps=max(collect_steps, 32))
    with rl.Trainer(config_of(work, Variant(compile=False), 1), out="run") as trainer:
        while trainer.train()["steps"] <= work.algorithm.get("learning_starts", 0):
            pass
        with FlopCounterMode(display=False) as counter:
            trainer.train()
    return counter.get_total_flops() / work.chunk_steps


def operations_per_second(dtype: torch.dtype) -> float:
    """Each product feeds the next, so that the compiler can leave none out."""
    rows, others = torch.randn(192, 128).to(dtype), torch.zeros(192, 128, dtype=dtype)
    rotation = torch.linalg.qr(torch.randn(128, 128)).Q.contiguous().to(dtype)
    back = rotation.T.contiguous()

    def multiply() -> None:
        for _ in range(4):
            torch.mm(rows, rotation, out=others)
            torch.mm(others, back, out=rows)

    return 8 * 2 * rows.numel() * 128 / min(least_seconds(it, 20) for it in (multiply, compile_step(multiply)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    work = WORKS[sys.argv[1]]
    peaks = {"fp32": operations_per_second(torch.float32), "bf16": operations_per_second(torch.bfloat16)}
    limit = {"env_seconds": env_seconds(work), "operations": operations_per_step(work), "peaks": peaks}
    Path(sys.argv[2]).write_text(json.dumps(limit))
