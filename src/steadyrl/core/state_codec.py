"""A user's Python values as a checkpoint's arrays and JSON, and back: those of an env, and those of a model.

No code is stored, only names for what is loaded already. torch's values count only once it has been imported.
"""

import ast
import enum
import importlib
import itertools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from steadyrl.core.generators import generator_state, with_state
from steadyrl.core.values import from_stored, has_mark, to_stored

MISSING: Any = type("Missing", (), {})()
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS: Any = (list, tuple, set, frozenset, deque, dict, OrderedDict, Counter, defaultdict)
TYPES: dict[str, Any] = {it.__name__: it for it in (*CONTAINERS, bytearray, int, float)}


class Unsaveable(Exception):
    """The value is, or holds, an object that a checkpoint cannot. A message names its type."""


class StateCodec:
    """`objects` are those that every process has, by path. One of `original` is loaded in place, as others hold it."""

    def __init__(self, objects: Mapping[str, Any] = {}, original: Container[int] = (), device: Any = "cpu") -> None:
        self._objects, self._original, self._device = objects, original, device
        self._paths = {id(it): path for path, it in objects.items()}

    def encode(self, value: Any) -> Any:
        if type(value) in SCALARS or (isinstance(value, np.generic) and is_numeric(value)):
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
            case "type":
                return TYPES[node["name"]]
            case "stored":
                return from_stored(node["value"])
            case "count":
                return itertools.count(*node["arguments"])
            case "enum":
                return self._known(node["class"])[node["name"]]
            case "generator":
                return with_state(now if generator_state(now) else None, node["state"])
            case "array" if isinstance(now, np.ndarray) and _is_alike(now, node["array"]) and now.flags.writeable:
                now[...] = node["array"]
                return now
            case "array":
                return node["array"].copy()
            case "mapping":
                return self._mapping(node, now)
            case "sequence":
                return self._sequence(node, now)
            case "object":
                made = object.__new__(self._known(node["class"]) if node["class"] else _torch_class(*node["of_torch"]))
                vars(made).update(self.decode(node["attributes"]))
                return made
        return self._decode_torch(importlib.import_module("torch"), node, now)

    def _encoded(self, value: Any) -> dict[str, Any]:
        kind, own_class = type(value), self._paths.get(id(type(value)))
        if value is MISSING:
            return {"kind": "missing"}
        if kind is type and value in TYPES.values():
            return {"kind": "type", "name": value.__name__}
        if isinstance(value, np.ndarray) and is_numeric(value):
            return {"kind": "array", "array": np.array(value)}
        if kind in CONTAINERS and isinstance(value, dict):
            items = [[self.encode(key), self.encode(inner)] for key, inner in value.items()]
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return {"kind": "mapping", "type": kind.__name__, "items": items, "factory": factory}
        if kind in (*CONTAINERS, bytearray) or (own_class and hasattr(kind, "_make")):
            ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            about = {"type": kind.__name__, "class": own_class, "limit": getattr(value, "maxlen", None)}
            return {"kind": "sequence", "items": list(map(self.encode, ordered)), **about}
        if state := generator_state(value):
            return {"kind": "generator", "state": state}
        if kind is itertools.count:
            return {"kind": "count", "arguments": ast.literal_eval(repr(value).removeprefix("count")[:-1] + ",)")}
        if own_class and isinstance(value, enum.Enum):
            return {"kind": "enum", "class": own_class, "name": value.name}
        if (torch := sys.modules.get("torch")) and (node := _encode_torch(torch, value)):
            return node
        of_torch = [kind.__module__, kind.__qualname__] if _is_torch_class(kind) else None
        if of_torch or (own_class and kind.__new__ is object.__new__ and hasattr(value, "__dict__")):
            return {"kind": "object", "class": own_class, "of_torch": of_torch, "attributes": self.encode(vars(value))}
        if has_mark(stored := to_stored(value, mid_run=True)):
            raise Unsaveable(f"a {kind.__name__}")
        return {"kind": "stored", "value": stored}

    def _known(self, path: str) -> Any:
        if path not in self._objects:
            raise Unsaveable(f"{path}, which the model no longer has")
        return self._objects[path]

    def _mapping(self, node: dict[str, Any], now: Any) -> Any:
        kind = TYPES[node["type"]]
        if type(now) is not kind:
            now = defaultdict(TYPES.get(node["factory"])) if kind is defaultdict else kind()
        pairs = [(self.decode(key), inner) for key, inner in node["items"]]
        refill(now, {key: self.decode(inner, now.get(key, MISSING)) for key, inner in pairs})
        return now

    def _sequence(self, node: dict[str, Any], now: Any) -> Any:
        """A list's items may have changed places, so only a tuple's are loaded in place."""
        kind = TYPES.get(node["type"]) or self._known(node["class"])._make
        before = itertools.chain(now if isinstance(now, tuple) else (), itertools.repeat(MISSING))
        items = list(map(self.decode, node["items"], before))
        if type(now) is kind and isinstance(now, list | deque | set | bytearray):
            refill(now, items)
            return now
        return deque(items, node["limit"]) if kind is deque else kind(items)

    def _decode_torch(self, torch: Any, node: dict[str, Any], now: Any) -> Any:
        match node["kind"]:
            case "device":
                return torch.device(self._device)
            case "size":
                return torch.Size(node["items"])
            case "function":
                name, home = node["name"], _function_homes(torch)[node["home"]]
                if name.startswith("_") or not callable(function := getattr(home, name, None)):
                    raise Unsaveable(f"the function {name}, which this torch does not have")
                return function
        if not isinstance(dtype := vars(torch).get(node["dtype"].removeprefix("torch.")), torch.dtype):
            raise Unsaveable(f"of the unknown type {node['dtype']}")
        if node["kind"] == "dtype":
            return dtype
        tensor = torch.empty(node["shape"], dtype=dtype)
        tensor.view(-1).view(torch.uint8).numpy()[...] = node["bytes"]
        if is_dense(now) and _is_alike(now, tensor):
            now.detach().copy_(tensor)
            return now
        tensor = tensor.to(self._device) if node["on_device"] else tensor
        return tensor if node["trains"] is None else torch.nn.Parameter(tensor, node["trains"])


def is_numeric(value: np.ndarray | np.generic) -> bool:
    return value.dtype.kind in "biufc"


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_dense(value: Any) -> bool:
    if not is_tensor(value) or (torch := sys.modules["torch"]).nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)


def tensor_bytes(tensor: Any) -> np.ndarray:
    """For any dtype, though NumPy has no bfloat16."""
    torch = sys.modules["torch"]
    flat = tensor.detach().resolve_conj().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():  # a Counter's `update` would add
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _is_alike(one: Any, other: Any) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


def _encode_torch(torch: Any, value: Any) -> dict[str, Any] | None:
    if is_dense(value):
        about = {"dtype": str(value.dtype), "shape": list(value.shape), "on_device": not value.is_cpu}
        trains = value.requires_grad if isinstance(value, torch.nn.Parameter) else None
        return {"kind": "tensor", "bytes": tensor_bytes(value), "trains": trains, **about}
    match value:
        case torch.dtype():
            return {"kind": "dtype", "dtype": str(value)}
        case torch.device():
            return {"kind": "device"}
        case torch.Size():
            return {"kind": "size", "items": list(value)}
    for index, home in enumerate(_function_homes(torch)):
        if getattr(home, name := str(getattr(value, "__name__", "")), MISSING) is value:
            return {"kind": "function", "home": index, "name": name}
    return None


def _function_homes(torch: Any) -> tuple[Any, Any]:
    return torch._C._VariableFunctions, torch.nn.functional


def _is_torch_class(kind: Any) -> bool:
    if not (isinstance(kind, type) and kind.__module__.startswith("torch.")):
        return False
    return issubclass(kind, ((torch := sys.modules["torch"]).nn.Module, torch.distributions.Distribution))


def _torch_class(module: str, name: str) -> Any:
    if not _is_torch_class(kind := getattr(sys.modules.get(module), name, None)):
        raise Unsaveable(f"a {name}, which this torch does not have")
    return kind
