"""What the runner asks of a scheduler. This one lets every trial run to its end."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from steadyrl.core.errors import InputError, suggestion
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.trial import Trial
from steadyrl.tune.values import flattened, is_number, lookup

Verdict: TypeAlias = Literal["go on", "wait", "done", "stopped", "paused"]
ITERATION = "training_iteration"


class Scheduler:
    """Its decisions follow from the trials' records alone, so it has nothing of its own to save."""

    def judge(self, trial: Trial, is_over: Callable[[Trial], bool]) -> Verdict:
        """After a trial's latest report. It is asked again while it says to wait."""
        return "go on"

    def wake(self, folder: StudyFolder) -> list[Trial]:
        """When nothing else can run: the paused trials that are to go on."""
        return []

    def fixed_values(self, trial: Trial) -> dict[str, Any]:
        """Those that replace the space's, by key."""
        return {}


def time_of(report: Mapping[str, Any], number: int, time_attr: str, default: float | None = None) -> float:
    """How far a trial had come at its `number`th report."""
    time = lookup(report, time_attr)
    if is_number(time):
        return time
    if time_attr == ITERATION:
        return number
    if default is not None:
        return default
    raise InputError(
        f"The scheduler's time_attr is {time_attr!r}, but a report has no such number."
        f"{suggestion(time_attr, flattened(report))} Report it each time, or leave time_attr out to count reports."
    )
