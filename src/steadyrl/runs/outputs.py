"""Files that the user asks for by name: reports, exports, converted configs."""

import os
from pathlib import Path

from steadyrl.core.errors import InputError
from steadyrl.runs.files import write_atomically


def write_output(path: str | os.PathLike[str], content: bytes | str) -> Path:
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another place.") from None
    return file
