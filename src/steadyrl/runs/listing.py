"""Finds the runs, folders of seeds and studies under a folder, and says how each stands. It runs none of their code."""

import functools
import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from steadyrl.core.errors import SteadyError
from steadyrl.core.secrets import Secrets
from steadyrl.core.tree import dotted
from steadyrl.core.urls import Place, checked_url, is_downloaded, is_url
from steadyrl.core.values import is_typed
from steadyrl.core.yaml_text import YamlError, read_yaml
from steadyrl.runs import lock
from steadyrl.runs.curves import interquartile_mean
from steadyrl.runs.files import Log
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.locating import places_in
from steadyrl.runs.migrations import later_settings
from steadyrl.runs.seeds import SeedsFolder
from steadyrl.runs.storage import local_path

# The sections that never change what is learned, by a given step.
WITHOUT_EFFECT = ("resources", "report_every", "checkpoint", "evaluation", "stop", "loggers", "doctor")
_OF_THE_MACHINE = ("numerics.compile", "numerics.threads", "numerics.device")  # they change only the rounding
LEADING = ("env", "algorithm.name", "data.path")
_DEPTH, _LONGEST_TEXT = 4, 2000
_FIRST_TO_TELL = ("running", "damaged", "failed", "killed", "interrupted", "stopped", "waiting")
UNREADABLE = (SteadyError, OSError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(eq=False)
class Entry:
    kind: Literal["run", "seeds", "study"]
    name: str
    path: Path
    status: str
    steps: int | None = None
    """For seeds, the fewest of any that has reported."""
    score: float | None = None
    """The latest return. For seeds, their interquartile mean."""
    note: str = ""
    members: list["Entry"] = field(default_factory=list)

    @property
    def runs(self) -> list["Entry"]:
        """Itself, or those of its members that have begun."""
        return [self] if self.kind == "run" else [it for it in self.members if it.status != "waiting"]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """By dotted path, without secrets. Seeds have those that they share. A config that is damaged is noted."""
        return {key: shown for key, (shown, _) in self._settings.items()}

    @functools.cached_property
    def setup(self) -> str:
        """Equal for runs that are samples of the same thing."""
        own = {key: actual for key, (_, actual) in sorted(self._settings.items()) if is_of_setup(key)}
        changes = own.get("changes") if not own.get("callbacks") else None  # each run's callbacks make their own
        listed = changes if isinstance(changes, list) else []
        own["changes"] = [it | {"edited": None} for it in listed if isinstance(it, dict)]  # however they were asked for
        return hashlib.sha256(json.dumps(own, default=str).encode()).hexdigest()

    @functools.cached_property
    def _settings(self) -> dict[str, tuple[Any, Any]]:
        """Each as it is shown, and as it is: two runs may differ in what is hidden, such as `pass_style`."""
        if self.kind == "study":
            return {}
        if self.kind == "seeds":
            first, *others = [it._settings for it in self.members if it._settings] or [{}]
            for it in (it for it in self.members if it.status == "damaged"):
                self.status, self.note = it.status, it.note
            return {key: it for key, it in first.items() if key != "seed" and all(o.get(key) == it for o in others)}
        try:
            return _read_settings(RunFolder(self.path))
        except UNREADABLE as error:
            self.status, self.note = "damaged", explained(error)
            return {}


def find(place: Place, *, named: bool = False) -> list[Entry]:
    """Those at `place` or up to four levels below it. One that cannot be read is there too, as damaged.

    Their names start below `place`, or if `named` with it, as a command would take them.
    """
    found: list[Entry] = []
    for own in places_in(place):
        if not (root := local_path(own, checkpoints=False)).is_dir():
            RunFolder.open(root)  # says why not
        shown = checked_url(own) if is_url(own) else shortened(own)
        found += _walk(root, shown if named else root.resolve().name, f"{shown}/".removeprefix("./") * named, _DEPTH)
    return found


def shortened(place: Place) -> str:
    """From the working directory, if it lies there."""
    path = Path(place).expanduser()
    return (path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path).as_posix()


def status_of(folder: RunFolder) -> str:
    """That of its summary, unless that says running and its process is gone."""
    status = folder.read_summary().get("status")
    if status not in (None, "running"):
        return str(status)
    if folder.is_being_written():
        return "running"
    if status is None and folder.policy_path.exists():
        return "imported"
    if (latest := folder.read_summary().get("status", status)) != status:  # it has just ended
        return str(latest)
    return "running or killed" if is_downloaded(folder.path) else "killed"  # the lock is on another machine


def by_config(runs: Sequence[Entry]) -> list[list[Entry]]:
    """Those that differ only in their seeds. A folder of seeds keeps to itself, and a repeated seed starts a group."""
    groups: dict[Any, list[Entry]] = {}
    repeats: Counter[Any] = Counter()
    for run in runs:
        config = run.setup, run.path.parent if run.path.match("seed-[0-9]*") else None
        repeats[sample := (config, text(run.settings.get("seed")))] += 1
        groups.setdefault((config, repeats[sample]), []).append(run)
    return list(groups.values())


def score_of(runs: Sequence[Entry]) -> float | None:
    scores = [run.score for run in runs if run.score is not None]
    return float(interquartile_mean(np.array(scores))) if scores else None


def is_of_setup(key: str) -> bool:
    return key.partition(".")[0] not in ("seed", *WITHOUT_EFFECT) and key not in _OF_THE_MACHINE


def differences(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """For each, the settings that tell it from the others. Those that change what is learned come first.

    Defaults follow the env and the algorithm, so the rest is compared only among those that have both in common.
    """
    known = [entry for entry in entries if entry.settings]
    families: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in known:
        families[text([without_digest(entry.settings.get(key)) for key in LEADING])].append(entry)
    leading = [key for key in differing_keys(known) if key in LEADING]
    found: dict[Entry, dict[str, Any]] = {}
    for family in families.values():
        keys = dict.fromkeys([*leading, *sorted(differing_keys(family), key=lambda key: not is_of_setup(key))])
        found |= {entry: {key: entry.settings[key] for key in keys if key in entry.settings} for entry in family}
    return [found.get(entry, {}) for entry in entries]


def without_digest(name: Any) -> Any:
    """A run names the user's file by its own copy, whose folder changes with each edit."""
    return re.sub(r"^code/[0-9a-f]{8}/", "", name) if isinstance(name, str) else name


def differing_keys(entries: Sequence[Entry]) -> list[str]:
    first, *others = every = [entry._settings for entry in entries] or [{}]
    keys, unset = dict.fromkeys(key for own in every for key in own), (None, None)
    differing = [key for key in keys if any(own.get(key, unset)[1] != first.get(key, unset)[1] for own in others)]
    seeds = {entry.settings.get("seed") for entry in entries} - {None}
    return [key for key in differing if key != "seed" or len(seeds) > 1]


def label(settings: Mapping[str, Any]) -> str:
    """For a legend, from those of its `differences` that change what is learned: `lr 0.001, epochs 4`."""
    own = {key.removesuffix(".name"): it for key, it in settings.items() if is_of_setup(key) and key != "changes"}
    texts = {key: f"{it:.4g}" if isinstance(it, float) else text(without_digest(it)) for key, it in own.items()}
    return ", ".join(f"{key.rpartition('.')[2]} {it}" for key, it in texts.items())[:200]


def text(value: Any) -> str:
    """A setting's value, for a reader."""
    if is_typed(value) and (parts := value.get("$numpy") or value.get("$tuple") or value.get("$path")):
        value = parts[-1] if "$numpy" in value else parts
    return (value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False))[:_LONGEST_TEXT]


def _walk(path: Path, name: str, prefix: str, depth: int) -> Iterator[Entry]:
    """`prefix` starts the names of what lies within."""
    kind: Any = None
    try:
        if RunFolder.holds_run(path):
            yield _run(name, path)
        elif (path / "study.json").is_file():
            kind = "study"
            yield _study(name, path)
        else:
            listed: set[Path] = set()
            if SeedsFolder.holds_seeds(path):
                kind = "seeds"
                yield (seeds := _seeds(name, path))
                listed = {member.path for member in seeds.members}
            for inner in _folders_in(path) if depth else ():
                if inner not in listed:
                    yield from _walk(inner, prefix + inner.name, f"{prefix}{inner.name}/", depth - 1)
    except UNREADABLE as error:
        if kind:  # any other is a folder that we may not enter
            yield Entry(kind, name, path, "damaged", note=explained(error))


def _folders_in(path: Path) -> list[Path]:
    """With numbers in their order: seed-9 comes before seed-10."""
    with os.scandir(path) as inner:
        names = [it.name for it in inner if not it.name.startswith(".") and it.is_dir()]
    return [path / name for name in sorted(names, key=lambda it: re.sub(r"\d+", lambda n: n[0].zfill(20), it))]


def _run(name: str, path: Path) -> Entry:
    try:
        folder = RunFolder.open(path)
        status, row = status_of(folder), _last_row(folder.metrics.path)
        summary = folder.read_summary()
        # An offline run has only the return of its evaluations.
        score = (row if row.get("episodes") else row.get("evaluation") or row).get("return_mean")
        steps = max(int(row.get("steps", 0)), int(summary.get("steps", 0)))
        reason = str(summary.get("reason") or "")  # which the first release wrote with its secrets
        note = Secrets(_read_config(folder)).scrubbed(reason) if status == "failed" else ""
        return Entry("run", name, path, status, steps, None if score is None else float(score), note)
    except UNREADABLE as error:
        return Entry("run", name, path, "damaged", note=explained(error))


def _seeds(name: str, path: Path) -> Entry:
    folder, members = SeedsFolder.read(path), []
    for seed in folder.seeds:
        own = folder.path_of(seed)
        label = f"{name}/{own.name}"
        members.append(_run(label, own) if RunFolder.holds_run(own) else Entry("run", label, own, "waiting"))
        if folder.has_failed(seed) and members[-1].status not in ("running", "damaged"):
            members[-1].status, members[-1].note = "failed", str(folder.failures[seed].get("reason"))
    counts = Counter(member.status for member in members)
    status = "running" if _is_locked(path) else next((it for it in _FIRST_TO_TELL if it in counts), "finished")
    steps = min((member.steps for member in members if member.steps), default=None)
    status = status.replace("waiting", "stopped")
    return Entry("seeds", name, path, status, steps, score_of(members), _counted(counts), members)


def _study(name: str, path: Path) -> Entry:
    changes = (change for row in Log(path / "trials.jsonl").read() for change in row.get("together", [row]))
    counts = Counter({it["trial"]: it["status"] for it in changes if "status" in it}.values())
    if _is_locked(path):
        status = "running"
    elif counts["running"]:
        status = "running or killed" if is_downloaded(path) else "killed"
    elif counts["interrupted"] or counts["paused"] or counts["pending"] or not counts:
        status = "interrupted"
    else:
        status = "finished" if counts["done"] or counts["stopped"] else "failed"
    folders = _folders_in(path / "trials") if (path / "trials").is_dir() else []
    members = [_run(f"{name}/trials/{it.name}", it) for it in folders if RunFolder.holds_run(it)]
    return Entry("study", name, path, status, note=_counted(counts), members=members)


def _is_locked(path: Path) -> bool:
    return any(path.glob(".*lock")) and lock.is_held(path)  # looking would leave a file in the user's folder


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts.most_common())


def _last_row(path: Path) -> dict[str, Any]:
    """The last whole one, without reading the others."""
    size, length = Log(path).size, 1 << 14
    while size:
        with path.open("rb") as file:
            file.seek(start := max(0, size - length))
            lines = [line for line in file.read(length).split(b"\n")[bool(start) : -1] if line.strip()]
        if lines:
            return json.loads(lines[-1])
        size, length = size if start else 0, length * 8
    return {}


def _read_settings(folder: RunFolder) -> dict[str, tuple[Any, Any]]:
    if not (data := _read_config(folder)):
        return {}
    shown, actual = (dotted(it, whole=lambda _, part: is_typed(part)) for it in (Secrets(data).hidden(data), data))
    return {key: (shown[key], actual[key]) for key in shown} | {k: (it, it) for k, it in later_settings(data).items()}


def _read_config(folder: RunFolder) -> dict[str, Any]:
    if not folder.config_path.exists():
        return {}
    data: dict[str, Any] = {}
    try:
        for section in re.split(r"(?m)^(?=\w)", folder.config_path.read_text("utf-8")):
            data |= _section(section)
    except (YamlError, ValueError, TypeError):  # edited by hand: the whole file is read, or its fault is named
        data = folder.read_config().data
    return data


@functools.lru_cache(4096)
def _section(text: str) -> dict[str, Any]:
    """Reading YAML is most of a listing's time, and runs have most of their sections in common."""
    return read_yaml(text)[0] or {}


def explained(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error.filename} cannot be read: {error.strerror}."
    return str(error) if isinstance(error, SteadyError) else "One of its files is not as steadyrl wrote it."
