"""A study in the terminal: a live table, or a line for each trial that ends when the output is a file."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from steadyrl.core.secrets import Secrets
from steadyrl.tune.configs import UNLIMITED, CLIReporter
from steadyrl.tune.lifecycle import Lifecycle
from steadyrl.tune.plan import Plan
from steadyrl.tune.study import Study
from steadyrl.tune.trial import FAILURES, Trial
from steadyrl.tune.values import MISSING, as_json, lookup


@contextmanager
def showing(plan: Plan, study: Study, progress: Lifecycle) -> Iterator[Callable[[], None]]:
    """Gives the function to call whenever something may have changed."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not (console.is_terminal or console.is_jupyter):
        progress.on_over = lambda trial: console.print(_line(plan, study, trial, progress), soft_wrap=True)
        yield lambda: None
        return
    shown_at = 0.0

    def show() -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > plan.experiment.reporter.max_report_frequency:
            shown_at = time.monotonic()
            live.update(_table(plan, study, progress), refresh=True)

    with Live(console=console, auto_refresh=False) as live:
        try:
            yield show
        finally:
            live.update(_table(plan, study, progress), refresh=True)


def conclusion(plan: Plan, study: Study) -> str:
    best = study.ranking[0]
    trial, seeds = best.trials[0], len(best.trials)
    spread = ""
    if best.interval:
        spread = f" (the mean of {seeds} seeds; 95% interval {_show(best.interval[0])} to {_show(best.interval[1])})"
    values = "".join(f"\n  {key}: {value}" for key, value in _values(plan, trial).items())
    return f"Best: trial {trial.id}, with {plan.goal.metric} {_show(best.mean)}{spread}{values}"


def _table(plan: Plan, study: Study, progress: Lifecycle) -> Table:
    caption = f"{progress.over:,} of {_total(progress):,} trials have ended"
    table = Table(box=None, caption=caption, caption_justify="left")
    for heading in ("trial", "status", *_parameters(plan).values(), _time_name(plan), *_metrics(plan).values()):
        table.add_column(Text(heading), overflow="fold")
    latest_running_first = sorted(study.trials[-1000:], key=lambda trial: (trial.status != "running", -trial.id))
    for trial in sorted(latest_running_first[: plan.experiment.reporter.max_progress_rows], key=lambda trial: trial.id):
        cells = (trial.id, trial.status, *_cells(plan, study, trial).values())
        style = "red" if trial.status in FAILURES else "bold" if trial.status == "running" else ""
        table.add_row(*(Text(_show(cell)) for cell in cells), style=style)
    return table


def _line(plan: Plan, study: Study, trial: Trial, progress: Lifecycle) -> str:
    values = " ".join(f"{key}={_show(value)}" for key, value in _cells(plan, study, trial).items())
    return f"[{progress.over}/{_total(progress)}] trial {trial.id} {trial.status}: {values}"


def _total(progress: Lifecycle) -> float:
    return progress.total if progress.total < UNLIMITED else math.inf


def _parameters(plan: Plan) -> dict[str, str]:
    """The heading of each."""
    return CLIReporter.headings(plan.experiment.reporter.parameter_columns or plan.varied)


def _metrics(plan: Plan) -> dict[str, str]:
    own = [plan.goal.metric] if plan.goal.metric else []
    return CLIReporter.headings(own) | CLIReporter.headings(plan.experiment.reporter.metric_columns)


def _cells(plan: Plan, study: Study, trial: Trial) -> dict[str, Any]:
    result = trial.last_result | {plan.goal.metric or "": study.score(trial)}
    metrics = {heading: lookup(result, key) for key, heading in _metrics(plan).items()}
    return _values(plan, trial) | {_time_name(plan): _time(plan, trial)} | metrics


def _values(plan: Plan, trial: Trial) -> dict[Any, str]:
    values = {key: lookup(trial.sampled, key) for key in _parameters(plan)}
    shown = _secrets().hidden({key: as_json(value) for key, value in values.items() if value is not MISSING})
    return {heading: _show(shown.get(key)) for key, heading in _parameters(plan).items()}


@functools.cache
def _secrets() -> Secrets:
    return Secrets()


def _time_name(plan: Plan) -> str:
    return plan.task.time_attr if plan.task.saves_itself else "reports"


def _time(plan: Plan, trial: Trial) -> Any:
    return trial.result.get(plan.task.time_attr) if plan.task.saves_itself else len(trial.reports)


def _show(value: Any) -> str:
    if value is None or value is MISSING:
        return "-"
    text = f"{value:.4g}" if isinstance(value, float) else str(as_json(value))
    return text if text.isprintable() else repr(text)
