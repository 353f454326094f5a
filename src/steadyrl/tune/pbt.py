"""Population-based training (Jaderberg et al., 2017), in generations: all pause, and the worst copy the best."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pydantic import Field

from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.settings import Settings
from steadyrl.core.streams import stream
from steadyrl.tune.domains import Choice, Range, choice
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.scheduling import Scheduler, Verdict, time_of
from steadyrl.tune.space import Space
from steadyrl.tune.trial import Goal, Trial
from steadyrl.tune.values import MISSING, as_json, flattened, is_number, lookup, replaced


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
    def __init__(
        self,
        settings: PopulationBasedTraining,
        time_attr: str,
        goal: Goal,
        space: Space,
        saves_itself: bool,
        accepts: Callable[[dict[str, Any]], bool],
    ) -> None:
        self._settings, self._time_attr, self._goal, self._space = settings, time_attr, goal, space
        self._saves_itself, self._accepts = saves_itself, accepts
        self._domains = mutable_domains(settings, space)

    def judge(self, trial: Trial, is_over: Callable[[Trial], bool]) -> Verdict:
        if self._generation_reached(trial) <= trial._generation:
            return "go on"
        if not self._saves_itself and trial._checkpointed != len(trial.reports):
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
        return int(time_of(trial.result, len(trial.reports), self._time_attr) / self._settings.perturbation_interval)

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
                return scaled if self._accepts(replaced(config, {key: scaled})) else domain.value(scaled)
            if isinstance(domain, Choice) and as_json(value) in (options := as_json(domain.options)):
                return min(max(options.index(as_json(value)) + (-1, 1)[side], 0), len(options) - 1)
        raw = domain.draw(generator)
        return domain.value(raw) if isinstance(domain, Range) else raw
