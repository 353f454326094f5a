"""Which metrics get a chart, and their curves: each run's, thinned, and a band over each group of seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steadyrl.core.schedules import ALGORITHM
from steadyrl.report.runs import ShownRun
from steadyrl.runs.curves import extremes, pooled, short

_FIRST = ("return_mean", "evaluation.return_mean", "success_rate", "evaluation.success_rate")
_MINOR = ("episodes", "return_sum", "return_std", "return_min", "return_max")


def list_charts(runs: Sequence[ShownRun]) -> list[dict[str, Any]]:
    charts = []
    for key in dict.fromkeys([*_FIRST, *(key for run in runs for key in run.moves)]):
        if (place := _section(key)) and (own := [run for run in runs if key in run.moves]):
            section, title = place
            if section.startswith("Health"):
                is_setting = any(run.settings.get(ALGORITHM + title, "null") != "null" for run in own)
                is_dull = not any(run.moves[key] for run in own) or (title.endswith("_lr") and not is_setting)
                if is_dull or is_setting:  # a learning rate that is not set follows lr
                    section = "More" if is_dull else "Settings"
                    title = key.removeprefix("policies.").removeprefix("default.")
            charts.append({"key": key, "section": section, "title": title, "runs": [run.entry.name for run in own]})
    return charts


def curves(
    groups: Sequence[Sequence[ShownRun]], key: str, axis: str, points: int, between: Sequence[float] | None = None
) -> dict[str, Any]:
    """With up to `points` for each run. `between` two values of the axis, a curve also has the next on each side."""
    lines, bands = [], []
    for group in groups:
        own = {run.entry.name: curve for run in group if (curve := run.curve(key, axis))}
        for name, (x, y) in own.items():
            first, last = np.searchsorted(x, between) if between else (0, len(x))
            own[name] = x, y = x[max(0, first - 1) : last + 1], y[max(0, first - 1) : last + 1]
            kept = extremes(y, points)
            lines.append({"run": name, "x": short(x[kept], 12 if axis == "steps" else 8), "y": short(y[kept])})
        if len(own) > 1 and (band := pooled(list(own.values()))):
            bands.append(band | {"runs": list(own)})
    return {"lines": lines, "bands": bands}


def _section(key: str) -> tuple[str, str] | None:
    """The heading and the title of a metric's chart. None for what is no curve."""
    head, _, rest = key.partition(".")
    if key in ("steps", "evaluation.steps", "evaluation.episodes") or key.startswith("evaluation.policies.default."):
        return None
    if head == "time":
        return ("Time", rest) if rest == "steps_per_second" else None
    if head != "policies":
        return "More" if key.rpartition(".")[2] in _MINOR or key == "evaluation.length_mean" else "Results", key
    name, _, metric = rest.partition(".")
    if name == "default" and metric.startswith(("return_", "length_", "custom.", "success_rate")):
        return None  # the same as the run's own
    if metric == "updates" or metric.startswith("health."):  # the doctor measures the latter for its checks
        return "Time" if metric == "updates" else "More", metric if name == "default" else rest
    return "Health" if name == "default" else f"Health of {name}", metric
