"""Files that the user asks for by name: reports, exports, converted configs."""

import itertools
import os
import warnings
from pathlib import Path

from steadyrl.core.errors import InputError
from steadyrl.runs.files import write_atomically
from steadyrl.runs.folder import RunFolder


def write_output(path: str | os.PathLike[str], content: bytes | str) -> Path:
    """Text is replaced. Any other file of that name may be the only copy of a policy, and is kept under another."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if RunFolder.owns(file):
        raise InputError(f"{path} is among the files that a run or a saved policy consists of. Name another place.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.is_file() and (earlier := file.read_bytes()) != content and b"\0" in earlier:
            names = (file.with_name(f"{file.stem}.earlier-{number}{file.suffix}") for number in itertools.count(1))
            write_atomically(kept := next(name for name in names if not name.exists()), earlier)
            warnings.warn(f"{path} held something else, which is kept as {kept.name}.", RuntimeWarning, stacklevel=3)
        write_atomically(file, content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another place.") from None
    return file
