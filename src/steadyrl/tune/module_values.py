"""What a script has set in its own modules, as by `settings.EPOCHS = 5`, which a trial's import would not bring."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

from steadyrl.core.references import is_importable
from steadyrl.tune.sources import Sources, own_modules

_SCALARS = (type(None), bool, int, float, str, bytes)
_CONTAINERS = (dict, list, set)


def changed(sources: Sources, names: Set[str]) -> dict[str, dict[str, Any]]:
    """By module, those of `names` that it defines as a literal and that now hold something else.

    What a module computes or reassigns is its own state, which it builds again in the trial.
    """
    found: dict[str, dict[str, Any]] = {}
    for module, file in own_modules():
        if not names.isdisjoint(values := vars(sys.modules[module])) and is_importable(module):
            for name, written in _literals(sources, file):
                if name in names and name in values and _was_set(written, values[name]):
                    found.setdefault(module, {})[name] = values[name]
    return found


def restore(module: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        written: Any = getattr(module, name, None)
        if type(written) is type(value) and type(value) in _CONTAINERS:  # in place, since others may have imported it
            written.clear()
            getattr(written, "extend" if type(value) is list else "update")(value)
        else:
            setattr(module, name, value)


def _literals(sources: Sources, file: Path) -> Iterator[tuple[str, Any]]:
    tree = sources.tree(file)
    bindings = Counter(_bound_names(tree))
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and bindings[target.id] == 1:
                try:
                    yield target.id, ast.literal_eval(node.value)
                except (ValueError, TypeError):
                    continue


def _bound_names(node: ast.AST, is_top: bool = True) -> Iterator[str]:
    """Each time that the module's own code assigns a global."""
    if isinstance(node, ast.Global):
        yield from node.names
    elif is_top and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    is_top = is_top and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    for child in ast.iter_child_nodes(node):
        yield from _bound_names(child, is_top)


def _was_set(written: Any, value: Any) -> bool:
    if not _is_plain(value):  # a container of objects is a registry, which the imports fill
        return type(value) is not type(written)
    return type(value) is not type(written) or value != written


def _is_plain(value: Any) -> bool:
    if type(value) in (*_CONTAINERS, tuple):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in _SCALARS
