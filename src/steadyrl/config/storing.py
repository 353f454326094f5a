"""Settings as plain data, and the copies that a run keeps of the user's files."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

from steadyrl.core.errors import SettingError
from steadyrl.core.references import ORIGINS, Reference, holds, name_of
from steadyrl.core.tree import dotted
from steadyrl.runs.files import explaining_disk_errors, strict_json, write_atomically

_GIVEN_IN_PYTHON = "<given in Python: {}>"
_PLAIN_TYPES = (type(None), str, int, float, bool)


def plain(value: Any, reference: Callable[[Reference], Any]) -> Any:
    """What YAML can hold. An object that it cannot leaves a mark, by which a resume knows to ask for it."""
    if isinstance(value, Reference):
        return reference(value)
    if isinstance(value, BaseModel | Mapping):
        return {key: plain(inner, reference) for key, inner in dict(value).items()}
    if isinstance(value, list | tuple):
        return [plain(inner, reference) for inner in value]
    if isinstance(value, PurePath):
        return str(value)
    if type(value) in _PLAIN_TYPES:
        return value
    return _GIVEN_IN_PYTHON.format(type(value).__name__)


def holds_objects(value: Any) -> bool:
    """Whether `plain` would lose any of it."""
    if isinstance(value, BaseModel | Mapping):
        return any(map(holds_objects, dict(value).values()))
    if isinstance(value, list | tuple):
        return any(map(holds_objects, value))
    return not (isinstance(value, Reference | PurePath) or type(value) in _PLAIN_TYPES)


def check_nothing_is_missing(data: Mapping[str, Any]) -> None:
    for key, value in dotted(data).items():
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, str) and inner.startswith(_GIVEN_IN_PYTHON.partition("{")[0]):
                remedy = f"Give it again: Trainer.resume(run, {{{key!r}: ...}})."
                raise SettingError(key, f"was a Python object, which a run folder cannot hold. {remedy}")


def stored_name(reference: Reference) -> str:
    """How a run's config names the user's code: a file by its copy."""
    if not isinstance(reference.target, str):
        return name_of(reference.target)
    if reference.path is None:
        return reference.target
    return f"code/{_digest(reference)}/{reference.path.name}:{reference.target.rpartition(':')[2]}".removesuffix(":")


def keep_copy(reference: Reference, code_folder: Path) -> None:
    """Each version of the files has a folder of its own, so that none is ever overwritten."""
    folder = code_folder / _digest(reference)
    if reference.path is None or holds(folder, reference.files):
        return
    origins = {"format_version": 1, "files": {reference.path.name: str(reference.path)}}
    with explaining_disk_errors(folder):
        for name, content in {ORIGINS: strict_json(origins).encode(), **reference.files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)


def changed_original(reference: Reference) -> Path | None:
    """The user's own file, if the run falls back on its copy because that file, or one it imports, has changed."""
    if reference.path is None or not (origins := reference.path.with_name(ORIGINS)).is_file():
        return None
    original = Path(json.loads(origins.read_text())["files"].get(reference.path.name, reference.path))
    return original if original != reference.path and original.is_file() else None


def _digest(reference: Reference) -> str:
    return hashlib.sha256(repr(sorted(reference.files.items())).encode()).hexdigest()[:8]
