"""Whose a file of code is, and which of the user's modules a piece of code imports. Nothing here runs any."""

import ast
import contextlib
import dis
import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType

_LIBRARIES = re.compile(r"/(site-packages|dist-packages|lib(64)?/python[\d.]+t?)/")


def is_library(path: Path) -> bool:
    homes = (sysconfig.get_path("stdlib"), Path(__file__).parents[1])
    return bool(_LIBRARIES.search(f"{path.as_posix()}/")) or any(path.is_relative_to(home) for home in homes)


def is_users(path: Path, *, outside: Path) -> bool:
    """Whether a path that a stored run gives is one of this user's own: no library's, and no part of what came."""
    try:
        is_direct = path.resolve(strict=True) == path  # not relative, and not by a link such as /proc/self/cwd
        is_owned = not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()
    except (OSError, ValueError):
        return False
    return is_direct and is_owned and not is_library(path) and not path.is_relative_to(outside.resolve())


def module_file(name: str) -> Path | None:
    """Unlike `importlib.util.find_spec`, it does not import the packages above it."""
    top, *rest = name.split(".")
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None) if top else None
    if spec is None:
        return None
    if not rest and spec.has_location:
        return Path(str(spec.origin)).resolve()
    places = (Path(folder, *rest) for folder in spec.submodule_search_locations or ())
    files = (file for place in places for file in (place / "__init__.py", place.with_name(f"{place.name}.py")))
    return next((file.resolve() for file in files if file.is_file()), None)


def users_modules(names: Iterable[str]) -> dict[str, Path]:
    """Those of these modules, and of all that they import in turn, that belong to no library."""
    found: dict[str, Path] = {}
    waiting, seen = list(names), set(sys.stdlib_module_names) | {"", "__main__"}
    while waiting:
        name = waiting.pop()
        top = name.partition(".")[0]
        if name in seen or top in sys.stdlib_module_names:
            continue
        seen.add(name)
        path = module_file(name)
        if path and is_library(path):
            continue
        waiting.append(name.rpartition(".")[0])
        if path and path.suffix == ".py":
            found[name] = path
            waiting += imports_of(path.read_bytes(), name if path.stem == "__init__" else name.rpartition(".")[0])
    return found


def imports_of(source: bytes, package: str = "") -> Iterator[str]:
    """Every name that may be a module. `package` is where relative imports start."""
    for node in ast.walk(_parsed(source)):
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
    """With those of the functions within it."""
    inner = [step for each in code.co_consts if isinstance(each, CodeType) for step in instructions_of(each)]
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"] + inner


def digests_of(source: bytes) -> list[str]:
    """Of the text, and of the code without comments and layout, which another Python may print differently."""
    code = ast.unparse(_parsed(source)).encode() or source
    return [hashlib.sha256(text).hexdigest()[:16] for text in (source, code)]


@lru_cache(256)
def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])  # running the file will say what is wrong with it
