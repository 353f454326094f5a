"""What a path or a name given in place of a config means."""

import os
from pathlib import Path

from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError

_CONFIG_ENDINGS, _CODE_ENDINGS = (".yaml", ".yml", ".json"), (".py", ".jl")


def read_source(source: str | os.PathLike[str]) -> Document:
    """A file, or else the name of an env."""
    path = Path(source).expanduser()
    if (path / "config.yaml").is_file():
        raise InputError(f"{path} is a folder. Use `steadyrl resume {path}`, or train from {path / 'config.yaml'}.")
    if path.suffix.lower() in _CONFIG_ENDINGS or (path.is_file() and path.suffix not in _CODE_ENDINGS):
        return Document.read(path)
    return Document.of({"env": os.fspath(source)}, "command line")
