"""Settings as plain data, and the copies that a run keeps of the user's files."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

from steadyrl.core.errors import SettingError
from steadyrl.core.references import ORIGINS, Reference, holds, name_of, original_of
from steadyrl.core.tree import dotted
from steadyrl.core.values import has_mark, is_typed, mark, to_stored
from steadyrl.runs.files import explaining_disk_errors, strict_json, write_atomically

_PLAIN_TYPES = (type(None), str, int, float, bool)


def plain(value: Any, reference: Callable[[Reference], Any]) -> Any:
    """What YAML can hold. An object that it cannot leaves a mark, by which a resume knows to ask for it."""
    if isinstance(value, Reference):
        return reference(value)
    if isinstance(value, BaseModel | Mapping):
        return {key: _section(key, inner, reference) for key, inner in dict(value).items()}
    if isinstance(value, list | tuple):
        return [plain(inner, reference) for inner in value]
    if isinstance(value, PurePath):
        return str(value)
    return value if type(value) in _PLAIN_TYPES else mark(value)


def _section(key: Any, value: Any, reference: Callable[[Reference], Any]) -> Any:
    """The arguments of an env and of its wrappers keep their types."""

    def arguments(own: Mapping[str, Any]) -> dict[str, Any]:
        return {name: reference(it) if isinstance(it, Reference) else to_stored(it) for name, it in own.items()}

    if key == "env_config" and isinstance(value, Mapping):
        return arguments(value)
    if key == "wrappers" and isinstance(value, tuple):
        return [
            [plain(it[0], reference), arguments(it[1])] if type(it) is list else plain(it, reference) for it in value
        ]
    return plain(value, reference)


def holds_objects(value: Any) -> bool:
    """Whether `plain` would lose any of it."""
    return has_mark(plain(value, stored_name))


def check_nothing_is_missing(data: Mapping[str, Any]) -> None:
    for key, value in dotted(data, whole=lambda _, section: type(section) is not dict or is_typed(section)).items():
        if has_mark(value):
            remedy = f"Give it again: Trainer.resume(run, {{{key!r}: ...}})."
            raise SettingError(key, f"was a Python object, which a run folder cannot hold. {remedy}")


def stored_name(reference: Reference) -> str:
    """How a run's config names the user's code: a file by its copy."""
    if not isinstance(reference.target, str):
        return name_of(reference.target)
    if reference.path is None:
        return reference.target
    copy, name = f"code/{_digest(reference.files)}/{reference.path.name}", reference.target.rpartition(":")[2]
    return f"{copy}:{name}" if name else copy


def keep_copy(reference: Reference, code_folder: Path) -> None:
    """Each version of the files has a folder of its own, so that none is ever overwritten."""
    folder = code_folder / _digest(reference.files)
    if reference.path is None or holds(folder, reference.files):
        return
    with explaining_disk_errors(folder):
        for name, content in {ORIGINS: _origins(reference.path), **reference.files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)


def follow_move(path: Path, files: Mapping[str, bytes], code_folder: Path) -> None:
    """The original of a run's copy is gone, and the same files are at `path`: each job may get a new folder."""
    copy = code_folder / _digest(files) / path.name
    if holds(copy.parent, files) and not original_of(copy).exists():
        with explaining_disk_errors(copy):
            write_atomically(copy.with_name(ORIGINS), _origins(path))


def changed_original(reference: Reference) -> Path | None:
    """The user's own file, if the run falls back on its copy because that file, or one it imports, has changed."""
    if reference.path is None:
        return None
    original = original_of(reference.path)
    return original if original != reference.path and original.is_file() else None


def _origins(path: Path) -> bytes:
    return strict_json({"format_version": 1, "files": {path.name: str(path)}}).encode()


def _digest(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:8]
