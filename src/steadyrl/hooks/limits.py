"""Stops the run at the first limit that it reaches."""

import math
import time
from collections.abc import Callable, Mapping
from collections.abc import Collection as Names
from dataclasses import dataclass
from typing import Any

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.experience import CollectResult
from steadyrl.core.tree import dotted
from steadyrl.loop import Event, Hook, Row, Run

_OF_RETURNS = ("return_mean", "return_std", "return_min", "return_max")
_PLAIN = ("steps", "minutes", "episodes", "return_sum", *_OF_RETURNS, "length_mean", "success_rate")
_SECTIONS = ("custom", "evaluation", "policies", "scripted", "self_play", "time")
_BELOW = ".below"
_SECONDS_BETWEEN_LOOKS = 0.01


@dataclass(frozen=True)
class Limit:
    metric: str
    value: float
    from_above: bool

    @property
    def key(self) -> str:
        return f"stop.{self.metric}{_BELOW if self.from_above else ''}"

    def is_reached(self, now: float | None) -> bool:
        return now is not None and (now <= self.value if self.from_above else now >= self.value)


def read_limits(stop: Mapping[str, Any], policies: Names[str], *, evaluates: bool) -> list[Limit]:
    limits = []
    for path, value in dotted(stop).items():
        metric, key = path.removesuffix(_BELOW), f"stop.{path}"
        if not is_metric(metric):
            raise SettingError(key, f"is not a limit or a metric.{metric_hint(metric)}")
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            hint = " Write it without a unit, as in 50_000 or 5e4." * (isinstance(value, str) and value[:1].isdigit())
            raise SettingError(key, f"is {value!r}, but it must be a number, or null for no limit.{hint}")
        if metric in ("steps", "minutes", "episodes") and value <= 0:
            raise SettingError(key, f"is {value:g}, but it must be greater than 0.")
        if why := why_never_reported(metric, policies, evaluates=evaluates):
            raise SettingError(key, f"can never be reached, since {why}")
        limits.append(Limit(metric, value, path != metric))
    return limits


def is_metric(metric: str) -> bool:
    section, _, rest = metric.partition(".")
    return metric in _PLAIN or bool(section in _SECTIONS and rest)


def metric_hint(metric: str) -> str:
    return suggestion(metric, _PLAIN) or " Use steps, minutes, return_mean, or a path such as custom.success."


def why_never_reported(metric: str, policies: Names[str], *, evaluates: bool) -> str | None:
    section, _, rest = metric.partition(".")
    if section == "evaluation" and not evaluates:
        return "the run is not evaluated. Set evaluation.every."
    if section == "policies" and not any(rest.startswith(f"{name}.") for name in policies):
        return f"it names no policy's metric. The policies are: {', '.join(policies)}."
    return None


class Limits(Hook):
    key = "Limits"

    def __init__(self, limits: list[Limit]) -> None:
        self._limits = limits
        self._on_metrics = [limit for limit in limits if limit.metric not in ("steps", "minutes")]
        self._unseen = {
            limit.metric for limit in self._on_metrics if "." in limit.metric or limit.metric == "success_rate"
        }
        self._added: dict[str, float] = {}  # what callbacks put into the latest report

    def handles(self, event: str) -> bool:
        return super().handles(event) and (
            bool(self._on_metrics) or event in ("on_start", "on_waiting", "on_iteration")
        )

    def on_start(self, run: Run) -> None:
        self.on_iteration(run)

    def on_waiting(self, run: Run) -> None:
        self._stop_if_reached(run, {"minutes": run.clock.seconds / 60})

    def on_result(self, run: Run, result: CollectResult) -> None:
        if result.episodes:
            run.make_due(self)

    def on_event(self, run: Run, event: Event) -> None:
        if event["kind"] == "evaluation":
            run.make_due(self)

    def on_iteration(self, run: Run) -> None:
        now = {"steps": run.steps, "minutes": run.clock.seconds / 60, **self._added}
        if self._on_metrics and run.steps:
            now |= dotted(run.measure(for_limits=True))
            self._warn_of_unseen(run, now)
        self._stop_if_reached(run, now)
        self.due_steps = min(map(_due_steps, self._limits), default=math.inf)
        minutes = min((limit.value for limit in self._limits if limit.metric == "minutes"), default=math.inf)
        self.due_time = time.perf_counter() + 60 * minutes - run.clock.seconds

    def on_report(self, run: Run, row: Row) -> None:
        of_episodes = run.episode_stats.measure()["custom"]
        self._added = {f"custom.{name}": it for name, it in row["custom"].items() if name not in of_episodes}
        self._stop_if_reached(run, self._added)

    def state(self) -> dict[str, float]:
        return self._added

    def restore(self, state: dict[str, float]) -> None:
        self._added = state

    def _stop_if_reached(self, run: Run, now: Mapping[str, Any]) -> None:
        for limit in self._limits:
            if limit.is_reached(now.get(limit.metric)):
                run.stop(f"{limit.key} = {limit.value:,.10g}")

    def _warn_of_unseen(self, run: Run, now: Mapping[str, Any]) -> None:
        self._unseen -= now.keys()
        loop = run.loop_settings
        is_late = run.episode_stats.episodes >= 5 * loop.episode_window and all(
            it.updates for it in run.learners.values()
        )
        is_late &= run.steps >= loop.report_every + loop.collect_steps  # a callback may add it to reports
        for metric in sorted(self._unseen) if is_late else ():
            if not metric.startswith("evaluation.") or "evaluation.steps" in now:
                self._unseen.remove(metric)
                known = dotted(run.measure())
                if metric not in known:
                    message = f"stop.{metric} names a metric that has not been reported.{suggestion(metric, known)}"
                    run.emit("unknown_limit", message, warning=True)


def _due_steps(limit: Limit) -> float:
    """Most metrics move only when an episode or an evaluation ends."""
    if limit.metric.startswith(("policies.", "self_play.", "time.")):
        return 0
    return limit.value if limit.metric == "steps" else math.inf


class TimeLimit(Hook):
    """Ends one invocation before a batch system would. The run is saved, and the same command goes on with it.

    It stops when another iteration, or piece of a slow collection, as long as the longest so far, would not fit.
    """

    def __init__(self, minutes: float, started: float, interrupt: Callable[[], None]) -> None:
        self._minutes, self._deadline, self._interrupt = minutes, started + 60 * minutes, interrupt
        self._latest = self._longest = 0.0

    def count_from(self, started: float) -> None:
        """For a run that has waited its turn within the invocation."""
        self._deadline = started + 60 * self._minutes

    def on_start(self, run: Run) -> None:
        self._latest = time.monotonic()

    def on_waiting(self, run: Run) -> None:
        self.on_settled(run)

    def on_settled(self, run: Run) -> None:
        now = time.monotonic()
        self._longest, self._latest = max(self._longest, now - self._latest), now
        self.due_steps, self.due_time = math.inf, time.perf_counter() + _SECONDS_BETWEEN_LOOKS
        if now + self._longest > self._deadline and run.stop_reason is None:
            run.emit("time_limit", f"Stopping for now, within resources.time_limit_minutes = {self._minutes:g}.")
            self._interrupt()
