"""Decides whether the code that a stored run or policy holds, or names, may run.

A folder cannot vouch for itself, so the evidence lies outside it: a record of the code that this user has trained with,
or the user's own file of the same contents.
"""

import hashlib
import importlib
import os
import re
import socket
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from steadyrl.core.errors import SettingError
from steadyrl.core.provenance import find_spec, is_library, is_owned, is_users, module_file
from steadyrl.core.references import Reference, holds

# Their classes are envs, wrappers, layers and optimisers, which run nothing that they are given.
_HARMLESS = ("steadyrl.tasks", "torch.optim", "torch.nn", "gymnasium.envs", "gymnasium.wrappers", "pettingzoo.utils")
_UNRECORDED_FORMAT = 1  # runs of this format were made without a record of their code

_trained_with: set[str] = set()  # the record, for a process whose home cannot be written


@dataclass(frozen=True)
class StoredCode:
    key: str  # of the setting
    name: str  # as it is stored: package.module:name, file.py:name, or a command
    files: Mapping[str, bytes] = field(default_factory=dict)  # the file, with what it imports from its folder
    original: Path | None = None  # the file that these are said to be a copy of, or the folder of a command
    is_command: bool = False

    @classmethod
    def of(cls, reference: Reference) -> "StoredCode":
        """Of a file."""
        return cls(reference.key, str(reference.target), reference.files, reference.path)

    @property
    def module(self) -> str | None:
        where = self.name.rpartition(":")[0]
        return None if self.files or self.is_command or where.endswith(".py") else where


def remember(code: Iterable[StoredCode], folder: Path) -> None:
    """Records that this user trains with it, in the run `folder`."""
    for digest in {_digest(it, folder) for it in code}:
        _trained_with.add(digest)
        with suppress(OSError):
            _record().mkdir(parents=True, exist_ok=True)
            (_record() / digest).touch()


def refuse_foreign(code: Iterable[StoredCode], folder: Path, format_version: int) -> None:
    """`folder` is the run, or the policy if it came alone."""
    for it in code:
        if not _is_own(it, folder) and not (format_version == _UNRECORDED_FORMAT and _looks_own(it, folder)):
            what = Path(it.name).name if it.files else it.name
            raise SettingError(
                it.key,
                f"would run {what:.200}, which {folder} {'holds' if it.files else 'names'}, and which is not known to "
                "be your own code. It could do anything that you can. If you trust whoever made it, pass --trust-code, "
                "or trust_code=True in Python.",
            )


def _is_own(code: StoredCode, folder: Path) -> bool:
    if (digest := _digest(code, folder)) in _trained_with or os.path.exists(_record() / digest):  # noqa: PTH110
        return True
    if code.module is None:
        return _is_users_file(code, folder)
    return not _brought(code, folder) and _is_harmless(code.module, code.name.rpartition(":")[2])


def _looks_own(code: StoredCode, folder: Path) -> bool:
    """For want of a record: the run was written on this host, and what it points at is the user's."""
    written_here = False
    with suppress(OSError, ValueError):
        writer = folder / ".writer"
        written_here = is_owned(writer) and writer.read_text().endswith(f" on {socket.gethostname()}")
    if code.module is None:
        place = code.original if code.is_command else code.original and code.original.parent
        return written_here and place is not None and is_users(place, outside=folder / "code")
    name, paths = code.name.rpartition(":")[2], _files_of(code.module)
    if not paths or code.module.partition(".")[0] in sys.stdlib_module_names:
        return False
    if all(map(is_library, paths)):
        return written_here or bool("." not in code.module and re.search(r"-v\d+$", name))
    return (written_here or "." not in name) and all(is_users(path, outside=folder) for path in paths)


def _is_users_file(code: StoredCode, folder: Path) -> bool:
    if not code.files or code.original is None or not is_users(code.original, outside=folder):
        return False
    if code.original.name not in code.files or not holds(code.original.parent, code.files):
        return False
    # A dotted name could reach through the user's file into a module that it imports.
    owner, dot, _ = Path(code.name).name.partition(":")[2].partition(".")
    return not dot or f"class {owner}".encode() in code.files[code.original.name]


def _is_harmless(module: str, name: str) -> bool:
    if module == "__main__":  # the running script's own, or absent and so to be given again
        found = vars(sys.modules[module]).get(name.partition(".")[0])
        return found is None or (("." not in name or "<" in name) and getattr(found, "__module__", "") == module)
    if not (top := module.partition(".")[0]) or not (top in sys.modules or find_spec(top)):
        return True  # nothing can run, and loading it will say what is missing
    home = next((it for it in _HARMLESS if f"{module}.".startswith(f"{it}.")), None)
    if home is None or not name.isidentifier():
        return False
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception:  # loading it will say what is wrong
        return True
    return isinstance(found, type) and found.__module__.startswith(home)


def _files_of(module: str) -> list[Path]:
    """Those that importing it would run."""
    parts = [] if module == "__main__" else module.split(".")
    return [path for depth in range(len(parts)) if (path := module_file(".".join(parts[: depth + 1])))]


def _brought(code: StoredCode, folder: Path) -> list[Path]:
    """A run may come with a module that has the name of one of the user's."""
    return [it for it in _files_of(code.module or "") if it.is_relative_to(folder.resolve()) and not is_library(it)]


def _digest(code: StoredCode, folder: Path) -> str:
    """A file runs among the others in its original's folder, so that place is a part of what is trusted."""
    what = (Path(code.name).name, sorted(code.files.items())) if code.files else code.name
    places = [str(it) for it in (code.original, *_brought(code, folder))]
    return hashlib.sha256(repr((what, places)).encode()).hexdigest()[:32]


def _record() -> Path:
    return platformdirs.user_data_path("steadyrl") / "own-code"
