"""Population-based training (Jaderberg et al., 2017), in generations: all pause, and the worst copy the best."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from pydantic import Field

from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.streams import stream
from steadyrl.tune.domains import Choice, Range, SampleFrom, choice, from_ray
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.schedulers.base import IsOver, Scheduler, SchedulerSettings, Verdict
from steadyrl.tune.space import Space, seeded_globals
from steadyrl.tune.trial import Trial
from steadyrl.tune.values import MISSING, as_json, copy_of, flattened, is_number, lookup, replaced

Domain: TypeAlias = Choice | Range | SampleFrom
_AT = "tune.scheduler.hyperparam_mutations"


class PopulationSettings(SchedulerSettings):
    pauses: ClassVar[bool] = True
    fills_config: ClassVar[bool] = False
    """Whether what may change gets a first value by a draw, where the config has none."""

    perturbation_interval: float = Field(gt=0, description="The length of a generation.")
    burn_in_period: float = Field(0, ge=0, description="No trial is replaced before this time.")
    quantile_fraction: float = Field(0.25, gt=0, le=0.5, description="The share that is replaced, and that is copied.")
    custom_explore_fn: Callable[..., Any] | None = Field(None, description="Edits each new config, and returns it.")
    require_attrs: bool = Field(True, description="Whether a report without time_attr is an error.")

    def mutations(self) -> Mapping[str, Any] | None:
        raise NotImplementedError

    def domains(self, space: Space) -> dict[str, Domain]:
        """What may change, by dotted key."""
        if (mutations := self.mutations()) is None:
            found = {key: space.domains[key] for key in space.varied if isinstance(space.domains[key], Range)}
        else:
            found = {key: _domain(key, given) for key, given in flattened(mutations).items()}
        if not found and not self.custom_explore_fn:
            raise SettingError(_AT, "is empty, and the space has no range to change. Name what may change.")
        for key in found:
            if lookup(space.template, key) is MISSING:
                hint = suggestion(key, flattened(space.template)) or " Give it a first value there."
                raise SettingError(f"{_AT}.{key}", f"is not in the config.{hint}")
        return found

    def filled(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        def fill(section: Any, mutations: Mapping[str, Any]) -> dict[str, Any]:
            added = {
                name: fill(section.get(name, {}), given) if isinstance(given, dict) else _domain(name, given)
                for name, given in mutations.items()
                if isinstance(given, dict) or lookup(section, name) is MISSING
            }
            return {**section, **added}

        return fill(config, self.mutations() or {}) if self.fills_config else config


def _domain(key: str, given: Any) -> Domain:
    if isinstance(given := from_ray(given), Choice | Range | SampleFrom):
        return given
    if callable(given):
        return SampleFrom(given)
    if not isinstance(given, list | tuple):
        raise SettingError(f"{_AT}.{key}", "must be a list of values, a domain such as loguniform, or a function.")
    return choice(given)


class PopulationBasedTraining(PopulationSettings):
    """At intervals, poor trials take the weights of good ones, and a perturbed copy of their hyperparameters."""

    name: Literal["pbt"] = "pbt"
    hyperparam_mutations: dict[str, Any] | None = Field(
        None, description="What may change, each with a domain, a list or a function. By default, the space's ranges."
    )
    resample_probability: float = Field(0.25, ge=0, le=1, description="Of a fresh draw, in place of a small change.")
    perturbation_factors: tuple[float, float] = Field((1.2, 0.8), description="A small change is by one of these.")

    def mutations(self) -> Mapping[str, Any] | None:
        return self.hyperparam_mutations

    def build(self, *parts: Any) -> Scheduler:
        return _Perturbing(self, *parts)


class Population(Scheduler):
    """A subclass says how a copy's new values are chosen."""

    settings: PopulationSettings

    @functools.cached_property
    def domains(self) -> dict[str, Domain]:
        return self.settings.domains(self.space)

    def explore(self, donor: Trial, generator: np.random.Generator) -> dict[str, Any]:
        """By key, the new value or the new option's index."""
        raise NotImplementedError

    def judge(self, trial: Trial, is_over: IsOver) -> Verdict:
        """A function pauses at the first report that is due and has a checkpoint."""
        is_saved = self.task.saves_itself or self.task.saves_on_demand or trial._checkpointed == len(trial.reports)
        return "paused" if is_saved and self.generation_at(trial) > trial._generation else "go on"

    def check(self, trial: Trial) -> None:
        could_pause = self.task.saves_itself or self.task.saves_on_demand or trial._checkpointed
        if trial.reports and not could_pause and self.generation_at(trial):
            raise InputError(
                f"Population-based training could not pause trial {trial.id}, which gave no checkpoint. Call "
                "tune.report(..., checkpoint=state) and start from tune.get_checkpoint(), or in a Trainable define "
                "save_checkpoint and load_checkpoint."
            )

    def wake(self, folder: StudyFolder) -> list[Trial]:
        paused = [trial for trial in self.trials if trial.status == "paused"]
        losses = {trial: loss for trial in paused if (loss := self.goal.last_loss(trial)) is not None}
        ranked = sorted(losses, key=losses.__getitem__)
        count = min(math.ceil(len(ranked) * self.settings.quantile_fraction), len(ranked) // 2)
        changes = {
            trial: {"trial": trial.id, "status": "pending", "generation": self.generation_at(trial)} for trial in paused
        }
        for trial in ranked[len(ranked) - count :]:
            generator = stream(self.space.seed, "pbt", trial.id, trial._generation)
            donor = ranked[generator.integers(count)]
            changes[trial] |= self._inheritance(donor, generator)
            # After a kill between this copy and the record, the same decision is made and the copy is done again.
            folder.copy_files(donor, trial)
        if changes:
            folder.record_together(list(changes.values()))
        return paused

    def fixed_values(self, trial: Trial) -> dict[str, Any]:
        """A number is the one that the lineage shows. An option may be an object, which only its index can give."""
        shown = trial.lineage[-1]["values"] if trial.lineage else {}
        options = {key: index for key, index in trial._mutations.items() if isinstance(self.domains[key], Choice)}
        return shown | {key: self._value(key, index) for key, index in options.items()}

    def generation_at(self, trial: Trial, number: int = 0) -> int:
        time = self.time_of(trial, number, default=None if self.settings.require_attrs else 0)
        return int(time / self.settings.perturbation_interval) if time >= self.settings.burn_in_period else 0

    def _inheritance(self, donor: Trial, generator: np.random.Generator) -> dict[str, Any]:
        mutations = self.explore(donor, generator)
        values = self.fixed_values(donor) | {key: self._value(key, raw) for key, raw in mutations.items()}
        edits = self._edits(replaced(donor.sampled, values), generator)
        copy = {"donor": donor.id, "reports": len(donor.reports), "values": as_json(values | edits)}
        return {
            "reports_of": donor.id,
            "checkpointed": donor._checkpointed,
            "generation": self.generation_at(donor),
            "draws": self.space.without_computed(donor._draws),
            "mutations": {key: raw for key, raw in mutations.items() if key not in edits},
            "lineage": [*donor.lineage, copy],
        }

    def _edits(self, config: Any, generator: np.random.Generator) -> dict[str, Any]:
        """What custom_explore_fn changes."""
        if not self.settings.custom_explore_fn:
            return {}
        with seeded_globals(int(generator.integers(2**32))):
            edited = self.settings.custom_explore_fn(copy_of(config))
        if not isinstance(edited, dict):
            raise InputError(f"custom_explore_fn must return the config, but it returned {edited!r}.")
        before, after = flattened(as_json(config)), flattened(as_json(edited))
        if unknown := sorted(before.keys() ^ after.keys()):
            raise InputError(f"custom_explore_fn adds or removes {unknown[0]}. It may only change the config's values.")
        return {key: value for key, value in after.items() if repr(value) != repr(before[key])}

    def _value(self, key: str, mutation: Any) -> Any:
        domain = self.domains[key]
        return domain.value(mutation) if isinstance(domain, Choice) else mutation


class _Perturbing(Population):
    settings: PopulationBasedTraining

    def explore(self, donor: Trial, generator: np.random.Generator) -> dict[str, Any]:
        return {key: self._mutate(key, donor.sampled, generator) for key in sorted(self.domains)}

    def _mutate(self, key: str, config: Any, generator: np.random.Generator) -> Any:
        domain, value = self.domains[key], lookup(config, key)
        if generator.random() >= self.settings.resample_probability:
            side = int(generator.integers(2))
            if isinstance(domain, Choice):
                if as_json(value) in (options := as_json(domain.options)):
                    return min(max(options.index(as_json(value)) + (-1, 1)[side], 0), len(options) - 1)
            elif is_number(value):
                # The bounds are only for fresh draws. A whole number that fell to 0 could never grow again.
                rounded: Any = domain.rounded if isinstance(domain, Range) else round if type(value) is int else float
                scaled = rounded(value * self.settings.perturbation_factors[side]) or rounded(value)
                if self.task.accepts(replaced(config, {key: scaled})):
                    return scaled
                return domain.value(scaled) if isinstance(domain, Range) else value
        if isinstance(domain, SampleFrom):
            with seeded_globals(int(generator.integers(2**32))):
                return as_json(domain.call(config))
        raw = domain.draw(generator)
        return domain.value(raw) if isinstance(domain, Range) else raw
