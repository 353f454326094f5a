"""The code that a run's config names, and the check that comes before any of it is loaded."""

import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.core.documents import Document
from steadyrl.core.errors import SettingError
from steadyrl.core.references import ORIGINS, Reference, original_of
from steadyrl.core.urls import is_downloaded
from steadyrl.core.validation import located
from steadyrl.core.values import from_stored, is_typed, names_in
from steadyrl.envs.foreign.launch import find_launch
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.migrations import FORMAT_VERSION
from steadyrl.runs.trust import StoredCode, refuse_foreign

# A colon in any other section may name code.
_DATA = ("env_config", "evaluation", "loggers", "resources", "numerics", "changes", "teams", "stop", "initial_weights")
_HOLD_VALUES = ("env_config", "evaluation", "wrappers")


def opened(document: Document) -> Document:
    """With the types of its env's arguments restored. A run's config must first be known to name only trusted code."""
    check_code(document)
    with located(document):
        typed = {key: _with_types(key, document.data[key]) for key in _HOLD_VALUES if key in document.data}
    return replace(document, data=document.data | typed)


def check_code(document: Document) -> None:
    """What was given since, as an override, is the user's own."""
    file = document.origins[""]
    is_runs = Path(file).name == "config.yaml" and RunFolder.holds_run(document.folder)
    if document.trusted or not (is_runs or is_downloaded(document.folder)):
        return
    code = code_in(document.data, document.folder)
    stored = (it for it in code if f"{document.where(it.key)}:".startswith(f"{file}:"))
    with located(document):
        version = RunFolder.open(document.folder).format_version if is_runs else FORMAT_VERSION
        refuse_foreign(stored, document.folder, version)


def check_doctors_code(folder: RunFolder, trust_code: bool) -> None:
    """A run's own checks are all of its code that the doctor runs."""
    stored = Document.read(folder.config_path).trusting(trust_code)
    check_code(replace(stored, data={"doctor": stored.data.get("doctor")}))


def code_in(data: Mapping[str, Any], folder: Path) -> Iterator[StoredCode]:
    for key, value in data.items():
        if key == "env" and isinstance(value, Mapping):
            yield from _program(value, folder)
        elif key not in _DATA and not (key == "policy_map" and isinstance(value, Mapping)):
            yield from (code for path, name in names_in_section(key, value) for code in _named(path, name, folder))
    for key in _HOLD_VALUES:
        for path, value in _leaves(data.get(key), key):
            yield from (code for name in names_in(value) for code in _named(path, name, folder))


def names_in_section(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each text that may name code, with its dotted path."""
    return ((path, it) for path, it in _leaves(value, key) if names_code(it))


def names_code(value: Any) -> bool:
    return isinstance(value, str) and (":" in value or value.endswith(".jl"))


def with_names(data: Any, rename: Callable[[str], Any]) -> Any:
    if type(data) is dict:
        return {key: with_names(value, rename) for key, value in data.items()}
    if type(data) is list:
        return [with_names(value, rename) for value in data]
    return rename(data) if names_code(data) else data


def _named(key: str, name: str, folder: Path, *, is_julia: bool = False) -> Iterator[StoredCode]:
    """Nothing for a file that is not there."""
    is_julia |= name.endswith(".jl") and key == "env"
    file = name if is_julia else name.rpartition(":")[0]
    if not is_julia and not file.endswith(".py"):
        yield StoredCode(key, name)
    elif os.path.isfile(path := folder / os.path.expanduser(file)):  # noqa: PTH111, PTH113, these never raise
        found: Any = find_launch({"julia": name}, folder)[0].file if is_julia else Reference.find(key, name, folder)
        is_unclaimed_copy = original_of(path) == path and path.with_name(ORIGINS).exists()
        yield StoredCode(key, name, found.files, None if is_unclaimed_copy else original_of(path))


def _program(env: Mapping[str, Any], folder: Path) -> Iterator[StoredCode]:
    if isinstance(file := env.get("julia"), str):
        yield from _named("env.julia", file, folder, is_julia=True)
    place = Path(str(env.get("folder", ".")))
    if "command" in env:
        words = env["command"] if isinstance(env["command"], list | tuple) else [env["command"]]
        yield StoredCode("env.command", shlex.join(map(str, words)), original=place, is_command=True)
    for key, usual in {"executable": "julia", "project": None}.items():
        if env.get(key, usual) != usual:
            yield StoredCode(f"env.{key}", json.dumps(env[key], default=str), original=place, is_command=True)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    is_argument = path.startswith(_HOLD_VALUES) and "." in path
    if not isinstance(value, dict | list | tuple) or (is_argument and is_typed(value)):
        yield path, value
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        if path.startswith("wrappers"):  # one may be written as NAME: ARGUMENTS
            yield path, key
        yield from _leaves(child, f"{path}.{key}")


def _with_types(key: str, section: Any) -> Any:
    if key in ("env_config", "evaluation", "evaluation.env_config") and type(section) is dict:
        return {name: _with_types(f"{key}.{name}", value) for name, value in section.items()}
    try:
        return from_stored(section, lambda name: Reference(key, name).load())
    except SettingError:
        raise
    except ValueError as error:
        raise SettingError(key, f"is not valid: {error}.") from None
