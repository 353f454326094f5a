"""Learning curves with Matplotlib: a line for a run, and a band for several seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from steadyrl.core.errors import InputError, import_extra, suggestion
from steadyrl.runs.columns import Columns, read_columns
from steadyrl.runs.curves import EVALUATION, Curve, curve, extremes, pooled
from steadyrl.runs.folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SIZE = (6.4, 3.2)  # of a chart, in inches
_MOST_POINTS, _MOST_LABELS, _CHARTS_IN_A_ROW = 2000, 12, 2

Groups = Mapping[str, Sequence[Columns]]  # the seeds of each label


def plot(
    runs: Mapping[str, Sequence[Path]], metrics: Sequence[str] = (), x: str = "steps", ax: "Axes | None" = None
) -> Any:
    """Draws each label's run, or the band over its runs. Returns the `Axes`, or an array with one for each metric."""
    pyplot = import_extra("matplotlib.pyplot", "notebook", "A plot") if ax is None else None
    if ax is not None and len(metrics) > 1:
        raise InputError(f"{len(metrics)} metrics need as many charts, and ax is one. Plot them one at a time.")
    groups = {label: [read_columns(RunFolder(it).metrics.path) for it in own] for label, own in runs.items()}
    known = list(dict.fromkeys(key for own in groups.values() for columns in own for key in columns))
    if not known:
        raise InputError("There is nothing to plot, since nothing has been reported yet. Train for longer.")
    charts = [(it, _named(it, known)) for it in metrics] or [_usual(known, evaluations=len(groups) == 1)]
    x = _named(x, known)[0]
    axes = np.array([ax])
    if pyplot:
        columns = min(len(charts), _CHARTS_IN_A_ROW)
        rows = -(-len(charts) // columns)
        figure = pyplot.figure(figsize=(SIZE[0] * columns**0.75, SIZE[1] * rows), layout="constrained")
        axes = np.array([figure.add_subplot(rows, columns, 1 + index) for index in range(len(charts))])
    for own, (title, keys) in zip(axes, charts):
        _draw(own, groups, title, keys, x)
    return axes if len(axes) > 1 else axes[0]


def _named(metric: str, known: Sequence[str]) -> list[str]:
    """A metric's whole name, or else its end: `entropy` is that of every policy."""
    if not isinstance(metric, str):
        raise InputError(f"A metric is named by text, as in plot('return_mean', 'entropy'), not by {metric!r}.")
    if found := [metric] if metric in known else [key for key in known if key.endswith(f".{metric}")]:
        return found
    hint = suggestion(metric, [*known, *(key.rpartition(".")[2] for key in known)])
    raise InputError(f"No report has a value for {metric}.{hint or ' The columns of metrics name those that do.'}")


def _usual(known: Sequence[str], *, evaluations: bool) -> tuple[str, list[str]]:
    """The return. Between opponents its mean says nothing, and an offline run has only evaluations, if those."""
    of_policies = [key for key in known if key.startswith("policies.")]
    returns = [key for key in of_policies if key.endswith(".return_mean") and ".custom." not in key]
    trained = returns if len(returns) > 1 else ["return_mean"] * ("return_mean" in known)
    evaluated = [key for key in known if key == f"{EVALUATION}return_mean" and (evaluations or not trained)]
    if trained or evaluated:
        return "return", trained + evaluated
    return "loss", [key for key in of_policies if key.endswith(".loss")]


def _draw(ax: "Axes", groups: Groups, title: str, keys: Sequence[str], x: str) -> None:
    from matplotlib.ticker import EngFormatter

    for label, seeds in groups.items():
        for key in keys:
            curves = [it for columns in seeds if (it := curve(columns, key, x))]
            which = key.removeprefix("policies.").rpartition(".")[0] or "training"
            name = ", ".join(filter(None, [label, which if len(keys) > 1 or which == "evaluation" else ""]))
            if len(curves) > 1:
                _draw_seeds(ax, curves, _as_text(f"{name} ({len(curves)} seeds)"))
            elif curves:
                points = _thinned(curves[0])
                marker = "o" if key.startswith(EVALUATION) or len(points) == 1 else ""
                ax.plot(*points.T, label=_as_text(name), marker=marker, markersize=3)
    ax.set(xlabel=_as_text(x.removeprefix("time.")), ylabel=_as_text(title))
    if x in ("steps", "episodes"):
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.grid(alpha=0.3)
    if 0 < len(ax.get_legend_handles_labels()[1]) <= _MOST_LABELS:
        ax.legend(fontsize="small")


def _draw_seeds(ax: "Axes", curves: Sequence[Curve], name: str) -> None:
    """The band ends with the shortest seed, so each also has a thin line of its own."""
    from matplotlib.collections import LineCollection

    band = pooled(curves) or {"x": [], "y": [], "low": [], "high": []}
    (line,) = ax.plot(band["x"], band["y"], label=name, marker="o" * (len(band["x"]) == 1), markersize=3, linewidth=2)
    ax.fill_between(band["x"], band["low"], band["high"], color=line.get_color(), alpha=0.15, linewidth=0)
    ax.add_collection(LineCollection(list(map(_thinned, curves)), colors=line.get_color(), alpha=0.35, linewidths=0.6))
    ax.autoscale_view()


def _thinned(whole: Curve) -> np.ndarray:
    return np.stack(whole, 1)[extremes(whole[1], _MOST_POINTS)]


def _as_text(name: str) -> str:
    """Matplotlib reads a formula between dollar signs, and leaves a label that starts with `_` out of the legend."""
    return " " * name.startswith("_") + name.replace("$", r"\$")
