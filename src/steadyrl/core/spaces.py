"""Observation and action spaces as plain data: a few typed arrays, and how the env nests them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces as gym_spaces

from steadyrl.core.errors import InputError
from steadyrl.core.tree import State, Tree

MASK = "action_mask"
GLOBAL_STATE = "__global_state__"  # the part of an observation that only a centralised critic sees
_SMALLEST_IMAGE_SIDE = 8


@dataclass(frozen=True, eq=False)
class Part:
    """One array of a space. `low` and `high` have its shape and dtype, and are both inside it."""

    kind: Literal["box", "discrete", "multi_discrete", "multi_binary"]
    path: tuple[str | int, ...]
    low: np.ndarray
    high: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def dtype(self) -> np.dtype:
        return self.low.dtype

    @property
    def choices(self) -> list[int]:
        """How many values each component can take; nothing for a box."""
        return [] if self.kind == "box" else (self.high.astype(np.int64) - self.low + 1).ravel().tolist()

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] < self.shape[2]

    @property
    def image_sides(self) -> tuple[int, ...] | None:
        """Height and width, if this is an image: a box of three dimensions, or of two if it holds bytes."""
        if self.kind != "box" or not (len(self.shape) == 3 or (len(self.shape) == 2 and self.dtype == np.uint8)):
            return None
        sides = self.shape[1:] if self.channels_first else self.shape[:2]
        return sides if min(sides) >= _SMALLEST_IMAGE_SIDE else None

    def pick(self, value: Any) -> Any:
        for step in self.path:
            value = value[step]
        return value

    def read(self, value: Any) -> np.ndarray:
        """As an array of this part's shape and dtype. Axes of length 1 may be missing or spare; nothing else may."""
        array = np.asarray(value, self.dtype)
        if array.squeeze().shape != self.low.squeeze().shape:
            raise ValueError(f"its shape is {array.shape}, not {self.shape}")
        return array.reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Space:
    """Parts by key. Keys are sorted, so that the order in which an env lists them cannot matter."""

    parts: dict[str, Part]

    @classmethod
    def of(cls, space: gym_spaces.Space, name: str) -> "Space":
        """`name` is the key of a space that is a single array."""
        return cls({"/".join(map(str, part.path)) or name: part for part in _parts(space, ())})

    def zeros(self, rows: int) -> Tree:
        """Rows of valid values, as near to zero as the space allows."""
        zero = {key: np.clip(np.zeros_like(part.low), part.low, part.high) for key, part in self.parts.items()}
        return {key: np.repeat(np.asarray(value)[None], rows, 0) for key, value in zero.items()}

    def unflatten(self, tree: Tree, row: int) -> Any:
        """One row, nested as the env expects it. The env gets copies, so it may keep or change them."""
        values = {}
        for key, part in self.parts.items():
            value = tree[key].item(row) if part.kind == "discrete" else tree[key][row, ...].copy()
            if not part.path:
                return value
            values[part.path] = value
        return _nested(values, dict, tuple)

    def nested(self, tree: Tree) -> Any:
        """All rows, nested as a vector env has them."""
        return _nested({part.path: tree[key] for key, part in self.parts.items()}, dict, tuple)

    def nest(self, tree: Mapping[str, Any]) -> Any:
        """Whole batches, nested as the env expects them."""
        return _nested({part.path: tree[key] for key, part in self.parts.items()}, dict, tuple)

    def to_gymnasium(self) -> gym_spaces.Space:
        spaces = {part.path: _to_gymnasium(part) for part in self.parts.values()}
        return _nested(spaces, gym_spaces.Dict, gym_spaces.Tuple)

    def state(self) -> State:
        parts = self.parts.items()
        return {"parts": [{"key": key, **vars(part), "path": list(part.path)} for key, part in parts]}

    @classmethod
    def from_state(cls, state: State) -> "Space":
        return cls({p["key"]: Part(p["kind"], tuple(p["path"]), p["low"], p["high"]) for p in state["parts"]})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self._identity == other._identity

    def __str__(self) -> str:
        return str(self.to_gymnasium())

    @cached_property
    def _identity(self) -> list[tuple]:
        return [(key, p.kind, p.shape, p.dtype, p.low.tobytes(), p.high.tobytes()) for key, p in self.parts.items()]


@dataclass(frozen=True)
class Spaces:
    """What one agent sees and does. A mask is no part of `observation`, but travels beside it under `MASK`."""

    observation: Space
    action: Space
    masked: bool = False

    @classmethod
    def of(cls, observation: gym_spaces.Space, action: gym_spaces.Space, *, mask_in_info: bool = False) -> "Spaces":
        parts = dict(Space.of(observation, "obs").parts)
        masked = parts.pop(MASK, None) is not None or mask_in_info
        actions = Space.of(action, "action")
        if not parts or not actions.parts:
            raise InputError(
                f"The env's {'action' if parts else 'observation'} space is empty. Give it at least one array."
            )
        return cls(Space(parts), actions, masked and any(part.choices for part in actions.parts.values()))

    @cached_property
    def own_observation(self) -> Space:
        """What the env gives the agent: all but the global state."""
        return Space({key: part for key, part in self.observation.parts.items() if key != GLOBAL_STATE})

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
        return any(part.image_sides for part in self.observation.parts.values())

    def blank_observations(self, rows: int) -> Tree:
        mask = {MASK: np.ones((rows, sum(self.choices)), bool)} if self.masked else {}
        return self.observation.zeros(rows) | mask

    def state(self) -> State:
        return {"observation": self.observation.state(), "action": self.action.state(), "masked": self.masked}

    @classmethod
    def from_state(cls, state: State) -> "Spaces":
        return cls(Space.from_state(state["observation"]), Space.from_state(state["action"]), state["masked"])


def find_mask(observation: Any, info: Mapping[str, Any]) -> np.ndarray | None:
    """The legal actions, flat. Several discrete components may each bring a mask of their own."""
    mask = observation[MASK] if isinstance(observation, Mapping) and MASK in observation else info.get(MASK)
    if mask is None:
        return None
    return np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)


def _parts(space: gym_spaces.Space, path: tuple[str | int, ...]) -> list[Part]:
    if isinstance(space, gym_spaces.Dict):
        return [part for key in sorted(space.spaces) for part in _parts(space[key], (*path, key))]
    if isinstance(space, gym_spaces.Tuple):
        return [part for index, inner in enumerate(space.spaces) for part in _parts(inner, (*path, index))]
    if isinstance(space, gym_spaces.Box):
        return [Part("box", path, space.low.copy(), space.high.copy())]
    if isinstance(space, gym_spaces.Discrete):
        return [Part("discrete", path, np.array(space.start, np.int64), np.array(space.start + space.n - 1, np.int64))]
    if isinstance(space, gym_spaces.MultiDiscrete):
        return [Part("multi_discrete", path, space.start.copy(), (space.start + space.nvec - 1).astype(space.dtype))]
    if isinstance(space, gym_spaces.MultiBinary):
        return [Part("multi_binary", path, np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))]
    where = f" at {'/'.join(map(str, path))}" if path else ""
    raise InputError(
        f"The env has a {type(space).__name__} space{where}. Use Gymnasium's Box, Discrete, MultiDiscrete or "
        "MultiBinary, nested in Dict or Tuple as you like; a wrapper can convert the space or leave it out."
    )


def _to_gymnasium(part: Part) -> gym_spaces.Space:
    if part.kind == "box":
        return gym_spaces.Box(part.low, part.high, part.shape, part.dtype.type)
    if part.kind == "discrete":
        return gym_spaces.Discrete(part.choices[0], start=int(part.low))
    if part.kind == "multi_discrete":
        return gym_spaces.MultiDiscrete(part.high - part.low + 1, part.dtype.type, start=part.low)
    return gym_spaces.MultiBinary(part.shape)


def _nested(by_path: dict[tuple, Any], mapping: Any, sequence: Any) -> Any:
    if () in by_path:
        return by_path[()]
    branches: dict[str | int, dict[tuple, Any]] = {}
    for (head, *rest), value in by_path.items():
        branches.setdefault(head, {})[tuple(rest)] = value
    inner = {head: _nested(branch, mapping, sequence) for head, branch in branches.items()}
    return sequence(inner.values()) if isinstance(next(iter(inner)), int) else mapping(inner)
