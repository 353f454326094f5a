"""What the page shows of some folders. A report reads them once, and `watch` at each refresh."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadyrl.report.charts import list_charts
from steadyrl.report.runs import ShownRun, stamp
from steadyrl.report.studies import describe_study
from steadyrl.runs import listing
from steadyrl.runs.listing import LEADING, UNREADABLE, Entry, explained, text, without_digest

MOST_RUNS = 200


class Contents:
    def __init__(self, title: str) -> None:
        self.runs: list[ShownRun] = []
        self.groups: list[list[ShownRun]] = []
        self.left_out = 0
        self._title, self._unread = title[:200], 0
        self._problems: list[str] = []
        self._studies: dict[Path, tuple[Any, dict[str, Any]]] = {}

    def update(self, entries: Sequence[Entry], seconds: float = math.inf) -> None:
        """Once new runs have taken `seconds` to read, the rest of them wait for the next call."""
        known = {run.entry.path: run for run in self.runs}
        earlier, self._studies, self._problems = self._studies, {}, []
        found: list[Entry] = []
        _name_apart([it for entry in entries for it in (entry, *entry.members)])
        for entry in entries:
            if entry.kind != "run" and entry.status == "damaged" and not entry.members:
                self._problems.append(f"{entry.name}: {entry.note}")
            else:
                found += self._best_trials(entry, earlier) if entry.kind == "study" else entry.runs
        found = list({entry.path.resolve(): entry for entry in found}.values())
        latest = sorted(found, key=lambda it: (stamp(it.path / "metrics.jsonl") or [math.inf])[-1], reverse=True)
        current = {}
        for entry in latest[:MOST_RUNS]:
            if entry.path in known or seconds > 0:
                started = time.monotonic()
                current[entry] = known.get(entry.path) or ShownRun(entry)
                current[entry].update(entry)
                seconds -= 0 if entry.path in known else time.monotonic() - started
        self.runs = [current[entry] for entry in found if entry in current]
        shown = {run.entry: run for run in self.runs}
        self.groups = [[shown[it] for it in group] for group in listing.by_config(list(shown))]
        self.left_out, self._unread = len(latest[MOST_RUNS:]), len(latest[:MOST_RUNS]) - len(current)

    def overview(self) -> dict[str, Any]:
        """All but the curves and the videos."""
        first = self.runs[0].settings if self.runs else {}
        common = {key: it for key, it in first.items() if all(run.settings.get(key) == it for run in self.runs)}
        runs, groups = {}, []
        for group, different in zip(self.groups, listing.differences([group[0].entry for group in self.groups])):
            label = listing.label({key: it for key, it in different.items() if key not in LEADING})
            entries = [run.entry for run in group]
            leading = [text(without_digest(it)) for key in LEADING if (it := entries[0].settings.get(key))]
            about = " · ".join(filter(None, [*leading, label]))
            for run in group:
                own = {key: it for key, it in run.settings.items() if key not in common}
                runs[run] = run.overview() | {"about": about, "settings": own}
            names = [entry.name for entry in entries]
            groups.append({"name": self._name(entries, label), "runs": names, "return_mean": listing.score_of(entries)})
        return {
            "title": self._title,
            "runs": [runs[run] for run in self.runs],
            "groups": groups,
            "studies": [study for _, study in self._studies.values()],
            "charts": list_charts(self.runs),
            "settings": common,
            "problems": self._problems,
            "unread": self._unread,
            "left_out": self.left_out,
        }

    def _best_trials(self, entry: Entry, earlier: dict[Path, tuple[Any, dict[str, Any]]]) -> list[Entry]:
        """And those that are running."""
        now = stamp(entry.path / "trials.jsonl"), stamp(entry.path / "study.json")
        then, study = earlier.get(entry.path, (None, {}))
        try:
            study = study if then == now else describe_study(entry.path)
        except UNREADABLE as error:
            self._problems.append(f"{entry.name}: {explained(error)}")
            return []
        runs = [it for it in entry.runs if it.path.name in study["best"] or it.status == "running"]
        state = {"name": entry.name, "status": entry.status, "about": entry.note, "runs": [it.name for it in runs]}
        self._studies[entry.path] = now, study | state
        return runs

    def _name(self, group: list[Entry], label: str) -> str:
        """Seeds are named for their folder, if they have it to themselves."""
        if len(group) == 1:
            return group[0].name
        parent = group[0].name.rpartition("/")[0]
        if parent and group == [run.entry for run in self.runs if run.entry.name.rpartition("/")[0] == parent]:
            return parent
        return label if 0 < len(label) <= 60 else f"{group[0].name} to {group[-1].name}"


def _name_apart(entries: list[Entry]) -> None:
    """If two folders have runs of one name, each gets as much of the end of its path as tells them apart."""
    if len({entry.name for entry in entries}) < len(entries):
        parts = [Path(os.path.abspath(entry.path)).parts for entry in entries]  # noqa: PTH100
        depth = next(n for n in range(1, 1000) if len({own[-n:] for own in parts}) == len(set(parts)))
        for entry, own in zip(entries, parts):
            entry.name = "/".join(own[-depth:])
