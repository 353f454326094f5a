"""Writes the files that the user names, such as reports and exports."""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from steadyrl.core.errors import InputError
from steadyrl.core.urls import checked_url, is_url
from steadyrl.runs import storage
from steadyrl.runs.files import write_atomically
from steadyrl.runs.folder import RunFolder


def write_output(path: str | os.PathLike[str], content: bytes | str) -> Path:
    """Writes a file that the user has named, such as a report or an export, but never over a run's own.

    Text is replaced. Any other file of that name may be the only copy of a policy, and is kept under another.
    """
    file = Path(checked_url(path)) if is_url(path) else Path(path).expanduser()  # a URL is still taken for one

    def names_for(earlier: bytes) -> Iterator[str]:
        if b"\0" in earlier:
            yield from (f"{file.stem}.earlier-{number}{file.suffix}" for number in itertools.count(1))

    if is_url(path):
        storage.write_file(path, content.encode() if isinstance(content, str) else content, names_for)
        return file
    if file.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if RunFolder.owns(file):
        raise InputError(f"{path} is among the files that a run or a saved policy consists of. Name another place.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        names = names_for(earlier) if file.is_file() and (earlier := file.read_bytes()) != content else ()
        if kept := next((name for name in names if not file.with_name(name).exists()), None):
            write_atomically(file.with_name(kept), earlier)
            warnings.warn(f"{path} held something else, which is kept as {kept}.", RuntimeWarning, stacklevel=3)
        write_atomically(file, content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another place.") from None
    return file
