"""Writes YAML that means the same to every reader, whether it follows YAML 1.1 (PyYAML) or 1.2."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from steadyrl.core.errors import SettingError
from steadyrl.core.yaml_reader import read_scalar

_WIDTH = 80


def to_yaml(data: Mapping[Any, Any]) -> str:
    """Keys stay in order and short lists on one line. A value that is not plain data is a SettingError."""
    return "".join(f"{line}\n" for line in _block(data, "")) or "{}\n"


def _block(value: Any, path: str) -> Iterator[str]:
    is_mapping = isinstance(value, Mapping)
    for key, item in value.items() if is_mapping else enumerate(value):
        lead = f"{_inline(key, path)}:" if is_mapping else "-"
        inline = _inline(item, f"{path}{key}.")
        if (isinstance(item, Mapping) and item) or (isinstance(item, list | tuple) and len(inline) > _WIDTH):
            yield lead
            yield from (f"  {line}" for line in _block(item, f"{path}{key}."))
        else:
            yield f"{lead} {inline}"


def _inline(value: Any, path: str) -> str:
    match value:
        case np.bool_() | np.integer() | np.floating():
            return _inline(value.item(), path)
        case None:
            return "null"
        case bool() | int():
            return str(value).lower()
        case float():
            # YAML 1.1 takes 1e-05, without a point, as text.
            return re.sub(r"(inf|nan)", r".\1", re.sub(r"^(-?\d+)e", r"\1.0e", repr(value)))
        case str() | PurePath():
            return _text(str(value))
        case list() | tuple():
            return "[" + ", ".join(_inline(item, f"{path}{index}.") for index, item in enumerate(value)) + "]"
        case Mapping():
            pairs = (f"{_inline(key, path)}: {_inline(item, f'{path}{key}.')}" for key, item in value.items())
            return "{" + ", ".join(pairs) + "}"
    raise SettingError(
        path.removesuffix("."), f"is a {type(value).__name__}, which YAML cannot hold. Use numbers, text and lists."
    )


def _text(text: str) -> str:
    is_word = re.fullmatch(r"[A-Za-z/][\w./-]*(:[\w./-]+)*", text, re.ASCII) and text.lower() not in ("y", "n")
    if is_word and read_scalar(text) == text:
        return text
    escaped = (c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in text)
    return '"' + "".join(escaped).replace('"', '\\"') + '"'
