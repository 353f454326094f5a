"""One array of an observation or action space, and how an env nests several."""

import copy
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from gymnasium import spaces as gym_spaces

from steadyrl.core.errors import InputError
from steadyrl.core.tree import Path, State, pick

_TEXT_SAMPLES = 256


@dataclass(frozen=True, eq=False)
class Part:
    """`low` and `high` have its shape and dtype, and are both inside it."""

    kind: Literal["box", "discrete", "multi_discrete", "multi_binary"]
    path: Path
    low: np.ndarray
    high: np.ndarray
    # An image, [height, width, channel], that may also come with its channels first.
    channels_either_end: bool = field(default=False, kw_only=True)

    @classmethod
    def of(cls, space: gym_spaces.Space, path: Path) -> "Part":
        if isinstance(space, gym_spaces.Box):
            return cls("box", path, space.low.copy(), space.high.copy())
        if isinstance(space, gym_spaces.Discrete):
            return cls("discrete", path, np.array(space.start, np.int64), np.array(space.start + space.n - 1, np.int64))
        if isinstance(space, gym_spaces.MultiDiscrete):
            return cls("multi_discrete", path, space.start.copy(), (space.start + space.nvec - 1).astype(space.dtype))
        if isinstance(space, gym_spaces.MultiBinary):
            return cls("multi_binary", path, np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))
        where = f" at {key_of(path)}" if path else ""
        raise InputError(
            f"The env has a {type(space).__name__} space{where}. Use Gymnasium's Box, Discrete, MultiDiscrete or "
            "MultiBinary, or in observations a Sequence, Graph or Text of those, nested in Dict or Tuple as you like. "
            "Under `wrappers`, gymnasium.wrappers:FilterObservation leaves a key out."
        )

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

    def pick(self, value: Any) -> Any:
        return pick(value, self.path)

    def cast(self, value: Any) -> np.ndarray:
        """In this part's dtype. Floats may be rounded, but no whole number may become another."""
        array = np.asarray(value)
        if self.channels_either_end and self.shape != array.shape[-3:] == (self.shape[2], *self.shape[:2]):
            array = np.moveaxis(array, -3, -1)
        if array.dtype == self.dtype:
            return array
        if array.dtype.kind not in "biuf":
            raise ValueError(f"it holds {array.dtype.name} values, not numbers")
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(self.dtype)
        if self.dtype.kind != "f" and (changed := converted != array).any():
            raise ValueChanged(f"it holds {array[changed].flat[0]}, which the space's dtype, {self.dtype}, cannot")
        return converted

    def read(self, value: Any) -> np.ndarray:
        """As an array of this part's shape and dtype. Axes of length 1 may be missing or spare; nothing else may."""
        array = self.cast(value)
        if array.shape != self.shape and array.squeeze().shape != self.low.squeeze().shape:
            raise ValueError(f"its shape is {array.shape}, not {self.shape}")
        return array.reshape(self.shape)

    def check_choice(self, values: np.ndarray) -> None:
        """A value outside a discrete space has no one-hot code."""
        if (outside := (values < self.low) | (values > self.high)).any():
            raise ValueChanged(f"it holds {values[outside].flat[0]}, which is outside that space")

    def to_gymnasium(self) -> gym_spaces.Space:
        if self.kind == "box":
            return gym_spaces.Box(self.low, self.high, self.shape, self.dtype.type)
        if self.kind == "discrete":
            return gym_spaces.Discrete(self.choices[0], start=int(self.low))
        if self.kind == "multi_discrete":
            return gym_spaces.MultiDiscrete(self.high - self.low + 1, self.dtype.type, start=self.low)
        return gym_spaces.MultiBinary(self.shape)

    def state(self) -> State:
        state = {"kind": self.kind, "path": list(self.path), "low": self.low, "high": self.high}
        return state | ({"channels_either_end": True} if self.channels_either_end else {})

    @classmethod
    def from_state(cls, state: State) -> "Part":
        either = state.get("channels_either_end", False)
        return cls(state["kind"], tuple(state["path"]), state["low"], state["high"], channels_either_end=either)


class ValueChanged(ValueError):
    """The network would see another value than the env gave. Trying again cannot help."""


def key_of(path: Path) -> str:
    return "/".join(map(str, path))


def leaves(space: gym_spaces.Space, *, sort: bool, path: Path = ()) -> dict[Path, gym_spaces.Space]:
    """The spaces inside any `Dict` and `Tuple`."""
    if isinstance(space, gym_spaces.Dict):
        inner = [(key, space[key]) for key in (sorted(space.spaces) if sort else space.spaces)]
    elif isinstance(space, gym_spaces.Tuple):
        inner = list(enumerate(space.spaces))  # type: ignore[arg-type]
    else:
        return {path: space}
    return {at: leaf for step, it in inner for at, leaf in leaves(it, sort=sort, path=(*path, step)).items()}


def nested(by_path: dict[Path, Any], mapping: Any = dict, sequence: Any = tuple) -> Any:
    """The inverse of `leaves`. `mapping` is given pairs, since Gymnasium's `Dict` would sort a dict."""
    if () in by_path:
        return by_path[()]
    branches: dict[str | int, dict[Path, Any]] = {}
    for (head, *rest), value in by_path.items():
        branches.setdefault(head, {})[tuple(rest)] = value
    inner = {head: nested(branch, mapping, sequence) for head, branch in branches.items()}
    return sequence(inner.values()) if list(inner) == list(range(len(inner))) else mapping(list(inner.items()))


def nested_space(by_path: dict[Path, gym_spaces.Space]) -> gym_spaces.Space:
    return nested(by_path, gym_spaces.Dict, gym_spaces.Tuple)


def is_constant_text(space: gym_spaces.Space) -> bool:
    """Whether a package's own space holds one string and no other, as most of MiniGrid's missions do."""
    if space.dtype is None or space.dtype.kind != "U":
        return False
    (own := copy.deepcopy(space)).seed(0)
    try:
        text, *others = {own.sample() for _ in range(_TEXT_SAMPLES)}
        return not others and not own.contains(f"{text}?")  # BabyAI's draws one string, but takes any
    except (NotImplementedError, TypeError):
        return False


def is_bounded(part: Part) -> np.ndarray:
    """By component. Many envs write "no bound" as the largest float32."""
    return (np.abs(part.low.astype(np.float64)) < 1e30) & (np.abs(part.high.astype(np.float64)) < 1e30)
