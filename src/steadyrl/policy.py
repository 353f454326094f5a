"""A trained policy, for use without a trainer or an env."""

import copy
import io
import os
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from steadyrl.core.errors import InputError
from steadyrl.core.spaces import GLOBAL_STATE, MASK, ONE_HOT_KINDS, Misfit, given_mask
from steadyrl.core.streams import draw_noise
from steadyrl.core.tree import Tree, concatenate, nest, pick, section, under
from steadyrl.driver.saved_policies import Checkpoint, SavedPolicy, read_policies_state, read_policy
from steadyrl.envs.statistics import load_statistics
from steadyrl.nets.onnx_export import to_onnx
from steadyrl.nets.torch_settings import torch_threads
from steadyrl.nets.weights import acting_tensors
from steadyrl.runs.outputs import write_output


class Policy:
    """A trained policy, from `load_policy`. It needs no trainer and no env, and its weights never change.

    It takes observations as the env gives them, and gives actions as the env takes them: normalisers, frame stacks
    and action bounds are inside.

    Attributes:
        observation_space (gymnasium.Space): The space that it was trained on, after the config's wrappers.
        action_space (gymnasium.Space): The space of its actions.
    """

    def __init__(self, saved: SavedPolicy, seed: int | None) -> None:
        self._actor, self._spaces = saved.actor(), saved.policy_spec.spaces
        self._live = {key: np.full(1, value, np.float32) for key, value in saved.live.items()}
        self._generator = np.random.default_rng(seed)
        self.observation_space = self._spaces.own_observation.to_gymnasium()
        self.action_space = self._spaces.action.to_gymnasium()
        self._statistics, self._lacks_statistics = saved.statistics, bool(saved.statistics)
        self.reset()

    def restore_statistics(self, env: Any = None) -> dict[str, Any]:
        """Gives the env's `NormalizeObservation` the statistics of training, and freezes them.

        Returns them, as `mean`, `var` and `count` by wrapper, for normalising without an env.
        """
        if env is not None and self._statistics.keys() - load_statistics(env, self._statistics, frozen=True):
            raise InputError("The env lacks the normalising wrapper that the policy was trained behind. Wrap it alike.")
        self._lacks_statistics = False
        return copy.deepcopy(self._statistics)

    def reset(self) -> None:
        """Forgets the episode, for a model with memory or a frame stack."""
        self._memory = self._actor.blank_memory(1)

    def act(self, obs: Any, mask: Any = None, sample: bool = False) -> Any:
        """The action for one observation.

        Args:
            obs: As the env's `reset` or `step` gives it.
            mask: The legal actions, if the env has a mask. It may also come as `obs["action_mask"]`.
            sample: Draws the action as in training, where the default takes the best one.
        """
        row = self._read(obs, self._actor.algorithm.acting_keys) | self._read_mask(obs, mask, 1)
        with torch_threads(1):
            action, self._memory = self._decide(row, self._memory, sample)
        return self._spaces.action.unflatten(action, 0)

    def act_batch(
        self, obs: Any, mask: Any = None, memory: Tree | None = None, sample: bool = False
    ) -> tuple[Any, Tree]:
        """Actions for many envs at once, and the memory to pass in next time. Each array's first axis is the env.

        No memory starts every episode afresh; so do zeros in one env's rows. `act`'s own memory is left alone.
        """
        rows = self._read_batch(obs)
        count = len(next(iter(rows.values())))
        rows |= self._read_mask(obs, mask, count)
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
        """Writes `state_dict()` as safetensors, or for `torch.load` if the name ends in .pt or .pth."""
        if Path(path).suffix.lower() in (".pt", ".pth"):
            torch.save(self.state_dict(), content := io.BytesIO())
            write_output(path, content.getvalue())
        else:
            write_output(path, safetensors.torch.save(self.state_dict()))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes one ONNX file that gives the best action for a batch, with normalisers, mask and memory inside."""
        with self._actor.in_use():
            write_output(path, to_onnx(self._actor, {key: float(it[0]) for key, it in self._live.items()}))

    def value(self, obs: Any, mask: Any = None, global_state: Any = None) -> float:
        """The expected discounted return, in the reward's units. With memory, ask before `act` takes `obs` in.

        Only a policy that was trained with `central_critic` needs `global_state`.
        """
        needed = self._actor.algorithm.value_reads_mask
        row = self._read(obs, self._spaces.own_observation.parts) | self._read_mask(obs, mask, 1, needed=needed)
        if GLOBAL_STATE in self._spaces.observation.parts.keys() - row.keys():
            if global_state is None:
                raise InputError("The critic was trained on the global state. Give it: value(obs, global_state=...).")
            row |= self._read({GLOBAL_STATE: global_state}, [GLOBAL_STATE])
        with torch.no_grad(), torch_threads(1), self._actor.in_use():
            return float(self._actor.value(_tensors(row), _tensors(self._memory)))

    def _decide(self, rows: Tree, memory: Tree, sample: bool) -> tuple[Tree, Tree]:
        """The env's actions, and the next memory."""
        if self._lacks_statistics:
            raise InputError(
                "The policy was trained behind a wrapper that normalises observations, and a new one would give it "
                "other values. Call policy.restore_statistics(env) first."
            )
        count = len(next(iter(rows.values())))
        live = {key: value.repeat(count) for key, value in self._live.items()}
        inputs = under("obs", rows) | under("memory", memory) | under("live", live)
        if sample:
            inputs |= under("noise", draw_noise(self._actor.algorithm.acting_noise, self._generator, (count,)))
        with torch.no_grad(), self._actor.in_use():
            outputs = {path: it.numpy() for path, it in self._actor(nest(_tensors(inputs))).items()}
        return section("env_action", outputs), memory | section("next_memory", outputs)

    def _read(self, obs: Any, keys: Container[str]) -> Tree:
        try:
            return _with_rows(self._spaces.observation.read(obs, keys))
        except Misfit as error:
            raise InputError(str(error)) from None

    def _read_batch(self, obs: Any) -> Tree:
        space = self._spaces.observation
        rows: Tree = {}
        for key in self._actor.algorithm.acting_keys:
            part, padding = space.parts[key], space.padding_of(key)
            try:
                if padding and key not in rows:
                    rows |= concatenate([_with_rows(padding.pad(it)) for it in pick(obs, padding.path)])
                elif not padding:
                    rows[key] = array = part.cast(part.pick(obs))
                    if array.shape[1:] != part.shape or not array.ndim or not len(array):
                        raise ValueError(f"its shape is {array.shape}, not (rows, {', '.join(map(str, part.shape))})")
                    if part.kind in ONE_HOT_KINDS:
                        part.check_choice(array)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                problem = f"{type(error).__name__}: {error}"
                raise InputError(f"The batch does not fit {self.observation_space} at {key!r}: {problem}.") from None
        if len(counts := {len(array) for array in rows.values()}) > 1:
            raise InputError(
                f"The batch's arrays have {' or '.join(map(str, counts))} rows. Give each the same number."
            )
        return rows

    def _read_mask(self, obs: Any, mask: Any, rows: int, *, needed: bool = True) -> Tree:
        """Training never taught a masked policy to avoid the illegal actions, so it cannot do without."""
        if mask is None and self._spaces.masked and (mask := given_mask(obs, {})) is None and needed:
            remedy = "Pass the env's, as in mask=info['action_mask'], or ones if every action is legal."
            raise InputError(f"The policy was trained with an action mask, and was given none. {remedy}")
        if mask is None:
            return {}
        if isinstance(mask, np.ndarray) and mask.ndim > 1 and 1 < rows != len(mask):
            raise InputError(f"The batch's arrays have {rows} or {len(mask)} rows. Give each the same number.")
        try:
            return {MASK: self._checked_mask(self._spaces.flat_mask(mask, rows))}
        except InputError:
            raise
        except (LookupError, ValueError) as error:
            raise InputError(f"The mask does not fit {rows} rows of {self.action_space}: {error}.") from None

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
    trust_code: bool = False,
) -> Policy:
    """Loads a trained policy.

    ```python
    policy = rl.load_policy("runs/cartpole", checkpoint="best")
    action = policy.act(obs)
    ```

    Args:
        run: A run's folder or URL, or a copy of its `policy/`.
        name: Which policy, if the run has several.
        checkpoint: `"last"`, `"best"` or a step.
        seed: For sampled actions.
        model: The class of `model.custom`, if the run cannot import it.
        code: Any other code that the run cannot import, by its key in the config.
        trust_code: Lets the code run that someone else's run holds.
    """
    given = {**(code or {}), **({"model.custom": model} if model else {})}
    return Policy(read_policy(read_policies_state(run, checkpoint, trust_code=trust_code), name, given), seed)


def _with_rows(arrays: Tree) -> Tree:
    return {key: array[None] for key, array in arrays.items()}


def _tensors(arrays: Tree) -> dict[str, torch.Tensor]:
    return {path: torch.tensor(array) for path, array in arrays.items()}
