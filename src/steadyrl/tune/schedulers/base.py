"""What a scheduler is: it stops, pauses and copies trials."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from pydantic import Field

from steadyrl.core.errors import InputError, suggestion
from steadyrl.tune.arguments import Arguments
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.result import TIME_TOTAL_S, TRAINING_ITERATION
from steadyrl.tune.space import Space
from steadyrl.tune.trial import Goal, Task, Trial
from steadyrl.tune.values import flattened, is_number, lookup

Verdict: TypeAlias = Literal["go on", "wait", "done", "stopped", "paused"]
IsOver: TypeAlias = Callable[[Trial], bool]


class SchedulerSettings(Arguments):
    pauses: ClassVar[bool] = False

    time_attr: str | None = Field(None, description="What measures progress: by default, reports or a run's steps.")
    metric: str | None = Field(None, description="By default, the study's.")
    mode: Literal["max", "min"] | None = None

    @classmethod
    def positional(cls) -> list[str]:
        return ["time_attr", "metric", "mode"]

    def build(self, task: Task, goal: Goal, space: Space, trials: list[Trial]) -> "Scheduler":
        raise NotImplementedError


@dataclass
class Scheduler:
    """This one lets every trial run to its end. Decisions follow from the trials' records, so there is no state."""

    settings: SchedulerSettings | None
    task: Task
    goal: Goal
    space: Space
    trials: list[Trial]

    def judge(self, trial: Trial, is_over: IsOver) -> Verdict:
        """After a trial's latest report. It is asked again while it says to wait."""
        return "go on"

    def wake(self, folder: StudyFolder) -> list[Trial]:
        """When nothing else can run: records which of the paused trials go on and which stop, and returns them."""
        return []

    def check(self, trial: Trial) -> None:
        """Raises if a trial that is ending shows that the scheduler can do nothing."""

    def fixed_values(self, trial: Trial) -> dict[str, Any]:
        """Those that replace the space's, by key."""
        return {}

    def time_of(self, trial: Trial, number: int = 0, default: float | None = None) -> float:
        """How far a trial had come at its `number`th report, or at its latest."""
        number = number or len(trial.reports)
        name, report = (self.settings and self.settings.time_attr) or self.task.time_attr, trial.reports[number - 1]
        if is_number(time := lookup(report, name)):
            return time
        if name in (TRAINING_ITERATION, TIME_TOTAL_S):
            return number if name == TRAINING_ITERATION else trial._notes[number - 1].get("seconds", 0.0)
        if default is not None:
            return default
        raise InputError(
            f"The scheduler's time_attr is {name!r}, but a report has no such number."
            f"{suggestion(name, flattened(report))} Report it each time, or leave time_attr out to count reports."
        )

    def losses(self, trial: Trial) -> Iterator[tuple[float, float]]:
        """The time and the loss of each report that has the metric."""
        for number, report in enumerate(trial.reports, 1):
            if (value := self.goal.value(report)) is not None:
                yield self.time_of(trial, number, default=-math.inf), self.goal.loss(value)

    def loss_at(self, trial: Trial, time: float) -> float | None:
        return next((loss for when, loss in self.losses(trial) if when >= time), None)
