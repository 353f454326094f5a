"""Finds the user's code that a config names: `package.module:name`, `file.py:name`, or a callable itself."""

import importlib
import inspect
import json
import os
import sys
import tempfile
import traceback
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, reduce
from pathlib import Path
from typing import Any

from steadyrl.core.errors import SettingError, SteadyError, suggestion
from steadyrl.core.provenance import find_spec, imports_of

ORIGINS = "origins.json"  # beside a run's copies of the user's files: where each came from
SCRATCH = "_STEADYRL_SCRATCH"  # in a worker: a folder that its server removes, since a worker is ended by a kill

pinned_sources: dict[Path, bytes] = {}  # in a tuner's trial: the user's files as its study found them


@dataclass(frozen=True)
class Reference:
    """The user's object. It carries its source files, so that every worker runs the code that the run began with."""

    key: str  # of the setting that names it
    target: str | Callable[..., Any]  # "module:name", "/folder/file.py:name", or the object
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # the file and what it imports from its folder

    @classmethod
    def find(cls, key: str, target: str | Callable[..., Any], folder: Path) -> "Reference":
        if not isinstance(target, str):
            return cls(key, target)
        where, _, name = target.rpartition(":")
        if not where or not name:
            raise SettingError(key, f"is {target!r}, but it must look like file.py:name or package.module:name.")
        if not where.endswith(".py"):
            reference = cls(key, target)
            return reference if is_importable(where) else cls(key, reference.load())
        path = (folder / Path(where).expanduser()).resolve()
        if not path.is_file():
            raise SettingError(key, f"names the file {where}, but there is no {path}. Paths start from {folder}.")
        return cls.of_files(key, path, name, _with_imports(path))

    @classmethod
    def of_files(cls, key: str, path: Path, name: str, files: dict[str, bytes]) -> "Reference":
        """A run's copy gives way to an unchanged original, which has its data files beside it."""
        original = original_of(path)
        is_unchanged = original.name == path.name and holds(original.parent, files)
        return cls(key, f"{original if is_unchanged else path}:{name}", files)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs the file on arrival in a worker, since what comes next may be of a class that it defines."""
        vars(self).update(state)
        if self.path and self.path.suffix == ".py":
            self.module()

    @property
    def path(self) -> Path | None:
        return Path(str(self.target).rpartition(":")[0]) if self.files else None

    def on_disk(self) -> Path:
        """The file, where another program can read it with the contents that the run began with."""
        assert self.path is not None
        if _runs_in_place(self.path, self.files):
            return self.path
        return Path(_scratch_folder(tuple(self.files.items())).name) / self.path.name

    def load(self) -> Any:
        if not isinstance(self.target, str):
            return self.target
        where, _, name = self.target.rpartition(":")
        module = self.module()
        try:
            return reduce(getattr, name.split("."), module)
        except AttributeError:
            raise SettingError(self.key, f"names {name}, which {where} does not define.{self._hint(module)}") from None

    def instance(self) -> Any:
        """A class is called without arguments; anything else is taken as it is."""
        found = self.load()
        return found() if isinstance(found, type) else found

    def module(self) -> types.ModuleType:
        where = str(self.target).rpartition(":")[0]
        try:
            return _run_file(Path(where), tuple(self.files.items())) if self.files else importlib.import_module(where)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
                remedy = f"Install it, or for a file write {where.replace('.', '/')}.py:NAME."
                raise SettingError(self.key, f"names the module {where}, which cannot be found. {remedy}") from None
            raise SettingError(self.key, f"names {where}, which fails to import:\n{user_traceback(error)}") from None

    def _hint(self, module: types.ModuleType) -> str:
        name = str(self.target).rpartition(":")[2]
        if module.__name__ == "__main__" or "<" in name:
            by_key = f"code={{{self.key!r}: ...}}"
            short = {"env": "env=...", "model.custom": "model=..."}.get(self.key)
            argument = f"{short} (or for load_run, {by_key})" if short else by_key
            return f" It was a Python object that cannot be imported, so give it again in Python, with {argument}"
        return suggestion(name, [known for known in vars(module) if not known.startswith("_")])


@dataclass(frozen=True)
class Code:
    """Marks a setting that names the user's code: `Annotated[Reference | None, Code()]`.

    It is validated twice: as the user wrote it, and again once the config has put a `Reference` in its place.
    """

    or_mapping: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema  # late, like hashlib: each loaded library slows the fork of every trial

        return core_schema.no_info_plain_validator_function(self._read)

    def _read(self, value: Any) -> Any:
        if self.or_mapping and isinstance(value, Mapping):
            return value
        if value is None or isinstance(value, str | Reference) or callable(value):
            return value
        raise ValueError("must be a class or a function, or name one as file.py:name or package.module:name")


def is_importable(module: str) -> bool:
    """Whether a worker could import a module that is loaded here. It never runs the script, and cannot find what
    pytest or a plug-in system loaded from a path; what those define must travel as objects.
    """
    search = (Path().stat().st_ino, *sys.path)  # the path may name the working folder
    return module != "__main__" and (module not in sys.modules or _is_findable(module.partition(".")[0], search))


@cache
def _is_findable(package: str, search: tuple[Any, ...]) -> bool:
    """`search` is only the cache's key: the answer holds until the script changes its folder or its path."""
    return find_spec(package) is not None


def name_of(target: Callable[..., Any]) -> str:
    """How a config file names an object. A lambda or a local class gets a name that cannot be imported."""
    return f"{getattr(target, '__module__', '__main__')}:{getattr(target, '__qualname__', '<object>')}"


def is_loadable(name: str) -> bool:
    """Whether a name that a run stored stands for more than an object of the script that started it."""
    return not name.startswith("__main__:") and "<" not in name


def call_with(target: Callable[..., Any], offered: Mapping[str, Any], **given: Any) -> Any:
    """Calls the user's code with `given`, and with those of the `offered` arguments that it asks for by name."""
    asked = parameters_of(target)
    return target(**{name: value for name, value in offered.items() if name in asked}, **given)


def parameters_of(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except ValueError:  # compiled code may not tell
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def takes_keywords(target: Callable[..., Any]) -> bool:
    """Whether it has `**kwargs`."""
    return any(it.kind is it.VAR_KEYWORD for it in parameters_of(target).values())


def user_traceback(error: BaseException) -> str:
    """The traceback from where it leaves this package."""
    frames, ours = error.__traceback__, (str(Path(__file__).parents[1]), "<frozen", importlib.__file__)
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    link: BaseException | None = error
    while link:  # it may have been raised while one of our own errors was being dealt with
        link.__context__ = None if isinstance(link.__context__, SteadyError) else link.__context__
        link = link.__context__
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def holds(folder: Path, files: Mapping[str, bytes]) -> bool:
    return all((folder / name).is_file() and (folder / name).read_bytes() == text for name, text in files.items())


def original_of(path: Path) -> Path:
    """Where a run's copy says that it came from. Any other file is its own original."""
    try:
        return Path(json.loads(path.with_name(ORIGINS).read_text())["files"][path.name])
    except (OSError, ValueError, LookupError, TypeError):
        return path


def _with_imports(path: Path) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        name = file.relative_to(path.parent).as_posix()
        if name in files:
            continue
        files[name] = pinned_sources[file] if file in pinned_sources else file.read_bytes()
        for module in (it for it in imports_of(files[name]) if it.partition(".")[0]):
            top = path.parent / module.partition(".")[0]
            waiting += top.rglob("*.py") if (top / "__init__.py").is_file() else []
            waiting += filter(Path.is_file, [path.parent / f"{module.replace('.', '/')}.py"])
    return files


def _runs_in_place(path: Path, files: Mapping[str, bytes]) -> bool:
    """Not on another machine, nor after an edit, nor in a run's folder, where anything may have been put beside it."""
    return holds(path.parent, files) and not path.with_name(ORIGINS).exists()


@cache
def _run_file(path: Path, files: tuple[tuple[str, bytes], ...]) -> types.ModuleType:
    import hashlib

    sources = dict(files)
    digest = hashlib.sha256(repr((str(path), files)).encode()).hexdigest()[:12]
    if not _runs_in_place(path, sources):
        path = Path(_scratch_folder(files).name) / path.name
    module = types.ModuleType(f"{path.stem}_{digest}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    for name in sources:  # another folder may have had modules of the same names
        known = sys.modules.get(sibling := name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
        if name != path.name and known and getattr(known, "__file__", None) != str(path.parent / name):
            del sys.modules[sibling]
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(sources[path.name], path, "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
        sys.path.append(str(path.parent))  # for imports made later, without hiding installed packages
    return module


@cache
def _scratch_folder(files: tuple[tuple[str, bytes], ...]) -> tempfile.TemporaryDirectory:
    if parent := os.environ.get(SCRATCH):
        Path(parent).mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = tempfile.TemporaryDirectory(prefix="steadyrl-code-", dir=parent)
    for name, text in files:
        (file := Path(folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text)
    return folder
