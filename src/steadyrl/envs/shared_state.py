"""Counters that an env keeps in its class, its module or a closure. All envs of a process share them, so they cannot be
put back, but a run can tell that they were lost.
"""

import dis
import functools
import itertools
import types
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")


class SharedCounters:
    def __init__(self, layers: Iterable[Any]) -> None:
        self._readers = {name: read for layer in layers for name, read in _readers(type(layer)).items()}  # type: ignore[arg-type]

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, read in self._readers.items():
            with suppress(ValueError):  # an empty cell
                if type(value := read()) is int:
                    found[name] = value
                elif type(value) is itertools.count:
                    found[name] = repr(value).encode()
        return found


@functools.lru_cache(64)
def _readers(kind: type) -> dict[str, Callable[[], Any]]:
    """One that is only ever added to, for the record, has no effect on the env."""
    classes = [it for it in kind.__mro__ if not it.__module__.startswith(("gymnasium", "pettingzoo", "builtins"))]
    methods = [it for own in classes for it in vars(own).values() if isinstance(it, types.FunctionType)]
    methods = [it for it in methods if it.__name__ != "__init__"]  # it may number the envs
    stores: Counter[str] = Counter()
    loads: Counter[str] = Counter()
    for method in methods:
        steps = list(dis.get_instructions(method))
        for earlier, step in itertools.pairwise(steps):
            if step.opname in _STORES:
                stores[step.argval] += 1
            elif step.opname in _LOADS and not (step.opname == "LOAD_ATTR" and earlier.opname == "COPY"):
                loads[step.argval] += 1
    readers: dict[str, Callable[[], Any]] = {}
    for own in classes:
        for name in (name for name, value in vars(own).items() if _counts(value, stores[name], loads[name])):
            readers[f"{own.__name__}.{name}"] = functools.partial(vars(own).get, name)
    for method in methods:
        for name in method.__code__.co_names:
            if _counts(method.__globals__.get(name), stores[name], loads[name] - stores[name]):
                readers[f"the global {name}"] = functools.partial(method.__globals__.get, name)
        for name, cell in zip(method.__code__.co_freevars, method.__closure__ or ()):
            with suppress(ValueError):
                if _counts(cell.cell_contents, stores[name], loads[name] - stores[name]):
                    readers[f"the variable {name}"] = functools.partial(getattr, cell, "cell_contents")
    return readers


def _counts(value: Any, stores: int, reads: int) -> bool:
    return reads > 0 and (type(value) is itertools.count or (type(value) is int and stores > 0))
