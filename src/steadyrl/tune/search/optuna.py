"""Search by one of Optuna's samplers, by default TPE."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from steadyrl.core.errors import InputError, SettingError, import_extra
from steadyrl.core.streams import derive_seed
from steadyrl.tune.checkpoint import from_tree, to_tree
from steadyrl.tune.domains import Choice, Range, choice
from steadyrl.tune.search.basic_variant import Search, SearchSettings, given_values
from steadyrl.tune.space import SUGGESTED, Draws, Space, seeded_globals
from steadyrl.tune.study import standing
from steadyrl.tune.trial import Goal, Trial
from steadyrl.tune.values import as_json, is_number, lookup, rebuilt


class OptunaSearch(SearchSettings):
    refused: ClassVar = {"storage": (None, "The study's folder is its record: go on with it by Tuner.restore.")}

    space: dict[str, Any] | Callable[..., Any] | None = Field(None, description="Domains, or define-by-run.")
    metric: str | list[str] | None = None
    mode: Literal["max", "min"] | list[Literal["max", "min"]] | None = None
    points_to_evaluate: list[dict[str, Any]] | None = None
    sampler: Any = None
    study_name: str | None = None
    seed: int | None = Field(None, ge=0)
    evaluated_rewards: list[Any] | None = Field(None, description="Of points_to_evaluate, which then do not run.")

    @classmethod
    def positional(cls) -> list[str]:
        return ["space", "metric", "mode", "points_to_evaluate", "sampler"]

    @model_validator(mode="after")
    def _fit_together(self) -> "OptunaSearch":
        if self.metric and len(_listed(self.metric)) != len(_listed(self.mode)):
            raise SettingError("mode", "must have a max or a min for each metric.")
        if self.evaluated_rewards and len(self.evaluated_rewards) != len(self.points_to_evaluate or []):
            raise SettingError("evaluated_rewards", "must have one entry for each of points_to_evaluate.")
        if self.sampler is not None and not hasattr(self.sampler, "sample_independent"):
            raise SettingError("sampler", "must be one of optuna.samplers, such as optuna.samplers.RandomSampler().")
        if (name := type(self.sampler).__name__) in ("GridSampler", "PartialFixedSampler"):
            raise SettingError(
                "sampler", f"is a {name}, which is not supported. Put grids and fixed values in the space."
            )
        return self

    @property
    def seed_of_study(self) -> int | None:
        return self.seed

    @property
    def goals(self) -> list[Goal]:
        return [Goal(metric, mode) for metric, mode in zip(_listed(self.metric), _listed(self.mode))]

    def added_domains(self) -> Mapping[str, Any]:
        return _as_domains(self.space) if isinstance(self.space, dict) else {}

    def build(self, space: Space, goal: Goal, seeds: int, lag: int) -> Search:
        goals = self.goals or [Goal(goal.metric, _listed(self.mode or goal.mode)[0])]
        if not goals[0].metric:
            raise SettingError("tune.metric", "is missing. OptunaSearch needs one to compare trials by.")
        return _Optuna(space, self, goals, seeds, lag)


class _Optuna(Search):
    """A point knows the scores of exactly those trials that lie `lag` or more before it."""

    is_blind = False

    def __init__(self, space: Space, settings: OptunaSearch, goals: list[Goal], seeds: int, lag: int) -> None:
        super().__init__(space)
        self._optuna = import_extra("optuna", "tune", "Search with Optuna")
        self._goals, self._seeds, self._lag = goals, seeds, lag
        self._define = settings.space if callable(settings.space) else None
        self._has_sampler = settings.sampler is not None
        self._asked: list[Any] = []
        self._told = 0
        self._given = [self._parameters(point) for point in settings.points_to_evaluate or []]
        with self._quiet():
            directions, sampler = ["minimize"] * len(goals), copy.deepcopy(settings.sampler)
            self._study = self._optuna.create_study(
                directions=directions, sampler=sampler, study_name=settings.study_name
            )
            for rewards in settings.evaluated_rewards or []:
                losses = [goal.loss(reward) for goal, reward in zip(goals, _listed(rewards))]
                self._study.tell(self._ask(self._given.pop(0))[0], losses)

    def propose(self, point: int, trials: Sequence[Trial], is_over: Callable[[Trial], bool]) -> Draws | None:
        with self._quiet():
            while self._tell(trials, is_over):
                number = len(self._asked)
                given = self._space.grid_draws(number) | (self._given[number] if number < len(self._given) else {})
                recorded = trials[number * self._seeds]._draws if number < point else None
                asked, draws = self._ask(given) if recorded is None else self._ask_again(given, recorded)
                self._asked.append(asked)
                if number == point:
                    return draws
        return None

    def values(self, point: int, draws: Draws) -> dict[str, Any]:
        if not self._define:
            return {}
        suggested = from_tree(draws[SUGGESTED])
        with self._quiet():
            values = suggested | self._defined(self._optuna.trial.FixedTrial(suggested, point))
        return {key.replace("/", "."): value for key, value in values.items()}

    def _tell(self, trials: Sequence[Trial], is_over: Callable[[Trial], bool]) -> bool:
        """Gives Optuna the scores that the next point may know. False if one of them has yet to come."""
        first = len(self._asked) * self._seeds
        known = first - first % self.batch if self.batch > 1 else first - self._lag + 1
        while self._told < known // self._seeds:
            group = trials[self._told * self._seeds : (self._told + 1) * self._seeds]
            if not all(map(is_over, group)):
                return False
            # A failure counts as the worst score, or the search would keep going back to where trials fail.
            results = [(goal, standing(group, goal, self._seeds)) for goal in self._goals]
            self._study.tell(self._asked[self._told], [goal.loss(it.mean) if it else math.inf for goal, it in results])
            self._told += 1
        return True

    def _ask(self, given: Draws) -> tuple[Any, Draws]:
        if not self._has_sampler:
            # A seed for each point, since a sampler made afresh from one seed would repeat its first points.
            seed = derive_seed(self._space.seed, "tpe", len(self._asked))
            self._study.sampler = self._optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        if given:
            self._study.enqueue_trial(given)
        asked = self._study.ask()
        draws = self._space.draw(lambda key, domain: _suggest(asked, key, domain))
        if self._define:
            self._defined(asked)
            suggested = {name: value for name, value in asked.params.items() if name not in draws}
            if from_tree(as_json(tree := to_tree(suggested))) != suggested:
                raise InputError("OptunaSearch's space suggests an object. Suggest its name, and look that up.")
            draws[SUGGESTED] = tree
        return asked, draws

    def _ask_again(self, given: Draws, recorded: Draws) -> tuple[Any, Draws]:
        """For a point of an earlier invocation. A user's sampler draws anew, which brings its generator up to date."""
        if self._has_sampler:
            asked, draws = self._ask(given)
            if all(recorded.get(key) == as_json(raw) for key, raw in draws.items()):
                return asked, draws
            self._study.tell(asked, state=self._optuna.trial.TrialState.FAIL)
        return self._ask(recorded | from_tree(recorded.get(SUGGESTED, {})))

    def _defined(self, trial: Any) -> dict[str, Any]:
        """Runs a define-by-run function, and returns its constants."""
        with seeded_globals(derive_seed(self._space.seed, "define", trial.number)):
            constants = self._define(trial) if self._define else None
        if not isinstance(constants, dict | None):
            raise InputError(f"OptunaSearch's space must return a dict of constants or None, not {constants!r}.")
        return constants or {}

    def _parameters(self, point: Mapping[str, Any]) -> Draws:
        if self._define:
            return dict(point)
        draws = {}
        for key, value in given_values(point, self._space).items():
            domain = self._space.domains.get(key)
            if isinstance(domain, Choice) and as_json(value) in (options := as_json(domain.options)):
                draws[key] = options.index(as_json(value))
            elif isinstance(domain, Range) and is_number(value) and math.isclose(domain.value(value), value):
                draws[key] = value
            elif domain is not None or as_json(value) != as_json(lookup(self._space.template, key)):
                raise SettingError("points_to_evaluate", f"has {key}={value!r}, which the search space cannot give.")
        return draws

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[None]:
        logging = self._optuna.logging
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore", self._optuna.exceptions.ExperimentalWarning)
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity(logging.WARNING)
            yield


def _suggest(asked: Any, key: str, domain: Choice | Range) -> float:
    if isinstance(domain, Choice):
        return asked.suggest_categorical(key, range(len(domain.options)))
    return asked.suggest_float(key, domain.low, domain.high, log=domain.log)


def _as_domains(node: Any) -> Any:
    """Optuna's distributions, whose upper bounds are included, as domains."""
    if not type(node).__module__.startswith("optuna."):
        return rebuilt(node, lambda _, child: _as_domains(child))
    if hasattr(node, "choices"):
        return choice(node.choices)
    is_whole = isinstance(node.low, int)
    if node.step is None or (is_whole and node.step == 1):
        return Range(node.low, node.high + is_whole, node.log, is_whole)
    count = round((node.high - node.low) / node.step) + 1
    return choice([round(node.low + index * node.step, 12) for index in range(count)])


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
