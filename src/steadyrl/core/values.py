"""An env's arguments as plain data, and back with their types: a tuple is stored as `{$tuple: [4, 0]}`."""

import datetime
import enum
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from gymnasium import spaces

from steadyrl.core.references import is_importable, is_loadable, name_of

_GIVEN_IN_PYTHON = "<given in Python: "
_MOST_ELEMENTS = 10_000  # of an array, so that the config stays within its own limit
_SCALARS = (type(None), str, int, float, bool)
_NAMED = ("$import", "$enum", "$namedtuple")  # each is a list that starts with module:name


def _sorted(items: Any) -> list[Any]:
    return sorted(items, key=repr)


def _pairs(mapping: Any) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


def _compact(array: np.ndarray) -> Any:
    return array.flat[0].item() if array.size and (array == array.flat[0]).all() else array


def _box(low: Any, high: Any, shape: list[int], dtype: str) -> spaces.Box:
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=np.dtype(dtype).type)


def _array(dtype: str, shape: list[int], items: list[Any]) -> np.ndarray:
    return np.array(items, dtype).reshape(shape)


def _spread(build: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    return lambda parts: build(*parts)


# By exact type: its key, its parts, and how it is built from them.
_FORMS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: ("$tuple", list, tuple),
    set: ("$set", _sorted, set),
    frozenset: ("$frozenset", _sorted, frozenset),
    dict: ("$dict", _pairs, dict),
    OrderedDict: ("$ordered_dict", _pairs, OrderedDict),
    range: ("$range", lambda it: [it.start, it.stop, it.step], _spread(range)),
    bytes: ("$bytes", bytes.hex, bytes.fromhex),
    complex: ("$complex", lambda it: [it.real, it.imag], _spread(complex)),
    Decimal: ("$decimal", str, Decimal),
    Fraction: ("$fraction", str, Fraction),
    datetime.date: ("$date", str, datetime.date.fromisoformat),
    datetime.datetime: ("$datetime", str, datetime.datetime.fromisoformat),
    datetime.timedelta: ("$timedelta", lambda it: [it.days, it.seconds, it.microseconds], _spread(datetime.timedelta)),
    type(Path()): ("$path", str, Path),
    PurePosixPath: ("$posix_path", str, PurePosixPath),
    PureWindowsPath: ("$windows_path", str, PureWindowsPath),
    np.dtype: ("$dtype", str, np.dtype),
    np.generic: ("$numpy", lambda it: [str(it.dtype), it.item()], lambda parts: np.array(parts[1], parts[0])[()]),
    np.ndarray: ("$array", lambda it: [str(it.dtype), list(it.shape), it.ravel().tolist()], _spread(_array)),
    spaces.Box: (
        "$Box",
        lambda it: [_compact(it.low), _compact(it.high), list(it.shape), str(it.dtype)],
        _spread(_box),
    ),
    spaces.Discrete: (
        "$Discrete",
        lambda it: {"n": int(it.n), "start": int(it.start)} | ({} if it.dtype == np.int64 else {"dtype": it.dtype}),
        lambda parts: spaces.Discrete(**parts),
    ),
    spaces.MultiDiscrete: (
        "$MultiDiscrete",
        lambda it: {"nvec": it.nvec.tolist(), "start": it.start.tolist(), "dtype": str(it.dtype)},
        lambda parts: spaces.MultiDiscrete(**parts),
    ),
    spaces.MultiBinary: ("$MultiBinary", lambda it: it.n, spaces.MultiBinary),
    spaces.Dict: ("$Dict", _pairs, lambda pairs: spaces.Dict(list(map(tuple, pairs)))),
    spaces.Tuple: ("$Tuple", list, spaces.Tuple),
}
_BUILDERS = {key: build for key, _, build in _FORMS.values()}


def to_stored(value: Any, *, mid_run: bool = False) -> Any:
    """What cannot be stored leaves a mark, by which a resume knows to ask for it.

    A value that is set `mid_run` also passes through checkpoints, which hold only text keys and name no code.
    """

    def store(it: Any) -> Any:
        if type(it) in _SCALARS:
            return it
        if type(it) is list:
            return [store(item) for item in it]
        if type(it) is dict and all(type(key) in ((str,) if mid_run else _SCALARS) for key in it):
            return {key: store(item) for key, item in it.items()}
        form = _FORMS.get(_kind(it))
        typed = (form[0], form[1](it)) if form else None if mid_run else _named(it)
        return mark(it) if typed is None or has_mark(parts := store(typed[1])) else {typed[0]: parts}

    return store(value)


def from_stored(data: Any, load: Callable[[str], Any] | None = None) -> Any:
    """`load` imports a `module:name`. A form with the wrong parts is a ValueError."""
    if type(data) is list:
        return [from_stored(item, load) for item in data]
    if type(data) is not dict:
        return data
    data = {key: from_stored(item, load) for key, item in data.items()}
    if not is_typed(data):
        return data
    ((key, parts),) = data.items()
    found = load(parts[0]) if load and key in _NAMED and names_in(data) else None
    try:
        return _BUILDERS[key](parts) if key in _BUILDERS else _build_named(key, found, parts[1:])
    except (TypeError, ValueError, LookupError, ArithmeticError, AssertionError) as error:
        raise ValueError(f"{key} cannot be made from {parts!r:.100}: {error}") from None


def is_typed(data: Any) -> bool:
    return type(data) is dict and len(data) == 1 and ((key := next(iter(data))) in _BUILDERS or key in _NAMED)


def mark(value: Any) -> str:
    return f"{_GIVEN_IN_PYTHON}{type(value).__name__}>"


def has_mark(data: Any) -> bool:
    return any(isinstance(it, str) and it.startswith(_GIVEN_IN_PYTHON) for it in _nodes(data))


def names_in(data: Any) -> list[str]:
    """What `from_stored` would import."""
    forms = (parts for it in _nodes(data) if is_typed(it) for key, parts in it.items() if key in _NAMED)
    return [parts[0] for parts in forms if type(parts) is list and parts and isinstance(parts[0], str)]


def is_same(before: Any, now: Any) -> bool:
    """Compares stored values. One that was stored without its type is the same as it is with it."""
    if is_typed(now) and not is_typed(before):
        ((key, parts),) = now.items()
        if has_mark(before) or key not in ("$tuple", "$path", "$numpy", "$namedtuple"):
            return has_mark(before)
        return is_same(before, parts[1] if key == "$numpy" else parts[1:] if key == "$namedtuple" else parts)
    if type(before) is type(now) is dict:
        old, new = ({str(key): item for key, item in it.items()} for it in (before, now))
        return old.keys() == new.keys() and all(is_same(old[key], new[key]) for key in old)
    if type(before) is type(now) is list:
        return len(before) == len(now) and all(map(is_same, before, now))
    return before == now or (before != before and now != now)


def _nodes(data: Any) -> Iterator[Any]:
    yield data
    for child in data.values() if type(data) is dict else data if type(data) is list else ():
        yield from _nodes(child)


def _kind(value: Any) -> Any:
    """Its entry in `_FORMS`, unless that would lose some of it."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        fits = value.dtype.kind in "biufcU" and value.dtype.char not in "gG" and value.size <= _MOST_ELEMENTS
        return (np.ndarray if type(value) is np.ndarray else np.generic) if fits else None
    if isinstance(value, np.dtype):
        return np.dtype if value.kind in "biufc" else None
    if isinstance(value, spaces.Space) and getattr(value, "_np_random", None) is not None:
        return None
    if isinstance(value, datetime.datetime) and not isinstance(value.tzinfo, datetime.timezone | None):
        return None
    return type(value)


def _named(value: Any) -> tuple[str, list[Any]] | None:
    owner: Any
    if isinstance(value, enum.Enum):
        key, owner, parts = "$enum", type(value), [value.value if isinstance(value, enum.Flag) else value.name]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        key, owner, parts = "$namedtuple", type(value), list(value)
    else:
        key, owner, parts = "$import", value, []
    module, _, path = (name := name_of(owner)).partition(":")
    if not callable(owner) or not is_loadable(name) or module not in sys.modules or not is_importable(module):
        return None
    found: Any = sys.modules[module]
    for part in path.split("."):
        found = getattr(found, part, None)
    return (key, [name, *parts]) if found is owner else None


def _build_named(key: str, found: Any, parts: list[Any]) -> Any:
    if key == "$import" and found is not None:
        return found
    if key == "$enum" and isinstance(found, type) and issubclass(found, enum.Enum):
        return found(parts[0]) if issubclass(found, enum.Flag) else found[parts[0]]
    if key == "$namedtuple" and isinstance(found, type) and issubclass(found, tuple):
        return found(*parts)
    raise ValueError("it names no such thing, or is given mid-run")


def attributes_digest(owner: Any) -> str:
    """A hash of the attributes, as far as they are plain data."""
    try:
        attributes = to_stored(dict(getattr(owner, "__dict__", {})))
    except RecursionError:
        attributes = None
    return hashlib.sha256(repr(attributes).encode()).hexdigest()[:16]
