"""A tree is a flat dict of arrays, keyed by paths such as "obs/position"."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

Tree: TypeAlias = dict[str, np.ndarray]
State: TypeAlias = dict[str, Any]  # arrays, bytes and JSON, nested: what a checkpoint can hold

Leaf = TypeVar("Leaf")
Path: TypeAlias = tuple[str | int, ...]  # the keys and indices that lead to a value


@dataclass(frozen=True)
class Segment:
    """Large data in a state, such as a chunk of the replay buffer. Written once, and shared by every checkpoint.

    The owner promises that, since the run started or last resumed, one name in its list has meant one content.
    In a state that was loaded, `read` returns the arrays or raises `Damaged`.
    """

    name: str
    read: Callable[[], dict[str, np.ndarray]]


def under(prefix: str, tree: Mapping[str, Leaf]) -> dict[str, Leaf]:
    return {f"{prefix}/{path}": leaf for path, leaf in tree.items()}


def section(prefix: str, tree: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """The inverse of `under`."""
    start = f"{prefix}/"
    return {path[len(start) :]: leaf for path, leaf in tree.items() if path.startswith(start)}


def nest(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Splits off the first part of each path: {"obs/a": x, "reward": y} becomes {"obs": {"a": x}, "reward": y}."""
    nested: dict[str, Any] = {}
    for path, leaf in tree.items():
        head, slash, rest = path.partition("/")
        if slash:
            nested.setdefault(head, {})[rest] = leaf
        else:
            nested[head] = leaf
    return nested


def unnest(**sections: Mapping[str, Leaf]) -> dict[str, Leaf]:
    return {f"{head}/{path}": leaf for head, tree in sections.items() for path, leaf in tree.items()}


def take(tree: Tree, rows: np.ndarray) -> Tree:
    return {path: leaf.take(rows, 0) for path, leaf in tree.items()}


def concatenate(trees: Sequence[Tree]) -> Tree:
    if len(trees) == 1:
        return trees[0]
    return {path: np.concatenate([tree[path] for tree in trees]) for path in trees[0]}


def raw_bytes(array: np.ndarray) -> memoryview:
    """Its own memory. Python copies a few bytes several times as fast as NumPy copies a small array."""
    return np.frombuffer(array, np.uint8).data


def dotted(
    nested: Mapping[Any, Any], prefix: str = "", whole: Callable[[str, Mapping[Any, Any]], bool] | None = None
) -> dict[str, Any]:
    """The leaves of a config or of a report's row, by dotted path. `whole(path, section)` makes a section a leaf."""
    leaves: dict[str, Any] = {}
    for key, value in nested.items():
        path = f"{prefix}{key}"
        is_section = isinstance(value, Mapping) and not (whole and whole(path, value))
        leaves |= dotted(value, f"{path}.", whole) if is_section else {path: value}
    return leaves


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts laid over one another, key by key."""
    both = (key for key in base.keys() & over.keys() if isinstance(base[key], dict) and isinstance(over[key], dict))
    return {**base, **over, **{key: merged(base[key], over[key]) for key in both}}


def numbered(names: Iterable[str]) -> list[str]:
    """A name that recurs gets a number, so that each can be a key."""
    names = list(names)
    return [f"{name} {count + 1}" if (count := names[:at].count(name)) else name for at, name in enumerate(names)]


def comparable(state: Any) -> Any:
    """A hashable form of a `State`, equal for states of the same bits."""
    if isinstance(state, np.ndarray | np.generic):
        return state.shape, state.tobytes()
    if isinstance(state, dict | list | tuple):
        return tuple(map(comparable, state.items() if isinstance(state, dict) else state))
    return repr(state)


def pick(value: Any, path: Path) -> Any:
    for step in path:
        value = value[step]
    return value
