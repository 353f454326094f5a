"""A study's settings, joined with its space and what it tunes: all that the runner needs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.references import Reference
from steadyrl.core.settings import Settings
from steadyrl.core.tree import merged
from steadyrl.core.validation import validate
from steadyrl.tune.domains import Range
from steadyrl.tune.experiment import Experiment
from steadyrl.tune.fingerprints import Fingerprints
from steadyrl.tune.schedulers import FIFOScheduler
from steadyrl.tune.schedulers.base import Scheduler, SchedulerSettings
from steadyrl.tune.schedulers.pb2 import PB2
from steadyrl.tune.schedulers.population import PopulationBasedTraining, PopulationSettings
from steadyrl.tune.schedulers.stopping import ASHAScheduler, HyperBandScheduler, MedianStoppingRule
from steadyrl.tune.search.basic_variant import Search
from steadyrl.tune.search.optuna import OptunaSearch
from steadyrl.tune.sources import Sources, module_values
from steadyrl.tune.space import Space
from steadyrl.tune.trial import Goal, Task, Trial
from steadyrl.tune.values import MISSING, copy_of, flattened, lookup
from steadyrl.workers import Resources

_SCHEDULERS: dict[str, type[Settings]] = {
    "asha": ASHAScheduler,
    "hyperband": HyperBandScheduler,
    "median": MedianStoppingRule,
    "pbt": PopulationBasedTraining,
    "pb2": PB2,
}
# An older study may lack these settings of its scheduler, so they are part of its identity only where they are set.
_OPTIONAL = ("metric", "mode", "brackets", "stop_last_trials", "burn_in_period", "custom_explore_fn", "require_attrs")


class TuneSettings(Settings):
    # The `tune:` section of a config, and the keywords of `tune.run`.
    metric: str | None = Field(None, description="The dotted path, within a report, of the number to optimise.")
    mode: Literal["max", "min"] = Field("max", description="Whether to maximise or minimise the metric.")
    num_samples: int = Field(1, ge=1, description="How many times the grid is repeated, each with fresh draws.")
    parallel: int = Field(1, ge=1, le=10_000, description="How many trials run at once.")
    seed: int = Field(0, ge=0, description="Seeds the search and each trial's global random generators.")
    seeds: Any = Field(None, description="Trials per config, or a list of their `seed` values.")
    search: Literal["random", "grid", "tpe"] = Field("random", description="The search algorithm.")
    scheduler: Any = Field(None, description="The trial scheduler: asha, hyperband, median, pbt or pb2.")
    retries: int = Field(0, ge=0, description="How many times a failed trial is retried.")
    timeout: float | None = Field(None, gt=0, description="Time limit in seconds for each attempt of a trial.")
    allow_changed_code: bool = Field(False, description="Resume a study even if its code has changed.")
    before_trial: str | Callable[..., Any] | None = Field(None, description="A function called before each trial.")
    after_trial: str | Callable[..., Any] | None = Field(None, description="A function called after each trial.")
    backend: Literal["process", "ray"] = Field("process", description="Run trials as local processes or on Ray.")
    address: str | None = Field(None, description="Ray cluster address.")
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
        if given is None or isinstance(given, SchedulerSettings):
            return given
        if isinstance(given, FIFOScheduler):
            return None
        if not isinstance(given, str | Mapping):
            kind = f"{type(given).__module__}.{type(given).__name__}"
            raise SettingError(
                "scheduler", f"is a {kind}, which is not supported. Use one of steadyrl.tune.schedulers."
            )
        section = dict(given) if isinstance(given, Mapping) else {"name": given}
        name = str(section.pop("name", None)).strip().lower()
        if name not in _SCHEDULERS:
            names = f"{', '.join(_SCHEDULERS)}, not {name}"
            raise SettingError("scheduler", f"needs one of the names {names}.{suggestion(name, _SCHEDULERS)}")
        return validate(_SCHEDULERS[name], section, "scheduler")

    @model_validator(mode="after")
    def _fit_together(self) -> "TuneSettings":
        if self.is_adaptive and not self.metric:
            raise SettingError("metric", "is missing. TPE and schedulers need one to compare trials by.")
        if isinstance(self.scheduler, PopulationSettings) and (self.search == "tpe" or self.seeds):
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


class Plan:
    def __init__(
        self, task: Task, config: Mapping[str, Any], settings: TuneSettings, code_folder: Path, experiment: Experiment
    ) -> None:
        self.task, self.settings, self.experiment = task, settings, experiment
        searcher = experiment.tune_config.search_alg or (OptunaSearch() if settings.search == "tpe" else None)
        config = merged(config, searcher.added_domains()) if searcher else config
        is_population = isinstance(settings.scheduler, PopulationSettings)
        config = settings.scheduler.filled(config) if is_population else config
        self.goal = Goal(settings.metric, settings.mode)
        self.space = Space(config, settings.seed)
        self.seeds = self._seeds()
        lag = experiment.limit or settings.parallel
        self.search = searcher.build(self.space, self.goal, len(self.seeds), lag) if searcher else Search(self.space)
        self.total = self.search.size(settings.num_samples) * len(self.seeds)
        self.before_trial = find_function("tune.before_trial", settings.before_trial, code_folder)
        self.after_trial = find_function("tune.after_trial", settings.after_trial, code_folder)
        self.mutable = settings.scheduler.domains(self.space) if is_population else {}
        self.varied = list(dict.fromkeys([*self.space.varied, *self.mutable, *["seed"] * bool(settings.seeds)]))
        ranges = [key for key, domain in self.space.domains.items() if isinstance(domain, Range)]
        if settings.search == "grid" and ranges:
            raise SettingError("tune.search", f"is grid, but {ranges[0]} is a range. Use random, which does grids too.")
        if is_population and self.total < 2:
            raise SettingError("tune.num_samples", "is 1, but a population needs at least two trials.")
        if is_population and not self.search.is_blind:
            raise SettingError("search_alg", "cannot be used with population-based training, whose configs change.")
        self.sources = Sources()
        digest = Fingerprints(self.sources)
        self.fingerprints = self._fingerprints(digest, code_folder)
        self.module_values = module_values(self.sources, digest.names)
        for module, values in self.module_values.items():
            self.fingerprints |= {f"`{module}.{name}`": digest.of(value) for name, value in values.items()}
        self.late_imports = self._late_imports(digest)

    def scheduler(self, trials: list[Trial]) -> Scheduler:
        if not (chosen := self.settings.scheduler):
            return Scheduler(None, self.task, self.goal, self.space, trials)
        goal = Goal(chosen.metric or self.goal.metric, chosen.mode or self.goal.mode)
        return chosen.build(self.task, goal, self.space, trials)

    def identity(self) -> dict[str, Any]:
        """What may not change when a study goes on."""
        settings = self.settings
        identity = {"config": self.space.description(), "seed": settings.seed, "seeds": self.seeds}
        if chosen := settings.scheduler:
            fields = type(chosen).model_fields
            own = {key: it for key, it in chosen if key not in _OPTIONAL or it != fields[key].default}
            identity["scheduler"] = own | {"hyperparam_mutations": Space(self.mutable, 0).description()}
        if searcher := self.experiment.tune_config.search_alg:
            identity["search_alg"] = searcher.description()
        if settings.is_adaptive:
            identity |= {"search": settings.search, "metric": settings.metric, "mode": settings.mode}
        return identity

    def _fingerprints(self, digest: Fingerprints, code_folder: Path) -> dict[str, str]:
        """Of the code and objects that `identity` knows only by name, each under the words for it in a message."""
        is_config = self.task.saves_itself
        found = {} if is_config else digest.of_function(self.task.function)
        for key, value in self.space.leaves():
            if not isinstance(value, str | int | float | None):
                found[f"config.{key}"] = digest.of(value)
            elif is_config and isinstance(value, str) and (code := self.sources.of_setting(value, code_folder)):
                found[f"the code that {key} names"] = digest.of(code)
        return found

    def sample(self, trial: Trial, fixed: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A trial's config, and its draws with the results of sample_from."""
        point = trial._origin
        seed = {"seed": self.seeds[trial.id % len(self.seeds)]} if self.settings.seeds else {}
        return self.space.resolve(point, trial._draws, seed | self.search.values(point, trial._draws) | fixed)

    def sampled_again(self, trial: Trial) -> dict[str, Any]:
        """With its objects, which the record of an earlier invocation has only by name."""
        if trial._is_whole:
            return copy_of(trial.sampled)
        return self.sample(trial, self.scheduler([]).fixed_values(trial))[0]

    def require_metric(self, reports: Sequence[Mapping[str, Any]]) -> None:
        metric = self.goal.metric
        if metric and all(lookup(report, metric) is MISSING for report in reports):
            known = list(dict.fromkeys(key for report in reports for key in flattened(report)))
            remedy = suggestion(metric, known) or f" It reported: {', '.join(known[:40])}."
            raise InputError(
                f"The metric {metric!r} was never reported."
                + (remedy if known else f" Call tune.report({{{metric!r}: ...}}) in the function, or return the value.")
            )

    def _late_imports(self, digest: Fingerprints) -> list[tuple[str, str]]:
        """Only what the trials are likely to need, since all that is loaded makes each fork slower."""
        late = [] if self.task.saves_itself else [("torch", "torch._dynamo")]  # which its optimisers import
        if "Trainer" in digest.names:
            late.append(("steadyrl", "steadyrl.trainer"))
        has_objects = any(type(value) not in (str, int, float, bool, NoneType) for _, value in self.space.leaves())
        saves = self.task.saves_on_demand or not digest.names.isdisjoint({"checkpoint", "get_checkpoint"})
        if has_objects or saves or "import" in digest.names:
            late.append(("steadyrl", "numpy"))
        return [*late, ("numpy", "numpy.random"), ("numpy", "steadyrl.runs.codec")]

    def _seeds(self) -> list[int | None]:
        seeds, first = self.settings.seeds, self.space.template.get("seed", 0)
        if seeds and type(first) is not int:
            raise SettingError("tune.seeds", "sets each trial's seed, so the config's own must be a number or absent.")
        return [None] if not seeds else list(range(first, first + seeds)) if isinstance(seeds, int) else seeds


def find_function(key: str, target: Any, folder: Path) -> Callable[..., Any] | None:
    found = None if target is None else Reference.find(key, target, folder).load()
    if target is not None and not callable(found):
        raise SettingError(key, f"must name a function, as file.py:function, but it is {found!r}.")
    return found
