"""The one way from a raw observation to the env's action, for collection, evaluation and saved policies alike."""

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadyrl.core.errors import SettingError
from steadyrl.core.parts import is_bounded
from steadyrl.core.spaces import Part, Spaces
from steadyrl.core.tree import Tree, unnest
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.algorithm import Algorithm
from steadyrl.nets.columns import HOST
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE
from steadyrl.nets.guards import ActingGuard
from steadyrl.nets.memory import ACTION
from steadyrl.nets.observations import ObservationSettings
from steadyrl.nets.program import Tensors
from steadyrl.nets.python_state import PythonState, unpacked, without_python_state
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
        is_colored = self.spaces.continuous and algorithm.settings.noise_exponent
        if is_colored and all(kind == "gumbel" for kind, _ in algorithm.acting_noise.values()):
            problem = "would have no effect, since the policy takes no normal or uniform noise when it acts."
            raise SettingError("algorithm.noise_exponent", f"{problem} Set it to 0.")
        self._earlier_frames = observations.frame_stack - 1

    def guard_code(self, device: str = HOST, *, follows_script: bool) -> None:
        if self.packages:
            state = PythonState(self.algorithm, self.packages, skip=[self.algorithm._python_arrays], device=device)
            self.guard = ActingGuard(state, follows_script=follows_script)

    def load(self, arrays: Tree) -> None:
        """Takes a saved policy's weights and Python state."""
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
        obs = self._finite(inputs["obs"])
        stacked = stack_frames(obs, memory, torch.cat) if self._earlier_frames else obs
        features, carried = self.algorithm.remember(self.algorithm.observe(stacked), memory)
        decision = self.algorithm.act(features, memory, inputs.get("noise"), inputs.get("live", {}))
        action, memory = self._finite(decision.action), {**decision.memory, **carried}
        if ACTION in self.algorithm.memory_sizes:
            memory[ACTION] = _as_vector(action, self.spaces.choices)
        if self._earlier_frames:
            memory |= {FRAMES + key: it[:, 1:] for key, it in stacked.items() if FRAMES + key in inputs["memory"]}
        return unnest(env_action=self.codec.forward(action), action=action, extras=decision.extras, next_memory=memory)

    def value(self, obs: Tensors, memory: Tensors) -> Tensor:
        features = self.algorithm.observe(stack_frames(self._finite(obs), memory, torch.cat))
        features, _ = self.algorithm.remember(features, memory)
        return self.algorithm.value(features, memory) / self.algorithm.settings.reward_scale

    def _finite(self, tensors: Tensors) -> Tensors:
        finite = dict(tensors)
        for key, tensor in tensors.items():
            if tensor.is_floating_point() and self.algorithm.settings.guards:
                finite[key] = tensor.nan_to_num(0.0, 0.0, 0.0)
        return finite


def _as_vector(action: Tensors, choices: Sequence[int]) -> Tensor:
    """Each discrete component one-hot, and then the continuous ones."""
    columns = [
        action[DISCRETE][:, index, None] == torch.arange(count, device=action[DISCRETE].device)
        for index, count in enumerate(choices)
    ]
    return torch.cat([it.float() for it in (*columns, *([action[CONTINUOUS]] if CONTINUOUS in action else []))], -1)


def stack_frames(obs: dict[str, Any], memory: dict[str, Any], concatenate: Any = np.concatenate) -> dict[str, Any]:
    """Puts each observation behind the earlier frames that `memory` holds of it, if it holds any."""
    return {
        key: concatenate([memory[FRAMES + key], now[:, None]], 1) if FRAMES + key in memory else now
        for key, now in obs.items()
    }


class ActionCodec(nn.Module):
    """From a policy's own action to the env's.

    A policy gives `discrete` [row, component], counted from 0, and `continuous` [row, component], in which ±1 are the
    bounds. So neither an env's units nor its offsets reach an algorithm.
    """

    def __init__(self, spaces: Spaces, settings: ActionSettings) -> None:
        super().__init__()
        self.writers = nn.ModuleList()
        self._plan: list[tuple[str, str, slice, _Offset | _Bounded]] = []
        used = {DISCRETE: 0, CONTINUOUS: 0}
        for key, part in spaces.action.parts.items():
            kind, size = CONTINUOUS if part.kind == "box" else DISCRETE, math.prod(part.shape)
            writer = _Bounded(part, settings) if kind == CONTINUOUS else _Offset(part)
            self.writers.append(writer)
            self._plan.append((key, kind, slice(used[kind], used[kind] + size), writer))
            used[kind] += size

    def forward(self, action: Tensors) -> Tensors:
        return {key: writer.forward(action[kind][:, columns]) for key, kind, columns, writer in self._plan}

    def inverse(self, actions: Tree, kind: str) -> np.ndarray:
        """The policy's `discrete` or `continuous` action, from the env's, which is clipped to its bounds."""
        return np.hstack([writer.inverse(actions[key]) for key, own, _, writer in self._plan if own == kind])


class _Offset(nn.Module):
    start: Tensor

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.register_buffer("start", torch.tensor(part.low), persistent=False)

    def forward(self, index: Tensor) -> Tensor:
        return (index.reshape(-1, *self.start.shape) + self.start.long()).to(self.start.dtype)

    def inverse(self, action: np.ndarray) -> np.ndarray:
        return (action.astype(np.int64) - self.start.numpy()).reshape(len(action), -1)


class _Bounded(nn.Module):
    """A component that lacks a bound is not rescaled, only clipped.

    The log scale spreads ±1 evenly over the signed logarithm of the action, so it is finest at 0 whatever the bounds.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    reach: Tensor
    finest: Tensor

    def __init__(self, part: Part, settings: ActionSettings) -> None:
        super().__init__()
        self.dtype = torch.tensor(part.low).dtype
        self.logarithmic = settings.scale == "log"
        low, high = part.low.astype(np.float64), part.high.astype(np.float64)
        bounded = is_bounded(part) & (settings.scale != "none")
        buffers, (first, last) = {"low": low, "high": high}, (low, high)
        if self.logarithmic:
            if not bounded.all():
                problem = "is log, but the action space has no bounds to share out. Give it bounds, or use linear."
                raise SettingError("actions.scale", problem)
            largest = np.maximum(np.abs(low), np.abs(high))
            finest = buffers["finest"] = settings.smallest * np.where(largest > 0, largest, 1)
            first, last = (np.sign(bound) * np.log1p(np.abs(bound) / finest) for bound in (low, high))
        with np.errstate(invalid="ignore", over="ignore"):
            centre, reach = np.where(bounded, (last + first) / 2, 0), np.where(bounded, (last - first) / 2, 1)
        working = torch.float32 if self.dtype == torch.float32 else torch.float64
        for name, values in (buffers | {"centre": centre, "reach": reach}).items():
            self.register_buffer(name, torch.tensor(values, dtype=working), persistent=False)

    def forward(self, unit: Tensor) -> Tensor:
        unit = unit.reshape(-1, *self.low.shape).to(self.low.dtype)
        action = torch.addcmul(self.centre, unit, self.reach)
        if self.logarithmic:
            action = action.sign() * (action.abs().exp() - 1) * self.finest
        action = action.clamp(self.low, self.high)
        return (action if self.dtype.is_floating_point else action.round()).to(self.dtype)

    def inverse(self, action: np.ndarray) -> np.ndarray:
        action, reach = np.minimum(np.maximum(action, self.low.numpy()), self.high.numpy()), self.reach.numpy()
        if self.logarithmic:
            action = np.sign(action) * np.log1p(np.abs(action) / self.finest.numpy())
        unit = (action - self.centre.numpy()) / np.where(reach > 0, reach, 1)
        return unit.astype(np.float32, copy=False).reshape(len(unit), -1)
