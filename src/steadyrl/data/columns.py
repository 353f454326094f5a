"""Finds what each column of the user's files means, and copies those that are needed to one set of arrays on disk.

Its arrays are `obs/KEY`, `next_obs/KEY`, `action/KEY`, and the other roles of `ColumnSettings` by their names.
"""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import Tree
from steadyrl.data.formats import CHUNK_BYTES, CLOSING, open_table
from steadyrl.data.settings import ColumnSettings, DataSettings

EPISODE, STEP = "episode", "step"
FLAGS = ("terminated", "truncated", "done", "episode_start")
USUAL_NAMES = {
    "obs": ("obs", "observations", "observation", "states", "state"),
    "next_obs": ("next_obs", "new_obs", "next_observations", "next_observation", "next_states", "next_state"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "terminated": ("terminateds", "terminated", "terminations", "terminals", "terminal"),
    "truncated": ("truncateds", "truncated", "truncations", "timeouts", "timeout"),
    "done": ("dones", "done"),
    EPISODE: ("eps_id", "episode_id", "episode", "ep_id"),
    "episode_start": ("episode_starts", "episode_start"),
    STEP: ("t", "step", "timestep"),
    MASK: ("action_mask", "action_masks"),
}
_TREES = {"obs": "obs", "next_obs": "obs", "action": "action"}  # with the key of one that is not nested
_AGENTS = ("agent_id", "agent_index")  # RLlib's agents share their episode's id
_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none"), "nan")
_WORDS |= {"true": "1", "false": "0", "yes": "1", "no": "0"}


class Steps:
    """The rows of all files, in mapped arrays."""

    def __init__(self, files: Sequence[Path], settings: DataSettings, scratch: Path) -> None:
        self.files, self._scratch = files, scratch
        self.starts: list[int] = []  # each file's first row
        self.count = 0
        self.names: dict[str, list[str]] = {}  # the user's columns that each array was made of
        self.spaces: Spaces | None = None
        self.order: np.ndarray | None = None  # the row of the files that each row was, once they are sorted
        self._layout: Tree = {}  # an empty array like each
        self._episodes: dict[tuple[int, str], int] = {}
        for number, file in enumerate(files):
            self.starts.append(self.count)
            self._read(file, settings.columns, number if settings.episode_ids == "per_file" else 0)
        if not self.count:
            raise SettingError("data.path", f"is {files[0]}, which holds no steps. Name the stored episodes.")
        self.arrays = {
            role: np.memmap(self._path(role), it.dtype, "r", shape=(self.count, *it.shape[1:])).view(np.ndarray)
            for role, it in self._layout.items()
        }
        self._episodes.clear()

    def spans(self) -> Iterator[slice]:
        return spans(self.count, sum(it[:1].nbytes for it in self.arrays.values()))

    def sort(self, order: np.ndarray) -> None:
        """Puts the rows in this order. It is called at most twice: by episode, and then by step."""
        suffix = ".sorted" if self.order is None else ".again"
        for role, array in self.arrays.items():
            moved = np.memmap(self._path(role).with_suffix(suffix), array.dtype, "w+", shape=array.shape)
            for span in self.spans():
                moved[span] = array[order[span]]
            self.arrays[role] = moved.view(np.ndarray)
        self.order = order if self.order is None else self.order[order]

    def file_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows if self.order is None else self.order[rows], "right") - 1

    def place(self, row: int) -> str:
        file = int(self.file_of(np.array(row)))
        return f"row {(row if self.order is None else self.order[row]) - self.starts[file] + 1:,} of {self.files[file]}"

    def _path(self, role: str) -> Path:
        return self._scratch / f"steps-{list(self._layout).index(role)}"

    def _read(self, file: Path, given: ColumnSettings, namespace: int) -> None:
        def is_header(names: list[str]) -> bool:
            try:
                return bool(_roles(names, given, file))
            except SettingError:
                return False

        with open_table(file, self._scratch, is_header) as table:
            if not table.names:
                return
            self.spaces, names = table.spaces, _roles(table.names, given, file)
            if differing := sorted(names.keys() ^ (self.names or names).keys()):
                problem = f"{file} and {self.files[0]} do not both have a column for {differing[0]}."
                raise InputError(f"{problem} Give all files the same, or set it to false under data.columns.")
            for role, earlier in self.names.items():  # a pattern follows each file's own order
                names[role] = earlier if sorted(earlier) == sorted(names[role]) else names[role]
            self.names = names
            for chunk in table.chunks(list(dict.fromkeys(name for own in names.values() for name in own))):
                if len(lengths := {len(it) for it in chunk.values()}) > 1:
                    raise InputError(f"The columns of {file} differ in length. Give each a value for every step.")
                if not (rows := lengths.pop()):
                    continue
                arrays = {CLOSING: chunk.get(CLOSING, np.zeros(rows, bool))}
                for role, own in names.items():
                    is_id = role == EPISODE
                    arrays[role] = self._numbered(chunk, own, namespace) if is_id else self._joined(chunk, role)
                for role, array in arrays.items():
                    self._append(role, array, file)
                self.count += rows

    def _numbered(self, chunk: Tree, names: list[str], namespace: int) -> np.ndarray:
        """Episodes are counted in the order in which they first appear."""
        rows, is_closed = len(chunk[names[0]]), CLOSING in chunk and chunk[CLOSING][-1]
        columns = [chunk[name].reshape(rows, -1)[:, 0] for name in names]
        changes = np.flatnonzero(np.append(True, np.any([it[1:] != it[:-1] for it in columns], 0)))
        changes = changes[changes < rows - is_closed]
        numbers = [len(self._episodes) - 1]  # that of a closing row which begins the chunk
        for row, ids in zip(changes.tolist(), zip(*(it[changes].astype(str).tolist() for it in columns))):
            if ids[0].strip() in ("", "nan"):
                problem = f"The episode's id, {names[0]}, is empty in {self.place(self.count + row)}."
                raise InputError(f"{problem} Give every row its id.")
            key = namespace, "\0".join(it.strip().removesuffix(".0") for it in ids)
            numbers.append(self._episodes.setdefault(key, len(self._episodes)))
        return np.array(numbers)[np.searchsorted(changes, np.arange(rows), "right")]

    def _joined(self, chunk: Tree, role: str) -> np.ndarray:
        arrays = [self._numbers(chunk[name], name, role) for name in self.names[role]]
        array = np.hstack([it.reshape(len(it), -1) for it in arrays]) if len(arrays) > 1 else arrays[0]
        if "/" in role:
            return array
        if array.size != len(array):
            problem = f"must be one number in each row, but {self.names[role][0]} has {array[0].size}."
            raise SettingError(f"data.columns.{role}", f"{problem} Store a step in each row.")
        return (np.nan_to_num(array) != 0 if role in FLAGS else array.astype(np.float64)).reshape(-1)

    def _numbers(self, array: np.ndarray, name: str, role: str) -> np.ndarray:
        """Whole numbers wider than a byte become floats, since a later chunk may have a fraction or a gap."""
        if array.dtype.kind in "SU":
            return self._parsed(array.astype(str), name, role)
        if array.dtype.kind in "Mm":
            return array.astype(f"{array.dtype.kind}8[us]").astype(np.float64)
        if array.dtype.kind not in "biuf":
            raise InputError(f"The column {name} holds {array.dtype.name} values. Store numbers of one shape in it.")
        is_kept = array.dtype in (np.float32, np.uint8, np.int8)
        return array if is_kept else array.astype(np.uint8 if array.dtype == bool else np.float64)

    def _parsed(self, texts: np.ndarray, name: str, role: str) -> np.ndarray:
        """A cell is a number, true or false, a list in brackets, or for the step a time in ISO 8601."""
        try:
            return np.array(texts.tolist(), np.float64)
        except ValueError:
            cells = []
        for row, cell in enumerate(texts.reshape(len(texts), -1).tolist()):
            text = cell[0] if texts.ndim == 1 else f"[{', '.join(cell)}]"
            is_list, word = text.lstrip().startswith(("[", "(")), text.strip().lower()
            try:
                if role == STEP and re.match(r"\d{4}-\d\d-\d\d", word):
                    cells.append([_microseconds(text.strip())])
                else:
                    words = re.findall(r"[^\s,\[\]()]+", word) if is_list else [word]
                    cells.append([float(_WORDS.get(it, it)) for it in words])
            except ValueError:
                problem = f"The column {name} has {text[:40]!r} in {self.place(self.count + row)}."
                raise InputError(f"{problem} Write a plain number there, such as 1234.5.") from None
        width = max(map(len, cells))
        for row in (row for row, own in enumerate(cells) if len(own) != width):
            if not np.isnan(cells[row]).all():
                problem = f"has {len(cells[row])} numbers in {self.place(self.count + row)}, and {width} elsewhere."
                raise InputError(f"The column {name} {problem} Give every row as many.")
            cells[row] = [np.nan] * width
        return np.array(cells) if width > 1 else np.array(cells).reshape(-1)

    def _append(self, role: str, array: np.ndarray, file: Path) -> None:
        like = self._layout.setdefault(role, np.zeros((0, *array.shape[1:]), array.dtype))
        if array.ndim == 1 < like.ndim and np.isnan(array).all():  # no cell of the chunk showed its shape
            array = np.full((len(array), *like.shape[1:]), np.nan)
        if like.shape[1:] != array.shape[1:] or not np.can_cast(array.dtype, like.dtype, "same_kind"):
            now, before = (f"{it.dtype}{list(it.shape[1:])}" for it in (array, like))
            problem = f"The column {self.names[role][0]} of {file} holds {now}, where earlier rows hold {before}."
            raise InputError(f"{problem} Store every step alike.")
        with self._path(role).open("ab") as stream:
            stream.write(np.ascontiguousarray(array, like.dtype).data)


def spans(rows: int, row_bytes: int) -> Iterator[slice]:
    size = max(1, CHUNK_BYTES // row_bytes)
    return (slice(start, min(rows, start + size)) for start in range(0, rows, size))


def _microseconds(text: str) -> float:
    time = datetime.fromisoformat(text)
    return round(1e6 * time.replace(tzinfo=time.tzinfo or UTC).timestamp())


def _roles(names: list[str], given: ColumnSettings, file: Path) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for role, asked in given:
        if asked is False:
            continue
        if isinstance(asked, Mapping):
            own = {key: _matching(names, it, f"{role}.{key}", file) for key, it in asked.items()}
        else:
            own = _usual(names, role) if asked is None else _nested(names, asked) or {}
            own = own if own or asked is None else {"": _matching(names, asked, role, file)}
        if role in _TREES:
            found |= {f"{role}/{key or _TREES[role]}": it for key, it in own.items()}
        elif "" in own:
            found[f"obs/{MASK}" if role == MASK else role] = own[""]
    if EPISODE in found and given.episode is None:
        found[EPISODE] += [name for name in _AGENTS if name in names]
    for role in ("obs", "action"):
        if not any(key.startswith(f"{role}/") for key in found):
            problem = f"is needed, since {file} has no column named {' or '.join(USUAL_NAMES[role][:2])}."
            raise SettingError(f"data.columns.{role}", f"{problem} Choose from: {_listed(names)}.")
    for name in (name for own in found.values() for name in own if names.count(name) > 1):
        raise InputError(f"{file} has two columns named {name}. Rename one.")
    return found


def _usual(names: list[str], role: str) -> dict[str, list[str]]:
    """By key: one column, those nested under it, or a numbered series such as obs_0, obs_1."""
    for usual in USUAL_NAMES[role]:
        if whole := [name for name in names if name.lower() == usual]:
            return {"": whole[:1]}
        series = {it: int(m[1]) for it in names if (m := re.fullmatch(rf"{usual}[_. \[]?(\d+)]?", it.lower()))}
        if series and role in (*_TREES, MASK):
            return {"": sorted(series, key=series.__getitem__)}
        if nested := _nested(names, usual):
            return nested
    return {}


def _nested(names: list[str], outer: object) -> dict[str, list[str]]:
    return {name.removeprefix(f"{outer}/"): [name] for name in names if name.startswith(f"{outer}/")}


def _matching(names: list[str], asked: str | Sequence[str], key: str, file: Path) -> list[str]:
    found: list[str] = []
    for pattern in [asked] if isinstance(asked, str) else asked or [""]:
        if not (own := [pattern] if pattern in names else [it for it in names if fnmatch.fnmatchcase(it, pattern)]):
            hint = suggestion(pattern, names) or f" Choose from: {_listed(names)}."
            raise SettingError(f"data.columns.{key}", f"names {pattern!r}, which is no column of {file}.{hint}")
        found += own
    return found


def _listed(names: list[str]) -> str:
    return ", ".join(name[:40] for name in names[:40]) + ", ..." * (len(names) > 40)
