"""Says whether one config beats another, over seeds, and says so plainly when the seeds cannot tell."""

import itertools
import math
import numbers
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Any, Literal

import numpy as np

from steadyrl.comparing.scores import Group, Scores
from steadyrl.core.errors import InputError, import_extra
from steadyrl.runs import listing
from steadyrl.runs.curves import LEVEL, interquartile_mean, interval
from steadyrl.runs.seeds import SeedsFolder
from steadyrl.runs.tables import aligned, as_html, assignments, figure, html_table, printable

_MORE_IS_BETTER = ("score", "return_mean", "return_min", "return_max", "return_sum", "success_rate", "win_rate")
_MOST_CONFIGS, _ENOUGH_SEEDS = 30, 5

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Iterable[float]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a table, and shows as one in a notebook."""

    metric: str
    mode: Literal["max", "min"]
    step: int | Literal["last"] | None
    """At which every run was scored. None if only scores were given."""
    configs: list[dict[str, Any]]
    """The best first: `name`, `interquartile_mean`, `interval`, `scores`, `runs`, and the `settings` that differ."""
    pairs: list[dict[str, Any]]
    """`first`, `second`, `probability_of_improvement` of the first, `p_value` (adjusted by Holm's method), `winner`."""
    winner: str | None
    """The config that is shown to beat every other, if there is one."""
    verdict: str
    notes: list[str] = field(default_factory=list)
    """What a reader must know to trust it, such as that a seed failed."""

    def to_dict(self) -> dict[str, Any]:
        """What `steadyrl compare --json` prints."""
        return asdict(self)

    def plot(self, *metrics: str, x: str = "steps", ax: Any = None) -> Any:
        """Draws each config's curve, with a band over its seeds, and returns matplotlib's axes."""
        from steadyrl.runs.plots import plot

        if not (runs := {it["name"]: [Path(run) for run in it["runs"]] for it in self.configs if it["runs"]}):
            raise InputError("Only scores were compared, so there are no curves to draw.")
        return plot(runs, metrics or (self.metric,), x=x, ax=ax)

    def __repr__(self) -> str:
        tables = [aligned(rows, right) for rows, right in self._tables()]
        notes = "".join(f"\nNote: {printable(note)}" for note in self.notes)
        return "\n\n".join([printable(self._title()), *tables, printable(self.verdict) + notes])

    def _repr_html_(self) -> str:
        tables = "".join(html_table(body, head, right) for (head, *body), right in self._tables())
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return as_html(f"<p>{escape(self._title())}</p>{tables}<p><b>{escape(self.verdict)}</b></p>{notes}")

    def _title(self) -> str:
        when = "" if self.step is None else " at each run's end" if self.step == "last" else f" at step {self.step:,}"
        return f"{self.metric}{when}; {'higher' if self.mode == 'max' else 'lower'} is better"

    def _tables(self) -> list[tuple[list[list[str]], tuple[int, ...]]]:
        """The rows of each, and its columns of numbers."""
        configs = [["", "seeds", "interquartile mean", "95% interval", ""]]
        for it in self.configs:
            count, missing = len(it["scores"]), it["scores"].count(None)
            seeds = f"{count - missing} of {count}" if missing else str(count)
            span = " to ".join(map(figure, it["interval"])) if it["interval"] else "-"
            configs.append([it["name"], seeds, figure(it["interquartile_mean"]), span, assignments(it["settings"])])
        pairs = [["", "probability of improvement", "p-value"]] + [
            [f"{it['first']} over {it['second']}", f"{it['probability_of_improvement']:.0%}", f"{it['p_value']:.2g}"]
            for it in self.pairs
            if len(self.pairs) <= 6 or it["first"] == self.configs[0]["name"] or it["winner"]
        ]
        return [(configs, (1, 2, 3)), (pairs, (1, 2))][: 1 + (len(pairs) > 1)]


def compare(
    *configs: Source | Mapping[str, Source],
    metric: str | None = None,
    mode: Literal["max", "min"] | None = None,
    step: int | Literal["last"] | None = None,
) -> Comparison:
    """Compares configs over their seeds: `compare("runs/a", "runs/b")`, or `compare({"ours": runs, "sb3": scores})`.

    A winner is named only if a rank test allows it at the 5% level, whatever any failed seeds would have scored.

    Args:
        configs: Each is a folder of seeds, a list of runs, or a list of scores with one for each seed; or a dict that
            names some of these. Single runs, and those in any other folder, are sorted into configs by their settings.
        metric: A dotted path of metrics.jsonl. The default is `evaluation.return_mean` if all the runs were evaluated
            in the same way, and otherwise `return_mean`.
        mode: Whether more or less of the metric is better. It may be left out for returns and success or win rates.
        step: At which all runs are scored. The default is the last that all have reached, and "last" is each one's end.
    """
    import_extra("scipy", "compare", "A comparison")
    import_extra("orjson", "compare", "A comparison")
    if mode not in (None, "max", "min"):
        raise InputError(f"mode is {mode!r}. Give max if more is better, or min if less is.")
    is_step = isinstance(step, numbers.Real) and 1 <= float(step) < math.inf
    if not is_step and step not in (None, "last"):
        raise InputError(f"step is {step!r}. Give a number of steps, or last for each run's own end.")
    found = Scores(configs, metric, int(step or 0) if is_step else step)
    if not 0 < len(found.groups) <= _MOST_CONFIGS:
        raise InputError(f"These are {len(found.groups)} configs. Name from 1 to {_MOST_CONFIGS}, as folders of seeds.")
    if mode is None and found.metric.rpartition(".")[2] not in _MORE_IS_BETTER:
        raise InputError(f"Is more or less of {found.metric} better? Say which, with --mode max or --mode min.")
    sign = -1 if mode == "min" else 1
    groups = sorted(found.groups, key=lambda it: -_center(it.scores, sign) if _known(it.scores) else math.inf)
    pairs = [] if found.obstacle else _pairs(groups, sign)
    beaten = [pair["second"] for pair in pairs if pair["winner"] == groups[0].name]
    winner = groups[0].name if beaten and len(beaten) == len(groups) - 1 else None
    described = []
    for group, differing in zip(groups, _differences(groups)):
        known = _known(group.scores)
        span = [float(end) for end in interval(np.array(known))] if len(known) > 1 else None
        if span and min(known) == max(known):
            found.notes.append(
                f"Every seed of {group.name} scored the same. Further seeds may not, whatever the interval."
            )
        described.append(
            {"name": group.name, "interquartile_mean": _center(known, 1) if known else None}
            | {"interval": span, "scores": [None if math.isnan(it) else it for it in group.scores]}
            | {"runs": [str(run.path.absolute()) for run in group.runs], "settings": differing}
        )
    verdict = f"No verdict: {found.obstacle}." if found.obstacle else _verdict(groups, pairs, beaten, winner)
    return Comparison(found.metric, mode or "max", found.step, described, pairs, winner, verdict, found.notes)


def _known(scores: list[float]) -> list[float]:
    return [score for score in scores if not math.isnan(score)]


def _center(scores: list[float], sign: int) -> float:
    return float(interquartile_mean(sign * np.array(_known(scores))))


def _differences(groups: list[Group]) -> list[dict[str, Any]]:
    found = iter(listing.differences([group.runs[0] for group in groups if group.runs]))
    return [
        {key: it for key, it in next(found).items() if listing.is_of_setup(key)} if it.runs else {} for it in groups
    ]


def _pairs(groups: list[Group], sign: int) -> list[dict[str, Any]]:
    """The first of each has the better interquartile mean. It wins only if the ranks, too, are on its side."""
    from steadyrl.comparing import statistics

    pairs: list[dict[str, Any]] = []
    for first, second in itertools.combinations([group for group in groups if _known(group.scores)], 2):
        ahead, behind = ([float(sign * score) for score in group.scores] for group in (first, second))
        chance = statistics.probability_of_improvement(_known(ahead), _known(behind))
        # To leave a failed seed out would flatter its config, so each counts against the verdict.
        ahead = [-math.inf if math.isnan(score) else score for score in ahead]
        behind = [math.inf if math.isnan(score) else score for score in behind]
        is_ahead = statistics.probability_of_improvement(ahead, behind) > 0.5
        is_whole = not any(map(math.isnan, first.scores + second.scores))
        p_value = statistics.p_value(ahead, behind) if is_ahead or is_whole else 1.0
        leads = is_ahead and _center(first.scores, sign) >= _center(second.scores, sign)
        pairs.append(
            {"first": first.name, "second": second.name, "probability_of_improvement": chance}
            | {"p_value": p_value, "winner": first.name if leads else None}
        )
    for pair, p_value in zip(pairs, statistics.adjusted([pair["p_value"] for pair in pairs])):
        pair |= {"p_value": p_value, "winner": pair["winner"] if p_value <= LEVEL else None}
    return pairs


def _verdict(groups: list[Group], pairs: list[dict[str, Any]], beaten: list[str], winner: str | None) -> str:
    from steadyrl.comparing.statistics import least_p_value

    best, *others = groups
    counts = [len(group.scores) for group in groups]
    rough = f" With fewer than {_ENOUGH_SEEDS} seeds an interval is only a rough guide." * (
        1 < min(counts) < _ENOUGH_SEEDS
    )
    if not others:
        return f"There is one config here, and nothing to compare it with.{rough}"
    if winner:
        return f"{winner} is better than {others[0].name if len(others) == 1 else 'each of the others'}.{rough}"
    if unscored := [group.name for group in groups if not _known(group.scores)]:
        return f"No verdict: no seed of {', '.join(unscored)} has a score."
    close = [group for group in others if group.name not in beaten]
    told = f"{best.name} is better than {', '.join(beaten)}. " if beaten else ""
    which = f"{best.name} from {', '.join(group.name for group in close)}"
    if all(least_p_value(counts[0], len(group.scores)) * len(pairs) > LEVEL for group in close):
        needed = next(count for count in itertools.count(2) if least_p_value(count, count) * len(pairs) <= LEVEL)
        remedy = f"That takes at least {needed} of each, and more for a small difference."
        more = _more_seeds([best, *close], max(needed, _ENOUGH_SEEDS))
        return f"{told}There are too few seeds to tell {which}. {remedy} {more}"
    if any(math.isnan(score) for group in (best, *close) for score in group.scores):
        return f"{told}These seeds cannot tell {which}, given those that have no score. Mend them, or add seeds."
    why = "They may be equal, or the seeds too few for so small a difference."
    return f"{told}These seeds cannot tell {which}. {why} {_more_seeds([best, *close], 2 * max(counts))}"


def _more_seeds(groups: list[Group], count: int) -> str:
    """With the commands, if each config that lacks seeds has a folder of seeds."""
    folders = [{run.path.parent for run in group.runs} for group in groups if len(group.scores) < count]
    if not all(len(own) == 1 and SeedsFolder(min(own)).is_written for own in folders):
        return f"Try {count} seeds of each."
    commands = (["steadyrl", "resume", listing.shortened(min(own)), "--seeds", str(count)] for own in folders)
    return f"To add some: {' && '.join(map(shlex.join, commands))}"
