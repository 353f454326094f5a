"""Schedulers that stop the worse trials early: ASHA, HyperBand and the median rule."""

import bisect
import functools
import math
import statistics
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from steadyrl.core.errors import SettingError
from steadyrl.core.streams import stream
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.result import TIME_TOTAL_S, TRAINING_ITERATION
from steadyrl.tune.schedulers.base import IsOver, Scheduler, SchedulerSettings, Verdict
from steadyrl.tune.trial import Trial


class ASHAScheduler(SchedulerSettings):
    """Asynchronous successive halving: stops the trials that are behind the others at each rung."""

    name: Literal["asha"] = "asha"
    grace_period: float = Field(1, gt=0, description="The first rung, before which no trial is stopped.")
    reduction_factor: float = Field(4, ge=1.1, description="One in so many passes a rung; the next is so much later.")
    max_t: float | None = Field(None, gt=0, description="Where trials end. By default they end by themselves.")
    brackets: int = Field(1, ge=1, le=100, description="Each further bracket's first rung is one later.")
    stop_last_trials: bool = Field(True, description="Whether trials end at max_t, or only the rungs do.")

    @model_validator(mode="after")
    def _has_a_rung(self) -> "ASHAScheduler":
        if self.max_t is not None and self.grace_period > self.max_t:
            raise SettingError("grace_period", f"is {self.grace_period:g}, so no trial would be stopped before max_t.")
        return self

    def build(self, *parts: Any) -> Scheduler:
        return _AsynchronousHalving(self, *parts)


class _Rung(NamedTuple):
    """Judges trials in their order, each against all before it."""

    losses: list[float]  # sorted
    passed: list[bool]  # by trial


class _AsynchronousHalving(Scheduler):
    """Li et al. (2020), in the variant that stops trials and never pauses them."""

    settings: ASHAScheduler

    @functools.cached_property
    def _rungs(self) -> dict[tuple[int, float], _Rung]:
        return {}

    def judge(self, trial: Trial, is_over: IsOver) -> Verdict:
        now, last = self.time_of(trial), self.settings.max_t or math.inf
        if now >= last and self.settings.stop_last_trials:
            return "done"
        if self.goal.value(trial.result) is None:
            return "go on"
        bracket = self._bracket(trial)
        time = self.settings.grace_period * self.settings.reduction_factor**bracket
        while time <= min(now, last):
            rung = self._rungs.setdefault((bracket, time), _Rung([], []))
            self._fill(rung, time, trial, is_over)
            if trial.id >= len(rung.passed):
                return "wait"
            if not rung.passed[trial.id]:
                return "stopped"
            time *= self.settings.reduction_factor
        return "go on"

    def _bracket(self, trial: Trial) -> int:
        if self.settings.brackets == 1:
            return 0
        weights = np.exp(-np.arange(self.settings.brackets))
        return int(stream(self.space.seed, "bracket", trial.id).choice(len(weights), p=weights / weights.sum()))

    def _fill(self, rung: _Rung, time: float, last: Trial, is_over: IsOver) -> None:
        while len(rung.passed) <= last.id:
            trial = self.trials[len(rung.passed)]
            is_rival = self._bracket(trial) == self._bracket(last)
            if (loss := self.loss_at(trial, time) if is_rival else None) is None:
                if is_rival and not is_over(trial):
                    return
                rung.passed.append(True)
                continue
            better = bisect.bisect_left(rung.losses, loss)
            rung.losses.insert(better, loss)
            rung.passed.append(better < len(rung.losses) / self.settings.reduction_factor)


class HyperBandScheduler(SchedulerSettings):
    pauses: ClassVar[bool] = True

    name: Literal["hyperband"] = "hyperband"
    time_attr: str | None = TRAINING_ITERATION
    max_t: float = Field(81, ge=1, description="Where trials end.")
    reduction_factor: float = Field(3, ge=1.1, description="One in so many passes a rung; the next is so much later.")
    stop_last_trials: bool = Field(True, description="Whether a bracket's last trials end at its last rung.")

    def build(self, *parts: Any) -> Scheduler:
        return _HyperBand(self, *parts)


class _Bracket(NamedTuple):
    trials: range
    rungs: list[tuple[float, int]]  # the time of each, and how many trials pass it


class _HyperBand(Scheduler):
    """Li et al. (2018). Trials fill the brackets in order, the gentlest first, and pause at each rung."""

    settings: HyperBandScheduler

    @functools.cached_property
    def _band(self) -> list[_Bracket]:
        factor, last = self.settings.reduction_factor, self.settings.max_t
        count, band, first = round(math.log(last, factor)) + 1, [], 0
        for halvings in range(count):
            size = left = math.ceil(count / (halvings + 1) * factor**halvings)
            if time := int(last / factor**halvings):
                rungs: list[tuple[float, int]] = []
                for _ in range(halvings + 1):
                    rungs.append((time, left := math.ceil(left / factor)))
                    time = int(min(time * factor, last))
                band.append(_Bracket(range(first, first := first + size), rungs))
        return band

    def _bracket(self, trial: Trial) -> _Bracket:
        place = trial.id % self._band[-1].trials.stop
        own, before = next(it for it in self._band if place in it.trials), trial.id - place
        return own._replace(trials=range(before + own.trials.start, before + own.trials.stop))

    def judge(self, trial: Trial, is_over: IsOver) -> Verdict:
        *rungs, (last, _) = self._bracket(trial).rungs
        if trial._generation < len(rungs):
            return "paused" if self.time_of(trial) >= rungs[trial._generation][0] else "go on"
        return "done" if self.settings.stop_last_trials and self.time_of(trial) >= last else "go on"

    def wake(self, folder: StudyFolder) -> list[Trial]:
        paused = [trial for trial in self.trials if trial.status == "paused"]
        passing = functools.cache(self._passing)
        changes = [
            {"trial": trial.id, "status": "pending", "generation": trial._generation + 1}
            if trial.id in passing(self._bracket(trial).trials, trial._generation)
            else {"trial": trial.id, "status": "stopped"}
            for trial in paused
        ]
        if changes:
            folder.record_together(changes)
        return paused

    def _passing(self, members: range, rung: int) -> list[int]:
        time, count = self._bracket(self.trials[members.start]).rungs[rung]
        rivals = [trial for trial in self.trials[members.start : members.stop] if trial._generation >= rung]
        losses = {trial.id: self.loss_at(trial, time) for trial in rivals}
        return sorted(losses, key=lambda number: math.inf if (loss := losses[number]) is None else loss)[:count]


class MedianStoppingRule(SchedulerSettings):
    refused: ClassVar = {
        "hard_stop": (True, "A trial that falls behind is stopped, not paused. Leave it out."),
        "min_time_slice": (0, "No trial is paused to make room for another. Leave it out."),
    }

    name: Literal["median"] = "median"
    time_attr: str | None = TIME_TOTAL_S
    grace_period: float = Field(60, ge=0, description="No trial is stopped before this time.")
    min_samples_required: int = Field(3, ge=1, description="How many earlier trials the median needs.")

    def build(self, *parts: Any) -> Scheduler:
        return _Median(self, *parts)


class _Median(Scheduler):
    """Stops a trial whose best is worse than the median of the earlier trials' running means (Golovin et al., 2017)."""

    settings: MedianStoppingRule

    def judge(self, trial: Trial, is_over: IsOver) -> Verdict:
        now, first = self.time_of(trial), self.settings.grace_period
        if now < first or self.goal.value(trial.result) is None or trial.id < self.settings.min_samples_required:
            return "go on"
        means = []
        for other in self.trials[: trial.id]:
            if other.reports and self.time_of(other, default=-math.inf) >= now:
                losses = [loss for time, loss in self.losses(other) if first <= time <= now]
                means += [statistics.fmean(losses)] if losses else []
            elif not is_over(other):
                return "wait"
        if len(means) < self.settings.min_samples_required:
            return "go on"
        return "stopped" if min(loss for _, loss in self.losses(trial)) > statistics.median(means) else "go on"
