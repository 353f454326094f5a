"""Examines stored runs: what went wrong in one, and where two diverge."""

import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from steadyrl.core.documents import Document
from steadyrl.core.references import is_loadable
from steadyrl.core.tree import dotted
from steadyrl.core.validation import located, validate
from steadyrl.doctor.findings import Event, Finding, as_event, identity, ranked, recorded
from steadyrl.doctor.settings import DoctorSettings
from steadyrl.doctor.task_checks import TRANSIENT
from steadyrl.runs.folder import RunFolder

_MOST_NAMED = 6
_WIDE = 3  # standard deviations of an episode's return, over the root of the window
_DISTURBANCES = (
    "set",
    "episode_cut",
    "episode_dropped",
    "state_lost",
    "config_changed",
    "machine_changed",
    "weights_loaded",
)


def diagnose(folder: RunFolder, further_checks: Sequence[str] = ()) -> list[Event]:
    """What was found in training, and whatever else the checks find in the run's rows and events."""
    document = Document.read(folder.config_path)
    with located(document):
        settings = validate(DoctorSettings, document.data.get("doctor", {}), "doctor")
    # A check that was a Python object cannot be loaded. What it found is in the events.
    named = [check for check in settings.checks if is_loadable(check)]
    settings = settings.model_copy(update={"checks": (*named, *further_checks)}).located(folder.path)
    runner, events = settings.runner(document.data), folder.events.read()
    found = recorded(events)
    for event in events:
        runner.add_event(event)
    for row in folder.metrics.read():
        found += [it | {"steps": row["steps"]} for it in runner.examine()] if runner.add_row(row) else []
        steps = row["steps"]
    found += [it | {"steps": steps} for it in runner.examine()]
    holding = runner.holding() if any(it["code"] in TRANSIENT for it in found) else set()
    return ranked(
        _overcome(it) if it["code"] in TRANSIENT and (it["code"], it["policy"]) not in holding else it for it in found
    )


def _overcome(finding: Event) -> Event:
    """The finding as a note, without the remedy that is no longer needed."""
    problem = f"This was found at step {finding['steps']:,}, and no longer holds."
    return finding | {"severity": "note", "overrides": {}, "explanation": problem, "message": problem}


def compare(first: RunFolder, second: RunFolder) -> list[Event]:
    """The findings that only one run has, then notes on the differences."""
    runs = (first, second)
    found = [diagnose(run) for run in runs]
    own = [
        finding | {"message": f"Only in {run.shown_path}: {finding['message']}"}
        for run, findings, others in zip(runs, found, reversed(found))
        for finding in findings
        if identity(finding) not in map(identity, others)
    ]
    configs = [dotted(Document.read(run.config_path).data) for run in runs]
    notes = {"settings_differ": _settings(*configs), **dict(_divergence(runs, configs[0]["episode_window"]))}
    return [*own, *(as_event(Finding(code, text, severity="note")) for code, text in notes.items() if text)]


def _settings(first: dict[str, Any], second: dict[str, Any]) -> str:
    keys = [key for key in first | second if first.get(key) != second.get(key)]
    return "\n".join(f"{key}: {json.dumps(first.get(key))} against {json.dumps(second.get(key))}" for key in keys)


def _divergence(runs: tuple[RunFolder, RunFolder], window: int) -> Iterator[tuple[str, str]]:
    first, second = ({row["steps"]: dotted(row | {"time": {}}) for row in run.metrics.read()} for run in runs)
    if not (shared := sorted(first.keys() & second.keys())):
        yield "runs_part", "They have no report at the same step, so their rows cannot be compared."
        return
    # A mean since the last report is comparable only if that report was at the same step too.
    spans = [dict(zip(rows, [0, *rows])) for rows in (first, second)]
    for index, steps in enumerate(shared):
        a, b = first[steps], second[steps]
        keys = [key for key in a if key in b and a[key] != b[key] and ".health." not in key]
        keys = [key for key in keys if spans[0][steps] == spans[1][steps] or not key.startswith("policies.")]
        if keys:
            equal = f"They are equal up to step {shared[index - 1]:,}, and part" if index else "They already differ"
            largest = sorted(keys, key=lambda key: -_distance(a[key], b[key]))[:_MOST_NAMED]
            figures = [f"{key}: {_shown(a[key])} against {_shown(b[key])}" for key in largest]
            events = [
                f"{run.shown_path}, step {event['steps']:,}: {event['message']}"
                for run in runs
                for event in run.events.read()
                if event["kind"] in _DISTURBANCES and (shared[index - 1] if index else 0) <= event["steps"] <= steps
            ]
            heading = f"{equal} by step {steps:,}, most of all in:"
            yield "runs_part", "\n".join([heading, *figures, *events[:_MOST_NAMED]])
            break
    else:
        yield "runs_agree", f"Their metrics are equal in all {len(shared):,} shared reports, to step {shared[-1]:,}."
    apart = None
    for steps in reversed(shared):
        means, spreads = ([rows[steps][key] for rows in (first, second)] for key in ("return_mean", "return_std"))
        if None in (*means, *spreads) or abs(means[0] - means[1]) <= _WIDE * statistics.fmean(spreads) / window**0.5:
            break
        apart = steps
    if apart is not None:
        ends = " against ".join(_shown(rows[shared[-1]]["return_mean"]) for rows in (first, second))
        yield "returns_part", f"From step {apart:,} their returns differ by more than noise, and end at {ends}."


def _distance(first: Any, second: Any) -> float:
    if not all(isinstance(it, int | float) for it in (first, second)):
        return 0.0
    return abs(first - second) / (abs(first) + abs(second))


def _shown(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else json.dumps(value)
