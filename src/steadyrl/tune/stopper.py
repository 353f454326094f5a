"""Rules that end a trial or a whole study. They run in the driver, on each result as it arrives."""

import datetime
import logging
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steadyrl.core.errors import InputError, suggestion
from steadyrl.tune.values import MISSING, flattened, is_number, lookup

Result = dict[str, Any]


class Stopper:
    """Subclass it and pass it as `stop`, to end a trial or the whole study on a condition of your own."""

    def __call__(self, trial_id: str, result: Result) -> bool:
        """Whether this trial ends here."""
        return False

    def stop_all(self) -> bool:
        """Whether the study ends now."""
        return False


@dataclass
class FunctionStopper(Stopper):
    function: Callable[[str, Result], bool]

    def __call__(self, trial_id: str, result: Result) -> bool:
        return self.function(trial_id, result)


@dataclass
class Limits(Stopper):
    """`stop` as a dict: a trial ends once any of these is reached."""

    limits: Mapping[str, Any]
    _missed: set[str] = field(default_factory=set, init=False)

    def __call__(self, trial_id: str, result: Result) -> bool:
        values = {key: lookup(result, key) for key in self.limits}
        newly_missed = [key for key, value in values.items() if value is MISSING and key not in self._missed]
        for key in newly_missed:
            self._missed.add(key)
            hint = suggestion(key, flattened(result))
            logging.getLogger("steadyrl").warning(f"stop has {key}, which is not in trial {trial_id}'s result.{hint}")
        return any(isinstance(value, int | float) and value >= self.limits[key] for key, value in values.items())


@dataclass
class MaximumIterationStopper(Stopper):
    max_iter: int

    def __call__(self, trial_id: str, result: Result) -> bool:
        return result["training_iteration"] >= self.max_iter


@dataclass
class TimeoutStopper(Stopper):
    """Ends the study after so many seconds of one `fit`."""

    timeout: float | datetime.timedelta
    _began: float | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.timeout = self.timeout.total_seconds() if isinstance(self.timeout, datetime.timedelta) else self.timeout
        if not is_number(self.timeout):
            raise InputError(f"A timeout must be a number of seconds or a timedelta, not {self.timeout!r}.")

    def stop_all(self) -> bool:
        self._began = self._began or time.monotonic()
        return time.monotonic() - self._began >= self.timeout  # type: ignore[operator]


@dataclass
class TrialPlateauStopper(Stopper):
    """Ends a trial whose last `num_results` values hardly differ, once they have passed `metric_threshold`."""

    metric: str
    std: float = 0.01
    num_results: int = 4
    grace_period: int = 4
    metric_threshold: float | None = None
    mode: str | None = None
    _values: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list), init=False)

    def __post_init__(self) -> None:
        if self.metric_threshold is not None and self.mode not in ("min", "max"):
            raise InputError("TrialPlateauStopper's metric_threshold needs a mode, which is min or max.")

    def __call__(self, trial_id: str, result: Result) -> bool:
        values = self._values[trial_id]
        values.append(value := lookup(result, self.metric))
        if len(values) < max(self.grace_period, self.num_results) or _spread(values[-self.num_results :]) >= self.std:
            return False
        threshold = self.metric_threshold
        return threshold is None or (value <= threshold if self.mode == "min" else value >= threshold)


@dataclass
class ExperimentPlateauStopper(Stopper):
    """Ends the study once its `top` best values have hardly differed for `patience` results."""

    metric: str
    std: float = 0.001
    top: int = 10
    mode: str = "min"
    patience: int = 0
    _best: list[float] = field(default_factory=list, init=False)
    _level_for: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.mode not in ("min", "max") or self.top < 2:
            raise InputError("ExperimentPlateauStopper needs a mode of min or max, and a top of 2 or more.")

    def __call__(self, trial_id: str, result: Result) -> bool:
        if is_number(value := lookup(result, self.metric)) and math.isfinite(value):
            self._best = sorted([*self._best, value], reverse=self.mode == "max")[: self.top]
        is_level = len(self._best) == self.top and _spread(self._best) <= self.std
        self._level_for = self._level_for + 1 if is_level else 0
        return self.stop_all()

    def stop_all(self) -> bool:
        return self._level_for >= max(1, self.patience)


@dataclass(init=False)
class CombinedStopper(Stopper):
    stoppers: tuple[Stopper, ...]

    def __init__(self, *others: Stopper, stoppers: tuple[Stopper, ...] = ()) -> None:
        self.stoppers = (*others, *stoppers)

    def __call__(self, trial_id: str, result: Result) -> bool:
        verdicts = [stopper(trial_id, result) for stopper in self.stoppers]  # each must see every result
        return any(verdicts)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self.stoppers)


def as_stopper(stop: Any) -> Stopper:
    """Raises a ValueError for what `stop` cannot be."""
    if isinstance(stop, Stopper):
        return stop
    if isinstance(stop, list | tuple):
        return CombinedStopper(*map(as_stopper, stop))
    if isinstance(stop, Mapping) and all(is_number(it) or it is True for it in flattened(stop).values()):
        return Limits(flattened(stop))
    if callable(stop) and not isinstance(stop, type):
        return FunctionStopper(stop)
    raise ValueError("must be a dict of numbers, a function of trial_id and result, or a Stopper object")


def _spread(values: list[Any]) -> float:
    return statistics.pstdev(values) if all(is_number(it) and math.isfinite(it) for it in values) else math.inf
