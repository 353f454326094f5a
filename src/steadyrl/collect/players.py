"""Whoever can take an agent's turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from steadyrl.collect.machines import Machine
from steadyrl.core.envs import Agent
from steadyrl.core.errors import SettingError
from steadyrl.core.streams import NoiseSpec
from steadyrl.core.tree import Tree, nest, under
from steadyrl.nets.actor import Blueprint
from steadyrl.nets.program import Program, Tensors, without_gradients
from steadyrl.nets.state_codec import unpacked
from steadyrl.nets.torch_settings import torch_settings
from steadyrl.nets.weights import Weights

_TILE_WORK = 2_000_000  # rows × parameters. A costly model gets small tiles, so that workers repeat little padding
_SMALLEST_TILE, _IMAGE_TILE = 8, 4


class Player(Protocol):
    """Decides for a tile of rows at once. Env n always has row n % tile, since bits depend on shape and position."""

    tile: int
    noise: NoiseSpec
    inputs: Tree  # [tile, ...] under obs/, memory/, noise/ and live/
    outputs: Tree  # [tile, ...] under env_action/, action/, extras/ and next_memory/

    @property
    def why_eager(self) -> str | None: ...

    def load(self, weights: Tree) -> None: ...

    def run(self) -> None: ...


class Role(Protocol):
    """What a worker needs to set a player up."""

    @property
    def learns(self) -> bool:
        """Whether its turns are kept as rollouts."""

    def players(self, num_envs: int, device: str) -> dict[Agent, Player]:
        """For each agent that it may be asked to play. Agents may share a player."""


@dataclass(frozen=True)
class NetworkRole:
    agents: Sequence[Agent]
    blueprint: Blueprint
    live_names: Sequence[str]
    compiled: bool
    learns: bool = True
    greedy: bool = False
    reproducible: bool = True
    trainers_machine: Machine = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "trainers_machine", Machine.here(compiled=self.compiled))

    def players(self, num_envs: int, device: str) -> dict[Agent, Player]:
        return dict.fromkeys(self.agents, NetworkPlayer(self, num_envs, device))


class NetworkPlayer:
    def __init__(self, role: NetworkRole, num_envs: int, device: str) -> None:
        compiled = role.trainers_machine.admit_worker(device, compiled=role.compiled, reproducible=role.reproducible)
        with torch_settings(device, reproducible=role.reproducible):
            self._actor = role.blueprint.build().to(device)
            self._weights = Weights(self._actor.algorithm)
            self._actor.guard_code(device, follows_script=False)
        self._in_use = partial(self._actor.in_use, device, reproducible=role.reproducible)
        parameters = sum(group.vector.numel() for group in self._weights.groups.values())
        fitting = (
            _IMAGE_TILE if role.blueprint.spaces.has_images else max(_SMALLEST_TILE, _TILE_WORK // max(1, parameters))
        )
        self.tile = min(num_envs, fitting) if device == "cpu" else num_envs
        self.noise = {} if role.greedy else self._actor.algorithm.acting_noise
        noise = {name: np.zeros((self.tile, *shape), np.float32) for name, (_, shape) in self.noise.items()}
        inputs = under("obs", role.blueprint.spaces.blank_observations(self.tile))
        inputs |= under("memory", self._actor.blank_memory(self.tile)) | under("noise", noise)
        inputs |= under("live", {name: np.zeros(self.tile, np.float32) for name in role.live_names})
        with self._in_use():
            self._program = Program(self._decide, inputs, compiled=compiled, device=device, guard=self._actor.guard)
            if self._actor.guard:
                self._refuse_draws(role.blueprint, inputs, device)
        self.inputs, self.outputs = self._program.inputs, self._program.outputs

    @property
    def why_eager(self) -> str | None:
        return self._program.why_eager

    def load(self, weights: Tree) -> None:
        self._weights.load(weights)
        if self._actor.guard:
            self._actor.guard.receive(unpacked(weights))

    def run(self) -> None:
        if self._program.is_replaying:
            self._program.run()
        else:
            with self._in_use():
                self._program.run()

    def _decide(self, inputs: dict[str, Any]) -> Tensors:
        # What a user's code makes may outlive the call, or need gradients of its own, which inference mode forbids.
        with torch.no_grad() if self._actor.guard else without_gradients():
            return self._actor.forward(inputs)

    def _refuse_draws(self, blueprint: Blueprint, inputs: Tree, device: str) -> None:
        assert self._actor.guard is not None
        with self._actor.guard.on_trial() as effects:
            self._decide(nest({path: torch.tensor(array, device=device) for path, array in inputs.items()}))
        for source in effects.draws + effects.generators:
            raise SettingError(
                blueprint.code[-1].key,
                f"draws from {source} while acting, so the result would depend on the workers. Take the random numbers "
                "from the noise that `act` or `sample` is given.",
            )
