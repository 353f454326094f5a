"""metrics.jsonl as columns. It may have millions of rows, so no Python code runs for each, and the cores share them."""

import gc
import struct
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import Damaged, import_extra
from steadyrl.workers import open_pool, usable_cpus

_BYTES_AT_ONCE = 1 << 16  # so that a block's objects stay in the processor's cache
_BYTES_WORTH_A_PROCESS = 50_000_000
_ABSENT = np.full(1, np.nan)
_NUMBERS = {int, float, bool}

Columns = dict[str, np.ndarray]


def read_columns(path: Path) -> Columns:
    """Every number by its dotted path, NaN where a row lacks it."""
    import_extra("orjson", "report", "A report")
    size = path.stat().st_size if path.exists() else 0
    count = min(usable_cpus(), 1 + size // _BYTES_WORTH_A_PROCESS) if size else 0
    ranges = [_ByteRange(path, *ends) for ends in pairwise(np.linspace(0, size, count + 1, dtype=int).tolist())]
    with open_pool("process" if count > 1 else "inline") as pool:
        helpers = [pool.start(partial(_ByteRange, path, it.start, it.stop), name="A reader") for it in ranges[1:]]
        for helper in helpers:
            helper.submit("read")
        parts = [own.read() for own in ranges[:1]] + [helper.result() for helper in helpers]
    for damaged_at, _, _ in parts:
        if damaged_at is not None:
            with path.open("rb") as file:
                line = 1 + file.read(damaged_at).count(b"\n")
            raise Damaged(f"{path}:{line} is damaged: it is not a row of JSON. Delete that line.")
    keys = dict.fromkeys(key for _, _, own in parts for key in own)
    return {key: _joined([(own.pop(key, _ABSENT), rows) for _, rows, own in parts]) for key in keys}


def _joined(pieces: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """A piece of one value stands for all its rows. Half the columns are settings, which then take no memory."""
    if all(len(values) == 1 and values[0] == pieces[0][0][0] for values, _ in pieces):
        return np.broadcast_to(pieces[0][0], sum(rows for _, rows in pieces))
    return np.concatenate([np.broadcast_to(values, rows) for values, rows in pieces])


class _ByteRange:
    """The lines that start between two bytes of the file."""

    def __init__(self, path: Path, start: int, stop: int) -> None:
        self.path, self.start, self.stop = path, start, stop

    def read(self) -> tuple[int | None, int, Columns]:
        """The place of a damaged line, if there is one; the number of rows; the columns."""
        tables: dict[tuple[str, ...], list[tuple[np.ndarray, np.ndarray]]] = {}
        count, was_collecting = 0, gc.isenabled()
        gc.disable()  # JSON has no cycles, and looking for them would double the time
        try:
            for at, lines in self._blocks():
                if (rows := _parsed(lines)) is None:
                    good = next(index for index, line in enumerate(lines) if _parsed([line]) is None)
                    return at + sum(map(len, lines[:good])), 0, {}
                numbers = np.arange(count, count := count + len(rows))
                for keys, table in _tables(rows, "") if rows else ():
                    tables.setdefault(keys, []).append((numbers, table))
        finally:
            if was_collecting:
                gc.enable()
        columns: Columns = {}
        for keys in list(tables):
            numbers, table = (np.concatenate(pieces, -1) for pieces in zip(*tables.pop(keys)))
            for key, values in zip(keys, table):
                if len(numbers) == count:  # the usual case, which needs no copy
                    columns[key] = values[:1] if values.min() == values.max() else values
                    continue
                if key not in columns:
                    columns[key] = np.full(count, np.nan)
                columns[key][numbers] = values
        return None, count, columns

    def _blocks(self) -> Iterator[tuple[int, list[bytes]]]:
        with self.path.open("rb", _BYTES_AT_ONCE) as file:
            if self.start:
                file.seek(self.start - 1)
                file.readline()
            while (at := file.tell()) < self.stop and (lines := file.readlines(_BYTES_AT_ONCE)):
                end = file.tell()
                # The last line of the file may still be being written.
                while lines and (end - len(lines[-1]) >= self.stop or not lines[-1].endswith(b"\n")):
                    end -= len(lines.pop())
                yield at, lines


def _parsed(lines: list[bytes]) -> list[dict[str, Any]] | None:
    import orjson

    try:
        rows = list(map(orjson.loads, filter(bytes.strip, lines)))
    except ValueError:
        return None
    return rows if set(map(type, rows)) <= {dict} else None


def _tables(sections: list[Any], prefix: str) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Keys, and their values [key, row]."""
    keys = list(sections[0]) if type(sections[0]) is dict else []
    if set(map(type, sections)) == {dict} and list(chain.from_iterable(sections)) == keys * len(sections):
        values = list(chain.from_iterable(map(dict.values, sections)))
    else:  # the rows differ in their keys, as when a first episode ends
        sections = [section if type(section) is dict else {} for section in sections]
        keys = list(dict.fromkeys(chain.from_iterable(sections)))
        values = [section.get(key) for section in sections for key in keys]
    pack, numbers, inner = struct.Struct(f"{len(sections)}d").pack, {}, []
    for index, key in enumerate(keys):
        own = values[index :: len(keys)]
        try:
            numbers[prefix + key] = pack(*own)  # several times faster than NumPy's reading of a list
        except struct.error:
            kinds = set(map(type, own))
            if dict in kinds:
                inner.append((own, f"{prefix}{key}."))
            if kinds & _NUMBERS:
                numbers[prefix + key] = pack(*(value if type(value) in _NUMBERS else np.nan for value in own))
    if numbers:
        yield tuple(numbers), np.frombuffer(b"".join(numbers.values())).reshape(len(numbers), -1)
    for section in inner:
        yield from _tables(*section)
