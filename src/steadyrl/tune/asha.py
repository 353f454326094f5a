"""Asynchronous successive halving (Li et al., 2020), in the variant that stops trials and never pauses them."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import Field, model_validator

from steadyrl.core.errors import SettingError
from steadyrl.core.settings import Settings
from steadyrl.tune.scheduling import Scheduler, Verdict, time_of
from steadyrl.tune.trial import Goal, Trial


class ASHAScheduler(Settings):
    name: Literal["asha"] = "asha"
    time_attr: str | None = Field(None, description="What measures progress: by default, reports or a run's steps.")
    grace_period: float = Field(1, gt=0, description="The first rung, before which no trial is stopped.")
    reduction_factor: float = Field(4, ge=1.1, description="One in so many passes a rung; the next is so much later.")
    max_t: float | None = Field(None, gt=0, description="Where trials end. By default they end by themselves.")

    @model_validator(mode="after")
    def _has_a_rung(self) -> "ASHAScheduler":
        if self.max_t is not None and self.grace_period >= self.max_t:
            raise SettingError("grace_period", f"is {self.grace_period:g}, so no trial would be stopped before max_t.")
        return self


class _Rung:
    """Judges trials in their order, each against all before it."""

    def __init__(self) -> None:
        self.losses: list[float] = []  # sorted
        self.passed: list[bool] = []  # by trial


class Halving(Scheduler):
    def __init__(self, settings: ASHAScheduler, time_attr: str, goal: Goal, trials: Sequence[Trial]) -> None:
        self._settings, self._time_attr, self._goal, self._trials = settings, time_attr, goal, trials
        self._rungs: dict[float, _Rung] = {}

    def judge(self, trial: Trial, is_over: Callable[[Trial], bool]) -> Verdict:
        now = time_of(trial.result, len(trial.reports), self._time_attr)
        if now >= (self._settings.max_t or math.inf):
            return "done"
        if self._goal.value(trial.result) is None:
            return "go on"
        time = self._settings.grace_period
        while time <= now:
            rung = self._rungs.setdefault(time, _Rung())
            self._fill(rung, time, trial.id, is_over)
            if trial.id >= len(rung.passed):
                return "wait"
            if not rung.passed[trial.id]:
                return "stopped"
            time *= self._settings.reduction_factor
        return "go on"

    def _fill(self, rung: _Rung, time: float, last: int, is_over: Callable[[Trial], bool]) -> None:
        while len(rung.passed) <= last:
            trial = self._trials[len(rung.passed)]
            loss = self._loss_at(trial, time)
            if loss is None:
                if not is_over(trial):
                    return
                rung.passed.append(True)
                continue
            better = bisect.bisect_left(rung.losses, loss)
            rung.losses.insert(better, loss)
            rung.passed.append(better < len(rung.losses) / self._settings.reduction_factor)

    def _loss_at(self, trial: Trial, time: float) -> float | None:
        for number, report in enumerate(trial.reports, 1):
            value = self._goal.value(report)
            if value is not None and time_of(report, number, self._time_attr, default=-math.inf) >= time:
                return self._goal.loss(value)
        return None
