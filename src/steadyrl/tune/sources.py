"""The user's source files as a study found them, so that an edit while it runs reaches none of its trials."""

import ast
import contextlib
import functools
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from steadyrl.core import references

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = tuple(f"{Path(folder).resolve()}{os.sep}" for folder in [*_INSTALLED, str(Path(__file__).parents[1])])


class Sources:
    """Finds files without running any, and keeps each as it was first read."""

    def __init__(self) -> None:
        self.files: dict[Path, bytes] = {}
        self._trees: dict[Path, ast.Module] = {}

    def of_module(self, name: str) -> list[str]:
        """The user's code that `import name` runs, without its comments and layout."""
        return self._with_imports(_files_of(name, []), [])

    def of_setting(self, value: str, folder: Path) -> list[str]:
        """The same, if a setting names code as `file.py:name` or `package.module:name`."""
        where, _, _ = value.rpartition(":")
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # any text may come here
            if where.endswith(".py") and (file := (folder / Path(where).expanduser()).resolve()).is_file():
                return self._with_imports([file], [file.parent])
        return self.of_module(where)

    def keep_imported(self) -> None:
        for _, file in own_modules():
            self._read(file)

    def tree(self, file: Path) -> ast.Module:
        if file not in self._trees:
            self._trees[file] = _parsed(self._read(file))
        return self._trees[file]

    def _read(self, file: Path) -> bytes:
        if file not in self.files:
            self.files[file] = file.read_bytes()
        return self.files[file]

    def _with_imports(self, waiting: list[Path], folders: list[Path]) -> list[str]:
        texts: dict[Path, str] = {}
        while waiting:
            if (file := waiting.pop().resolve()) not in texts:
                texts[file] = ast.unparse(self.tree(file))
                waiting += _imported_by(self.tree(file), file, folders)
        return sorted(texts.values())


@functools.cache
def is_own(file: str) -> bool:
    """Whether code is the user's, and not an installed library's."""
    return not file.startswith(("<frozen", *_LIBRARIES)) and not str(Path(file).resolve()).startswith(_LIBRARIES)


def own_modules() -> Iterator[tuple[str, Path]]:
    """The user's modules that have been imported here, each with its file."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module must not be woken
        if isinstance(file, str) and file.endswith(".py") and is_own(file) and os.access(file, os.R_OK):
            yield name, Path(file).resolve()


def pin(files: Mapping[Path, bytes]) -> None:
    """From now on, this process runs `files` in place of what is on the disk."""
    references.pinned_sources.update(files)
    sys.meta_path.insert(0, _PinnedFinder())


class _PinnedFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = spec_from_later_finders(self, name, path, target)
        file = spec.loader.path if spec and type(spec.loader) is SourceFileLoader else None
        if spec and file and is_own(file) and Path(file).resolve() in references.pinned_sources:
            spec.loader = _PinnedLoader(name, file)
        return spec


class _PinnedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(references.pinned_sources[Path(self.path).resolve()], self.path)


def spec_from_later_finders(finder: Any, name: str, path: Any, target: Any) -> ModuleSpec | None:
    """What an import would find without this hook."""
    later = [each for each in sys.meta_path[sys.meta_path.index(finder) + 1 :] if hasattr(each, "find_spec")]
    return next(filter(None, (each.find_spec(name, path, target) for each in later)), None)


def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # a trial will say what is wrong with it
        return ast.parse("")


def _imported_by(tree: ast.Module, file: Path, folders: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            package = file.parents[min(node.level, len(file.parents)) - 1]
            for alias in node.names:
                name = f"{node.module or ''}.{alias.name}".lstrip(".")
                yield from _files_along(package, name.split(".")) if node.level else _files_of(name, folders)


def _files_of(module: str, folders: list[Path]) -> list[Path]:
    top, *below = module.split(".")
    if not top.isidentifier():
        return []
    places = [folder / top for folder in folders]
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(top)) and (spec.has_location or spec.submodule_search_locations):
            places += map(Path, spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")])
    return [file for place in places for file in _files_along(place, below) if is_own(str(file))]


def _files_along(place: Path, names: list[str]) -> list[Path]:
    steps = [place.joinpath(*names[:count]) for count in range(len(names) + 1)]
    return [file for step in steps for file in (Path(f"{step}.py"), step / "__init__.py") if file.is_file()]
