"""The one way from a raw observation to the env's action, for collection, evaluation and saved policies alike."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch import Tensor, nn

from steadyrl.core.references import Reference
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree, under
from steadyrl.nets.actions import ActionCodec, ActionSettings
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings
from steadyrl.nets.custom import fill_parameters
from steadyrl.nets.encoders import ModelSettings
from steadyrl.nets.observations import ObservationSettings, Preprocessor
from steadyrl.nets.program import Tensors, torch_seed, torch_threads

FRAMES = "frames:"  # starts the keys of the memory that holds earlier observations


class Actor(nn.Module):
    """A pure function of [row, ...] tensors. A frame stack is memory, like a recurrent state."""

    def __init__(self, algorithm: Algorithm, observations: ObservationSettings, actions: ActionSettings) -> None:
        super().__init__()
        self.algorithm, self.spaces = algorithm, algorithm.spaces
        self.codec = ActionCodec(algorithm.spaces, actions)
        self._earlier_frames = observations.frame_stack - 1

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
class Blueprint:
    """All that it takes to build a policy's networks, in any process."""

    spaces: Spaces
    algorithm: Reference
    settings: AlgorithmSettings
    model: ModelSettings
    observations: ObservationSettings
    actions: ActionSettings

    def build(self, seed: int = 0) -> Actor:
        with torch_threads(1), torch_seed(seed), _other_generators_seeded(seed):
            observations = Preprocessor(self.spaces, self.observations)
            model = self.model
            if not self.settings.guards and hasattr(model, "log_std_bounds"):
                model = model.model_copy(update={"log_std_bounds": (-np.inf, np.inf)})
            algorithm = self.algorithm.load()(self.spaces, observations, model, self.settings)
            fill_parameters(algorithm, model.initial_values)
            return Actor(algorithm, self.observations, self.actions).eval()


@contextmanager
def _other_generators_seeded(seed: int) -> Iterator[None]:
    """A user's module may draw its first weights from NumPy's global generator, or from Python's."""
    bits, numpy_state, state = get_bit_generator(), np.random.get_state(legacy=False), random.getstate()
    set_bit_generator(np.random.MT19937(seed))
    random.seed(seed)
    try:
        yield
    finally:
        set_bit_generator(bits)
        np.random.set_state(numpy_state)
        random.setstate(state)
