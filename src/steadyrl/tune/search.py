"""Searches: where each point's draws come from."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from steadyrl.core.errors import import_extra
from steadyrl.core.streams import derive_seed, stream
from steadyrl.tune.domains import Choice, Range
from steadyrl.tune.space import Draws, Space
from steadyrl.tune.study import standing
from steadyrl.tune.trial import Goal, Trial


class RandomSearch:
    """Each draw has a stream of its own, named by the point and the key, so nothing else can change it."""

    def __init__(self, space: Space) -> None:
        self._space = space

    def propose(self, point: int, trials: Sequence[Trial], is_over: Callable[[Trial], bool]) -> Draws:
        grid, seed = self._space.grid_draws(point), self._space.seed
        return self._space.draw(lambda key, d: grid[key] if key in grid else d.draw(stream(seed, "draw", point, key)))


class TreeParzenSearch:
    """Optuna's TPE. A point knows the scores of exactly those trials that lie `parallel` or more before it."""

    def __init__(self, space: Space, goal: Goal, seeds: int, parallel: int) -> None:
        self._optuna = import_extra("optuna", "tune", "TPE search")
        self._space, self._goal, self._seeds, self._parallel = space, goal, seeds, parallel
        verbosity = self._optuna.logging.get_verbosity()
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        self._study = self._optuna.create_study(direction="minimize")
        self._optuna.logging.set_verbosity(verbosity)
        self._asked = self._told = 0

    def propose(self, point: int, trials: Sequence[Trial], is_over: Callable[[Trial], bool]) -> Draws | None:
        """None while it waits for earlier trials."""
        while self._asked < point:  # those of an earlier invocation
            self._ask(trials[self._asked * self._seeds]._draws)
        while self._told < (point * self._seeds - self._parallel + 1) // self._seeds:
            group = trials[self._told * self._seeds : (self._told + 1) * self._seeds]
            if not all(map(is_over, group)):
                return None
            # A failure counts as the worst score, or the search would keep going back to where trials fail.
            result = standing(group, self._goal, self._seeds)
            self._study.tell(self._told, self._goal.loss(result.mean) if result else math.inf)
            self._told += 1
        return self._ask(self._space.grid_draws(point))

    def _ask(self, given: Draws) -> Draws:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", self._optuna.exceptions.ExperimentalWarning)
            # A seed for each point, since a sampler made afresh from one seed would repeat its first points.
            seed = derive_seed(self._space.seed, "tpe", self._asked)
            self._study.sampler = self._optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        if given:
            self._study.enqueue_trial(given)
        asked = self._study.ask()
        self._asked += 1
        return self._space.draw(lambda key, domain: _suggest(asked, key, domain))


def _suggest(asked: Any, key: str, domain: Choice | Range) -> float:
    if isinstance(domain, Choice):
        return asked.suggest_categorical(key, range(len(domain.options)))
    return asked.suggest_float(key, domain.low, domain.high, log=domain.log)
