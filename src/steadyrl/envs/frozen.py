"""Copies of an env's attributes: quick to take and to compare, and turned into a checkpoint's plain data only later."""

import enum
import io
import pickle
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from steadyrl.core.values import from_stored, has_mark, to_stored

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES: dict[str, type] = {it.__name__: it for it in (list, tuple, set, frozenset)}
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
CONTAINERS: Any = (*_SEQUENCES.values(), deque, *_MAPPINGS)
_BY_NAME: dict[str, Any] = {it.__name__: it for it in (*CONTAINERS, int, float)}
_LIBRARIES = ("numpy", "datetime", "decimal", "fractions", "pathlib")


class NotData(Exception):
    """The value is, or holds, an object of which no copy can be saved."""


class TooLarge(Exception):
    """Copying the value would take more bytes than are allowed."""


class Frozen(NamedTuple):
    """`content` is a pickle of data alone. It never leaves the run's own processes."""

    kind: str
    content: Any


class _Stream(io.BytesIO):
    def __init__(self, most_bytes: int) -> None:
        self.room = most_bytes

    def write(self, data: Any) -> int:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise TooLarge
        return super().write(data)


class _DataPickler(pickle.Pickler):
    def __init__(self, stream: _Stream) -> None:
        super().__init__(stream, protocol=4)
        self._stream = stream

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) or callable(value):  # what rebuilds one of the others
            if value in _BY_NAME.values() or getattr(value, "__module__", "").startswith(_LIBRARIES):
                return NotImplemented
        elif type(value) is np.ndarray or isinstance(value, np.generic):
            if value.nbytes > self._stream.room:
                raise TooLarge
            if value.dtype.kind in "biufc":
                return NotImplemented
        elif type(value) in CONTAINERS or (type(value).__module__.startswith(_LIBRARIES) and _is_storable(value)):
            return NotImplemented
        raise NotData


def _is_storable(value: Any) -> bool:
    return not has_mark(to_stored(value, mid_run=True))


def freeze(value: Any, most_bytes: int) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is np.ndarray and value.nbytes > most_bytes:
        raise TooLarge
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return Frozen("array" if kind is np.ndarray else "number", (value.dtype.str, value.shape, value.tobytes()))
    if (state := _generator_state(value)) is not None:
        return Frozen("generator", pickle.dumps(state))
    if isinstance(value, enum.Enum):
        return Frozen("enum", value.name) if value.name in type(value).__members__ else Frozen("digest", repr(value))
    if is_tensor(value):
        try:
            if value.nbytes > most_bytes:
                raise TooLarge
            return Frozen("tensor", freeze(value.detach().cpu().numpy(), most_bytes).content)
        except (TypeError, RuntimeError):
            raise NotData from None
    if kind not in CONTAINERS and not kind.__module__.startswith(_LIBRARIES):
        raise NotData
    try:  # a defaultdict's factory may be any function, so the env's own is kept
        _DataPickler(stream := _Stream(most_bytes)).dump(dict(value) if kind is defaultdict else value)
    except (TypeError, AttributeError, RecursionError, pickle.PicklingError):
        raise NotData from None
    return Frozen("data", stream.getvalue())


def plain(frozen: Any) -> Any:
    """A scalar, or [kind, content] with arrays and JSON."""
    if type(frozen) is not Frozen:
        return frozen
    kind, content = frozen
    if kind in ("array", "number", "tensor"):
        return [kind, np.frombuffer(content[2], content[0]).reshape(content[1])]
    try:
        return [kind, content if kind in ("enum", "digest") else _tagged(pickle.loads(content))]
    except (RecursionError, NotData):  # it holds itself, or something that only pickle knows
        return ["nothing", None]


def thawed(saved: Any, current: Any, *, in_place: bool) -> Any:
    """What to put where `current` is. What the env never rebinds is filled in, since others may hold it too."""
    if type(saved) is not list:
        return saved
    kind, content = saved
    if kind == "data":
        return _refilled(current, _untagged(content), in_place)
    if kind == "generator":
        return _with_state(current, _untagged(content))
    if kind == "enum":
        return type(current)[content] if isinstance(current, enum.Enum) else current
    if kind in ("nothing", "digest"):
        return current
    value = content[()] if kind == "number" else content.copy()
    if kind == "tensor":
        value = sys.modules["torch"].from_numpy(value).to(getattr(current, "device", "cpu"))
    if in_place and kind != "number" and getattr(current, "shape", None) == value.shape:
        target = current.detach() if is_tensor(current) else current
        if target.dtype == value.dtype and (is_tensor(target) or target.flags.writeable):
            target[...] = value
            return current
    return value


def is_equal(first: Any, second: Any) -> bool:
    """Of plain values."""
    if isinstance(first, np.ndarray | np.generic):
        return np.shape(second) == first.shape and first.tobytes() == np.asarray(second).tobytes()
    if type(first) is list:
        return type(second) is list and len(first) == len(second) and all(map(is_equal, first, second))
    return type(first) is type(second) and (first == second or (first != first and second != second))


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def _generator_state(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return {"legacy": value.get_state(legacy=False)}
    if type(value) is random.Random:
        return value.getstate()
    return value.get_state().numpy() if type(value).__name__ == "Generator" and hasattr(value, "initial_seed") else None


def _with_state(generator: Any, state: Any) -> Any:
    if isinstance(state, tuple):
        (generator := generator or random.Random()).setstate(state)
    elif isinstance(state, np.ndarray):
        (generator := generator or sys.modules["torch"].Generator()).set_state(sys.modules["torch"].tensor(state))
    elif "legacy" in state:
        (generator := generator or np.random.RandomState()).set_state(state["legacy"])
    else:
        (generator := generator or np.random.default_rng()).bit_generator.state = state
    return generator


def _refilled(current: Any, value: Any, in_place: bool) -> Any:
    if isinstance(current, _MAPPINGS) and isinstance(value, dict):
        target = current if in_place else current.copy()  # either keeps a defaultdict's factory
        target.clear()
        for key, item in value.items():  # a Counter's update would add
            target[key] = item
        return target
    if in_place and type(current) is type(value) and isinstance(current, list | deque | set):
        current.clear()
        (current.update if isinstance(current, set) else current.extend)(value)
        return current
    return value


def _tagged(value: Any) -> Any:
    if type(value) in SCALARS or isinstance(value, np.ndarray | np.generic):
        return value
    if isinstance(value, dict):
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return [type(value).__name__, [_tagged(key) for key in value], [_tagged(it) for it in value.values()], factory]
    if isinstance(value, deque):
        return ["deque", [_tagged(item) for item in value], value.maxlen]
    if isinstance(value, CONTAINERS):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return [type(value).__name__, [_tagged(item) for item in items]]
    if value in _BY_NAME.values():
        return ["type", value.__name__]
    if not _is_storable(value):
        raise NotData
    return ["stored", to_stored(value, mid_run=True)]


def _untagged(value: Any) -> Any:
    if type(value) is not list:
        return value.copy() if isinstance(value, np.ndarray) else value
    if (kind := value[0]) == "stored":
        return from_stored(value[1])
    if kind == "type":
        return _BY_NAME[value[1]]
    items = [_untagged(item) for item in value[1]]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    if kind == "deque":
        return deque(items, value[2])
    mapping = dict(zip(items, map(_untagged, value[2])))
    return defaultdict(_BY_NAME.get(value[3]), mapping) if kind == "defaultdict" else _BY_NAME[kind](mapping)
