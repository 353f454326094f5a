"""Finds every place where a user's code can keep state: attributes, globals, closures and default arguments."""

import enum
import gc
import importlib
import itertools
import logging
import os
import random
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

import gymnasium
import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from steadyrl.core.provenance import imported_in_body, instructions_of, module_file, slots_of
from steadyrl.core.references import Reference
from steadyrl.core.settings import Settings

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
SEQUENCES = (list, tuple, deque, set, frozenset, bytearray)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
DATA = (*SCALARS, *SEQUENCES, *GENERATORS, dict, Tensor, np.ndarray, itertools.count)

_CONSTANT = (
    *(enum.Enum, range, slice, re.Pattern, PurePath, logging.Logger, gymnasium.Space, weakref.ref, np.dtype, np.ufunc),
    *(type(threading.Lock()), type(threading.RLock()), type(Ellipsis), types.GenericAlias, types.UnionType, Settings),
)
_CODE = (types.FunctionType, types.MethodType, partial, nn.Module)
_LIBRARIES = {"torch", "numpy", "ray", "steadyrl", *sys.stdlib_module_names}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_OUTSIDE_WORLD = {"time", "datetime", "os", "posix", "nt", "secrets", "uuid", "io", "_io"}  # modules
_MAKE_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")
_ALWAYS_CALLED = {"sample", "log_prob", "entropy", "mode", "mean", "step"}  # of a distribution or an optimiser
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_HOLDERS_OF_CODE = "steadyrl.nets.custom"  # starts the modules whose objects hold a user's
_FILE_DIGEST = re.compile(r"_[0-9a-f]{12}$")  # ends the name of a module that was run from its file
Constants = dict[tuple[str, str], Any]
_MOST_ITEMS = 10_000


@dataclass(eq=False)
class Namespace:
    """Named places. The path is the same in every process that builds the same model."""

    path: str
    items: MutableMapping[str, Any]
    is_shared: bool  # it outlives the model, as globals do
    is_acting: bool  # acting may read it, and not only learning
    is_users: bool  # only code that was read here knows its names


class Reachable:
    """Follows what objects hold, and the names that the user's functions mention. It runs none of their code.

    The code of installed packages is not followed, but for `packages`.
    """

    def __init__(self, packages: Collection[str] = (), *, constructors: bool = False) -> None:
        self.namespaces: dict[str, Namespace] = {}
        self.objects: dict[str, Any] = {}  # by path: all that is not data
        self.tensors: dict[str, Tensor] = {}
        self.hidden: dict[str, Any] = {}  # what the code uses, but whose state cannot be seen
        self.skipped: dict[int, Any] = {}  # by id
        self.read: set[str] = set()  # names
        self.read_by_acting: set[str] = set()
        self._named: set[str] = set()
        self._appended: set[str] = set()
        self._packages, self._constructors, self._is_acting = packages, constructors, True
        self._seen: dict[int, Any] = {}
        self._globals: set[tuple[int, str]] = set()
        self._waiting: deque[tuple[Any, str, str, bool]] = deque()
        self._postponed: list[tuple[Callable[[], bool], Callable[[], Any]]] = []  # until the code mentions a name

    def add(self, roots: Mapping[str, Any], *, is_acting: bool = True, skip: Iterable[Any] = ()) -> "Reachable":
        self._is_acting = is_acting
        self.skipped |= {id(it): it for it in skip}
        self._seen |= self.skipped
        self._waiting += [(root, path, "", False) for path, root in roots.items()]
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            postponed, self._postponed = self._postponed, []
            for is_due, action in postponed:
                self._when(is_due, action)
        self.read_by_acting |= self.read if is_acting else set()
        return self

    def add_table(self, path: str, table: dict[str, Any]) -> None:
        """A dict whose keys are places of their own. It must have been skipped."""
        self._add_namespace(path, table, False, False)

    def is_log(self, name: str, value: Any) -> bool:
        """A container that the code only adds to. It changes no result."""
        return name in self._appended and name not in self.read and isinstance(value, list | dict | set | deque)

    def _when(self, is_due: Callable[[], bool], action: Callable[[], Any]) -> None:
        if is_due():
            action()
        else:
            self._postponed.append((is_due, action))

    def _visit(self, value: Any, path: str, name: str, is_shared: bool) -> None:
        """`name` is that by which the code knows the value, or its container."""
        if isinstance(value, SCALARS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value

        def follow(inner: Any, step: str) -> None:
            if not isinstance(inner, SCALARS):
                self._waiting.append((inner, path + step, name, is_shared))

        if isinstance(value, Iterator | random.SystemRandom | torch.ScriptModule):
            self._hide(value, path, name)
        elif isinstance(value, dict):
            for index, (key, inner) in enumerate(value.items()):
                follow(inner, f".{key}" if isinstance(key, str) else f"[{index}]")
        elif isinstance(value, SEQUENCES):
            for index, inner in enumerate(() if isinstance(value, set | frozenset) else value):
                follow(inner, f"[{index}]")
        elif isinstance(value, Tensor):
            self.tensors[_unused(path, self.tensors)] = value
            follow(value._backward_hooks, ".hooks")
            follow(value._post_accumulate_grad_hooks, ".hooks")
        elif not isinstance(value, DATA):
            self.objects[_unused(path, self.objects)] = value
            self._visit_object(value, path, name, is_shared, follow)
        if isinstance(value, DATA) and self._is_users(type(value)):
            follow(type(value), ".class")

    def _visit_object(self, value: Any, path: str, name: str, is_shared: bool, follow: Callable[..., None]) -> None:
        home = package_of(type(value))
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value, path, name)
        elif isinstance(value, type):
            self._visit_class(value, path, name)
        elif isinstance(value, types.MethodType | types.BuiltinFunctionType | types.MethodWrapperType):
            if isinstance(value.__self__, DATA):
                self._add_namespace(path, {"self": value.__self__}, is_shared, False, name)
            follow(value.__self__, ".self")
            follow(getattr(value, "__func__", None), "")
        elif isinstance(value, partial):
            follow(value.func, "")
            self._add_namespace(path, {"args": value.args, "keywords": value.keywords}, is_shared, False, name)
        elif isinstance(value, property):
            follow([value.fget, value.fset], "")
        elif isinstance(value, staticmethod | classmethod) or home in ("functools", "numpy"):
            follow([getattr(value, "__wrapped__", None), getattr(value, "func", None)], "")
            if hasattr(type(value), "cache_info") and self._is_users(value.__wrapped__):
                self._visit_cache(value, path, name)
        elif isinstance(value, _CONSTANT) or home in ("typing", "operator", "abc") or _needs_no_watching(value):
            pass
        elif self._is_users(type(value)) or isinstance(value, nn.Module) or home == "torch" or _is_plain(value):
            follow(type(value), ".class")
            is_users = self._is_users(type(value))
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                ours = _set_by_our_code(type(value)) if is_users and not isinstance(value, nn.Module) else ()
                others = _items(attributes, lambda: [it for it in attributes if it not in ours])
                self._add_namespace(path, others if ours else attributes, is_shared, is_users, name)
            if is_users and (slots := slots_of(type(value))):
                self._add_namespace(path, _attributes(value, lambda: slots), is_shared, is_users, name)
        else:
            self._hide(value, path, name)

    def _visit_function(self, function: types.FunctionType) -> None:
        """A library's function may be a decorator's, around the user's own."""
        path, code = function.__qualname__, function.__code__
        closure = {name: it for name, it in zip(code.co_freevars, function.__closure__ or ()) if name != "__class__"}
        cells = attribute_of_each(closure, "cell_contents")
        if not self._is_users_module(function.__globals__.get("__name__", ""), code.co_filename):
            wrapped = [getattr(function, "__wrapped__", None), *cells.values()]
            followed = (it for it in wrapped if isinstance(it, _CODE) or self._is_users(type(it)))
            self._waiting += [(it, path, "", True) for it in followed]
            return
        names = _names_in(code)
        self.read |= names.read
        self._appended |= names.appended
        self._named |= names.read | names.stored | names.appended
        self._visit_imports(function)
        scope = function.__globals__
        self._add_globals(_FILE_DIGEST.sub("", scope.get("__name__", "")), scope, names.globals)
        if "open" in names.globals and "open" not in scope:
            self.hidden["open"] = open
        for maker in (it for it in _MAKE_GENERATORS if it in names.read and code.co_name != "__init__"):
            self.hidden[f"{path}.{maker}"] = getattr(np.random, maker, None) or getattr(random, maker)
        if closure:
            self._add_namespace(path, cells, True, True)
        if function.__defaults__ or function.__kwdefaults__:
            self._add_namespace(path, _attributes(function, lambda: ["__defaults__", "__kwdefaults__"]), True, False)
        self._add_namespace(path, vars(function), True, True)

    def _visit_cache(self, function: Any, path: str, name: str) -> None:
        """What an `lru_cache` hands out again is shared state. Until it has been called, that cannot be seen."""
        if not function.cache_info().currsize:
            self._hide(function, path, name)
        results = {str(at): it for at, it in enumerate(cached_objects(function))}
        self._add_namespace(f"{path}.cache", results, True, False)

    def _visit_imports(self, function: types.FunctionType) -> None:
        """Follows the imports in its body. A module of the user's is imported now, as a call would do."""
        for name in imported_in_body(function):
            self._named.update(name.split("."))
            for module in (name, name.rpartition(".")[0]):
                if module and (file := module_file(module)) and self._is_users_module(module, str(file)):
                    self._waiting.append((importlib.import_module(module), module, "", True))

    def _visit_module(self, module: types.ModuleType, path: str, name: str) -> None:
        if module.__name__ in _OUTSIDE_WORLD:
            self._hide(module, path, name)
        elif self._is_users_module(module.__name__, vars(module).get("__file__") or ""):
            for key in [key for key in vars(module) if not key.startswith("__")]:
                add = partial(self._add_globals, module.__name__, vars(module), [key])
                self._when(partial(self._named.__contains__, key), add)

    def _visit_class(self, kind: type, path: str, name: str) -> None:
        if kind.__module__ == "datetime":
            self._hide(kind, path, name)
        if not self._is_users(kind) or issubclass(kind, enum.Enum | BaseModel):
            return
        self._waiting += [(base, base.__qualname__, "", True) for base in kind.__bases__]
        foreign = [base for base in kind.__mro__ if not self._is_users(base)]

        def may_run(key: str) -> bool:
            if key == "__init__":  # a module is built once, but a distribution for each batch
                return self._constructors or not issubclass(kind, nn.Module)
            is_hook = key.startswith("__") or key in _ALWAYS_CALLED or any(hasattr(base, key) for base in foreign)
            return is_hook or key in self._named

        for key, member in vars(kind).items():
            if _is_method(member):
                waiting = (member, f"{kind.__qualname__}.{key}", key, True)
                self._when(partial(may_run, key), partial(self._waiting.append, waiting))
        self._add_namespace(kind.__qualname__, _class_attributes(kind), True, True)

    def _add_namespace(
        self, path: str, items: MutableMapping[str, Any], is_shared: bool, is_users: bool, name: str = ""
    ) -> None:
        namespace = Namespace(_unused(path, self.namespaces), items, is_shared, self._is_acting, is_users)
        self.namespaces[namespace.path] = namespace
        for key, value in items.items():
            if not isinstance(value, SCALARS):
                step = "" if key in ("_modules", "_buffers", "_parameters") else f".{key}"
                waiting = (value, path + step, key if is_users else name, is_shared)
                self._when(partial(self._matters, key, value), partial(self._waiting.append, waiting))

    def _add_globals(self, path: str, scope: dict[str, Any], names: list[str]) -> None:
        if new := [name for name in names if (id(scope), name) not in self._globals]:
            self._globals |= {(id(scope), name) for name in new}
            self._add_namespace(path, _items(scope, lambda: new), True, True)

    def _matters(self, name: str, value: Any) -> bool:
        return not self.is_log(name, value)

    def _hide(self, value: Any, path: str, name: str) -> None:
        self._when(lambda: not name or name in self._named, partial(self.hidden.setdefault, path, value))

    def _is_users(self, kind: type) -> bool:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return self._is_users_module(kind.__module__, file or "")

    def _is_users_module(self, name: str, file: str) -> bool:
        package = name.partition(".")[0]
        return package not in _LIBRARIES and (package in self._packages or not _INSTALLED.search(file))


@dataclass(frozen=True)
class _Names:
    read: set[str]
    stored: set[str]
    appended: set[str]  # as in `name.append(x)` or `name[key] = x`
    globals: list[str]


@lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    names = _Names(set(), set(), set(), [])
    steps = instructions_of(code)
    for step, after, later in itertools.zip_longest(steps, steps[1:], steps[2:], fillvalue=steps[-1]):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL") and step.argval not in names.globals:
            names.globals.append(step.argval)
        if step.opname in _LOADS:
            adds = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in ("append", "extend", "add")
            sets = after.opname in ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF") and later.opname == "STORE_SUBSCR"
            (names.appended if adds or sets else names.read).add(step.argval)
        elif step.opname.startswith("STORE_") and isinstance(step.argval, str) and "FAST" not in step.opname:
            names.stored.add(step.argval)
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):  # for getattr
            names.read.add(step.argval)
    return names


@dataclass(eq=False)
class _View(MutableMapping[str, Any]):
    """Some items or attributes, as a mapping. Those of `names` that are not set are left out."""

    names: Callable[[], Iterable[str]]
    read: Callable[[str], Any]
    write: Callable[[str, Any], None]
    delete: Callable[[str], None]

    def __getitem__(self, name: str) -> Any:
        try:
            return self.read(name)
        except (AttributeError, ValueError):  # of an empty slot, or an empty cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self.write(name, value)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self.names() if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _items(holder: dict[str, Any], names: Callable[[], Iterable[str]]) -> _View:
    return _View(names, holder.__getitem__, holder.__setitem__, holder.__delitem__)


def _attributes(holder: Any, names: Callable[[], Iterable[str]]) -> _View:
    return _View(names, partial(getattr, holder), partial(setattr, holder), partial(delattr, holder))


def attribute_of_each(holders: dict[str, Any], attribute: str) -> _View:
    return _View(
        holders.keys,
        lambda name: getattr(holders[name], attribute),
        lambda name, value: setattr(holders[name], attribute, value) if name in holders else None,
        lambda name: delattr(holders[name], attribute),
    )


def _class_attributes(kind: type) -> _View:
    methods = {name for name, it in vars(kind).items() if _is_method(it) or hasattr(type(it), "__get__")}
    return _attributes(kind, lambda: [it for it in vars(kind) if not (it in methods or it.startswith(("__", "_abc_")))])


def cached_objects(function: Any) -> list[Any]:
    """The results in an `lru_cache` that can change, other than tensors."""
    held = [it for it in gc.get_referents(function) if it is not vars(function) and type(it) is not object]
    table = next(it for it in reversed(held) if type(it) is dict)  # it comes after the results that it links to
    unbounded = function.cache_parameters()["maxsize"] is None
    results = table.values() if unbounded else [it for it in held if it is not table]
    return [it for it in results if not isinstance(it, (*SCALARS, *_CONSTANT, tuple, Tensor, type, types.FunctionType))]


def package_of(target: Any) -> str:
    """The top-level package of a class or a function."""
    return str(getattr(target.func if isinstance(target, partial) else target, "__module__", "")).partition(".")[0]


def _is_method(member: Any) -> bool:
    kinds = (types.FunctionType, staticmethod, classmethod, property)
    return isinstance(member, kinds) or package_of(type(member)) == "functools"


def _needs_no_watching(value: Any) -> bool:
    """Settings, spaces and PyTorch's internals. A normaliser saves itself. Holders of a user's parts are followed."""
    home = type(value).__module__
    if isinstance(value, nn.Module):
        return home == "steadyrl.nets.observations"
    ours = ("steadyrl.nets.", "steadyrl.core.", "steadyrl.algorithms.")
    return home.startswith(("torch._", *ours)) and not home.startswith(_HOLDERS_OF_CODE)


def _is_plain(value: Any) -> bool:
    """A library's object that holds only data, such as running statistics or parsed arguments."""
    if isinstance(value, types.SimpleNamespace) or type(value).__module__.startswith(_HOLDERS_OF_CODE):
        return True
    held = getattr(value, "__dict__", None)
    if not isinstance(held, dict) or package_of(type(value)) in ("steadyrl", *_OUTSIDE_WORLD):
        return False
    kinds = (*DATA, *_CONSTANT, type, torch.dtype, torch.device)
    return bool(held) and all(isinstance(it, kinds) for it in held.values())


def _set_by_our_code(kind: type) -> set[str]:
    """The attributes of a base class of ours, which saves them itself."""
    members = (it for base in kind.__mro__ if package_of(base) == "steadyrl" for it in vars(base).values())
    return {name for it in members if isinstance(it, types.FunctionType) for name in _names_in(it.__code__).stored}


def _unused(path: str, taken: Collection[str]) -> str:
    return next(it for n in itertools.count(1) if (it := path if n == 1 else f"{path}#{n}") not in taken)


def read_constants(code: Iterable[Reference]) -> Constants:
    """The plain values among the globals and class attributes that the code mentions.

    A worker imports a user's module afresh, so it lacks what the script has set in it, as by `model.SCALE = 2`.
    """
    return {(namespace.path, name): value for namespace, name, value in _plain_values(code)}


def write_constants(code: Iterable[Reference], constants: Constants) -> None:
    for namespace, name, value in list(_plain_values(code)):
        if (wanted := constants.get((namespace.path, name), value)) != value:
            namespace.items[name] = wanted


def _plain_values(code: Iterable[Reference]) -> Iterator[tuple[Namespace, str, Any]]:
    targets = {reference.key: reference.load() for reference in code}
    found = Reachable([package_of(it) for it in targets.values()], constructors=True).add(targets)
    for namespace in found.namespaces.values():
        for name, value in namespace.items.items():
            if not name.startswith("__") and not found.is_log(name, value) and _is_constant(value):
                yield namespace, name, value


def _is_constant(value: Any) -> bool:
    if type(value) in (dict, list, tuple, set):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return len(items) <= _MOST_ITEMS and all(map(_is_constant, items))
    return isinstance(value, SCALARS) and not (isinstance(value, str) and os.path.isabs(value))  # noqa: PTH117
