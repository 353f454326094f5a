"""Shows the run: a live view on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from steadyrl.doctor.findings import as_text, recorded
from steadyrl.hooks.limits import Limit
from steadyrl.hooks.records import is_warning
from steadyrl.loop import Event, Hook, Row, Run
from steadyrl.runs.folder import RunFolder

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 48
_SECONDS_BETWEEN_VIEWS, _SECONDS_BETWEEN_LINES = 0.1, 2.0
_HEALTH = ("win_rate", "entropy", "kl", "explained_variance", "q_mean", "td_error", "temperature", "epsilon")


class Terminal(Hook):
    def __init__(self, introduction: Sequence[str], limits: Sequence[Limit], folder: RunFolder) -> None:
        self._folder = folder
        self._limits = {limit.metric: limit.value for limit in limits}
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._live: Live | None = None
        self._returns: list[float] = []
        self._stride = self._reports = 1
        self._recent: deque[Row] = deque(maxlen=20)
        self._shown_at, self._shown_steps = 0.0, 0
        self._console.print("\n".join(introduction))

    def on_report(self, run: Run, row: Row) -> None:
        self._recent.append(row)
        self._remember(_return(row))
        pause = _SECONDS_BETWEEN_VIEWS if self._console.is_terminal else _SECONDS_BETWEEN_LINES
        if time.monotonic() - self._shown_at >= pause:
            self._show()

    def on_event(self, run: Run, event: Event) -> None:
        when = f"Step {event['steps']:,}: " if event["steps"] else ""
        warning = is_warning(event)
        is_finding = event["kind"] == "finding"
        text = when + as_text([event]) if is_finding else f"{'Warning: ' * warning}{when}{event['message']}"
        self._console.print(text, style="yellow" if warning else None)

    def on_pause(self, run: Run) -> None:
        if self._recent and self._recent[-1]["steps"] != self._shown_steps:
            self._show()
        self.close()
        if findings := recorded(self._folder.events.read()):
            self._console.print(f"\nWhat the doctor found, the likeliest cause first:\n\n{as_text(findings)}")

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _remember(self, mean: float | None) -> None:
        """Keeps a bounded, evenly thinned curve of the whole run."""
        self._reports += 1
        if mean is not None and self._reports % self._stride == 0:
            self._returns.append(mean)
        if len(self._returns) > 4 * _WIDTH:
            self._returns, self._stride = self._returns[::2], 2 * self._stride

    def _show(self) -> None:
        row = self._recent[-1]
        self._shown_at, self._shown_steps = time.monotonic(), row["steps"]
        if not self._console.is_terminal:
            figures = [f"step {row['steps']:>11,}", f"return {_number(_return(row)):>9}", *_custom(row)]
            self._console.print("  ".join([*figures, f"{self._speed():,.0f} steps/s", self._times(row)]))
            return
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False)
            self._live.start()
        self._live.update(self._view(row), refresh=True)

    def _view(self, row: Row) -> RenderableType:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        steps = f"{row['steps']:,}" + (f" of {self._limits['steps']:,.0f}" if "steps" in self._limits else "")
        share = self._share_done(row)
        if share is not None:
            grid.add_row("progress", ProgressBar(total=1, completed=share, width=_WIDTH))
        grid.add_row("steps", Text(f"{steps}   {self._speed():,.0f} a second   {self._times(row)}"))
        goal = f" of {self._limits['return_mean']:g}" if "return_mean" in self._limits else ""
        score = Text.assemble((_number(_return(row)), "bold"), goal, "   ", (self._curve(), "cyan"))
        grid.add_row("return", score)
        episodes = f"{row['episodes']:,}   length {_number(row['length_mean'])}"
        grid.add_row("episodes", Text("   ".join([episodes, *_custom(row)])))
        for name, policy in row["policies"].items():
            keys = ("return_mean",) * (len(row["policies"]) > 1) + ("updates", "lr", *_HEALTH)
            figures = [f"{key} {_number(policy[key])}" for key in keys if key in policy]
            grid.add_row(Text("learning" if name == "default" else name), Text("   ".join(figures)))
        grid.add_row("time", Text(self._time_shares()))
        return Group(Text(), grid)

    def _curve(self) -> str:
        count = len(self._returns)
        points = [self._returns[index * count // min(count, _WIDTH)] for index in range(min(count, _WIDTH))]
        points = [point for point in points if abs(point) < float("inf")]
        low, high = min(points, default=0), max(points, default=0)
        return "".join(_BARS[int((point - low) / (high - low or 1) * (len(_BARS) - 1))] for point in points)

    def _speed(self) -> float:
        first, last = self._recent[0], self._recent[-1]
        seconds = last["time"]["seconds"] - first["time"]["seconds"]
        return (last["steps"] - first["steps"]) / seconds if seconds > 0 else last["time"]["steps_per_second"]

    def _share_done(self, row: Row) -> float | None:
        now = {"steps": row["steps"], "minutes": row["time"]["seconds"] / 60, "episodes": row["episodes"]}
        return max((min(1, now[name] / self._limits[name]) for name in now if name in self._limits), default=None)

    def _times(self, row: Row) -> str:
        seconds, left = row["time"]["seconds"], []
        if "steps" in self._limits and len(self._recent) > 1:
            left.append((self._limits["steps"] - row["steps"]) / self._speed())
        if "minutes" in self._limits:
            left.append(self._limits["minutes"] * 60 - seconds)
        return f"{_duration(seconds)} so far" + (f", {_duration(min(left))} left" if left and min(left) > 0 else "")

    def _time_shares(self) -> str:
        rows = list(self._recent)[1:] or self._recent  # the first includes compiling
        spent = {
            part: sum(row["time"].get(f"{part}_seconds", 0) for row in rows) for part in ("envs", "acting", "learning")
        }
        return "   ".join(f"{part} {seconds / (sum(spent.values()) or 1):.0%}" for part, seconds in spent.items())


def _return(row: Row) -> float | None:
    """An offline run has only that of its evaluations."""
    return (row if row["episodes"] else row["evaluation"] or row)["return_mean"]


def _custom(row: Row) -> list[str]:
    rating = [("rating", row["self_play"]["rating"])] if "self_play" in row else []
    success = [("success", row["success_rate"])] if "success_rate" in row else []
    return [f"{name} {_number(value)}" for name, value in [*rating, *success, *row["custom"].items()][:4]]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
