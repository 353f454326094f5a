"""A study's results: the ranking of its trials, and their export."""

import csv
import io
import itertools
import json
import math
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.core.errors import RunError, import_extra
from steadyrl.core.secrets import Secrets
from steadyrl.runs.files import explaining_disk_errors, write_atomically
from steadyrl.tune.checkpoint import from_tree
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.trial import SUCCESSES, Goal, Trial
from steadyrl.tune.values import as_json, flattened


@dataclass(frozen=True)
class Standing:
    """One config, over its seeds."""

    mean: float
    interval: tuple[float, float] | None
    """95%, by Student's t. None with one seed."""
    trials: list[Trial]
    """The best first."""


class Study:
    """A search's `trials` and their scores, kept in the folder `path`. `tune.run` and `tune.load` return one."""

    def __init__(self, folder: StudyFolder) -> None:
        self.path = folder.path
        self.trials = folder.trials
        self._folder = folder
        self._goal = Goal(folder.header["metric"], folder.header["mode"])
        self._seeds_per_config = folder.header["seeds_per_config"]

    def score(self, trial: Trial) -> float | None:
        """The last value of the metric that a trial reported."""
        return self._goal.score(trial.reports)

    @property
    def ranking(self) -> list[Standing]:
        """The configs whose every seed ended well with a score: the best mean first, and those stopped early last."""
        points = (list(trials) for _, trials in itertools.groupby(self.trials, lambda trial: trial._point))
        standings = filter(None, (standing(trials, self._goal, self._seeds_per_config) for trials in points))
        return sorted(standings, key=self._order)

    @property
    def best(self) -> Trial:
        """The best trial of the best config. With no score at all, a RunError says why."""
        if ranking := self.ranking:
            return ranking[0].trials[0]
        if not self._goal.metric:
            raise RunError("There is no best trial, since the study has no metric. Give tune.run one.")
        counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in self.trials).items())
        first = next((f"\nTrial {trial.id}: {trial.error}" for trial in self.trials if trial.error), "")
        raise RunError(
            f"There is no best trial: no config ended with a finite value of {self._goal.metric!r} "
            f"(trials: {counts or 'none'}).{first}"
        )

    def checkpoint(self, trial: Trial) -> Any:
        """The last state or `Checkpoint` that a function's trial gave to `tune.report`, or None."""
        return from_tree(self._folder.checkpoint(trial))

    def dataframe(self) -> Any:
        """A pandas DataFrame with a row for each trial."""
        return import_extra("pandas", "tune", "A study's dataframe").DataFrame(self._rows())

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """A file is made to be shared, so it holds none of the configs' secrets."""
        secrets = Secrets(*(as_json(config) for trial in self.trials for config in (trial.config, trial.sampled)))
        write_csv(Path(path), self._rows(secrets))

    def _rows(self, secrets: Secrets | None = None) -> list[dict[str, Any]]:
        def shown(value: Any) -> Any:
            return secrets.hidden(as_json(value)) if secrets else as_json(value)

        return [
            {"id": trial.id, "status": trial.status, "error": shown(trial.error), "starts": trial.starts}
            | {key: shown(it) if isinstance(it, str) else it for key, it in flattened(trial.result, "result.").items()}
            | flattened(shown(trial.config), "config.")
            | flattened(shown(trial.sampled), "sampled.")
            for trial in self.trials
        ]

    def _order(self, entry: Standing) -> tuple[bool, float, bool]:
        best = entry.trials[0]
        # A trial that was copied at its very end has its donor's score, but values that it never tried.
        is_untried = bool(best.lineage) and best.lineage[-1]["reports"] == len(best.reports)
        return any(trial.status == "stopped" for trial in entry.trials), self._goal.loss(entry.mean), is_untried


def load(path: str | os.PathLike[str]) -> Study:
    """Reads a study's folder, even while the study runs. It runs no code."""
    return Study(StudyFolder.open(path))


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    text, columns = io.StringIO(), list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    with explaining_disk_errors(path):
        # Without the mark at its start, Excel reads UTF-8 as another encoding.
        write_atomically(path.expanduser(), text.getvalue().encode("utf-8-sig", "backslashreplace"))


def standing(trials: Sequence[Trial], goal: Goal, seeds: int) -> Standing | None:
    """None unless all `seeds` trials have scores: to leave a failed seed out would flatter the config."""
    ended_well = [trial for trial in trials if trial.status in SUCCESSES and goal.last_loss(trial) != math.inf]
    scores = {trial: score for trial in ended_well if (score := goal.score(trial.reports)) is not None}
    if len(scores) < seeds:
        return None
    mean, best_first = statistics.fmean(scores.values()), sorted(scores, key=lambda trial: goal.loss(scores[trial]))
    if seeds == 1:
        return Standing(mean, None, best_first)
    margin = _student_t(seeds - 1) * statistics.stdev(scores.values()) / math.sqrt(seeds)
    return Standing(mean, (mean - margin, mean + margin), best_first)


def _student_t(freedom: int) -> float:
    """The 97.5% quantile. Beyond three degrees of freedom, its Cornish-Fisher series is good to 0.001."""
    if freedom <= 3:
        return (12.706, 4.303, 3.182)[freedom - 1]
    return sum(term / freedom**power for power, term in enumerate((1.95996, 2.37227, 2.82250, 2.55585, 1.58953)))


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value
