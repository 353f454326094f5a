"""Converts the user's files once into mapped columns, in a cache that is keyed by their content.

The columns are laid out as a replay buffer's: a row holds an observation, and the action and reward that led to it.
An episode's rows follow one another, and one blank row comes after all of them.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from steadyrl.core.errors import Damaged, InputError, RunError
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import State, Tree, section
from steadyrl.core.urls import cache_root
from steadyrl.data.columns import Steps, spans
from steadyrl.data.episodes import EpisodeFinder, Episodes, Remarks
from steadyrl.data.formats import METADATA, find_files
from steadyrl.data.settings import DataSettings
from steadyrl.runs.files import write_atomically
from steadyrl.runs.state import load_state, save_state

_VERSION = 2  # of the conversion. Raise it whenever the same files would give other columns
_READING = {"columns", "episode_ids", "time_limit", "ends", "missing"}  # the settings that the columns depend on
_ALWAYS_HASHED = 64 << 20  # a larger file is hashed again only if the file system says that it has changed


@dataclass(frozen=True)
class Dataset:
    title: str
    digest: str  # of the files' content
    # obs/KEY, action/KEY as stored, reward, goes_on (false after a termination), and the rows before and after it
    columns: Tree
    first_rows: np.ndarray  # this and the next four are [episode]
    transitions: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray
    terminated: np.ndarray
    ranges: dict[str, Tree]  # of the observations, actions and rewards: `low`, `high` and `whole`, by component
    names: dict[str, list[str]]  # the user's columns, by what they were read as
    spaces: Spaces | None  # if the files declare them
    remarks: Remarks


def open_dataset(settings: DataSettings) -> Dataset:
    files = find_files(str(settings.path))
    cache = cache_root() / "data"
    title = Path(settings.path).name
    try:
        cache.mkdir(parents=True, exist_ok=True)
        digest = _digest(files, cache)
        place = cache / _hash(_VERSION, digest, files[0].suffix.lower(), settings.model_dump_json(include=_READING))
        with FileLock(place.with_suffix(".lock")):  # a tuner's trials start together
            with suppress(OSError, ValueError, EOFError, Damaged):
                return _load(place, title, digest)
            for leftover in cache.glob(f"{place.name}*/"):
                shutil.rmtree(leftover)
            with tempfile.TemporaryDirectory(prefix=place.name, dir=cache, ignore_cleanup_errors=True) as scratch:
                _convert(Steps(files, settings, Path(scratch)), settings, made := Path(scratch, "columns"))
                made.rename(place)
            return _load(place, title, digest)
    except OSError as error:
        problem = f"The data could not be converted into {cache}: {error.strerror or error}."
        raise RunError(f"{problem} Free some space there, or set STEADYRL_CACHE to another folder.") from None


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _digest(files: Sequence[Path], cache: Path) -> str:
    if files[0].name == METADATA:
        files = sorted(it for it in files[0].parent.rglob("*") if it.is_file())
    digests = []
    for file in files:
        status = file.stat()
        known = cache / f"{_hash(file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)}.sha256"
        if known.exists():
            digests.append(known.read_text())
            continue
        try:
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}. Name files that you may read.") from None
        if status.st_size > _ALWAYS_HASHED:
            write_atomically(known, digests[-1])
    return _hash(digests)


def _load(place: Path, title: str, digest: str) -> Dataset:
    state = load_state(place / "index")
    columns = {
        path: np.memmap(place / str(number), it.dtype, "r", shape=(state["rows"], *it.shape[1:])).view(np.ndarray)
        for number, (path, it) in enumerate(state["blank"])
    }
    spaces, remarks = state["spaces"] and Spaces.from_state(state["spaces"]), Remarks(**state["remarks"])
    return Dataset(title, digest, columns, **state["facts"], spaces=spaces, remarks=remarks)


def _convert(steps: Steps, settings: DataSettings, place: Path) -> None:
    remarks = Remarks()
    if "reward" not in steps.arrays:
        remarks.unsettled["data.columns.reward"] = "is needed, since no column has a usual name for rewards. Name it."
    episodes = EpisodeFinder(steps, settings, remarks).find()
    first_rows = np.append(0, np.cumsum(episodes.transitions + 1))
    ranges: dict[str, Tree] = {}
    place.mkdir()
    for span in spans(first_rows[-1], 64 + sum(it[:1].nbytes for it in steps.arrays.values())):
        rows = _rows(steps.arrays, episodes, first_rows, np.arange(span.start, span.stop))
        _write(rows, place)
        for path, values in rows.items():
            if "/" in path or path == "reward":
                _widen(ranges, path, values if path.startswith("obs/") else values[rows["before"] > 0])
    _write(blank := {path: np.zeros_like(it[:1]) for path, it in rows.items()}, place)
    facts: State = {"first_rows": first_rows[:-1], "transitions": episodes.transitions, "lengths": episodes.length}
    facts |= {"returns": _returns(steps, episodes), "terminated": episodes.terminated}
    state = {"rows": int(first_rows[-1]) + 1, "blank": list(blank.items()), "remarks": vars(remarks)}
    state |= {
        "facts": facts | {"ranges": ranges, "names": steps.names},
        "spaces": steps.spaces and steps.spaces.state(),
    }
    save_state(place / "index", state)


def _write(rows: Tree, place: Path) -> None:
    for number, values in enumerate(rows.values()):
        with (place / str(number)).open("ab") as stream:
            stream.write(np.ascontiguousarray(values).data)


def _rows(arrays: Tree, episodes: Episodes, first_rows: np.ndarray, numbers: np.ndarray) -> Tree:
    episode = np.searchsorted(first_rows, numbers, "right") - 1
    before = numbers - first_rows[episode]
    after = episodes.transitions[episode] - before
    seen = np.where(after > 0, episodes.first[episode] + before, episodes.final[episode])
    is_next, acted = (after == 0) & episodes.final_is_next[episode], episodes.first[episode] + np.maximum(before - 1, 0)
    rows = {}
    for key, array in section("obs", arrays).items():
        rows[f"obs/{key}"] = values = array[seen]
        if f"next_obs/{key}" in arrays:
            values[is_next] = arrays[f"next_obs/{key}"][seen[is_next]]
        elif key == MASK:
            values[is_next] = 1
    for path in (path for path in arrays if path.startswith("action/")):
        rows[path] = arrays[path][acted]
    rows["reward"] = (arrays["reward"][acted] if "reward" in arrays else np.zeros(len(numbers))).astype(np.float32)
    rows["goes_on"] = (after > 0) | ~episodes.terminated[episode]
    return rows | {"before": before.astype(np.int32), "after": after.astype(np.int32)}


def _widen(ranges: dict[str, Tree], path: str, values: np.ndarray) -> None:
    if not len(values):
        return
    is_whole = (values == np.rint(values)).all(0) if values.dtype.kind == "f" else np.ones(values.shape[1:], bool)
    own = {"low": values.min(0), "high": values.max(0), "whole": is_whole}
    merge = {"low": np.minimum, "high": np.maximum, "whole": np.logical_and}
    ranges[path] = {key: np.asarray(merge[key](it, ranges.get(path, own)[key])) for key, it in own.items()}


def _returns(steps: Steps, episodes: Episodes) -> np.ndarray:
    returns = np.zeros(len(episodes.first))
    for span in steps.spans() if "reward" in steps.arrays else ():
        rows = np.arange(span.start, span.stop)
        episode = np.searchsorted(episodes.first, rows, "right") - 1
        counted = (episode >= 0) & (rows < episodes.first[episode] + episodes.length[episode])
        np.add.at(returns, episode[counted], steps.arrays["reward"][span][counted])
    return returns
