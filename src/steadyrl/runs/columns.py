"""metrics.jsonl as columns. It may have millions of rows, so no Python code runs for each, and the cores share them."""

import gc
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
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
    reader = ColumnReader(path)
    reader.update()
    if reader.damage:
        raise Damaged(reader.damage)
    return reader.columns


class ColumnReader:
    """Follows a file that grows, and that a resume may cut back. It leaves out damaged lines, and names the first."""

    columns: Columns
    damage: str
    _rows: int
    _end: int
    _last_line: bytes

    def __init__(self, path: Path) -> None:
        import_extra("orjson", "report", "A report")
        self._path = path
        self._forget()

    def update(self) -> None:
        """Reads the lines that are new."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if size < self._end or not self._is_continued():
            self._forget()
        if size == self._end:
            return
        parts = _read_in_parts(self._path, self._end, size)
        for part in parts:
            if part.damaged_at is not None and not self.damage:
                with self._path.open("rb") as file:
                    line = 1 + file.read(part.damaged_at).count(b"\n")
                self.damage = f"{self._path}:{line} is damaged: it is not a row of JSON. Delete that line."
            if part.last_line:
                self._end, self._last_line = part.end, part.last_line
        tables = [it for it in [(self._rows, self.columns), *((it.rows, it.columns) for it in parts)] if it[0]]
        keys = dict.fromkeys(key for _, own in tables for key in own)
        self.columns = {key: _joined([(own.pop(key, _ABSENT), rows) for rows, own in tables]) for key in keys}
        self._rows = sum(rows for rows, _ in tables)

    def _forget(self) -> None:
        self.columns, self.damage = {}, ""
        self._rows, self._end, self._last_line = 0, 0, b""

    def _is_continued(self) -> bool:
        """The size cannot tell, since a resumed run may have grown past it again. A row has its time, so it can."""
        if not self._last_line:
            return True
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._last_line))
            return file.read(len(self._last_line)) == self._last_line


@dataclass
class _Part:
    rows: int = 0
    columns: Columns = field(default_factory=dict)
    end: int = 0  # the byte after `last_line`
    last_line: bytes = b""
    damaged_at: int | None = None


def _read_in_parts(path: Path, start: int, stop: int) -> list[_Part]:
    wanted = 1 + (stop - start) // _BYTES_WORTH_A_PROCESS
    count = min(usable_cpus(), wanted) if wanted > 1 else 1  # asking takes longer than reading a few rows
    first, *others = pairwise(np.linspace(start, stop, count + 1, dtype=int).tolist())
    with open_pool("process" if others else "inline") as pool:
        helpers = [pool.start(partial(_ByteRange, path, *ends), name="A reader") for ends in others]
        for helper in helpers:
            helper.submit("read")
        return [_ByteRange(path, *first).read(), *(helper.result() for helper in helpers)]


def _joined(pieces: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """A piece of one value stands for all its rows. Half the columns are settings, which then take no memory."""
    first = pieces[0][0][0]
    if all((len(values) == 1 or values.strides == (0,)) and values[0] == first for values, _ in pieces):
        return np.broadcast_to(first, sum(rows for _, rows in pieces))
    return np.concatenate([np.broadcast_to(values, rows) for values, rows in pieces])


class _ByteRange:
    """The lines that start between two bytes of the file."""

    def __init__(self, path: Path, start: int, stop: int) -> None:
        self.path, self.start, self.stop = path, start, stop

    def read(self) -> _Part:
        part = _Part()
        tables: dict[tuple[str, ...], list[tuple[np.ndarray, np.ndarray]]] = {}
        count, was_collecting = 0, gc.isenabled()
        gc.disable()  # JSON has no cycles, and looking for them would double the time
        try:
            for at, lines in self._blocks():
                if (rows := _parsed(lines)) is None:
                    each = [_parsed([line]) for line in lines]
                    rows = [row for own in each for row in own or ()]
                    if part.damaged_at is None:
                        part.damaged_at = at + sum(map(len, lines[: each.index(None)]))
                if lines:
                    part.end, part.last_line = at + sum(map(len, lines)), lines[-1]
                numbers = np.arange(count, count := count + len(rows))
                for keys, table in _tables(rows, "") if rows else ():
                    tables.setdefault(keys, []).append((numbers, table))
        finally:
            if was_collecting:
                gc.enable()
        part.rows, columns = count, part.columns
        for keys in list(tables):
            numbers, table = (np.concatenate(pieces, -1) for pieces in zip(*tables.pop(keys)))
            for key, values in zip(keys, table):
                if len(numbers) == count:  # the usual case, which needs no copy
                    columns[key] = values[:1] if values.min() == values.max() else values
                    continue
                if key not in columns:
                    columns[key] = np.full(count, np.nan)
                columns[key][numbers] = values
        return part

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
