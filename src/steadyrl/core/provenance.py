"""Whose a file of code is, and which of the user's modules a piece of code imports. Nothing here runs any."""

import ast
import contextlib
import dis
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

from steadyrl.core.urls import is_downloaded

_LIBRARIES = re.compile(r"/(site-packages|dist-packages|lib(64)?/python[\d.]+t?)/")
_HOMES = tuple(f"{it.resolve().as_posix()}/" for it in (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]))


def is_library(path: Path) -> bool:
    text = f"{path.as_posix()}/"
    return bool(_LIBRARIES.search(text)) or text.startswith(_HOMES)


@cache
def is_own(file: str) -> bool:
    """Whether code that runs here is the user's, and not an installed library's."""
    return not (file.startswith("<frozen") or is_library(Path(file)) or is_library(Path(file).resolve()))


def is_users(path: Path, *, outside: Path) -> bool:
    """Whether a path that a stored run gives is one of this user's own: no library's, and no part of what came."""
    try:
        is_direct = path.resolve(strict=True) == path  # not relative, and not by a link such as /proc/self/cwd
        came = path.is_relative_to(outside.resolve()) or is_downloaded(path)
        return is_direct and is_owned(path) and not is_library(path) and not came
    except (OSError, ValueError):
        return False


def is_owned(path: Path) -> bool:
    return not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()


def find_spec(name: str, path: Any = None, target: Any = None, *, after: Any = None) -> ModuleSpec | None:
    """What an import would find, if nothing were loaded yet. An import hook asks the finders `after` itself."""
    finders = sys.meta_path[sys.meta_path.index(after) + 1 :] if after else sys.meta_path
    return next(filter(None, (it.find_spec(name, path, target) for it in finders if hasattr(it, "find_spec"))), None)


def module_file(name: str) -> Path | None:
    """Unlike `importlib.util.find_spec`, it does not import the packages above it."""
    top, *rest = name.split(".")
    if not top or not (spec := find_spec(top)):
        return None
    if not rest and spec.has_location:
        return Path(str(spec.origin)).resolve()
    return _file_in(spec.submodule_search_locations or (), rest)


def users_modules(names: Iterable[str], folders: Iterable[Path] = ()) -> dict[str, Path]:
    """Those of these modules, and of all that they import in turn, that belong to no library. `folders` come first."""
    found: dict[str, Path] = {}
    waiting, seen = list(names), {"", "__main__"}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        path = _file_in(folders, name.split(".")) or module_file(name)
        if path and is_library(path):
            continue
        waiting.append(name.rpartition(".")[0])
        if path and path.suffix == ".py":
            found[name] = path
            waiting += imports_of(path.read_bytes(), name if path.stem == "__init__" else name.rpartition(".")[0])
    return found


def _file_in(folders: Iterable[str | Path], names: list[str]) -> Path | None:
    places = (Path(folder, *names) for folder in folders)
    files = (file for place in places for file in (place / "__init__.py", place.with_name(f"{place.name}.py")))
    return next((file.resolve() for file in files if file.is_file()), None)


def imports_of(source: bytes, package: str = "") -> Iterator[str]:
    """Every name that may be a module. `package` is where relative imports start."""
    for node in ast.walk(parsed(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            base = ".".join(filter(None, [*above, node.module]))
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def imported_in_body(function: FunctionType) -> Iterator[str]:
    steps, package = instructions_of(function.__code__), function.__globals__.get("__package__")
    for level, members, step in zip(steps, steps[1:], steps[2:]):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from [f"{module}.{member}" for member in members.argval or ()] or [module]


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Its bytecode, with that of the functions within it."""
    inner = [step for each in code.co_consts if isinstance(each, CodeType) for step in instructions_of(each)]
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"] + inner


def slots_of(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name, it in vars(base).items() if type(it) is MemberDescriptorType]


def normalized(source: bytes) -> str:
    """The code without its comments and layout."""
    return ast.unparse(parsed(source))


@lru_cache(256)
def parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])  # running the file will say what is wrong with it
