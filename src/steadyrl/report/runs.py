"""What the page shows of one run. Each of its files is read again only when it has changed."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.schedules import ALGORITHM
from steadyrl.doctor.findings import ranked, remedy
from steadyrl.runs.columns import ColumnReader
from steadyrl.runs.curves import Curve, curve
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.listing import UNREADABLE, Entry, explained, text

AXES = {"steps": "steps", "seconds": "time.seconds"}
_MOST_EVENTS, _MOST_VIDEOS, _LONGEST_TEXT = 200, 50, 2000
_ROUTINE_EVENTS = ("evaluation", "video")


class ShownRun:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.settings: dict[str, str] = {}  # as they are in force
        self.moves: dict[str, bool] = {}  # for each metric, whether it has had two values
        self.videos: list[Path] = []  # the latest first
        self._folder = RunFolder(entry.path)
        self._metrics = ColumnReader(self._folder.metrics.path)
        self._events: list[dict[str, Any]] = []
        self._exact: bool | None = None
        self._stamps: dict[Path, Any] = {}
        self._problems: dict[Path, str] = {}
        self._details: dict[str, Any] = {}

    def update(self, entry: Entry) -> None:
        readers: dict[Path, Callable[[], None]] = {
            self._folder.config_path: lambda: self._read_config(entry),
            self._folder.summary_path: self._read_summary,
            self._folder.metrics.path: self._read_metrics,
            self._folder.events.path: self._read_events,
            self._folder.path / "videos": self._find_videos,
        }
        stamps = {path: stamp(path) for path in readers}
        for path in (path for path in readers if self._stamps.get(path, "unread") != stamps[path]):
            self._problems.pop(path, None)
            try:
                readers[path]()
            except UNREADABLE as error:
                self._problems[path] = explained(error)
        if stamps != self._stamps:
            self._stamps, self._details = stamps, self._described()
        for name in ("name", "status", "steps", "score", "note"):  # the entry that has read the settings is kept
            setattr(self.entry, name, getattr(entry, name))

    def overview(self) -> dict[str, Any]:
        entry, problems = self.entry, [*self._problems.values(), self._metrics.damage]
        problems = [it for it in problems if it] or [entry.note] * (entry.status == "damaged")
        return self._details | {
            "name": entry.name,
            "status": entry.status,
            "steps": entry.steps,
            "return_mean": entry.score,
            "problems": [f"{entry.name}: {it}" for it in dict.fromkeys(problems)],
            "failure": entry.note if entry.status == "failed" and not problems else "",
        }

    def curve(self, key: str, axis: str) -> Curve | None:
        return curve(self._metrics.columns, key, AXES[axis])

    def _read_config(self, entry: Entry) -> None:
        self.entry = entry
        if not entry.settings and entry.status == "damaged":
            self._problems[self._folder.config_path] = entry.note

    def _read_summary(self) -> None:
        self._exact = self._folder.read_summary().get("exact")

    def _read_metrics(self) -> None:
        self._metrics.update()
        self.moves = {key: _moves(values) for key, values in self._metrics.columns.items()}

    def _read_events(self) -> None:
        events = [event for event in self._folder.events.read() if event["kind"] not in _ROUTINE_EVENTS]
        hidden = map(self._folder.secrets().hidden_in_event, events) if events else ()
        self._events = [_checked(event) for event in hidden]

    def _find_videos(self) -> None:
        """A link could lead to any file of the user's."""
        found = sorted(self._folder.path.resolve().glob("videos/step-[0-9]*.mp4"), reverse=True)
        self.videos = [path for path in found[:_MOST_VIDEOS] if path.resolve() == path]

    def _latest(self, key: str) -> float:
        return float(self._metrics.columns.get(key, [math.nan])[-1])

    def _described(self) -> dict[str, Any]:
        columns, configured = self._metrics.columns, self.entry.settings
        first = sorted(self._events, key=lambda event: event["kind"] not in ("finding", "set"))[:_MOST_EVENTS]
        events = sorted(first, key=lambda event: event["steps"])
        steps, clock = self.curve("time.seconds", "steps") or (np.empty(0), np.empty(0))
        times = np.interp([event["steps"] for event in events], np.append(0, steps), np.append(0, clock)).tolist()
        self.settings, notes = self._in_force()
        return {
            "limit": configured.get("stop.steps"),
            "seconds": self._latest("time.seconds"),
            "exact": self._exact,
            "notes": notes,
            "videos": [path.name for path in self.videos],
            "videos_left_out": 0,
            "time": {
                key[len("time.") : -len("_seconds")]: float(np.nansum(values))
                for key, values in columns.items()
                if key.startswith("time.") and key.endswith("_seconds")
            },
            "findings": [
                {key: event[key] for key in ("steps", "code", "severity", "explanation", "remedy")}
                for event in ranked(event for event in events if event["kind"] == "finding")
            ],
            "events": [
                {key: event.get(key) for key in ("steps", "kind", "severity", "message")} | {"seconds": seconds}
                for event, seconds in zip(events, times)
            ],
            "events_left_out": len(self._events) - len(events),
        }

    def _in_force(self) -> tuple[dict[str, str], dict[str, str]]:
        """The config with the changes so far and each schedule's latest value, and a note on each that has moved."""
        values, notes, changed_at = dict(self.entry.settings), {}, 0
        for event in (event for event in self._events if event["kind"] == "set"):
            owner, changed_at = f"policies.{event['policy']}." if event.get("policy") else "", event["steps"]
            for path, value in event["changes"].items():
                own = [key for key in values if not owner and key.startswith("policies.") and key.endswith(f".{path}")]
                for key in (owner + path, *own):
                    was = f", was {text(values[key])}" if key in values else ""
                    values = {name: it for name, it in values.items() if not name.startswith(f"{key}.")} | {key: value}
                    notes[key] = f"since step {changed_at:,}{was}"
        for column in self.moves if self._latest("steps") > changed_at else ():
            head, _, rest = column.partition(".")
            policy, _, name = rest.partition(".")
            key = ALGORITHM + name if policy == "default" else f"policies.{policy}.{ALGORITHM}{name}"
            if head == "policies" and isinstance(schedule := values.get(key, values.get(ALGORITHM + name)), list):
                since = f" {notes[key]}" if key in notes else ""
                values[key], notes[key] = float(f"{self._latest(column):.6g}"), f"follows {text(schedule)}{since}"
        waiting = values.pop("changes", None)
        if isinstance(waiting, list) and (waiting := [it for it in waiting if _is_after(it, self._events)]):
            values["changes to come"] = waiting
        return {key: text(value) for key, value in values.items()}, notes


def stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _moves(values: np.ndarray) -> bool:
    return values.strides != (0,) and bool(np.fmin.reduce(values) < np.fmax.reduce(values))


def _is_after(change: Any, events: list[dict[str, Any]]) -> bool:
    due = change.get("steps") if isinstance(change, dict) else None
    return not isinstance(due, int) or all(event["steps"] < due for event in events if event["kind"] == "set")


def _checked(event: dict[str, Any]) -> dict[str, Any]:
    """With all that the page takes from it, so that one which is not as we wrote it fails here."""
    message = str(event.get("message", ""))[:_LONGEST_TEXT]
    event |= {"steps": int(event["steps"]), "message": message, "changes": dict(event.get("changes", {}))}
    if event["kind"] == "finding":
        event |= {"remedy": remedy(event) if "explanation" in event else ""}
        event |= {"explanation": str(event.get("explanation", message))[:_LONGEST_TEXT]}
        event |= {"code": str(event["code"]), "began": int(event.get("began", 0))}
        ranked([event])
    return event
