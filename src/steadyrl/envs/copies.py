"""Copies of an env's attributes: quick to take and to compare, and encoded for a checkpoint only later.

Of what cannot be copied there is a digest, by which a resume can at least tell that it has been lost.
"""

import datetime
import enum
import io
import itertools
import pickle
import random
import re
import types
import zlib
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from steadyrl.core.generators import generator_state
from steadyrl.core.provenance import slots_of
from steadyrl.core.state_codec import (
    CONTAINERS,
    SCALARS,
    TYPES,
    StateCodec,
    Unsaveable,
    is_dense,
    is_numeric,
    is_tensor,
)
from steadyrl.core.values import from_stored, has_mark, to_stored

_LIBRARIES = ("numpy", "datetime", "decimal", "fractions", "pathlib")
# What belongs to this process would be wrong, or harmful, in another.
MACHINERY = re.compile(
    r"(_?io|_?thread|threading|queue|asyncio|concurrent|subprocess|multiprocessing|socket|ssl|http|urllib3|requests"
    r"|grpc|zmq|logging|tempfile|ctypes|mujoco|Box2D|pygame|matplotlib|pandas|tqdm|ray|wandb|unittest)(\.|$)"
)
HANDLE = re.compile(r"(^|_)((pid|pgid|fd|port|handle|ptr)s?(_id|_num|_number)?$|(tmp|tmpdir|tempdir)(_|$))")
_LEAST_TIMESTAMP = 10**9
_MOST_VALUES, _MOST_ELEMENTS, _LONGEST_WORD = 2000, 10_000, 15


class TooLarge(Exception):
    """Copying the value would take more bytes than are allowed."""


class Copy(NamedTuple):
    """Where `content` is a pickle, it is of data alone, and never leaves the run's own processes."""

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
            if value in TYPES.values() or getattr(value, "__module__", "").startswith(_LIBRARIES):
                return NotImplemented
        elif type(value) is np.ndarray or isinstance(value, np.generic):
            if value.nbytes > self._stream.room:
                raise TooLarge
            if is_numeric(value):
                return NotImplemented
        elif type(value) in CONTAINERS or (type(value).__module__.startswith(_LIBRARIES) and _is_storable(value)):
            return NotImplemented
        raise Unsaveable


def _is_storable(value: Any) -> bool:
    return not has_mark(to_stored(value, mid_run=True))


def copy_of(value: Any, most_bytes: int) -> Any:
    """A `Copy`, or the value itself if it cannot change."""
    kind = type(value)
    if kind in SCALARS or (isinstance(value, np.generic) and is_numeric(value)):
        return value
    if (kind is np.ndarray or is_dense(value)) and value.nbytes > most_bytes:
        raise TooLarge
    if kind is np.ndarray and is_numeric(value):
        return Copy("array", (value.dtype.str, value.shape, value.tobytes()))
    if isinstance(value, enum.Enum):
        return Copy("enum", value.name) if value.name in kind.__members__ else Copy("digest", repr(value))
    if random.Random not in kind.__mro__[1:] and (state := generator_state(value)):  # a subclass may keep more
        return Copy("generator", pickle.dumps({"kind": "generator", "state": state}))
    if is_dense(value):
        return Copy("tensor", pickle.dumps(StateCodec().encode(value)))
    if kind not in CONTAINERS and not kind.__module__.startswith(_LIBRARIES):
        raise Unsaveable
    try:  # a defaultdict's factory may be any function, so the env's own is kept
        _DataPickler(stream := _Stream(most_bytes)).dump(defaultdict(None, value) if kind is defaultdict else value)
    except (TypeError, AttributeError, RecursionError, pickle.PicklingError):
        raise Unsaveable from None
    return Copy("data", stream.getvalue())


def encoded(copy: Any) -> Any:
    """As `StateCodec` would have encoded the value."""
    if type(copy) is not Copy:
        return copy
    kind, content = copy
    match kind:
        case "enum" | "digest":
            return {"kind": kind, "name": content}
        case "array":
            return {"kind": kind, "array": np.frombuffer(content[2], content[0]).reshape(content[1])}
        case "generator" | "tensor":
            return pickle.loads(content)
    try:
        return StateCodec().encode(pickle.loads(content))
    except Unsaveable:  # it holds itself, or something that only pickle knows
        return {"kind": "digest", "name": None}


def decoded(saved: Any, current: Any, *, in_place: bool) -> Any:
    """What to put where `current` is. What the env never rebinds is filled in, since others may hold it too."""
    if not isinstance(saved, dict):
        return saved
    if saved["kind"] in ("enum", "digest"):
        return type(current)[saved["name"]] if saved["kind"] == "enum" and isinstance(current, enum.Enum) else current
    if not in_place and isinstance(current, defaultdict):  # for its factory
        current, in_place = current.copy(), True
    codec = StateCodec(device=current.device if is_tensor(current) else "cpu")
    return codec.decode(saved | {"in_place": in_place or saved["kind"] == "generator"}, current)


def digest_of(value: Any, ignored: Container[int]) -> int:
    """Breadth first, and of so many values at most. Times and made-up names differ in any case, and are left out."""
    checksum, waiting, seen = 0, deque([value]), {}
    for _ in range(_MOST_VALUES):
        if not waiting:
            break
        value = waiting.popleft()
        if isinstance(value, int | float | np.number):
            is_time = abs(value.real) >= _LEAST_TIMESTAMP
            checksum = zlib.crc32(b"" if is_time else repr(value).encode(), checksum)
        elif isinstance(value, str | enum.Enum):
            checksum = zlib.crc32(ascii(value).encode() if len(str(value)) <= _LONGEST_WORD else b"", checksum)
        elif id(value) not in seen and id(value) not in ignored:
            seen[id(value)] = value
            checksum = zlib.crc32(_own_bytes(value), checksum)
            waiting.extend(itertools.islice(_inside(value), _MOST_VALUES - len(waiting)))
    return checksum


def _own_bytes(value: Any) -> bytes:
    kind = type(value)
    if is_tensor(value) and value.is_cpu and not value.is_sparse:
        value = value.detach().flatten()[:: 1 + value.numel() // _MOST_ELEMENTS].double().numpy()
    elif kind.__module__.startswith("pandas") and hasattr(kind, "to_numpy") and value.size <= _MOST_ELEMENTS:
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and is_numeric(value):
        return value.flat[:: 1 + value.size // _MOST_ELEMENTS].tobytes()
    return str(len(value)).encode() if isinstance(value, list | tuple | deque | dict | set | frozenset) else b"."


def _inside(value: Any) -> Iterator[Any]:
    kind = type(value)
    if isinstance(value, dict | list | tuple | deque):
        yield from value.values() if isinstance(value, Mapping) else value
    elif not (isinstance(value, type | types.ModuleType | types.FunctionType) or MACHINERY.match(kind.__module__)):
        named = {name: getattr(value, name, None) for name in slots_of(kind) if not name.startswith("__")}
        named |= vars(value) if kind.__dictoffset__ else {}
        yield from (it for name, it in named.items() if not HANDLE.search(name.lower()))


def is_incidental(value: Any) -> bool:
    """Whether a saved value may differ between equal episodes, as times and made-up names do."""
    if type(value) is dict and value["kind"] == "stored":
        return isinstance(from_stored(value["value"]), datetime.datetime | datetime.timedelta | PurePath)
    value = value.item() if isinstance(value, np.generic) else value
    return isinstance(value, float | str) or (type(value) is int and value > _LEAST_TIMESTAMP)
