"""Digests of what is tuned, by which a study knows that it is asked to go on with something else.

They cover the user's own code and the values that it reads. An installed library counts by its name alone.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from steadyrl.core.provenance import imported_in_body, instructions_of, is_own
from steadyrl.core.references import name_of
from steadyrl.tune.checkpoint import to_tree
from steadyrl.tune.sources import Sources
from steadyrl.workers.calls import global_generator_name

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


class Fingerprints:
    """Not of a pickle, whose bytes depend on addresses, line numbers and the order within sets."""

    def __init__(self, sources: Sources) -> None:
        self.names: set[str] = set()  # all that the user's functions mention
        self._sources = sources
        self._known: dict[int, tuple[Any, str]] = {}  # each object is kept, so that its id is not reused

    def of_function(self, function: Any) -> dict[str, str]:
        """One for its code and one for each outer variable that it reads, so that a message can name the change."""
        if not (isinstance(function, FunctionType) and is_own(function.__code__.co_filename)):
            return {"the function": self.of(function)}
        read = {f"the function's `{name}`": self.of(value) for name, value in _values_read(function).items()}
        return {"the function": self.of(self._definition(function)), **read}

    def of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return _hashed(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            try:
                parts = self._parts(value)
            except Exception:  # a lock, a file or a connection, which has no value to compare
                parts = name_of(type(value))
            self._known[id(value)] = value, _hashed(parts)
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            return [item if type(item) in _PLAIN else [self.of(item)] for item in value]
        if kind in (set, frozenset):
            return sorted(map(self.of, value))
        if kind is dict:
            return sorted((self.of(key), self.of(item)) for key, item in value.items())
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(np.ravel(value).view(np.uint8).data).hexdigest()
        if torch and isinstance(value, torch.Tensor):
            return self.of(to_tree(value))
        if kind is CodeType:
            return value.co_code, value.co_names, self.of(value.co_consts)
        if kind is FunctionType and is_own(value.__code__.co_filename):
            return self.of([self._definition(value), _values_read(value)])
        if kind is FunctionType:  # a library's decorator holds the user's function
            return name_of(value), self.of([held for held in _closure(value).values() if callable(held)])
        if isinstance(value, type):
            return self.of([value.__bases__, _members(value)]) if _is_own_class(value) else name_of(value)
        if isinstance(value, ModuleType):
            return value.__name__, self._sources.of_module(value.__name__)
        if isinstance(value, property | functools.cached_property):
            return self.of(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, classmethod | staticmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
            return self.of(value.__wrapped__)  # as by `functools.cache`
        return global_generator_name(value) or self._reduced(value)

    def _reduced(self, value: Any) -> Any:
        reduced = copyreg.dispatch_table.get(type(value), lambda it: it.__reduce_ex__(4))(value)
        if isinstance(reduced, str):
            return reduced
        return self.of([list(part) if isinstance(part, Iterator) else part for part in reduced])

    def _definition(self, function: FunctionType) -> list[Any]:
        self.names.update(_names_in(function.__code__))
        imported = [self._sources.of_module(name) for name in imported_in_body(function)]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, imported]


def _values_read(function: FunctionType) -> dict[str, Any]:
    """Of `args.lr` and `options["lr"]` only that entry counts: another, such as the number of trials, may change."""
    steps, closure, read = instructions_of(function.__code__), _closure(function), {}
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_NAME": function.__globals__, "LOAD_DEREF": closure}
    for step, second, third in zip(steps, steps[1:], [*steps[2:], steps[-1]]):
        name = step.argval
        if step.opname not in scopes or name not in scopes[step.opname] or name in ("__file__", "__name__"):
            continue
        value, key = scopes[step.opname][name], second.argval
        is_library = isinstance(value, ModuleType) and not is_own(getattr(value, "__file__", None) or "<frozen>")
        has_entries = not is_library and not isinstance(value, type)
        if second.opname in ("LOAD_ATTR", "LOAD_METHOD") and has_entries and key in getattr(value, "__dict__", ()):
            read[f"{name}.{key}"] = vars(value)[key]
        elif (second.opname, third.opname) == ("LOAD_CONST", "BINARY_SUBSCR") and type(value) is dict:
            read[f"{name}[{key!r}]"] = value.get(key)
        else:
            read[name] = value
    return read


def _names_in(code: CodeType) -> Iterator[str]:
    """Of variables, attributes, modules and keyword arguments, and the word `import` if it has that statement."""
    for step in instructions_of(code):
        if step.opcode in dis.hasname:
            yield from (step.argval, "import") if step.opname == "IMPORT_NAME" else (step.argval,)
    yield from (name for names in code.co_consts if type(names) is tuple for name in names if type(name) is str)


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            values[name] = cell.cell_contents
    return values


def _members(cls: type) -> dict[str, Any]:
    """Without what Python and libraries note on a class, which may hold line numbers and addresses."""
    return {name: it for name, it in vars(cls).items() if not name.startswith("__") or isinstance(it, FunctionType)}


def _is_own_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return is_own(file) if file else cls.__module__.partition(".")[0] not in sys.stdlib_module_names


def _hashed(parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
