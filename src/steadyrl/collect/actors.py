"""Who acts for an agent: the interface, the networks behind it, their noise, and the choice for each episode."""

import math
import platform
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from steadyrl.collect.colored_noise import draw_series, series_length
from steadyrl.collect.env_group import EnvGroupSpec
from steadyrl.compiler import toolchain
from steadyrl.core.envs import Agent
from steadyrl.core.errors import SettingError
from steadyrl.core.references import Reference, user_traceback
from steadyrl.core.streams import NoiseSpec, derive_seed, stream
from steadyrl.core.tree import Tree, concatenate, nest, raw_bytes, under
from steadyrl.nets.columns import HOST
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.nets.program import Program, Tensors, without_gradients
from steadyrl.nets.python_state import unpacked
from steadyrl.nets.torch_settings import torch_settings
from steadyrl.nets.weights import Weights

_TILE_WORK = 2_000_000  # rows × parameters. A costly model gets small tiles, so that workers repeat little padding
_SMALLEST_TILE, _IMAGE_TILE = 8, 4
_BLOCK_SIZE = 8192  # numbers drawn from one stream
PolicyAssignment = dict[Agent, str]


class Machine(NamedTuple):
    """What an actor's bits depend on, besides the config. A worker must agree with the trainer on all of it."""

    cpu: str
    torch: str
    numpy: str
    compiler: str | None

    @classmethod
    def here(cls, *, compiled: bool) -> "Machine":
        cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return cls(cpu, torch.__version__.partition("+")[0], np.__version__, toolchain() if compiled else None)

    def admit_worker(self, device: str, *, compiled: bool, reproducible: bool) -> bool:
        """Checks the machine that this runs on, and returns whether it is to compile. CUDA graphs need no compiler."""
        builds = compiled and device == HOST and self.compiler is not None
        worker = Machine.here(compiled=builds)
        if reproducible:
            if builds and worker.compiler is None:
                problem = "is true, but a worker has no C compiler, and would compute other bits than the rest."
                raise SettingError("numerics.compile", f"{problem} Install gcc or clang there, or set this to false.")
            for part, own, other in zip(("CPU", "torch", "NumPy", *["C compiler"] * builds), self, worker):
                if own != other:
                    raise SettingError(
                        "numerics.reproducible",
                        f"is true, but a worker's {part} is {other} and the trainer's is {own}, so the result would "
                        "depend on where the workers run. Use like machines, or set this to false.",
                    )
        return compiled if device != HOST else builds and worker.compiler is not None


class BatchActor(Protocol):
    """Decides for a tile of rows at once. Env n always has row n % tile, since bits depend on shape and position."""

    tile: int
    noise: NoiseSpec
    inputs: Tree  # [tile, ...] under obs/, memory/, noise/ and live/
    outputs: Tree  # [tile, ...] under env_action/, action/, extras/ and next_memory/

    @property
    def why_eager(self) -> str | None: ...

    def load(self, weights: Tree) -> None: ...

    def run(self) -> None: ...


class ActorSpec(Protocol):
    """What a worker needs to set a player up."""

    @property
    def learns(self) -> bool:
        """Whether its turns are kept as rollouts."""

    def actors(self, num_envs: int, device: str) -> dict[Agent, BatchActor]:
        """An actor for each agent that it may be asked to play. Agents may share one."""


@dataclass(frozen=True)
class NetworkActorSpec:
    agents: Sequence[Agent]
    policy_spec: PolicySpec
    live_names: Sequence[str]
    compiled: bool
    learns: bool = True
    greedy: bool = False
    reproducible: bool = True
    trainers_machine: Machine = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "trainers_machine", Machine.here(compiled=self.compiled))

    def actors(self, num_envs: int, device: str) -> dict[Agent, BatchActor]:
        return dict.fromkeys(self.agents, NetworkActor(self, num_envs, device))


class NetworkActor:
    def __init__(self, actor_spec: NetworkActorSpec, num_envs: int, device: str) -> None:
        compiled = actor_spec.trainers_machine.admit_worker(
            device, compiled=actor_spec.compiled, reproducible=actor_spec.reproducible
        )
        with torch_settings(device, reproducible=actor_spec.reproducible):
            self._actor = actor_spec.policy_spec.build().to(device)
            self._weights = Weights(self._actor.algorithm)
            self._actor.guard_code(device, follows_script=False)
        self.in_use = partial(self._actor.in_use, device, reproducible=actor_spec.reproducible)
        parameters = sum(group.vector.numel() for group in self._weights.groups.values())
        has_images = actor_spec.policy_spec.spaces.has_images
        fitting = _IMAGE_TILE if has_images else max(_SMALLEST_TILE, _TILE_WORK // max(1, parameters))
        self.tile = min(num_envs, fitting) if device == "cpu" else num_envs
        self.noise = {} if actor_spec.greedy else self._actor.algorithm.acting_noise
        noise = {name: np.zeros((self.tile, *shape), np.float32) for name, (_, shape) in self.noise.items()}
        inputs = under("obs", actor_spec.policy_spec.spaces.blank_observations(self.tile))
        inputs |= under("memory", self._actor.blank_memory(self.tile)) | under("noise", noise)
        inputs |= under("live", {name: np.zeros(self.tile, np.float32) for name in actor_spec.live_names})
        self._make_program = partial(Program, compiled=compiled, device=device, guard=self._actor.guard)
        with self.in_use():
            self._program = self._make_program(self.decide, inputs)
            if self._actor.guard:
                self._refuse_draws(actor_spec.policy_spec, inputs, device)
        self.inputs, self.outputs = self._program.inputs, self._program.outputs

    @property
    def why_eager(self) -> str | None:
        return self._program.why_eager

    def load(self, weights: Tree) -> None:
        self._weights.load(weights)
        if self._actor.guard:
            self._actor.guard.receive(unpacked(weights))

    def run(self) -> None:
        self._program.run(self.in_use)

    def fuse(self, function: Callable[[dict[str, Any]], Tensors], inputs: Tree) -> Program:
        """From now on it acts only within `function`, which calls `decide`."""
        with self.in_use():
            self._program = self._make_program(function, inputs)
        return self._program

    def decide(self, inputs: dict[str, Any]) -> Tensors:
        # What a user's code makes may outlive the call, or need gradients of its own, which inference mode forbids.
        with torch.no_grad() if self._actor.guard else without_gradients():
            return self._actor.forward(inputs)

    def _refuse_draws(self, policy_spec: PolicySpec, inputs: Tree, device: str) -> None:
        assert self._actor.guard is not None
        with self._actor.guard.on_trial() as effects:
            self.decide(nest({path: torch.tensor(array, device=device) for path, array in inputs.items()}))
        for source in effects.draws + effects.generators:
            raise SettingError(
                policy_spec.code[-1].key,
                f"draws from {source} while acting, so the result would depend on the workers. Take the random numbers "
                "from the noise that `act` or `sample` is given.",
            )


class ActionNoise:
    """Drawn in blocks of envs and ticks whose borders do not depend on how the envs are shared out."""

    def __init__(self, spec: NoiseSpec, seed: int, agent: Agent, envs: range, num_envs: int) -> None:
        self._spec, self._name, self._envs = spec, (seed, "noise", agent), envs
        self._width = min(num_envs, max(8, num_envs // 16))
        size = sum(math.prod(shape) for _, shape in spec.values())
        self._white_ticks = min(256, max(1, _BLOCK_SIZE // (self._width * size or 1)))
        self._colored_ticks = series_length(num_envs * size)
        self._exponent, self._ticks = 0.0, self._white_ticks
        self._block, self._numbers = -1, dict[str, np.ndarray]()  # the latest block, [tick, env, ...]
        self.now: Tree = {name: np.zeros((len(envs), *shape), np.float32) for name, (_, shape) in spec.items()}
        self._drawn: list[tuple[memoryview, memoryview]] = []

    def use_exponent(self, exponent: float) -> None:
        """Another exponent filters the same draws again, so a schedule does not break a series off."""
        if exponent != self._exponent:
            self._exponent, self._block = exponent, -1
            self._ticks = self._colored_ticks if exponent else self._white_ticks

    def move_to(self, tick: int) -> None:
        block, row = divmod(tick, self._ticks)
        if block != self._block:
            self._draw(block)
        for now, drawn in self._drawn:
            now[:] = drawn[row * len(now) : (row + 1) * len(now)]

    def during(self, ticks: range) -> Tree:
        """The noise of these ticks, [tick, env, ...]."""
        parts = []
        for block in range(ticks.start // self._ticks, -(-ticks.stop // self._ticks)):
            if block != self._block:
                self._draw(block)
            own = slice(max(0, ticks.start - block * self._ticks), ticks.stop - block * self._ticks)
            parts.append({name: numbers[own] for name, numbers in self._numbers.items()})
        return concatenate(parts)

    def _draw(self, block: int) -> None:
        first, skipped = divmod(self._envs.start, self._width)
        groups = range(first, (self._envs.stop - 1) // self._width + 1)
        shape = (self._ticks, self._width)
        parts = [draw_series(self._spec, self._exponent, stream(*self._name, group, block), shape) for group in groups]
        own = slice(skipped, skipped + len(self._envs))
        self._numbers = {name: np.concatenate([part[name] for part in parts], 1)[:, own] for name in self.now}
        self._drawn = [(raw_bytes(now), raw_bytes(self._numbers[name].ravel())) for name, now in self.now.items()]
        self._block = block


def choose_assignment(
    spec: EnvGroupSpec, assignments: Sequence[PolicyAssignment], episode: int, buffers: Container[tuple[Agent, str]]
) -> PolicyAssignment:
    """Who plays an episode. Training draws one. An evaluation takes them in turn, for equal shares."""
    if spec.policy_map is None:
        draw = derive_seed(spec.seed, "lineup", episode) if spec.episodes is None else episode
        return assignments[draw % len(assignments)]
    assignment = ask_policy_map(spec.policy_map, assignments[0], episode)
    for agent, name in assignment.items():
        if (agent, name) not in buffers:
            problem = f"gives {agent} {name!r} in episode {episode}, which is no player with that agent's spaces."
            raise SettingError("policy_map", f"{problem} Return one that is.")
    return assignment


def ask_policy_map(function: Reference, agents: Iterable[Agent], episode: int) -> PolicyAssignment:
    choose = function.load()
    try:
        return {agent: str(choose(agent, episode)) for agent in agents}
    except Exception as error:
        problem = f"is called with (agent, episode number), and failed in episode {episode}:\n{user_traceback(error)}"
        raise SettingError("policy_map", problem) from None
