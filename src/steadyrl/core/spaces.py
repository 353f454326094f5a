"""Observation and action spaces as plain data: a few typed arrays, and how the env nests them."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from gymnasium import spaces as gym_spaces
from pydantic import Field

from steadyrl.core.errors import InputError
from steadyrl.core.padding import VARIABLE_SPACES, Padding
from steadyrl.core.parts import Part, ValueChanged, is_bounded, is_constant_text, key_of, leaves, nested, nested_space
from steadyrl.core.settings import Fixed, Settings
from steadyrl.core.tree import Path, State, Tree, pick

MASK = "action_mask"
GLOBAL_STATE = "__global_state__"  # the part of an observation that only a centralised critic sees
ONE_HOT_KINDS = ("discrete", "multi_discrete")


class SpaceSettings(Settings):
    """How the env's spaces are interpreted."""

    max_length: Fixed[int] = Field(
        64, ge=1, le=65_536, description="Padded length of a Sequence, or node count of a Graph."
    )
    max_edges: Fixed[int] = Field(256, ge=1, le=1_048_576, description="Padded edge count of a Graph.")
    action_mask: Literal["auto", "optional", "ignored"] = Field(
        "auto",
        description="auto: required at every step if reset gives one. optional: if it is missing, all actions "
        "are legal.",
    )
    action_order: Fixed[Literal["space", "sorted"]] = Field("space", description="The order of a Dict action's keys.")


class Misfit(ValueError):
    """An observation that does not have the form of its space."""


@dataclass(frozen=True, eq=False)
class Space:
    """Parts by key. Those of a `Sequence`, `Graph` or `Text` come from its padding."""

    parts: dict[str, Part]
    paddings: tuple[Padding, ...] = ()

    @classmethod
    def of_observations(cls, space: gym_spaces.Space, settings: SpaceSettings) -> "Space":
        """Keys are sorted, so that the order in which an env lists them cannot matter."""
        parts: dict[str, Part] = {}
        paddings = []
        for path, leaf in leaves(space, sort=True).items():
            if isinstance(leaf, VARIABLE_SPACES):
                paddings.append(Padding.of(leaf, path, settings.max_length, settings.max_edges))
                parts |= paddings[-1].parts
            elif not is_constant_text(leaf):
                parts[key_of(path) or "obs"] = Part.of(leaf, path)
        return cls(parts, tuple(paddings))

    @classmethod
    def of_actions(cls, space: gym_spaces.Space, settings: SpaceSettings) -> "Space":
        """In the space's own order, on which an env's masks and its `action.values()` rely."""
        found = leaves(space, sort=settings.action_order == "sorted")
        return cls({key_of(path) or "action": Part.of(leaf, path) for path, leaf in found.items()})

    def without(self, key: str) -> "Space":
        return replace(self, parts={own: part for own, part in self.parts.items() if own != key})

    def padding_of(self, key: str) -> Padding | None:
        return next((padding for padding in self.paddings if key in padding.parts), None)

    def zeros(self, rows: int) -> Tree:
        """Rows of valid values, as near to zero as the space allows."""
        zero = {key: np.clip(np.zeros_like(part.low), part.low, part.high) for key, part in self.parts.items()}
        return {key: np.repeat(np.asarray(value)[None], rows, 0) for key, value in zero.items()}

    @cached_property
    def sole_array(self) -> tuple[str, np.dtype | None, tuple[int, ...]]:
        """The key, dtype and shape of an observation that needs no reading. No dtype, if every one does."""
        for key, part, shape, dtype, choices in self._readers:
            if not (part.path or choices or self.paddings):
                return key, dtype, shape
        return "", None, ()

    def read(self, observation: Any, keys: Container[str] | None = None, *, acted_on: bool = True) -> Tree:
        """One observation's arrays, which may be the env's own. One that is not acted on may lie outside the space."""
        arrays: Tree = {}
        for key, part, shape, dtype, choices in self._readers:
            if key in arrays or (keys is not None and key not in keys):
                continue
            try:
                if self.paddings and (padding := self.padding_of(key)):
                    arrays |= padding.pad(pick(observation, padding.path))
                    continue
                value = part.pick(observation) if part.path else observation
                if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                    value = part.read(value)
                if choices and acted_on:
                    part.check_choice(value)
                arrays[key] = value
            except InputError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise self.misfit(key, error) from None
        return arrays

    def misfit(self, key: str, error: Exception) -> ValueError:
        """A value that would be changed is bad input, from which no retry recovers."""
        problem = f"The observation does not fit its space, {self}, at {key!r}"
        if isinstance(error, ValueChanged):
            return InputError(f"{problem}: {error}. Correct the observation or the space.")
        return Misfit(f"{problem}: {type(error).__name__}: {error}. Correct the observation or the space.")

    def unflatten(self, tree: Tree, row: int) -> Any:
        """One row, nested as the env expects it. The env gets copies, so it may keep or change them."""
        values = {}
        for key, part in self.parts.items():
            value = tree[key].item(row) if part.kind == "discrete" else tree[key][row, ...].copy()
            if not part.path:
                return value
            values[part.path] = value
        for padding in self.paddings:
            values[padding.path] = padding.unpad({key: values.pop(it.path) for key, it in padding.parts.items()})
        return nested(self._in_order(values) if self.paddings else values)

    def row_reader(self, tree: Tree) -> Callable[[int], Any]:
        """`unflatten` of any row, at less cost where the space is not nested."""
        (key, part), *_ = self.parts.items()
        if part.path or self.paddings:
            return partial(self.unflatten, tree)
        if part.kind == "discrete":
            return tree[key].item
        rows = [tree[key][row, ...] for row in range(len(tree[key]))]
        return lambda row: rows[row].copy()

    def nest(self, tree: Mapping[str, Any]) -> Any:
        """Whole batches of actions, nested as a vector env has them."""
        return nested({part.path: tree[key] for key, part in self.parts.items()})

    def to_gymnasium(self) -> gym_spaces.Space:
        spaces = {part.path: part.to_gymnasium() for key, part in self.parts.items() if not self.padding_of(key)}
        return nested_space(self._in_order(spaces | {it.path: it.to_gymnasium() for it in self.paddings}))

    def state(self) -> State:
        parts = [{"key": key, **part.state()} for key, part in self.parts.items()]
        return {"parts": parts, "paddings": [padding.state() for padding in self.paddings]}

    @classmethod
    def from_state(cls, state: State) -> "Space":
        parts = {part["key"]: Part.from_state(part) for part in state["parts"]}
        return cls(parts, tuple(map(Padding.from_state, state["paddings"])))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self._identity == other._identity

    def __str__(self) -> str:
        return str(self.to_gymnasium())

    @cached_property
    def _identity(self) -> list[tuple]:
        return [(key, p.kind, p.shape, p.dtype, p.low.tobytes(), p.high.tobytes()) for key, p in self.parts.items()]

    @cached_property
    def _readers(self) -> list[tuple[str, Part, tuple[int, ...], np.dtype, bool]]:
        """What `read` needs at every step."""
        return [(key, it, it.shape, np.dtype(it.dtype.str), it.kind in ONE_HOT_KINDS) for key, it in self.parts.items()]

    def _in_order(self, by_path: dict[Path, Any]) -> dict[Path, Any]:
        paths = ((self.padding_of(key) or part).path for key, part in self.parts.items())
        return {path: by_path[path] for path in paths}


@dataclass(frozen=True)
class Spaces:
    """What one agent sees and does. A mask is no part of `observation`, but travels beside it under `MASK`."""

    observation: Space
    action: Space
    masked: bool = False
    # The height and width of each key that convolutions read. A policy's observation specs decide, so an env has none.
    images: Mapping[str, tuple[int, ...]] = field(default_factory=dict, compare=False)

    @classmethod
    def of(
        cls,
        observation: gym_spaces.Space,
        action: gym_spaces.Space,
        settings: SpaceSettings | None = None,
        *,
        mask_in_info: bool = False,
    ) -> "Spaces":
        settings = settings or SpaceSettings()
        seen, actions = Space.of_observations(observation, settings), Space.of_actions(action, settings)
        offered = mask_in_info or any(part.path[:1] == (MASK,) for part in seen.parts.values())
        masked = {"auto": offered, "optional": True, "ignored": False}[settings.action_mask]
        seen = seen.without(MASK)
        if not seen.parts or not actions.parts:
            empty = "action" if seen.parts else "observation"
            raise InputError(f"The env's {empty} space is empty. Give it at least one array.")
        return cls(seen, actions, masked and any(part.choices for part in actions.parts.values()))

    @cached_property
    def own_observation(self) -> Space:
        """What the env gives the agent: all but the global state."""
        return self.observation.without(GLOBAL_STATE)

    @cached_property
    def choices(self) -> list[int]:
        """The number of options of each discrete component of the action."""
        return [count for part in self.action.parts.values() for count in part.choices]

    @cached_property
    def continuous(self) -> int:
        """The number of continuous components of the action."""
        return sum(math.prod(part.shape) for part in self.action.parts.values() if part.kind == "box")

    @property
    def has_images(self) -> bool:
        return bool(self.images)

    @property
    def has_action_bounds(self) -> bool:
        return all(is_bounded(part).all() for part in self.action.parts.values())

    def blank_observations(self, rows: int) -> Tree:
        mask = {MASK: np.ones((rows, sum(self.choices)), bool)} if self.masked else {}
        return self.observation.zeros(rows) | mask

    def flat_mask(self, mask: Any, rows: int | None = None) -> np.ndarray:
        """The legal actions as booleans: [action], or with `rows` [row, action].

        The components' masks may be joined, or nested as the action is.
        """
        pieces = [np.asarray(it).reshape((rows, -1) if rows else -1) for it in self._mask_pieces(mask)]
        flat = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, -1)
        legal = flat.astype(bool)
        if flat.dtype.kind != "b" and (odd := legal != flat).any():
            raise InputError(
                f"An action mask holds {flat[odd][0]}. Give 1 for each legal action, and 0 for the others."
            )
        return legal

    def state(self) -> State:
        return {"observation": self.observation.state(), "action": self.action.state(), "masked": self.masked}

    @classmethod
    def from_state(cls, state: State) -> "Spaces":
        return cls(Space.from_state(state["observation"]), Space.from_state(state["action"]), state["masked"])

    def _mask_pieces(self, mask: Any) -> list[Any]:
        if type(mask) is np.ndarray:
            return [mask]
        if isinstance(mask, Mapping):
            return _opened(part.pick(mask) for part in self.action.parts.values() if part.choices)
        return _opened([mask])


def given_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    return observation[MASK] if isinstance(observation, Mapping) and MASK in observation else info.get(MASK)


def _opened(masks: Iterable[Any]) -> list[Any]:
    """A tuple holds a mask for each component, or None for one that is continuous."""
    return [it for mask in masks if mask is not None for it in (_opened(mask) if isinstance(mask, tuple) else [mask])]
