"""A user's Python values as arrays and JSON, and back. No code is stored, only names for what is loaded already."""

import ast
import enum
import itertools
import json
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadyrl.core.tree import Tree, section, under
from steadyrl.nets.reachable import GENERATORS
from steadyrl.nets.snapshot import MISSING, is_dense, refill, set_stream_state, stream_state, tensor_bytes
from steadyrl.runs import codec

PYTHON_STATE = "python state"  # starts its keys among a policy's arrays
_INDEX = "index"
_SEQUENCES: dict[str, Any] = {it.__name__: it for it in (list, tuple, set, frozenset, bytearray, deque)}
_SEQUENCES["Size"] = torch.Size
_MAPPINGS: dict[str, Any] = {it.__name__: it for it in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, Any] = {it.__name__: it for it in (int, float, list, dict, set)}
_BIT_GENERATORS = {it.__name__: it for it in (np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64)}
_OF_FUNCTIONS = (torch._C._VariableFunctions, nn.functional)
_TORCH_CLASSES = (nn.Module, torch.distributions.Distribution)


class Unsaveable(Exception):
    """Its message names the type."""


class StateCodec:
    """`objects` are those that every process has, by path. One of `original` is loaded in place, as others hold it."""

    def __init__(self, objects: Mapping[str, Any], original: Container[int], device: str) -> None:
        self._objects, self._original, self._device = objects, original, device
        self._paths = {id(it): path for path, it in objects.items()}

    def encode(self, value: Any) -> Any:
        if type(value) in (type(None), bool, int, float, str, bytes):
            return value
        if isinstance(value, np.number | np.bool_):
            return value
        if id(value) in self._paths:
            return {"kind": "known", "path": self._paths[id(value)]}
        try:
            return self._encoded(value) | {"in_place": id(value) in self._original}
        except RecursionError:
            raise Unsaveable("an object that holds itself") from None

    def decode(self, node: Any, now: Any = MISSING) -> Any:
        """`now` is what the place holds."""
        if not isinstance(node, dict):
            return node
        now = now if node.get("in_place") else MISSING
        match node["kind"]:
            case "missing":
                return MISSING
            case "known":
                return self._known(node["path"])
            case "torch":
                return torch.device(self._device) if node["name"] is None else _dtype(node["name"])
            case "count":
                return itertools.count(*node["arguments"])
            case "enum":
                return self._known(node["class"])[node["name"]]
            case "generator":
                generator = now if isinstance(now, GENERATORS) else _new_generator(node)
                set_stream_state(generator, node["state"])
                return generator
            case "array" if isinstance(now, np.ndarray) and _is_alike(now, node["array"]):
                now[...] = node["array"]
                return now
            case "array":
                return node["array"].copy()
            case "tensor":
                return self._tensor(node, now)
            case "function":
                return _torch_function(node["name"], _OF_FUNCTIONS[node["home"]])
            case "object":
                made = object.__new__(self._known(node["class"]) if node["class"] else _torch_class(*node["of_torch"]))
                vars(made).update(self.decode(node["attributes"]))
                return made
            case kind if kind in _MAPPINGS:
                return self._mapping(node, now)
        return self._sequence(node, now)

    def _encoded(self, value: Any) -> dict[str, Any]:
        kind, own_class = type(value), self._paths.get(id(type(value)))
        if value is MISSING:
            return {"kind": "missing"}
        if is_dense(value):
            about = {"dtype": str(value.dtype), "shape": list(value.shape), "on_device": not value.is_cpu}
            trains = value.requires_grad if isinstance(value, nn.Parameter) else None
            return {"kind": "tensor", "bytes": tensor_bytes(value), "trains": trains, **about}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {"kind": "array", "array": np.array(value)}
        if isinstance(value, GENERATORS):
            base = next(it for it in GENERATORS if isinstance(value, it))
            return {"kind": "generator", "class": GENERATORS.index(base), "state": stream_state(value)}
        if kind is itertools.count:
            return {"kind": "count", "arguments": ast.literal_eval(repr(value).removeprefix("count")[:-1] + ",)")}
        if kind in (torch.dtype, torch.device):
            return {"kind": "torch", "name": str(value) if kind is torch.dtype else None}
        if kind in _MAPPINGS.values():
            items = [[self.encode(key), self.encode(inner)] for key, inner in value.items()]
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return {"kind": kind.__name__, "items": items, "factory": factory}
        if kind in _SEQUENCES.values() or (own_class and hasattr(kind, "_make")):
            limit = getattr(value, "maxlen", None)
            return {"kind": kind.__name__, "items": list(map(self.encode, value)), "limit": limit, "class": own_class}
        if own_class and isinstance(value, enum.Enum):
            return {"kind": "enum", "class": own_class, "name": value.name}
        is_torchs = isinstance(value, _TORCH_CLASSES) and kind.__module__.startswith("torch.")
        if is_torchs or (own_class and kind.__new__ is object.__new__ and hasattr(value, "__dict__")):
            of_torch = [kind.__module__, kind.__qualname__] if is_torchs else None
            return {"kind": "object", "class": own_class, "of_torch": of_torch, "attributes": self.encode(vars(value))}
        for index, home in enumerate(_OF_FUNCTIONS):
            if getattr(home, name := str(getattr(value, "__name__", "")), MISSING) is value:
                return {"kind": "function", "home": index, "name": name}
        raise Unsaveable(f"a {kind.__name__}")

    def _known(self, path: str) -> Any:
        if path not in self._objects:
            raise Unsaveable(f"{path}, which the model no longer has")
        return self._objects[path]

    def _tensor(self, node: dict[str, Any], now: Any) -> Tensor:
        tensor = torch.empty(node["shape"], dtype=_dtype(node["dtype"]))
        tensor.view(-1).view(torch.uint8).numpy()[...] = node["bytes"]
        if is_dense(now) and _is_alike(now, tensor):
            now.detach().copy_(tensor)
            return now
        tensor = tensor.to(self._device) if node["on_device"] else tensor
        return tensor if node["trains"] is None else nn.Parameter(tensor, node["trains"])

    def _mapping(self, node: dict[str, Any], now: Any) -> Any:
        kind = _MAPPINGS[node["kind"]]
        if type(now) is not kind:
            now = defaultdict(_FACTORIES.get(node["factory"])) if kind is defaultdict else kind()
        pairs = [(self.decode(key), inner) for key, inner in node["items"]]
        refill(now, {key: self.decode(inner, now.get(key, MISSING)) for key, inner in pairs})
        return now

    def _sequence(self, node: dict[str, Any], now: Any) -> Any:
        """A list's items may have changed places, so only a tuple's are loaded in place."""
        kind = _SEQUENCES.get(node["kind"]) or self._known(node["class"])._make
        before = itertools.chain(now if isinstance(now, tuple) else (), itertools.repeat(MISSING))
        items = list(map(self.decode, node["items"], before))
        if type(now) is kind and isinstance(now, list | deque | set | bytearray):
            refill(now, items)
            return now
        return deque(items, node["limit"]) if kind is deque else kind(items)


def packed(state: Any) -> Tree:
    """As arrays alone, to go wherever weights go."""
    index, arrays = codec.encode(state, None)
    return under(PYTHON_STATE, arrays | {_INDEX: np.frombuffer(json.dumps(index).encode(), np.uint8)})


def unpacked(arrays: Tree) -> Any:
    """None if they hold no Python state."""
    if f"{PYTHON_STATE}/{_INDEX}" not in arrays:
        return None
    own = section(PYTHON_STATE, arrays)
    return codec.decode(json.loads(own[_INDEX].tobytes()), own, None)


def without_python_state(arrays: Tree) -> Tree:
    return {name: array for name, array in arrays.items() if not name.startswith(f"{PYTHON_STATE}/")}


def _is_alike(one: Any, other: Any) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise Unsaveable(f"of the unknown type {name}")
    return dtype


def _torch_class(module: str, name: str) -> type:
    kind = getattr(sys.modules.get(module), name, None) if module.startswith("torch.") else None
    if not (isinstance(kind, type) and issubclass(kind, _TORCH_CLASSES)):
        raise Unsaveable(f"a {name}, which this torch does not have")
    return kind


def _torch_function(name: str, home: Any) -> Any:
    if name.startswith("_") or not callable(function := getattr(home, name, None)):
        raise Unsaveable(f"the function {name}, which this torch does not have")
    return function


def _new_generator(node: dict[str, Any]) -> Any:
    kind: Any = GENERATORS[node["class"]]
    if kind in (random.Random, torch.Generator):
        return kind()
    return kind(_BIT_GENERATORS.get(node["state"]["bit_generator"], np.random.PCG64DXSM)(0))
