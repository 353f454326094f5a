"""What the page shows of runs."""

import base64
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.documents import Document
from steadyrl.core.secrets import Secrets
from steadyrl.core.tree import dotted
from steadyrl.core.urls import is_downloaded
from steadyrl.core.values import is_typed
from steadyrl.runs.columns import Columns, read_columns
from steadyrl.runs.curves import extremes, pooled, short
from steadyrl.runs.folder import RunFolder

_POINTS_IN_ALL, _POINTS_A_CURVE = 150_000, (50, 2000)
_VIDEO_BYTES, _MOST_EVENTS, _LONGEST_MESSAGE = 3_500_000, 200, 2000
_AXES = {"steps": "steps", "seconds": "time.seconds"}
_NO_PART_OF_A_SETUP = ("seed", "resources", "report_every", "checkpoint", "evaluation", "stop", "loggers", "doctor")
_MINOR = ("episodes", "return_sum", "return_std", "return_min", "return_max")
_ROUTINE_EVENTS = ("evaluation", "video")


@dataclass
class _Run:
    name: str
    folder: RunFolder
    config: dict[str, Any]
    shown: dict[str, Any]  # the config without its secrets
    secrets: Secrets
    columns: Columns

    def curve(self, key: str) -> dict[str, np.ndarray] | None:
        if (values := self.columns.get(key)) is None:
            return None
        known = np.isfinite(values)
        if key.startswith("evaluation."):  # rows repeat the latest one
            known &= np.diff(self.columns["evaluation.steps"], prepend=np.nan) != 0
        rows = slice(None) if known.all() else known
        axes = {axis: self.columns[it][rows] for axis, it in _AXES.items()}
        return axes | {"y": values[rows]} if known.any() else None

    def seconds_at(self, steps: list[int]) -> list[float]:
        reported, seconds = (np.append(0, self.columns.get(key, [])) for key in _AXES.values())
        return np.interp(steps, reported, seconds).tolist()


def describe_runs(paths: Sequence[Path]) -> dict[str, Any]:
    runs = [_read(name, path) for name, path in zip(_names(paths), paths)]
    differing = _differing([run.config for run in runs])
    groups = _groups(runs, [key for key in differing if key.partition(".")[0] not in _NO_PART_OF_A_SETUP])
    keys = [key for key in dict.fromkeys(key for run in runs for key in run.columns) if _section(key)]
    most = int(np.clip(_POINTS_IN_ALL // max(1, len(keys) * len(runs)), *_POINTS_A_CURVE))
    charts = [chart for key in keys if (chart := _chart(key, runs, groups, most))]
    return {
        "runs": [_overview(run) for run in runs],
        "groups": [{"name": name, "runs": members} for name, members in groups],
        "charts": charts,
        "settings": [
            {"key": key, "differs": key in differing, "values": [_text(run.shown, key) for run in runs]}
            for key in dict.fromkeys(key for run in runs for key in run.config)
        ],
        **_videos(runs),
    }


def _read(name: str, path: Path) -> _Run:
    folder = RunFolder.open(path)
    data = Document.read(folder.config_path).data if folder.config_path.exists() else {}
    secrets = Secrets(data)
    config, shown = (dotted(it, whole=lambda _, section: is_typed(section)) for it in (data, secrets.hidden(data)))
    return _Run(name, folder, config, shown, secrets, read_columns(folder.metrics.path))


def _names(paths: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells them apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100
    depth = next(n for n in range(1, 1000) if len({own[-n:] for own in parts}) == len(set(parts)))
    return ["/".join(own[-depth:]) for own in parts]


def _text(config: dict[str, Any], key: str) -> str:
    value = config.get(key, "")
    if is_typed(value) and (parts := value.get("$numpy") or value.get("$tuple") or value.get("$path")):
        value = parts[-1] if "$numpy" in value else parts
    return (value if isinstance(value, str) else json.dumps(value, default=str))[:_LONGEST_MESSAGE]


def _differing(configs: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({_text(config, key) for config in configs}) > 1]


def _groups(runs: list[_Run], keys: list[str]) -> list[tuple[str, list[int]]]:
    """Runs that differ only in their seeds. The same seed twice is no second sample, so it starts another group."""
    members: dict[tuple[Any, ...], list[int]] = {}
    repeats: Counter[tuple[Any, ...]] = Counter()
    for index, run in enumerate(runs):
        setup = tuple(_text(run.config, key) for key in keys)
        repeats[setup, run.config.get("seed")] += 1
        members.setdefault((setup, repeats[setup, run.config.get("seed")]), []).append(index)
    groups = []
    for own in members.values():
        setup = tuple(_text(runs[own[0]].shown, key) for key in keys)
        label = ", ".join(
            f"{key.rpartition('.')[2]} {value}" for key, value in zip(keys, setup) if value and key != "changes"
        )
        name = label if 0 < len(label) <= 60 else f"{runs[own[0]].name} to {runs[own[-1]].name}"
        groups.append((runs[own[0]].name if len(own) == 1 else f"{name} ({len(own)} seeds)", own))
    return groups


def _section(key: str) -> tuple[str, str] | None:
    """The heading and the title of a metric's chart. None for what is no curve."""
    head, _, rest = key.partition(".")
    if key in ("steps", "evaluation.steps", "evaluation.episodes") or key.startswith("evaluation.policies.default."):
        return None
    if head == "time":
        return ("Time", rest) if rest == "steps_per_second" else None
    if head != "policies":
        return "More" if key.rpartition(".")[2] in _MINOR else "Results", key
    name, _, metric = rest.partition(".")
    if name == "default" and metric.startswith(("return_", "length_", "custom.")):
        return None  # the same as the run's own
    if metric.startswith("health."):  # what the doctor measures for its checks
        return "More", metric if name == "default" else rest
    return "Health" if name == "default" else f"Health of {name}", metric


def _chart(key: str, runs: list[_Run], groups: list[tuple[str, list[int]]], most: int) -> dict[str, Any] | None:
    curves = {index: curve for index, run in enumerate(runs) if (curve := run.curve(key))}
    lines: list[dict[str, Any]] = []
    bands = []
    for index, curve in curves.items():
        kept = extremes(curve["y"], most)
        points = {name: short(it[kept], 12 if name == "steps" else 6) for name, it in curve.items()}
        lines.append({"run": index, **points})
    for group, (_, members) in enumerate(groups):
        if len(own := [curves[index] for index in members if index in curves]) > 1:
            bands.append({"group": group} | {axis: pooled([(it[axis], it["y"]) for it in own]) for axis in _AXES})
    section, title = _section(key) or ("", "")
    if section.startswith("Health") and len({y for line in lines for y in line["y"]}) == 1:
        section, title = "More", key.removeprefix("policies.").removeprefix("default.")  # it never moved
    return {"key": key, "section": section, "title": title, "lines": lines, "bands": bands} if lines else None


def _overview(run: _Run) -> dict[str, Any]:
    summary = run.folder.read_summary()
    if summary.get("status") == "running" and not run.folder.is_being_written():
        summary["status"] = "running or killed" if is_downloaded(run.folder.path) else "killed"  # on another machine
    latest = {"steps": "steps", "seconds": "time.seconds", "return_mean": "return_mean"}
    summary |= {name: run.columns[key][-1] for name, key in latest.items() if key in run.columns}
    events = [event for event in run.folder.events.read() if event["kind"] not in _ROUTINE_EVENTS]
    shown = sorted(events, key=lambda event: event["kind"] not in ("finding", "set"))[:_MOST_EVENTS]
    shown = sorted(map(run.secrets.hidden_in_event, shown), key=lambda event: event["steps"])
    return {
        "name": run.name,
        **{key: summary.get(key) for key in ("status", "steps", "seconds", "return_mean", "exact")},
        "time": {
            key[len("time.") : -len("_seconds")]: float(np.nansum(values))
            for key, values in run.columns.items()
            if key.startswith("time.") and key.endswith("_seconds")
        },
        "events": [
            {key: event.get(key) for key in ("steps", "kind", "code", "severity")}
            | {"seconds": seconds, "message": event.get("message", "")[:_LONGEST_MESSAGE]}
            for event, seconds in zip(shown, run.seconds_at([event["steps"] for event in shown]))
        ],
        "events_left_out": len(events) - len(shown),
    }


def _videos(runs: list[_Run]) -> dict[str, Any]:
    """Each run's latest first, for as long as there is room."""
    found = [
        (age, index, path)
        for index, run in enumerate(runs)
        for age, path in enumerate(sorted(run.folder.path.glob("videos/step-[0-9]*.mp4"), reverse=True))
    ]
    videos, room = [], _VIDEO_BYTES
    for _, index, path in sorted(found):
        if (size := path.stat().st_size) <= room:
            room -= size
            videos.append({"run": index, "file": path.name, "mp4": base64.b64encode(path.read_bytes()).decode()})
    videos.sort(key=lambda video: (video["run"], video["file"]))
    return {"videos": videos, "videos_left_out": len(found) - len(videos)}
