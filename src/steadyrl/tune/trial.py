"""One trial, the task that it runs, and the goal by which trials are compared."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from steadyrl.tune.result import DONE, TIME_THIS_ITER_S, TIME_TOTAL_S, TRAINING_ITERATION, TRIAL_ID
from steadyrl.tune.values import MISSING, Lock, copy_of, is_number, locked, lookup, refuse_change, replaced

Status: TypeAlias = Literal[
    "pending", "running", "paused", "interrupted", "done", "stopped", "error", "crashed", "timeout", "nan"
]
SUCCESSES = ("done", "stopped")
FAILURES = ("error", "crashed", "timeout", "nan")


@dataclass(eq=False, repr=False)
class Trial:
    """One run of the trainable, on one config and seed.

    `id` counts from 0, and `reports` has all that it reported. `starts` counts how often it was started, and `error`
    says why, if its `status` is that it failed.
    """

    id: int
    folder: Path
    """Made when first needed. For a steadyrl config it is an ordinary run folder."""
    status: Status = "pending"
    error: str | None = None
    sampled: Mapping[str, Any] = field(default_factory=dict)
    """The config before before_trial."""
    reports: list[dict[str, Any]] = field(default_factory=list)
    starts: int = 0
    lineage: list[dict[str, Any]] = field(default_factory=list)
    """Each time that population-based training copied a trial: `donor`, `reports` so far, and the new `values`."""

    # What the tuner needs in order to go on after a kill:
    _point: int = 0  # the seeds of one config share it
    _failures: int = 0
    _draws: dict[str, Any] = field(default_factory=dict)
    _mutations: dict[str, float] = field(default_factory=dict)
    _generation: int = 0
    _checkpointed: int = 0  # the number of reports at its checkpoint
    _notes: list[dict[str, Any]] = field(default_factory=list)  # for each report: its times, and what was not finite
    _ends_at: int = 0  # the number of the report at which `done` or a stopper ends it
    _history: list[list[float]] = field(default_factory=list)  # what a scheduler keeps of its own generations
    _name: str = ""
    _is_held: bool = False  # before_trial has returned, and after_trial has not

    _is_whole: bool = False  # `sampled` was made in this process, and not read from JSON
    _config: Mapping[str, Any] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    @property
    def config(self) -> Any:
        """What the trial receives. Only before_trial can change it."""
        return self._config

    @config.setter
    def config(self, config: Mapping[str, Any]) -> None:
        if self._lock.is_closed:
            refuse_change()
        self._config = config

    @property
    def result(self) -> dict[str, Any]:
        """Its last report."""
        return self.reports[-1] if self.reports else {}

    @property
    def trial_id(self) -> str:
        """Its `id` as five digits."""
        return f"{self.id:05d}"

    @property
    def last_result(self) -> dict[str, Any]:
        """Its last report, with the keys that Ray Tune adds."""
        return self._result_at(len(self.reports)) if self.reports else {}

    @property
    def _origin(self) -> int:
        """The point whose random values it has: a copy has its ancestor's."""
        return self.lineage[0]["donor"] if self.lineage else self._point

    def _result_at(self, number: int) -> dict[str, Any]:
        return self._as_result(number, self.reports[number - 1], self._notes[number - 1])

    def _as_result(self, number: int, report: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
        seconds, before = notes.get("seconds", 0.0), self._notes[number - 2].get("seconds", 0.0) if number > 1 else 0.0
        is_last = number == self._ends_at or (number == len(self.reports) and self.status in SUCCESSES)
        added = {TRAINING_ITERATION: number, TIME_TOTAL_S: seconds, TIME_THIS_ITER_S: seconds - before, DONE: is_last}
        added |= {"timestamp": notes.get("timestamp"), TRIAL_ID: self.trial_id, "config": copy_of(self.config)}
        non_finite = notes.get("non_finite", {}).items()
        own = replaced(report, {key if key in report else key.replace("/", "."): float(it) for key, it in non_finite})
        return own | {key: value for key, value in added.items() if key not in own or (key == DONE and is_last)}

    def __repr__(self) -> str:
        return f"Trial(id={self.id}, status={self.status!r}, config={self.config!r}, result={self.result!r})"

    def _unlock(self) -> Lock:
        self._lock = Lock(is_closed=False)
        self._config = locked(self.sampled, self._lock)
        return self._lock


@dataclass(frozen=True)
class Goal:
    metric: str | None
    mode: Literal["max", "min"]

    def value(self, report: Mapping[str, Any]) -> float | None:
        value = lookup(report, self.metric) if self.metric else MISSING
        return value if is_number(value) or isinstance(value, bool) else None

    def score(self, reports: list[dict[str, Any]]) -> float | None:
        """The last value reported, since a metric such as an evaluation's is not in every report."""
        return next((value for report in reversed(reports) if (value := self.value(report)) is not None), None)

    def loss(self, score: float) -> float:
        """Lower is better."""
        return -score if self.mode == "max" else score

    def last_loss(self, trial: Trial) -> float | None:
        """Infinite if the metric has become NaN, so that an earlier value never stands for a trial that diverged."""
        for report, notes in zip(reversed(trial.reports), reversed(trial._notes)):
            if (value := self.value(report)) is not None:
                return self.loss(value)
            if self.metric in notes.get("non_finite", ()):
                return math.inf
        return None


@dataclass(frozen=True)
class Task:
    """What is tuned."""

    function: Callable[[dict[str, Any]], Any]
    preload: Sequence[str] = ("steadyrl.tune.supervisor",)
    time_attr: str = TRAINING_ITERATION
    saves_itself: bool = False
    """It keeps its state in the trial's folder, saves it when stopped, and reports what follows `last_report`."""
    accepts: Callable[[dict[str, Any]], bool] = lambda config: True
    """Whether it could run a config, where that is known beforehand."""
    saves_on_demand: bool = False
    """It gives a checkpoint after a report if the tuner asks for one."""
    prepare: Callable[[dict[str, Any], int], dict[str, Any]] = lambda config, point: config
    """In the driver, turns a trial's config and point into the one that the function takes."""
