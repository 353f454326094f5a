"""`Sequence`, `Graph` and `Text` observations as arrays of fixed shapes, padded with zeros and masked."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces as gym_spaces

from steadyrl.core.errors import InputError
from steadyrl.core.parts import Part, ValueChanged, key_of, leaves, nested, nested_space
from steadyrl.core.tree import Path, State, Tree

VARIABLE_SPACES = (gym_spaces.Sequence, gym_spaces.Graph, gym_spaces.Text)

_MASK_OF = {"items": "mask", "tokens": "mask", "nodes": "node_mask", "edges": "edge_mask", "edge_links": "edge_mask"}
_SETTING_OF = {"items": "spaces.max_length", "nodes": "spaces.max_length", "tokens": "the Text's max_length"}


@dataclass(frozen=True, eq=False)
class Padding:
    """One such space. It consists of lists: a sequence's `items`, a text's `tokens`, or those of a graph."""

    kind: Literal["sequence", "stacked_sequence", "graph", "text"]
    path: Path
    elements: dict[str, list[Part]]  # by list: the arrays of one of its elements
    lengths: dict[str, int]  # by list
    characters: str = ""  # a token is a character's place here, counted from 1

    @classmethod
    def of(cls, space: gym_spaces.Space, path: Path, max_length: int, max_edges: int) -> "Padding":
        if isinstance(space, gym_spaces.Text):
            token = _parts(gym_spaces.Box(0, len(space.characters), (), np.int64))
            return cls("text", path, {"tokens": token}, {"tokens": space.max_length}, space.characters)
        if isinstance(space, gym_spaces.Sequence):
            kind: Any = "stacked_sequence" if space.stack else "sequence"
            return cls(kind, path, {"items": _parts(space.feature_space)}, {"items": max_length})
        assert isinstance(space, gym_spaces.Graph)
        elements = {"nodes": _parts(space.node_space)}
        if space.edge_space is not None:
            elements["edges"] = _parts(space.edge_space)
        elements["edge_links"] = _parts(gym_spaces.Box(0, max_length - 1, (2,), np.int64))
        return cls("graph", path, elements, {name: max_length if name == "nodes" else max_edges for name in elements})

    @cached_property
    def parts(self) -> dict[str, Part]:
        """The padded arrays, by key."""
        found = []
        for name, elements in self.elements.items():
            for part in elements:
                bounds = np.minimum(part.low, part.dtype.type(0)), np.maximum(part.high, part.dtype.type(0))
                low, high = (np.repeat(np.asarray(bound)[None], self.lengths[name], 0) for bound in bounds)
                found.append(Part("box", (*self.path, name, *part.path), low, high))
            nothing = np.zeros(self.lengths[name], bool)
            found.append(Part("box", (*self.path, _MASK_OF[name]), nothing, ~nothing))
        return {key_of(part.path): part for part in found}

    @property
    def masks(self) -> set[str]:
        """The keys of the parts that say which elements are real."""
        return {key_of((*self.path, _MASK_OF[name])) for name in self.elements}

    def pad(self, value: Any) -> Tree:
        padded = {key: np.zeros(part.shape, part.dtype) for key, part in self.parts.items()}
        for name, values in self._lists(value).items():
            for part in self.elements[name] if values is not None else ():
                rows = [part.pick(it) for it in values] if self.kind == "sequence" else part.pick(values)
                if len(rows) > self.lengths[name]:
                    raise InputError(
                        f"An observation has {len(rows)} {name}, but there is room for {self.lengths[name]}. "
                        f"Raise {_SETTING_OF.get(name, 'spaces.max_edges')} in a new run."
                    )
                if len(rows):
                    self._at(padded, name, *part.path)[: len(rows)] = part.cast(rows).reshape(len(rows), *part.shape)
                    self._at(padded, _MASK_OF[name])[: len(rows)] = True
        return padded

    def unpad(self, padded: Tree) -> Any:
        """The value as the env gave it."""
        lists = {
            name: {part.path: self._at(padded, name, *part.path)[self._at(padded, _MASK_OF[name])] for part in elements}
            for name, elements in self.elements.items()
        }
        if self.kind == "text":
            return "".join(self.characters[token - 1] for token in lists["tokens"][()])
        if self.kind == "graph":
            edges = nested(lists["edges"]) if "edges" in lists else None
            return gym_spaces.GraphInstance(nested(lists["nodes"]), edges, lists["edge_links"][()])
        if self.kind == "stacked_sequence":
            return nested(lists["items"])
        return tuple(nested(dict(zip(lists["items"], item))) for item in zip(*lists["items"].values()))

    def to_gymnasium(self) -> gym_spaces.Space:
        if self.kind == "text":
            return gym_spaces.Text(self.lengths["tokens"], min_length=0, charset=self.characters)
        inner = {name: nested_space({it.path: it.to_gymnasium() for it in own}) for name, own in self.elements.items()}
        if self.kind == "graph":
            return gym_spaces.Graph(inner["nodes"], inner.get("edges"))
        return gym_spaces.Sequence(inner["items"], stack=self.kind == "stacked_sequence")

    def state(self) -> State:
        elements = {name: [part.state() for part in own] for name, own in self.elements.items()}
        own = {"kind": self.kind, "path": list(self.path), "lengths": self.lengths, "characters": self.characters}
        return own | {"elements": elements}

    @classmethod
    def from_state(cls, state: State) -> "Padding":
        elements = {name: [Part.from_state(it) for it in own] for name, own in state["elements"].items()}
        return cls(state["kind"], tuple(state["path"]), elements, state["lengths"], state["characters"])

    def _lists(self, value: Any) -> dict[str, Any]:
        if self.kind == "graph":
            return {name: getattr(value, name) for name in self.elements}
        if self.kind != "text":
            return {"items": value}
        tokens = [self.characters.find(character) + 1 for character in value]
        if 0 in tokens:
            raise ValueChanged(f"it holds {value[tokens.index(0)]!r}, which is not in the Text's charset")
        return {"tokens": tokens}

    def _at(self, padded: Tree, *path: str | int) -> np.ndarray:
        return padded[key_of((*self.path, *path))]


def _parts(space: gym_spaces.Space) -> list[Part]:
    return [Part.of(leaf, path) for path, leaf in leaves(space, sort=True).items()]
