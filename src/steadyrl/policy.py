"""A trained policy, for use without a trainer or an env."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from steadyrl.core.errors import InputError
from steadyrl.core.spaces import MASK, find_mask
from steadyrl.core.streams import draw_noise
from steadyrl.core.tree import Tree, nest, section, under
from steadyrl.nets.program import torch_threads
from steadyrl.saved_policies import Checkpoint, SavedPolicy, read_policies_state, read_policy


class Policy:
    """Takes observations as the env gives them, and gives actions as the env takes them. It never changes."""

    def __init__(self, saved: SavedPolicy, seed: int | None) -> None:
        self._actor, self._spaces = saved.actor(), saved.blueprint.spaces
        self._live = {key: np.full(1, value, np.float32) for key, value in saved.live.items()}
        self._generator = np.random.default_rng(seed)
        self.observation_space = self._spaces.observation.to_gymnasium()
        self.action_space = self._spaces.action.to_gymnasium()
        self.reset()

    def reset(self) -> None:
        """Forgets the episode, for a model with memory or a frame stack."""
        self._memory = self._actor.blank_memory(1)

    def act(self, obs: Any, mask: Any = None, sample: bool = False) -> Any:
        """The best action, or one drawn as in training. A mask may also come as `obs["action_mask"]`."""
        inputs = (
            under("obs", self._read(obs, mask, self._actor.algorithm.acting_keys))
            | under("memory", self._memory)
            | under("live", self._live)
        )
        if sample:
            inputs |= under("noise", draw_noise(self._actor.algorithm.acting_noise, self._generator, (1,)))
        with torch.no_grad(), torch_threads(1):
            outputs = {path: it.numpy() for path, it in self._actor(nest(_tensors(inputs))).items()}
        self._memory |= section("next_memory", outputs)
        return self._spaces.action.unflatten(section("env_action", outputs), 0)

    def value(self, obs: Any, mask: Any = None) -> float:
        """The expected discounted return, in the reward's units. With memory, ask before `act` takes `obs` in."""
        with torch.no_grad(), torch_threads(1):
            return float(
                self._actor.value(
                    _tensors(self._read(obs, mask, self._spaces.observation.parts)), _tensors(self._memory)
                )
            )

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

    def _checked_mask(self, legal: np.ndarray) -> np.ndarray:
        choices = self._spaces.choices
        if len(legal) != sum(choices):
            raise InputError(f"The mask has {len(legal)} entries, but there are {sum(choices)} discrete actions.")
        if not all(part.any() for part in np.split(legal, np.cumsum(choices)[:-1])):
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
