"""metrics.jsonl as columns. It may have millions of rows, so no Python code runs for each."""

import gc
from collections.abc import Iterator
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import Damaged, import_extra

_BYTES_AT_ONCE = 1 << 18  # so that a block's objects stay in the processor's cache

Columns = dict[str, np.ndarray]


def read_columns(path: Path) -> Columns:
    """Every number by its dotted path, NaN where a row lacks it."""
    pieces: dict[str, list[tuple[int, np.ndarray]]] = {}
    count, was_collecting = 0, gc.isenabled()
    gc.disable()  # JSON has no cycles, and looking for them would double the time
    try:
        for rows in _blocks(path):
            for key, values in _columns(rows, ""):
                pieces.setdefault(key, []).append((count, values))
            count += len(rows)
    finally:
        if was_collecting:
            gc.enable()
    columns = {}
    for key in list(pieces):
        columns[key] = column = np.full(count, np.nan)
        for start, values in pieces.pop(key):
            column[start : start + len(values)] = values
    return columns


def _blocks(path: Path) -> Iterator[list[Any]]:
    orjson, number = import_extra("orjson", "report", "A report"), 0
    if not path.exists():
        return
    with path.open("rb", _BYTES_AT_ONCE) as file:
        while lines := file.readlines(_BYTES_AT_ONCE):
            whole = lines if lines[-1].endswith(b"\n") else lines[:-1]  # the last may still be being written
            try:
                rows = list(map(orjson.loads, whole))
            except ValueError:
                rows = [_row(orjson, line, path, at) for at, line in enumerate(whole, number + 1) if line.strip()]
            number += len(lines)
            if rows:
                yield rows


def _row(orjson: Any, line: bytes, path: Path, number: int) -> Any:
    try:
        return orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
    except ValueError:
        raise Damaged(f"{path}:{number} is damaged: it is not JSON. Delete that line.") from None


def _columns(sections: list[Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    try:
        keys = list(sections[0])
        if sum(map(len, sections)) != len(keys) * len(sections):
            raise KeyError
        by_key = [list(map(itemgetter(key), sections)) for key in keys]
    except (KeyError, TypeError):  # the rows differ in their keys, as when a first episode ends
        sections = [section if isinstance(section, dict) else {} for section in sections]
        keys = list({key: None for section in sections for key in section})
        by_key = [list(map(dict.get, sections, repeat(key))) for key in keys]
    for key, values in zip(keys, by_key):
        try:
            numbers = np.fromiter(values, float, len(values))
        except (TypeError, ValueError):
            if any(isinstance(value, dict) for value in values):
                yield from _columns(values, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", numbers
