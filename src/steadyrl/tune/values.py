"""Nested configs and reports: walking them, their JSON, and read-only copies."""

import copy
import functools
import json
import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NoReturn

from steadyrl.core.errors import InputError
from steadyrl.core.references import name_of

MISSING: Any = object()


def is_list(value: Any) -> bool:
    return type(value) in (list, tuple, _List)


def children(node: Any) -> Iterator[tuple[Any, Any]]:
    return iter(node.items()) if isinstance(node, dict) else enumerate(node if is_list(node) else ())


def joined(key: str, name: Any) -> str:
    return f"{key}.{name}" if key else str(name)


def rebuilt(node: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A dict, list or tuple of `change(name, child)`, of the user's own type. Anything else comes back as it is."""
    if isinstance(node, dict):  # not any Mapping, which a Gymnasium space can be
        changed = {name: change(name, child) for name, child in node.items()}
        if type(node) in (dict, _Dict):
            return changed
        twin = copy.copy(node)
        dict.update(twin, changed)  # whatever its own `update` does, as a Counter's adds
        attributes = getattr(twin, "__dict__", {})  # some keep each entry as an attribute too
        attributes.update({name: changed[name] for name in changed if name in attributes})
        return twin
    if is_list(node):
        return (tuple if type(node) is tuple else list)(change(name, child) for name, child in enumerate(node))
    return node


def copy_of(node: Any) -> Any:
    return rebuilt(node, lambda _, child: copy_of(child))


def flattened(node: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """An empty section is a value too."""
    from steadyrl.core.tree import dotted  # with NumPy, which a trial may have no use for

    return dotted(node, prefix, whole=lambda _, section: not section)


def slashed(node: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flat, with Ray Tune's column names."""
    flat: dict[str, Any] = {}
    for name, child in node.items():
        flat |= slashed(child, f"{prefix}{name}/") if isinstance(child, dict) and child else {f"{prefix}{name}": child}
    return flat


def lookup(node: Any, key: str) -> Any:
    """The value at a path whose names are joined by dots or slashes, or MISSING. A name may itself hold either."""
    if isinstance(node, (dict, Mapping)) and key in node:
        return node[key]
    for name, child in children(node):
        if key == str(name):
            return child
        is_within = key.startswith((f"{name}.", f"{name}/"))
        if is_within and (found := lookup(child, key[len(f"{name}.") :])) is not MISSING:
            return found
    return MISSING


def replaced(node: Any, values: Mapping[str, Any], key: str = "") -> Any:
    if key in values:
        return values[key]
    return rebuilt(node, lambda name, child: replaced(child, values, joined(key, name)))


def with_values(node: Any, values: Mapping[str, Any]) -> Any:
    """As `replaced`, and a key that is not there yet is added."""
    node = replaced(node, values)
    for key, value in values.items():
        if lookup(node, key) is MISSING:
            *parents, last = key.split(".")
            functools.reduce(lambda section, name: section.setdefault(name, {}), parents, node)[last] = value
    return node


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_json(value: Any) -> Any:
    """How a value is recorded. An object is recorded by its name, and a NaN or an infinity as null."""
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else None
    if isinstance(value, (dict, Mapping)):
        return {as_json(str(name)): as_json(child) for name, child in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_json(child) for child in value]
    if isinstance(value, type):
        return name_of(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars
        return as_json(value.tolist())
    if isinstance(value, str | int | float):  # of a subclass, such as an enum
        return as_json(json.loads(json.dumps(value)))
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    return name_of(value) if hasattr(value, "__qualname__") else re.sub(r" at 0x\w+", "", repr(value))


def refuse_change(*_: Any) -> NoReturn:
    raise InputError(
        "This config cannot be changed here, since the change would never reach the trial. Change trial.config in "
        "before_trial, or take a copy to edit with copy.deepcopy()."
    )


class Lock:
    def __init__(self, is_closed: bool = True) -> None:
        self.is_closed = is_closed


def _guarding(*methods: str) -> Callable[[Any], Any]:
    def guard(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: refuse_change() if self._lock.is_closed else method(self, *args, **kwargs)

    def decorate(cls: Any) -> Any:
        for name in ("__setitem__", "__delitem__", "clear", "pop", *methods):
            setattr(cls, name, guard(getattr(cls, name)))
        cls.__reduce_ex__ = lambda self, _: (cls.__base__, (self.copy(),))  # copies are plain, and free to change
        return cls

    return decorate


@_guarding("__ior__", "popitem", "setdefault", "update")
class _Dict(dict):
    __slots__ = ("_lock",)


@_guarding("__iadd__", "__imul__", "append", "extend", "insert", "remove", "reverse", "sort")
class _List(list):
    __slots__ = ("_lock",)


_CLOSED = Lock()


def locked(node: Any, lock: Lock = _CLOSED) -> Any:
    """A copy whose dicts and lists raise on any change while `lock` is closed."""
    twin = rebuilt(node, lambda _, child: locked(child, lock))
    if type(twin) not in (dict, list):
        return twin
    guarded: Any = _Dict(twin) if type(twin) is dict else _List(twin)
    guarded._lock = lock
    return guarded
