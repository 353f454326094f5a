"""A trained policy, for use without a trainer or an env."""

import io
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from steadyrl.core.errors import InputError
from steadyrl.core.spaces import GLOBAL_STATE, MASK, find_mask
from steadyrl.core.streams import draw_noise
from steadyrl.core.tree import Tree, nest, section, under
from steadyrl.driver.saved_policies import Checkpoint, SavedPolicy, read_policies_state, read_policy
from steadyrl.nets.onnx_export import to_onnx
from steadyrl.nets.program import torch_threads
from steadyrl.nets.weights import acting_tensors
from steadyrl.runs.outputs import write_output


class Policy:
    """Takes observations as the env gives them, and gives actions as the env takes them. It never changes."""

    def __init__(self, saved: SavedPolicy, seed: int | None) -> None:
        self._actor, self._spaces = saved.actor(), saved.blueprint.spaces
        self._live = {key: np.full(1, value, np.float32) for key, value in saved.live.items()}
        self._generator = np.random.default_rng(seed)
        self.observation_space = self._spaces.own_observation.to_gymnasium()
        self.action_space = self._spaces.action.to_gymnasium()
        self.reset()

    def reset(self) -> None:
        """Forgets the episode, for a model with memory or a frame stack."""
        self._memory = self._actor.blank_memory(1)

    def act(self, obs: Any, mask: Any = None, sample: bool = False) -> Any:
        """The best action, or one drawn as in training. A mask may also come as `obs["action_mask"]`."""
        row = self._read(obs, mask, self._actor.algorithm.acting_keys)
        with torch_threads(1):
            action, self._memory = self._decide(row, self._memory, sample)
        return self._spaces.action.unflatten(action, 0)

    def act_batch(
        self, obs: Any, mask: Any = None, memory: Tree | None = None, sample: bool = False
    ) -> tuple[Any, Tree]:
        """Actions for many envs at once, and the memory to pass in next time. Each array's first axis is the env.

        No memory starts every episode afresh; so do zeros in one env's rows. `act`'s own memory is left alone.
        """
        rows = self._read_batch(obs, mask)
        count = len(next(iter(rows.values())))
        blank = self._actor.blank_memory(count)
        wanted = {key: it.shape for key, it in blank.items()}
        if memory is not None and {key: np.shape(it) for key, it in memory.items()} != wanted:
            raise InputError(f"The memory must be what act_batch last returned for these {count} envs: {wanted}.")
        memory = {key: np.asarray(memory[key], it.dtype) for key, it in blank.items()} if memory else blank
        action, memory = self._decide(rows, memory, sample)
        return self._spaces.action.nest(action), memory

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A copy of the networks and of the normalisers that they need, as plain tensors."""
        return {name: it.contiguous().clone() for name, it in acting_tensors(self._actor.algorithm).items()}

    def export_state_dict(self, path: str | os.PathLike[str]) -> None:
        """As safetensors, or for `torch.load` if the name ends in .pt or .pth."""
        if Path(path).suffix.lower() in (".pt", ".pth"):
            torch.save(self.state_dict(), content := io.BytesIO())
            write_output(path, content.getvalue())
        else:
            write_output(path, safetensors.torch.save(self.state_dict()))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """The best action as one ONNX file, for any number of rows, with normalisers, mask and memory."""
        write_output(path, to_onnx(self._actor, {key: float(it[0]) for key, it in self._live.items()}))

    def value(self, obs: Any, mask: Any = None, global_state: Any = None) -> float:
        """The expected discounted return, in the reward's units. With memory, ask before `act` takes `obs` in.

        Only a policy that was trained with `central_critic` needs `global_state`.
        """
        row = self._read(obs, mask, self._spaces.own_observation.parts)
        if GLOBAL_STATE in self._spaces.observation.parts.keys() - row.keys():
            if global_state is None:
                raise InputError("The critic was trained on the global state. Give it: value(obs, global_state=...).")
            row |= self._read({GLOBAL_STATE: global_state}, None, [GLOBAL_STATE])
        with torch.no_grad(), torch_threads(1):
            return float(self._actor.value(_tensors(row), _tensors(self._memory)))

    def _decide(self, rows: Tree, memory: Tree, sample: bool) -> tuple[Tree, Tree]:
        """The env's actions, and the next memory."""
        count = len(next(iter(rows.values())))
        live = {key: value.repeat(count) for key, value in self._live.items()}
        inputs = under("obs", rows) | under("memory", memory) | under("live", live)
        if sample:
            inputs |= under("noise", draw_noise(self._actor.algorithm.acting_noise, self._generator, (count,)))
        with torch.no_grad():
            outputs = {path: it.numpy() for path, it in self._actor(nest(_tensors(inputs))).items()}
        return section("env_action", outputs), memory | section("next_memory", outputs)

    def _read(self, obs: Any, mask: Any, keys: Iterable[str]) -> Tree:
        row = {}
        for key in keys:
            part = self._spaces.observation.parts[key]
            try:
                row[key] = part.read(part.pick(obs))[None]
            except (LookupError, TypeError, ValueError) as error:
                problem = f"{type(error).__name__}: {error}"
                raise InputError(
                    f"The observation does not fit {self.observation_space} at {key!r}: {problem}."
                ) from None
        legal = find_mask(obs, {}) if mask is None else find_mask(None, {MASK: mask})
        return row if legal is None else row | {MASK: self._checked_mask(legal.astype(bool))[None]}

    def _read_batch(self, obs: Any, mask: Any) -> Tree:
        rows: Tree = {}
        for key in self._actor.algorithm.acting_keys:
            part = self._spaces.observation.parts[key]
            try:
                rows[key] = array = np.asarray(part.pick(obs), part.dtype)
                if array.shape[1:] != part.shape or not array.ndim or not len(array):
                    raise ValueError(f"its shape is {array.shape}, not (rows, {', '.join(map(str, part.shape))})")
            except (LookupError, TypeError, ValueError) as error:
                problem = f"{type(error).__name__}: {error}"
                raise InputError(f"The batch does not fit {self.observation_space} at {key!r}: {problem}.") from None
        mask = obs.get(MASK) if mask is None and isinstance(obs, Mapping) else mask
        if mask is not None:
            legal = np.concatenate(mask, -1) if isinstance(mask, tuple) else np.atleast_2d(mask)
            rows[MASK] = self._checked_mask(legal.reshape(len(legal), -1).astype(bool))
        if len(counts := {len(array) for array in rows.values()}) > 1:
            raise InputError(
                f"The batch's arrays have {' or '.join(map(str, counts))} rows. Give each the same number."
            )
        return rows

    def _checked_mask(self, legal: np.ndarray) -> np.ndarray:
        choices = self._spaces.choices
        if legal.shape[-1] != sum(choices):
            raise InputError(f"The mask has {legal.shape[-1]} entries, but there are {sum(choices)} discrete actions.")
        if not all(part.any(-1).all() for part in np.split(legal, np.cumsum(choices)[:-1], -1)):
            raise InputError("The mask allows no action. Allow at least one.")
        return legal


def load_policy(
    run: str | os.PathLike[str],
    name: str | None = None,
    checkpoint: Checkpoint = "last",
    *,
    seed: int | None = None,
    model: Callable[..., Any] | None = None,
    code: Mapping[str, Callable[..., Any]] | None = None,
) -> Policy:
    """Loads from a run's folder, or from a copy of its `policy/`. `checkpoint` is "last", "best" or a step.

    `seed` is for sampled actions. Code that cannot be imported is given again: `model.custom` as `model`, and any
    other by its key in `code`.
    """
    given = {**(code or {}), **({"model.custom": model} if model else {})}
    return Policy(read_policy(read_policies_state(run, checkpoint), name, given), seed)


def _tensors(arrays: Tree) -> dict[str, torch.Tensor]:
    return {path: torch.tensor(array) for path, array in arrays.items()}
