"""Writing that survives a kill or a power cut, and the version that every format carries."""

import errno
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import Damaged, InputError, RunError


def write_atomically(path: Path, content: bytes | str | Iterable[bytes]) -> None:
    """A reader finds the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            content = content.encode() if isinstance(content, str) else content
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Makes a rename last. Windows and some network file systems have no way to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def explaining_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space or lower checkpoint.keep" if is_full else "Make the folder writable"
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are whole. "
            f"{remedy}, or move the run's folder, and then resume."
        ) from error


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser reads: NaN and infinity become null."""
    try:
        return json.dumps(value, allow_nan=False, indent=indent)
    except (TypeError, ValueError):  # most rows hold neither these nor NumPy's types, and need no copy
        return json.dumps(_plain(value), allow_nan=False, indent=indent)


def json_copy(value: Any) -> Any:
    """A copy that is what reading the value's JSON would give."""
    return json.loads(strict_json(value))


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def refuse_newer(path: Path | str, version: int, known: int) -> None:
    if version > known:
        raise InputError(
            f"{path} has format version {version}, and this steadyrl reads up to {known}. "
            "Upgrade with: pip install --upgrade steadyrl"
        )


class Log:
    """A JSON-lines file that only grows, until a resume cuts it back to its length at the checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        """In bytes."""
        return self.path.stat().st_size if self.path.exists() else 0

    def append(self, row: Mapping[str, Any]) -> None:
        line = f"{strict_json(row)}\n".encode()
        with explaining_disk_errors(self.path), self.path.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a kill or a full disk tore the last row
                    file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            file.write(line)

    def sync(self) -> None:
        with explaining_disk_errors(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def truncate(self, size: int) -> None:
        """Never lengthens the file."""
        if size < self.size:
            with explaining_disk_errors(self.path):
                os.truncate(self.path, size)

    def read(self) -> list[dict[str, Any]]:
        """Every whole row."""
        *lines, _torn = (self.path.read_bytes() if self.path.exists() else b"").split(b"\n")
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except ValueError:
                raise Damaged(f"{self.path}:{number} is damaged: it is not JSON. Delete that line.") from None
        return rows
