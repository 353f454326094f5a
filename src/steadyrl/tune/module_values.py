"""What a script has set in its own modules, as by `settings.EPOCHS = 5`, which a trial's import would not bring."""

import ast
import sys
from collections.abc import Mapping, Set
from pathlib import PurePath
from typing import Any, NamedTuple

from steadyrl.core.references import is_importable
from steadyrl.tune.sources import Sources, own_modules

_DATA = (type(None), bool, int, float, str, bytes, PurePath)
_CONTAINERS = (dict, list, set)
_DEEPEST = 32


class Attributes(NamedTuple):
    """Of a class or an object that holds settings."""

    values: dict[str, Any]


def current(sources: Sources, names: Set[str]) -> dict[str, dict[str, Any]]:
    """By module, the plain data under these names. Other objects are its own, which it builds again in the trial."""
    modules = ((name, sys.modules[name], file) for name, file in own_modules() if is_importable(name))
    return {
        name: found
        for name, module, file in modules
        if (found := _data_in(module, names - _set_with_objects(sources.tree(file), vars(module)), name))
    }


def restore(owner: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        written: Any = getattr(owner, name, None)
        if isinstance(value, Attributes):
            if written is not None:
                restore(written, value.values)
        elif type(written) is type(value) and type(value) in _CONTAINERS:  # in place, since others may have imported it
            written.clear()
            getattr(written, "extend" if type(value) is list else "update")(value)
        else:
            assign = setattr if isinstance(owner, type) else object.__setattr__  # a dataclass may be frozen
            assign(owner, name, value)


def _set_with_objects(tree: ast.Module, values: Mapping[str, Any]) -> set[str]:
    """Globals that one function assigns along with an object, such as the flag that says that it has been built."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    groups = ([name for it in ast.walk(own) if isinstance(it, ast.Global) for name in it.names] for own in functions)
    return {name for group in groups if not all(_is_plain(values.get(it)) for it in group) for name in group}


def _data_in(owner: Any, names: Set[str], module: str, depth: int = 0) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in vars(owner).items():
        if name.startswith("__" if not depth else "_") or not (name in names or depth):
            continue
        home = (value if isinstance(value, type) else type(value)).__module__
        if _is_plain(value):
            found[name] = value
        elif home in (module, "types", "argparse") and hasattr(value, "__dict__") and depth < 2:
            found |= {name: Attributes(own)} if (own := _data_in(value, names, module, depth + 1)) else {}
    return found


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (*_CONTAINERS, tuple) and depth < _DEEPEST:
        return all(_is_plain(it, depth + 1) for it in (value.items() if type(value) is dict else value))
    numpy = sys.modules.get("numpy")  # not imported here: each loaded library slows the fork of every trial
    kinds = (*_DATA, numpy.generic, numpy.ndarray) if numpy else _DATA
    return isinstance(value, kinds) and type(value).__module__.partition(".")[0] in ("builtins", "pathlib", "numpy")
