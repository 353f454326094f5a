"""The user's code as a study found it, so that an edit while it runs reaches none of its trials.

With it goes what a script has set in its modules, as by `settings.EPOCHS = 5`, which a trial's import would not bring.
"""

import ast
import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Set
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, NamedTuple

from steadyrl.core import references
from steadyrl.core.provenance import find_spec, imports_of, is_own, normalized, parsed, users_modules
from steadyrl.core.references import is_importable

_DATA = (type(None), bool, int, float, str, bytes, PurePath)
_CONTAINERS = (dict, list, set)
_DEEPEST = 32


class Sources:
    """Finds files without running any, and keeps each as it was first read."""

    def __init__(self) -> None:
        self.files: dict[Path, bytes] = {}
        self.modules = {name: file for name, it in list(sys.modules.items()) if (file := _own_file(it))}
        for file in self.modules.values():
            self._read(file)

    def of_module(self, name: str) -> list[str]:
        """The user's code that `import name` runs, without its comments and layout."""
        if not (files := users_modules([name])) and name in self.modules and name != "__main__":
            return self._of_file(self.modules[name])  # it was loaded from its path
        return self._code(files.values())

    def of_setting(self, value: str, folder: Path) -> list[str]:
        """The same, if a setting names code as `file.py:name` or `package.module:name`."""
        where, _, _ = value.rpartition(":")
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # any text may come here
            if where.endswith(".py") and (file := (folder / Path(where).expanduser()).resolve()).is_file():
                return self._of_file(file)
        return self.of_module(where) if all(map(str.isidentifier, where.split("."))) else []

    def _of_file(self, file: Path) -> list[str]:
        return self._code([file, *users_modules(imports_of(self._read(file)), [file.parent]).values()])

    def _code(self, files: Iterable[Path]) -> list[str]:
        return sorted(normalized(self._read(file)) for file in set(files))

    def _read(self, file: Path) -> bytes:
        if file not in self.files:
            self.files[file] = file.read_bytes()
        return self.files[file]


def _own_file(module: Any) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module must not be woken
    if isinstance(file, str) and file.endswith(".py") and is_own(file) and os.access(file, os.R_OK):
        return Path(file).resolve()
    return None


def pin(files: Mapping[Path, bytes]) -> None:
    """From now on, this process runs `files` in place of what is on the disk."""
    references.pinned_sources.update(files)
    sys.meta_path.insert(0, _PinnedFinder())


class _PinnedFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_spec(name, path, target, after=self)
        file = spec.loader.path if spec and type(spec.loader) is SourceFileLoader else None
        if spec and file and is_own(file) and Path(file).resolve() in references.pinned_sources:
            spec.loader = _PinnedLoader(name, file)
        return spec


class _PinnedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(references.pinned_sources[Path(self.path).resolve()], self.path)


class Attributes(NamedTuple):
    """Of a class or an object that holds settings."""

    values: dict[str, Any]


def module_values(sources: Sources, names: Set[str]) -> dict[str, dict[str, Any]]:
    """By module, the plain data under these names. Other objects are its own, which it builds again in the trial."""
    found = {}
    for name in filter(is_importable, sources.modules):
        module, tree = sys.modules[name], parsed(sources.files[sources.modules[name]])
        found[name] = _data_in(module, names - _set_with_objects(tree, vars(module)), name)
    return {name: values for name, values in found.items() if values}


def restore_values(owner: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        written: Any = getattr(owner, name, None)
        if isinstance(value, Attributes):
            if written is not None:
                restore_values(written, value.values)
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
