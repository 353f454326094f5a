"""Opens each kind of file as a table with a step in each row, which is read a chunk at a time. Nothing is unpickled."""

import csv
import glob
import itertools
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from steadyrl.core.errors import InputError, SettingError, import_extra, suggestion
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Tree

CHUNK_BYTES = 8 << 20
CLOSING = "(closing)"  # a column that is true in a row with only an episode's last observation
METADATA = "metadata.json"  # stands for a Minari set

_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_PACKED = "BCJNG"  # how base64 of LZ4 begins
_ROWS_AT_ONCE, _HEADER_LINES = 4096, 20
_MINARI_ID = re.compile(r"\w[\w/-]*-v\d+")


class Table(NamedTuple):
    names: list[str]  # nested ones as a/b
    chunks: Callable[[Sequence[str]], Iterator[Tree]]  # of those columns. A column of text is left as text
    spaces: Spaces | None = None  # if the file declares them


def whole_path(path: str | Path, folder: Path) -> str:
    """A Minari set's id stays as it is."""
    place = folder / Path(path).expanduser()
    is_id = _MINARI_ID.fullmatch(str(path)) and not place.exists()
    return str(path if is_id else place.absolute())


def find_files(path: str) -> list[Path]:
    """In the order of their names, with numbers counted as numbers."""
    place = Path(path).expanduser()
    if not place.exists() and _MINARI_ID.fullmatch(path):
        place = _library("minari.storage").get_dataset_path(path)
        if not place.exists():
            problem = f"is {path}, which is no file or folder, and no Minari set on this machine."
            raise SettingError("data.path", f"{problem} If it is a published set, fetch it: minari download {path}")
    for metadata in (place / "data" / METADATA, place / METADATA):
        if metadata.is_file() and b"minari_version" in metadata.read_bytes():
            return [metadata]
    if place.is_dir():
        inside = [it for it in place.rglob("*") if not any(name[0] in "._" for name in it.relative_to(place).parts)]
        found = [it for it in inside if it.is_file() and it.suffix.lower() in _OPENERS]
        for it in inside:  # as log rotation leaves them
            if it.suffix.lower() in _COMPRESSED and Path(it.stem).suffix.lower() in _OPENERS:
                remedy = "Unpack it, or choose the other files with a pattern."
                raise SettingError("data.path", f"holds {it}, which is compressed. {remedy}")
    else:
        found = [place] if place.exists() else [Path(it) for it in glob.glob(str(place))]  # noqa: PTH207
    if not found:
        problem = f"holds no {', '.join(_OPENERS)} file" if place.is_dir() else "does not exist"
        hint = "" if place.exists() else suggestion(place.name, (it.name for it in place.parent.glob("*")))
        raise SettingError("data.path", f"is {place}, which {problem}.{hint or ' Name the stored episodes.'}")
    if len(kinds := sorted({it.suffix.lower() for it in found})) > 1:
        problem = f"holds files of several kinds ({', '.join(kinds)})."
        raise SettingError("data.path", f"{problem} Choose with a pattern, such as {found[0].parent}/*{kinds[0]}")
    return sorted(found, key=lambda it: re.sub(r"\d+", lambda digits: digits[0].zfill(30), str(it)))


@contextmanager
def open_table(file: Path, scratch: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Table]:
    """`scratch` is a folder for temporary files. `is_header` tells a CSV file's names from a title above them."""
    if (suffix := file.suffix.lower()) in _PICKLES:
        raise _pickled(str(file))
    if suffix not in _OPENERS:
        raise InputError(f"{file} is of no known kind. Give a Minari set, or files that end in {', '.join(_OPENERS)}.")
    try:
        with (_minari if file.name == METADATA else _OPENERS[suffix])(file, scratch, is_header) as table:
            yield table
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{file} is not in UTF-8. Save it so, which in a spreadsheet is CSV UTF-8.") from None
    except (ValueError, OSError, EOFError, KeyError, zipfile.BadZipFile, csv.Error, RecursionError) as error:
        if getattr(error, "filename", None) not in (None, str(file)):
            raise  # it is the cache that failed
        reason = str(error).partition("\n")[0][:300].rstrip(".")
        raise InputError(f"{file} cannot be read: {reason}. Correct it, or save it again.") from None


def _library(name: str) -> ModuleType:
    return import_extra(name, "data", "Reading this data")


def _pickled(what: str) -> InputError:
    return InputError(
        f"{what} is pickled, and unpickling could run any code. Save plain arrays of numbers instead. "
        "RLlib does with output_compress_columns=[] and output_write_episodes=False."
    )


def _sliced(file: Path, arrays: Mapping[str, Any]) -> Iterator[Tree]:
    """Observations may have one row more than the rest: the last of the file's last episode."""
    lengths = {name: len(array) if array.shape else 0 for name, array in arrays.items()}
    rows, is_closed = max(lengths.values()), len(set(lengths.values())) > 1
    if rows - min(lengths.values()) > 1 or lengths[next(iter(arrays))] < rows:
        told = ", ".join(f"{name} {length:,}" for name, length in lengths.items())
        raise InputError(f"The arrays of {file} differ in length: {told}. Give each a row for every step.")
    size = max(1, CHUNK_BYTES // max(1, sum(np.asarray(it[:1]).nbytes for it in arrays.values()))) if rows else 1
    for start in range(0, rows, size):
        places = np.arange(start, min(rows, start + size))
        chunk = {name: _padded(np.asarray(it[start : start + size]), len(places)) for name, it in arrays.items()}
        yield chunk | {CLOSING: is_closed & (places == rows - 1)}


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


@contextmanager
def _npz(file: Path, scratch: Path, _: Any) -> Iterator[Table]:
    with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory(dir=scratch) as folder:

        def mapped(name: str, number: int) -> np.ndarray:
            with archive.open(f"{name}.npy") as member, (path := Path(folder, str(number))).open("wb") as copy:
                shutil.copyfileobj(member, copy)
            try:
                return np.load(path, "r")
            except ValueError as error:
                if "object" in str(error):
                    raise _pickled(f"The array {name} of {file}") from None
                raise

        names = [name.removesuffix(".npy") for name in archive.namelist()]
        yield Table(names, lambda wanted: _sliced(file, {it: mapped(it, names.index(it)) for it in wanted}))


@contextmanager
def _hdf5(file: Path, *_: Any) -> Iterator[Table]:
    with (h5py := _library("h5py")).File(file, "r") as opened:
        names: list[str] = []
        opened.visititems(lambda name, it: names.append(name) if isinstance(it, h5py.Dataset) else None)
        yield Table(names, lambda wanted: _sliced(file, {name: opened[name] for name in wanted}))


def open_minari(file: Path) -> Any:
    """The set that has this metadata file."""
    if not {"observation_space", "action_space"} <= json.loads(file.read_bytes()).keys():
        problem = "has no observation_space or no action_space, so Minari would run whatever code it names as its env."
        raise InputError(f"{file} {problem} Add them to it.")
    return _library("minari").MinariDataset(file.parent)


@contextmanager
def _minari(file: Path, *_: Any) -> Iterator[Table]:
    dataset = open_minari(file)
    spaces = Spaces.of(dataset.observation_space, dataset.action_space)

    def columns(episode: Any) -> Tree:
        named = {"observations": episode.observations, "actions": episode.actions, "rewards": episode.rewards}
        named |= {"terminations": episode.terminations, "truncations": episode.truncations}
        named |= {name: it for name, it in (episode.infos or {}).items() if name == "action_mask"}
        rows = len(episode.rewards) + 1
        arrays = {name: _padded(np.asarray(it), rows) for name, it in _flattened(named).items()}
        return arrays | {CLOSING: np.arange(rows) == rows - 1}

    names = list(columns(dataset[0])) if len(dataset) else []
    yield Table(names, lambda _: map(columns, dataset.iterate_episodes()), spaces)


def _flattened(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Dicts and tuples become paths, such as obs/position and obs/0."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        inner = dict(enumerate(value)) if isinstance(value, tuple) else value
        flat |= _flattened(inner, f"{prefix}{key}/") if isinstance(inner, dict) else {f"{prefix}{key}": value}
    return flat


@contextmanager
def _json(file: Path, *_: Any) -> Iterator[Table]:
    """Each line is a step, or one of RLlib's batches, with a list for each column."""

    def lines() -> Iterator[dict[str, Any]]:
        with file.open(encoding="utf-8-sig") as stream:
            for number, line in ((number, line) for number, line in enumerate(stream, 1) if line.strip()):
                try:
                    record = json.loads(line)
                except ValueError:
                    record = None
                if not isinstance(record, dict):
                    raise InputError(f"{file}:{number} is no JSON object. Write one whole object on each line.")
                if record.get("type") == "MultiAgentBatch":
                    batches = list(own.values()) if isinstance(own := record["policy_batches"], dict) else []
                    if len(batches) != 1 or not isinstance(batches[0], dict):
                        raise InputError(f"{file}:{number} has steps of several policies. Save each one's apart.")
                    record = batches[0] | {"type": "SampleBatch"}
                is_batch = record.get("type") == "SampleBatch"
                for name, value in record.items():
                    if is_batch and isinstance(value, list) and value and isinstance(value[0], dict):
                        steps = [_flattened(it) for it in value]
                        record[name] = {key: [it.get(key) for it in steps] for key in steps[0]}
                columns = _flattened(record).items()
                yield {name: it if is_batch and isinstance(it, list) else [it] for name, it in columns}

    def chunks(wanted: Sequence[str]) -> Iterator[Tree]:
        held: dict[str, list[Any]] = {name: [] for name in wanted}
        for record in itertools.chain(lines(), [None]):
            rows = max(map(len, record.values()), default=0) if record else 0
            for name, values in held.items() if record else ():
                values += record.get(name, [None] * rows)  # type: ignore[union-attr]
            if (count := len(held[wanted[0]])) >= _ROWS_AT_ONCE or (record is None and count):
                yield {name: _from_python(file, name, values) for name, values in held.items()}
                held = {name: [] for name in wanted}

    # Many writers leave out a field that is false or null, so the first line need not have them all.
    names = dict.fromkeys(name for record in lines() for name in record)
    outer = {name[: slash.start()] for name in names for slash in re.finditer("/", name)}
    yield Table([name for name in names if name not in outer], chunks)


def _from_python(file: Path, name: str, values: list[Any]) -> np.ndarray:
    """A null stands for a whole row of NaN."""
    example = next((it for it in values if it is not None), np.nan)
    if isinstance(example, bytes) or (isinstance(example, str) and example.startswith(_PACKED)):
        raise _pickled(f"The column {name} of {file}")
    if isinstance(example, str):
        return np.array(["" if it is None else str(it) for it in values])
    try:
        blank = np.full(np.shape(example), np.nan)
        array = np.array([blank if it is None else it for it in values])
        return array.astype(np.float64) if array.dtype.kind in "Ob" else array
    except OverflowError:
        raise InputError(f"The column {name} of {file} holds too large a number. Correct it.") from None
    except (ValueError, TypeError):
        raise InputError(f"The column {name} of {file} must hold as many numbers in every row. Pad it.") from None


@contextmanager
def _parquet(file: Path, *_: Any) -> Iterator[Table]:
    arrow = _library("pyarrow")

    def flat(table: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, column in table.items():
            if arrow.types.is_struct(column.type):
                found |= flat({f"{name}/{it.name}": inner for it, inner in zip(column.type, column.flatten())})
            else:
                found[name] = getattr(column, "storage", column)
        return found

    def as_array(name: str, column: Any) -> np.ndarray:
        values, shape = column, [len(column)]
        while hasattr(values, "value_lengths") and not values.null_count:
            if len(sizes := values.value_lengths().unique()) != 1:
                break
            values, shape = values.flatten(), [*shape, sizes[0].as_py()]
        if not arrow.types.is_primitive(values.type):
            return _from_python(file, name, column.to_pylist())
        is_flag = arrow.types.is_boolean(values.type)
        return (values.cast("float64") if is_flag else values).to_numpy(zero_copy_only=False).reshape(shape)

    def chunks(wanted: Sequence[str]) -> Iterator[Tree]:
        outer = [it for it in opened.schema_arrow.names if any(f"{name}/".startswith(f"{it}/") for name in wanted)]
        for batch in opened.iter_batches(_ROWS_AT_ONCE, columns=outer, use_threads=False):
            columns = flat(dict(zip(batch.schema.names, batch.columns)))
            yield {name: as_array(name, columns[name]) for name in wanted}

    with _library("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as opened:
        empty = {it.name: arrow.array([], it.type) for it in opened.schema_arrow}
        if list(empty) == ["item"] and arrow.types.is_binary(empty["item"].type):
            raise _pickled(f"Each of the episodes in {file}")
        yield Table(list(flat(empty)), chunks)


@contextmanager
def _csv(file: Path, _: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Table]:
    """The separator is the one that the header has most of. With semicolons, a comma is a decimal point."""
    with file.open(encoding="utf-8-sig", newline="") as stream:
        heads = []
        for line in itertools.islice(stream, _HEADER_LINES):
            mark = max(",;\t|", key=line.count)
            heads.append((mark, [it.strip() for it in next(csv.reader([line], delimiter=mark), [])]))
        widest = max(range(len(heads)), key=lambda line: sum(map(bool, heads[line][1])), default=0)
        first = next((line for line, (_, names) in enumerate(heads) if is_header(names)), widest)
        mark, names = heads[first] if heads else (",", [])

        def chunks(wanted: Sequence[str]) -> Iterator[Tree]:
            stream.seek(0)
            reader = csv.reader(itertools.islice(stream, first + 1, None), delimiter=mark, skipinitialspace=True)
            rows = (whole(row, first + 1 + reader.line_num) for row in reader if "".join(row).strip())
            while block := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                columns = list(zip(*block))
                texts = {name: _from_python(file, name, list(columns[names.index(name)])) for name in wanted}
                yield {name: _with_points(it) for name, it in texts.items()} if mark == ";" else texts

        def whole(row: list[str], line: int) -> list[str]:
            if any(row[len(names) :]) or any(names[len(row) :]):
                problem = f"has {len(row)} cells, but the header has {len(names)}."
                raise InputError(f"{file}:{line} {problem} Correct that line, or remove it.")
            return row

        yield Table(names, chunks)


def _with_points(cells: np.ndarray) -> np.ndarray:
    """In a list, a comma parts the numbers."""
    is_list = np.strings.startswith(cells, "[") | np.strings.startswith(cells, "(")
    return np.where(is_list, cells, np.strings.replace(cells, ",", "."))


_OPENERS: dict[str, Callable[..., AbstractContextManager[Table]]] = {
    ".npz": _npz,
    **dict.fromkeys((".hdf5", ".h5"), _hdf5),
    **dict.fromkeys((".json", ".jsonl"), _json),
    ".parquet": _parquet,
    **dict.fromkeys((".csv", ".tsv"), _csv),
}
