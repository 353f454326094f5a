"""Sorts runs into configs, and reads a fair score from each: the same metric at the same step."""

import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from steadyrl.core.errors import InputError, suggestion
from steadyrl.runs import listing
from steadyrl.runs.columns import read_columns
from steadyrl.runs.curves import reported
from steadyrl.runs.files import Log
from steadyrl.runs.listing import Entry
from steadyrl.runs.tables import assignments, figure

_EVALUATED = "evaluation.return_mean"
_HOW_EVALUATED = tuple(f"evaluation.{it}" for it in ("env_config", "sample", "opponent", "policy", "max_episode_steps"))
_THE_TASK = ("env_config", "wrappers", "max_episode_steps", "scripted", "policy_map")
_NEAR = 0.9  # of a step, within which another is as good as the same


@dataclass(eq=False)
class Group:
    """The seeds of one config."""

    name: str
    runs: list[Entry] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    """NaN for a seed that should have one and has none."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings if self.runs else {}


class Scores:
    """`notes` has all that a reader must know to trust the figures, and `obstacle` why they allow no verdict."""

    def __init__(self, sources: Iterable[Any], metric: str | None, step: int | Literal["last"] | None) -> None:
        self.notes: list[str] = []
        self.obstacle: str | None = None
        self.groups = self._grouped(sources)
        runs = [run for group in self.groups for run in group.runs]
        self._columns = {run: read_columns(run.path / "metrics.jsonl") for run in runs}
        self.metric = metric or (self._usual_metric() if runs else "score")
        self.step: int | Literal["last"] | None = None
        if runs:
            self._read(step)
            self._check_settings()

    def _grouped(self, sources: Iterable[Any]) -> list[Group]:
        """What has a label or a folder stays together, unless its runs differ. Single runs join those like them."""
        groups: list[Group] = []
        single: list[Entry] = []
        for source in sources:
            for label, own in source.items() if isinstance(source, Mapping) else [(None, source)]:
                is_one = isinstance(own, str | os.PathLike) or not isinstance(own, Iterable)
                items = [own] if is_one else list(own)
                if items and not is_one and all(isinstance(it, numbers.Real) or it is None for it in items):
                    scores = [math.nan if it is None or math.isinf(it) else float(it) for it in items]
                    groups.append(Group(f"config {len(groups) + 1}" if label is None else str(label), scores=scores))
                    continue
                entries = [entry for it in items or [own] for entry in self._found(it)]
                if label is None and not is_one:
                    groups += self._split(None, [run for entry in entries for run in entry.runs])
                elif label is not None:
                    groups += self._split(str(label), [run for entry in entries for run in entry.runs])
                else:
                    groups += [it for e in entries if e.kind == "seeds" for it in self._split(e.name, e.runs)]
                    single += [entry for entry in entries if entry.kind == "run"]
        runs = [*single, *(run for group in groups for run in group.runs)]
        for path, count in Counter(run.path.resolve() for run in runs).items():
            if count > 1:
                raise InputError(f"{path} is given {count} times, but it is one sample. Name each run once.")
        groups += self._split(None, single)
        for name, count in Counter(group.name for group in groups).items():
            for number, group in enumerate((it for it in groups if it.name == name and count > 1), 1):
                group.name = f"{name} ({number})"
        return groups

    def _found(self, place: Any) -> list[Entry]:
        if not isinstance(place, str | os.PathLike):
            raise InputError(f"{place!r:.60} cannot be compared. Give folders of runs, or lists of runs or of scores.")
        found, shown = listing.find(place, named=True), os.fspath(place)
        for entry in found:
            if entry.kind == "study":
                why = f"{entry.name} is a study, whose best trials were picked partly for their luck."
                remedy = f"Train its config anew: steadyrl train {entry.name}/best.yaml --seeds 5"
                if len(found) == 1:
                    raise InputError(f"{why} {remedy}")
                self.notes.append(f"{why} It is left out.")
                continue
            for it in entry.members or [entry]:
                if it.status == "damaged" or (not it.settings and it.status == "damaged"):  # reading them may show it
                    raise InputError(f"{it.name} is damaged: {it.note} Mend it, or name the other runs.")
            if waiting := len(entry.members) - len(entry.runs) if entry.kind == "seeds" else 0:
                self.notes.append(f"{entry.name}: {waiting} of {len(entry.members)} seeds have not begun.")
        if not (found := [entry for entry in found if entry.kind != "study" and entry.runs]):
            raise InputError(f"{shown} holds no runs. Train some: steadyrl train CONFIG --seeds 5")
        return found

    def _split(self, label: str | None, runs: list[Entry]) -> list[Group]:
        """The same seed twice is no second sample."""
        by_setup: dict[str, dict[Any, Entry]] = {}
        begun = [run for run in runs if run.settings]
        for run in sorted(begun, key=lambda run: -(run.steps or 0)):
            own, seed = by_setup.setdefault(run.setup, {}), run.settings.get("seed", 0)
            if (first := own.setdefault(seed, run)) is not run:
                self.notes.append(f"{run.name} is left out: it has the settings and the seed of {first.name}.")
        parts = [[run for run in begun if run in own.values()] for own in by_setup.values()]
        parts = sorted(parts, key=lambda part: runs.index(part[0])) or [[]] * bool(runs)
        groups = []
        for part, differing in zip(parts, listing.differences([(part or runs)[0] for part in parts])):
            told = assignments({key: it for key, it in differing.items() if listing.is_of_setup(key)})
            if label is not None:
                name = f"{label} {told}".strip() if len(parts) > 1 else label
            else:
                name = (part or runs)[0].name + (f" and {len(part) - 1} more" if len(part) > 1 else "")
            groups.append(Group(name, part))
        if label is not None and len(parts) > 1:
            self.notes.append(f"The runs of {label} differ in more than their seeds, so they count as several configs.")
        for group in groups[:1]:  # those that failed before they wrote a config
            group.runs += [run for run in runs if not run.settings]
        return groups

    def _usual_metric(self) -> str:
        """An evaluation is the fairer, since training's return has the noise of exploration in it."""
        tables = [columns for run, columns in self._columns.items() if columns and run.status != "failed"]
        is_evaluated = bool(tables) and all(_EVALUATED in columns for columns in tables)
        return _EVALUATED if is_evaluated and not self._differing(_HOW_EVALUATED) else "return_mean"

    def _read(self, asked: int | Literal["last"] | None) -> None:
        known = {key for columns in self._columns.values() for key in columns}
        if not known:
            raise InputError("None of these runs has made a report yet. Compare them once they have.")
        if self.metric == "return_mean" and self.metric not in known:
            raise InputError("No episode has ended in these runs. Train longer, or name another metric with --metric.")
        if self.metric not in known:
            hint = suggestion(self.metric, known) or " Name one as metrics.jsonl has it, such as custom.success."
            raise InputError(f"None of these runs has reported a value of {self.metric}.{hint}")
        curves = {run: reported(columns, self.metric) for run, columns in self._columns.items()}
        for group in self.groups:
            for run in [
                run for run in group.runs if not len(curves[run][0]) and run.status not in ("failed", "finished")
            ]:
                self.notes.append(f"{run.name} is left out: it has not come to its first value of {self.metric}.")
                group.runs.remove(run)
        self.step = self._fair_step({run: curves[run][0] for group in self.groups for run in group.runs}, asked)
        for group in self.groups:
            for run in group.runs:
                group.scores.append(self._score(run, *curves[run]))
        is_sparse = {
            run.name
            for run, (steps, _) in curves.items()
            if isinstance(self.step, int) and len(steps) and np.abs(steps - self.step).min() > (1 - _NEAR) * self.step
            if steps[0] < self.step < steps[-1]
        }
        if is_sparse:
            self.notes.append(f"{_some(is_sparse)}: no report is near that step, so the score is read between two.")

    def _fair_step(self, steps: dict[Entry, np.ndarray], asked: int | Literal["last"] | None) -> int | Literal["last"]:
        """A run that failed does not hold the others back."""
        ends = {run: int(own[-1]) for run, own in steps.items() if len(own) and run.status != "failed"}
        if asked == "last":
            if unfinished := [run.name for run in ends if run.status != "finished"]:
                raise InputError(f"{_some(unfinished)}: not finished, so no last step is known. Leave out --step.")
            if ends and min(ends.values()) < _NEAR * max(ends.values()):
                self.notes.append(f"The runs ended at steps from {min(ends.values()):,} to {max(ends.values()):,}.")
            return asked
        if not ends:
            raise InputError(f"Every run that has reported {self.metric} has failed. See why: steadyrl ls")
        shortest = min(ends, key=ends.__getitem__)
        reach = f"{shortest.name} ({shortest.status}) has {self.metric} up to step {ends[shortest]:,}"
        if asked is not None and asked > ends[shortest]:
            raise InputError(f"{reach}, short of {asked:,}. Train it on, or compare at an earlier step.")
        if asked is None and ends[shortest] < _NEAR * (longest := max(run.steps or 0 for run in ends)):
            self.notes.append(f"{reach}, so all are compared there, although training went on to {longest:,}.")
        elif asked is None and (unfinished := [run.name for run in ends if run.status != "finished"]):
            self.notes.append(f"{_some(unfinished)}: not finished, so the figures may still change.")
        step, latest = asked or ends[shortest], max(ends, key=lambda run: steps[run][0])
        if steps[latest][0] * _NEAR > step:
            problem = f"{latest.name} first reports {self.metric} at step {steps[latest][0]:,.0f}, after {step:,}."
            raise InputError(f"{problem} Compare at a step that all have reached, or train the shorter runs on.")
        return step

    def _score(self, run: Entry, steps: np.ndarray, values: np.ndarray) -> float:
        """Between the two nearest reports, since configs need not report at the same steps."""
        if not isinstance(self.step, int):
            score = values[-1] if len(steps) and run.status != "failed" else math.nan
        elif len(steps) and steps[0] * _NEAR <= self.step <= steps[-1]:
            after = int(np.searchsorted(steps, self.step))
            near = slice(after if steps[after] == self.step else max(after - 1, 0), after + 1)
            score = np.interp(self.step, steps[near], values[near])
        else:
            score = math.nan
        if run.status == "failed":
            outcome = "so it has no score" if math.isnan(score) else f"after it had scored {figure(score)}"
            self.notes.append(f"{run.name} failed at step {run.steps or 0:,}, {outcome}.")
        elif not math.isfinite(score):
            self.notes.append(f"{run.name} has no finite value of {self.metric} at that step.")
        return float(score) if math.isfinite(score) else math.nan

    def _check_settings(self) -> None:
        groups = [group for group in self.groups if group.settings]
        envs = dict.fromkeys(str(listing.without_digest(group.settings.get("env"))) for group in groups)
        is_evaluated = self.metric.startswith("evaluation.")
        if len(envs) > 1:
            self.obstacle = f"they were trained on different envs ({', '.join(envs)}), whose scores have no one scale"
        elif keys := self._differing(_HOW_EVALUATED if is_evaluated else ()):
            self.obstacle = f"they were evaluated differently ({', '.join(keys)})"
        elif not is_evaluated and any(key.startswith("self_play.") for group in groups for key in group.settings):
            self.obstacle = "in self-play each run meets other opponents. Evaluate against one, by evaluation.opponent"
        elif keys := self._differing(("env", *_THE_TASK)):
            self.notes.append(f"The task itself differs, in {', '.join(keys)}. That alone may move {self.metric}.")
        for group in groups:
            events = (event for run in group.runs for event in Log(run.path / "events.jsonl").read())
            if keys := sorted({key for it in events if it["kind"] == "config_changed" for key in it["changes"]}):
                self.notes.append(f"{group.name}: a resume changed {', '.join(keys)} part of the way through.")
        setups: dict[str, Group] = {}
        for group in groups:
            if (first := setups.setdefault(group.runs[0].setup, group)) is not group:
                self.notes.append(f"{first.name} and {group.name} have the same settings.")

    def _differing(self, sections: tuple[str, ...]) -> list[str]:
        keys = listing.differing_keys([run for group in self.groups for run in group.runs if run.settings])
        return [key for key in keys if any(f"{key}.".startswith(f"{section}.") for section in sections)]


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + (f" and {len(others)} more" if others else "")
