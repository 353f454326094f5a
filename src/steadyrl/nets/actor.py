"""The one way from a raw observation to the env's action, for collection, evaluation and saved policies alike."""

from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadyrl.core.generators import generators_for_building
from steadyrl.core.references import Reference
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree, under
from steadyrl.nets.actions import ActionCodec, ActionSettings
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings
from steadyrl.nets.columns import HOST
from steadyrl.nets.constants import read_constants, write_constants
from steadyrl.nets.custom import fill_parameters, note_modes
from steadyrl.nets.encoders import ModelSettings
from steadyrl.nets.guards import ActingGuard
from steadyrl.nets.observations import ObservationSettings, Preprocessor
from steadyrl.nets.program import Tensors, torch_threads
from steadyrl.nets.python_state import PythonState, unpacked, without_python_state
from steadyrl.nets.reachable import package_of
from steadyrl.nets.torch_settings import torch_settings
from steadyrl.nets.weights import acting_tensors, check_fit

FRAMES = "frames:"  # starts the keys of the memory that holds earlier observations


class Actor(nn.Module):
    """A pure function of [row, ...] tensors. A frame stack is memory, like a recurrent state."""

    def __init__(self, algorithm: Algorithm, observations: ObservationSettings, actions: ActionSettings) -> None:
        super().__init__()
        self.guard: ActingGuard | None = None  # of the user's code, once the weights lie where they will stay
        self.packages: Collection[str] = ()  # that it comes from
        self.algorithm, self.spaces = algorithm, algorithm.spaces
        self.codec = ActionCodec(algorithm.spaces, actions)
        self._earlier_frames = observations.frame_stack - 1

    def guard_code(self, device: str = HOST, *, follows_script: bool) -> None:
        if self.packages:
            state = PythonState(self.algorithm, self.packages, skip=[self.algorithm._python_arrays], device=device)
            self.guard = ActingGuard(state, follows_script=follows_script)

    def load(self, arrays: Tree) -> None:
        """A saved policy's."""
        tensors = without_python_state(arrays)
        check_fit(tensors, acting_tensors(self.algorithm), "The saved policy")
        self.algorithm.load_state_dict({name: torch.from_numpy(it) for name, it in tensors.items()}, strict=False)
        self.algorithm._python_arrays = {name: it for name, it in arrays.items() if name not in tensors}
        self.guard_code(follows_script=True)
        if self.guard:
            self.guard.receive(unpacked(arrays))

    def in_use(self, device: str = HOST, *, reproducible: bool = True) -> AbstractContextManager[Any]:
        """For every eager call: with PyTorch's usual settings, and with the Python state that the learner had."""
        settings = torch_settings(device, reproducible=reproducible)
        if self.guard is None:
            return settings
        with ExitStack() as stack:
            stack.enter_context(settings)
            stack.enter_context(self.guard.in_use())
            return stack.pop_all()

    def blank_memory(self, rows: int) -> Tree:
        memory = {name: np.zeros((rows, size), np.float32) for name, size in self.algorithm.memory_sizes.items()}
        for key, part in self.spaces.observation.parts.items() if self._earlier_frames else ():
            memory[FRAMES + key] = np.zeros((rows, self._earlier_frames, *part.shape), part.dtype)
        return memory

    def forward(self, inputs: dict[str, Any]) -> Tensors:
        """From `obs`, `memory`, `noise` and `live` to `env_action/`, `action/`, `extras/` and `next_memory/`."""
        memory = inputs.get("memory", {})
        stacked = stack_frames(self._finite(inputs["obs"]), memory, torch.cat)
        features = self.algorithm.observe(stacked)
        decision = self.algorithm.act(features, memory, inputs.get("noise"), inputs.get("live", {}))
        decision = decision._replace(action=self._finite(decision.action))
        frames = {FRAMES + key: frames[:, 1:] for key, frames in stacked.items() if FRAMES + key in memory}
        return {
            **under("env_action", self.codec.forward(decision.action)),
            **under("action", decision.action),
            **under("extras", decision.extras),
            **under("next_memory", decision.memory | frames),
        }

    def value(self, obs: Tensors, memory: Tensors) -> Tensor:
        features = self.algorithm.observe(stack_frames(self._finite(obs), memory, torch.cat))
        return self.algorithm.value(features, memory) / self.algorithm.settings.reward_scale

    def _finite(self, tensors: Tensors) -> Tensors:
        if not self.algorithm.settings.guards:
            return tensors
        return {key: it.nan_to_num(0.0, 0.0, 0.0) if it.is_floating_point() else it for key, it in tensors.items()}


def stack_frames(obs: dict[str, Any], memory: dict[str, Any], concatenate: Any = np.concatenate) -> dict[str, Any]:
    """Puts each observation behind the earlier frames that `memory` holds of it, if it holds any."""
    return {
        key: concatenate([memory[FRAMES + key], now[:, None]], 1) if FRAMES + key in memory else now
        for key, now in obs.items()
    }


@dataclass(frozen=True)
class PolicySpec:
    """All that it takes to build a policy's networks, in any process."""

    spaces: Spaces
    algorithm: Reference
    settings: AlgorithmSettings
    model: ModelSettings
    observations: ObservationSettings
    actions: ActionSettings

    @cached_property
    def code(self) -> list[Reference]:
        """The user's own, among what acting runs."""
        named = [self.algorithm, *(value for _, value in self.model if isinstance(value, Reference))]
        return [reference for reference in named if package_of(reference.load()) != "steadyrl"]

    @property
    def packages(self) -> set[str]:
        return {package_of(reference.load()) for reference in self.code}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"constants": read_constants(self.code)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        constants = state.pop("constants")
        vars(self).update(state)
        write_constants(self.code, constants)

    def build(self, seed: int = 0) -> Actor:
        with generators_for_building(seed), torch_threads(1), torch_settings(HOST):
            observations = Preprocessor(self.spaces, self.observations)
            model = self.model
            if not self.settings.guards and hasattr(model, "log_std_bounds"):
                model = model.model_copy(update={"log_std_bounds": (-np.inf, np.inf)})
            algorithm = self.algorithm.load()(self.spaces, observations, model, self.settings)
            fill_parameters(algorithm, model.initial_values)
            note_modes(algorithm)
            actor = Actor(algorithm, self.observations, self.actions).eval()
        actor.packages = self.packages
        return actor
