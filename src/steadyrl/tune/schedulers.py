"""Schedulers, which stop, pause and copy trials, each with its settings."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.settings import Settings
from steadyrl.core.streams import stream
from steadyrl.tune.domains import Choice, Range, choice
from steadyrl.tune.space import Space
from steadyrl.tune.study import StudyFolder
from steadyrl.tune.trial import ITERATION, Goal, Task, Trial
from steadyrl.tune.values import MISSING, as_json, flattened, is_number, lookup, replaced

Verdict: TypeAlias = Literal["go on", "wait", "done", "stopped", "paused"]


class Scheduler:
    """This one lets every trial run to its end. Decisions follow from the trials' records, so there is no state."""

    def judge(self, trial: Trial, is_over: Callable[[Trial], bool]) -> Verdict:
        """After a trial's latest report. It is asked again while it says to wait."""
        return "go on"

    def wake(self, folder: StudyFolder) -> list[Trial]:
        """When nothing else can run: the paused trials that are to go on."""
        return []

    def fixed_values(self, trial: Trial) -> dict[str, Any]:
        """Those that replace the space's, by key."""
        return {}


def _time_of(report: Mapping[str, Any], number: int, time_attr: str, default: float | None = None) -> float:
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


class _Rung(NamedTuple):
    """Judges trials in their order, each against all before it."""

    losses: list[float]  # sorted
    passed: list[bool]  # by trial


class SuccessiveHalving(Scheduler):
    """The asynchronous kind (Li et al., 2020), in the variant that stops trials and never pauses them."""

    def __init__(self, settings: ASHAScheduler, task: Task, goal: Goal, trials: Sequence[Trial]) -> None:
        self._settings, self._goal, self._trials = settings, goal, trials
        self._time_attr = settings.time_attr or task.time_attr
        self._rungs: dict[float, _Rung] = {}

    def judge(self, trial: Trial, is_over: Callable[[Trial], bool]) -> Verdict:
        now = _time_of(trial.result, len(trial.reports), self._time_attr)
        if now >= (self._settings.max_t or math.inf):
            return "done"
        if self._goal.value(trial.result) is None:
            return "go on"
        time = self._settings.grace_period
        while time <= now:
            rung = self._rungs.setdefault(time, _Rung([], []))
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
            if value is not None and _time_of(report, number, self._time_attr, default=-math.inf) >= time:
                return self._goal.loss(value)
        return None


class PopulationBasedTraining(Settings):
    name: Literal["pbt"] = "pbt"
    time_attr: str | None = Field(None, description="What measures progress: by default, reports or a run's steps.")
    perturbation_interval: float = Field(gt=0, description="The length of a generation.")
    hyperparam_mutations: dict[str, Any] | None = Field(
        None, description="What may change, each with a domain or a list. By default, the space's ranges."
    )
    quantile_fraction: float = Field(0.25, gt=0, le=0.5, description="The share that is replaced, and that is copied.")
    resample_probability: float = Field(0.25, ge=0, le=1, description="Of a fresh draw, in place of a small change.")
    perturbation_factors: tuple[float, float] = Field((1.2, 0.8), description="A small change is by one of these.")


def mutable_domains(settings: PopulationBasedTraining, space: Space) -> dict[str, Choice | Range]:
    if settings.hyperparam_mutations is None:
        given = {key: space.domains[key] for key in space.varied if isinstance(space.domains[key], Range)}
    else:
        given = flattened(settings.hyperparam_mutations)
    at = "tune.scheduler.hyperparam_mutations"
    if not given:
        raise SettingError(at, "is empty, and the space has no range to change. Name what may change.")
    for key, domain in given.items():
        if lookup(space.template, key) is MISSING:
            hint = suggestion(key, flattened(space.template)) or " Give it a first value there."
            raise SettingError(f"{at}.{key}", f"is not in the config.{hint}")
        if not isinstance(domain, Choice | Range | list | tuple):
            raise SettingError(f"{at}.{key}", "must be a list of values, or a domain such as loguniform.")
    return {key: domain if isinstance(domain, Choice | Range) else choice(domain) for key, domain in given.items()}


class Population(Scheduler):
    """Population-based training (Jaderberg et al., 2017), in generations: all pause, and the worst copy the best."""

    def __init__(self, settings: PopulationBasedTraining, task: Task, goal: Goal, space: Space) -> None:
        self._settings, self._task, self._goal, self._space = settings, task, goal, space
        self._time_attr = settings.time_attr or task.time_attr
        self._domains = mutable_domains(settings, space)

    def judge(self, trial: Trial, is_over: Callable[[Trial], bool]) -> Verdict:
        if self._generation_reached(trial) <= trial._generation:
            return "go on"
        if not self._task.saves_itself and trial._checkpointed != len(trial.reports):
            raise InputError(
                f"Population-based training must pause trial {trial.id} at its report {len(trial.reports)}, which has "
                "no checkpoint. Call tune.report(..., checkpoint=state), and start from tune.get_checkpoint()."
            )
        return "paused"

    def wake(self, folder: StudyFolder) -> list[Trial]:
        paused = [trial for trial in folder.trials if trial.status == "paused"]
        scores = {trial: score for trial in paused if (score := self._goal.score(trial.reports)) is not None}
        ranked = sorted(scores, key=lambda trial: self._goal.loss(scores[trial]))
        count = min(math.ceil(len(ranked) * self._settings.quantile_fraction), len(ranked) // 2)
        changes = {
            trial: {"trial": trial.id, "status": "pending", "generation": self._generation_reached(trial)}
            for trial in paused
        }
        for trial in ranked[len(ranked) - count :]:
            generator = stream(self._space.seed, "pbt", trial.id, trial._generation)
            donor = ranked[generator.integers(count)]
            # After a kill between this copy and the record, the same decision is made and the copy is done again.
            folder.copy_files(donor, trial)
            changes[trial] |= self._inheritance(donor, generator)
        if changes:
            folder.record_together(list(changes.values()))
        return paused

    def fixed_values(self, trial: Trial) -> dict[str, Any]:
        """A number is the one that the lineage shows. An option may be an object, which only its index can give."""
        shown = trial.lineage[-1]["values"] if trial.lineage else {}
        options = {key: index for key, index in trial._mutations.items() if isinstance(self._domains[key], Choice)}
        return shown | {key: self._value(key, index) for key, index in options.items()}

    def _generation_reached(self, trial: Trial) -> int:
        return int(_time_of(trial.result, len(trial.reports), self._time_attr) / self._settings.perturbation_interval)

    def _inheritance(self, donor: Trial, generator: np.random.Generator) -> dict[str, Any]:
        mutations = {key: self._mutate(key, donor.sampled, generator) for key in sorted(self._domains)}
        values = {key: as_json(self._value(key, raw)) for key, raw in mutations.items()}
        return {
            "reports_of": donor.id,
            "checkpointed": donor._checkpointed,
            "generation": self._generation_reached(donor),
            "draws": self._space.without_computed(donor._draws),
            "mutations": mutations,
            "lineage": [*donor.lineage, {"donor": donor.id, "reports": len(donor.reports), "values": values}],
        }

    def _value(self, key: str, mutation: float) -> Any:
        domain = self._domains[key]
        return domain.value(mutation) if isinstance(domain, Choice) else mutation

    def _mutate(self, key: str, config: Any, generator: np.random.Generator) -> float:
        """The new number, or the new option's index."""
        domain, value = self._domains[key], lookup(config, key)
        if generator.random() >= self._settings.resample_probability:
            side = int(generator.integers(2))
            if isinstance(domain, Range) and is_number(value):
                # The bounds are only for fresh draws. A whole number that fell to 0 could never grow again.
                scaled = domain.rounded(value * self._settings.perturbation_factors[side]) or domain.rounded(value)
                return scaled if self._task.accepts(replaced(config, {key: scaled})) else domain.value(scaled)
            if isinstance(domain, Choice) and as_json(value) in (options := as_json(domain.options)):
                return min(max(options.index(as_json(value)) + (-1, 1)[side], 0), len(options) - 1)
        raw = domain.draw(generator)
        return domain.value(raw) if isinstance(domain, Range) else raw
