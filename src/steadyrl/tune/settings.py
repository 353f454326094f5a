"""The `tune:` section of a config, which is also the keywords of `tune.run`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.settings import Settings
from steadyrl.core.validation import validate
from steadyrl.tune.asha import ASHAScheduler
from steadyrl.tune.pbt import PopulationBasedTraining
from steadyrl.workers import Resources

_SCHEDULERS: dict[str, type[Settings]] = {"asha": ASHAScheduler, "pbt": PopulationBasedTraining}


class TuneSettings(Settings):
    metric: str | None = Field(None, description="The dotted path, within a report, of the number to optimise.")
    mode: Literal["max", "min"] = "max"
    num_samples: int = Field(1, ge=1, description="How many times the grid is repeated, each with fresh draws.")
    parallel: int = Field(1, ge=1, le=10_000, description="How many trials run at once.")
    seed: int = Field(0, ge=0, description="Of the search, and of each trial's global generators.")
    seeds: Any = Field(None, description="How many trials each config gets, or the values of their `seed`.")
    search: Literal["random", "grid", "tpe"] = "random"
    scheduler: Any = None
    retries: int = Field(0, ge=0, description="How many times a failed trial starts again.")
    timeout: float | None = Field(None, gt=0, description="Seconds that one start of a trial may run.")
    allow_changed_code: bool = Field(False, description="Go on with a study although what it tunes has changed.")
    before_trial: str | Callable[..., Any] | None = None
    after_trial: str | Callable[..., Any] | None = None
    backend: Literal["process", "ray"] = "process"
    address: str | None = Field(None, description="Of the Ray cluster to join.")
    resources_per_trial: dict[str, float] = Field({}, description="cpu, and on Ray also gpu and custom resources.")

    @field_validator("seeds")
    @classmethod
    def _read_seeds(cls, seeds: Any) -> Any:
        if seeds is None or (type(seeds) is int and 1 <= seeds <= 10_000):
            return seeds
        is_list = isinstance(seeds, list | tuple | range) and 1 <= len(seeds) <= 10_000
        if not is_list or not all(type(seed) is int and seed >= 0 for seed in seeds) or len(set(seeds)) < len(seeds):
            raise ValueError("must be a count from 1 to 10,000, or a list of different whole numbers")
        return list(seeds)

    @field_validator("scheduler")
    @classmethod
    def _read_scheduler(cls, given: Any) -> Any:
        if given is None or isinstance(given, ASHAScheduler | PopulationBasedTraining):
            return given
        section = dict(given) if isinstance(given, Mapping) else {"name": given}
        name = str(section.pop("name", None)).strip().lower()
        if name not in _SCHEDULERS:
            raise SettingError("scheduler", f"needs the name asha or pbt, not {name}.{suggestion(name, _SCHEDULERS)}")
        return validate(_SCHEDULERS[name], section, "scheduler")

    @model_validator(mode="after")
    def _fit_together(self) -> "TuneSettings":
        if self.is_adaptive and not self.metric:
            raise SettingError("metric", "is missing. TPE and schedulers need one to compare trials by.")
        if isinstance(self.scheduler, PopulationBasedTraining) and (self.search == "tpe" or self.seeds):
            other = "seeds" if self.seeds else "search"
            raise SettingError(other, "cannot be used with population-based training, whose configs change. Remove it.")
        if any(amount < 0 for amount in self.resources_per_trial.values()):
            raise SettingError("resources_per_trial", "must not be negative.")
        if self.backend != "ray" and (self.resources.gpus or self.resources.custom or self.address):
            key = "address" if self.address else "resources_per_trial"
            raise SettingError(key, "asks for what only Ray can give. Set backend to ray, or ask only for cpu.")
        return self

    @property
    def is_adaptive(self) -> bool:
        return self.search == "tpe" or self.scheduler is not None

    @property
    def resources(self) -> Resources:
        asked = self.resources_per_trial.items()
        amounts = {name.lower() if name.lower() in ("cpu", "gpu") else name: amount for name, amount in asked}
        return Resources(amounts.pop("cpu", 1), amounts.pop("gpu", 0), amounts)
