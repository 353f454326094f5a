"""Exploration noise. It is a function of the seed, the agent, the env and the step, so it has no state to save."""

import math

import numpy as np

from steadyrl.core.envs import Agent
from steadyrl.core.streams import NoiseSpec, draw_noise, stream
from steadyrl.core.tree import Tree

_BLOCK_SIZE = 8192  # numbers drawn from one stream


class ActionNoise:
    """Drawn in blocks of envs and ticks whose borders do not depend on how the envs are shared out."""

    def __init__(self, spec: NoiseSpec, seed: int, agent: Agent, envs: range, num_envs: int) -> None:
        self._spec, self._name, self._envs = spec, (seed, "noise", agent), envs
        self._width = min(num_envs, max(8, num_envs // 16))
        size = sum(math.prod(shape) for _, shape in spec.values())
        self._ticks = min(256, max(1, _BLOCK_SIZE // (self._width * size or 1)))
        self._block = -1
        self.now: Tree = {name: np.zeros((len(envs), *shape), np.float32) for name, (_, shape) in spec.items()}
        self._drawn: list[tuple[np.ndarray, np.ndarray]] = []

    def move_to(self, tick: int) -> None:
        block, row = divmod(tick, self._ticks)
        if block != self._block:
            self._draw(block)
        for now, drawn in self._drawn:
            now[...] = drawn[row]

    def _draw(self, block: int) -> None:
        first, skipped = divmod(self._envs.start, self._width)
        groups = range(first, (self._envs.stop - 1) // self._width + 1)
        shape = (self._ticks, self._width)
        parts = [draw_noise(self._spec, stream(*self._name, group, block), shape) for group in groups]
        own = slice(skipped, skipped + len(self._envs))
        self._drawn = [(now, np.concatenate([p[name] for p in parts], 1)[:, own]) for name, now in self.now.items()]
        self._block = block
