"""What a search is: where each point's draws come from. And random search, the default."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import Field

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.streams import stream
from steadyrl.tune.arguments import Arguments
from steadyrl.tune.space import Draws, Space
from steadyrl.tune.trial import Goal, Trial
from steadyrl.tune.values import MISSING, flattened, lookup


class Search:
    """Each draw has a stream of its own, named by the point and the key, so nothing else can change it."""

    is_blind = True
    """Whether it takes no notice of results."""
    batch = 1
    """A search that learns from results does so only after each batch of so many trials."""

    def __init__(self, space: Space) -> None:
        self._space = space

    def size(self, samples: int) -> int:
        """How many points there are."""
        return self._space.grid_size * samples

    def propose(self, point: int, trials: Sequence[Trial], is_over: Callable[[Trial], bool]) -> Draws | None:
        """None while it waits for earlier trials."""
        return self._draws(self._space.grid_draws(point), point)

    def values(self, point: int, draws: Draws) -> dict[str, Any]:
        """Those of a point that do not come from the space's domains, by dotted key."""
        return {}

    def _draws(self, grid: Draws, name: int) -> Draws:
        seed = self._space.seed
        return self._space.draw(lambda key, d: grid[key] if key in grid else d.draw(stream(seed, "draw", name, key)))


class SearchSettings(Arguments):
    @property
    def seed_of_study(self) -> int | None:
        return None

    @property
    def limit(self) -> int | None:
        """On the trials that run at once."""
        return None

    @property
    def goals(self) -> list[Goal]:
        """Its own, where it has some."""
        return []

    def added_domains(self) -> Mapping[str, Any]:
        return {}

    def description(self) -> dict[str, Any]:
        """What may not change when a study goes on."""
        own = {name: type(it).__name__ if name == "sampler" else it for name, it in self if name != "max_concurrent"}
        return {name: it.description() if isinstance(it, SearchSettings) else it for name, it in own.items()}

    def build(self, space: Space, goal: Goal, seeds: int, lag: int) -> Search:
        raise NotImplementedError


def given_values(point: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """One of points_to_evaluate, by the space's dotted keys."""
    point = {str(name).replace("/", "."): value for name, value in point.items()}
    values = {key: value for key in space.varied if (value := lookup(point, key)) is not MISSING}
    for key, value in flattened(point).items():
        if not any(f"{key}.".startswith(f"{own}.") for own in values):
            if lookup(space.template, key) is MISSING:
                hint = suggestion(key, flattened(space.template))
                raise SettingError("points_to_evaluate", f"has {key}, which is not in the search space.{hint}")
            values[key] = value
    return values


class BasicVariantGenerator(SearchSettings):
    points_to_evaluate: list[dict[str, Any]] | None = Field(None, description="Each takes the place of one sample.")
    max_concurrent: int = Field(0, ge=0)
    constant_grid_search: bool = Field(False, description="Whether the points of one grid share their draws.")
    random_state: int | None = Field(None, ge=0)

    @property
    def seed_of_study(self) -> int | None:
        return self.random_state

    @property
    def limit(self) -> int | None:
        return self.max_concurrent or None

    def build(self, space: Space, goal: Goal, seeds: int, lag: int) -> Search:
        return _Variants(space, self)


class _Variants(Search):
    """The given points come first, each with the part of the grid that it leaves open."""

    def __init__(self, space: Space, settings: BasicVariantGenerator) -> None:
        super().__init__(space)
        self._is_constant = settings.constant_grid_search
        self._given = [given_values(point, space) for point in settings.points_to_evaluate or []]
        self._first = [
            sample * space.grid_size + place
            for sample, values in enumerate(self._given)
            for place in range(space.grid_size)
            if not any(index for key, index in space.grid_draws(place).items() if key in values)
        ]
        self._skipped = len(self._given) * space.grid_size - len(self._first)

    def size(self, samples: int) -> int:
        return super().size(max(samples, len(self._given))) - self._skipped

    def propose(self, point: int, trials: Sequence[Trial], is_over: Callable[[Trial], bool]) -> Draws:
        place = self._first[point] if point < len(self._first) else point + self._skipped
        name = place // self._space.grid_size if self._is_constant else place
        return self._draws(self._space.grid_draws(place), name)

    def values(self, point: int, draws: Draws) -> dict[str, Any]:
        return self._given[self._first[point] // self._space.grid_size] if point < len(self._first) else {}


class ConcurrencyLimiter(SearchSettings):
    searcher: SearchSettings
    max_concurrent: int = Field(ge=1)
    batch: bool = Field(False, description="Whether a batch of trials must end before the next is suggested.")

    @classmethod
    def positional(cls) -> list[str]:
        return ["searcher", "max_concurrent", "batch"]

    @property
    def seed_of_study(self) -> int | None:
        return self.searcher.seed_of_study

    @property
    def limit(self) -> int:
        return int(min(self.max_concurrent, self.searcher.limit or math.inf))

    @property
    def goals(self) -> list[Goal]:
        return self.searcher.goals

    def added_domains(self) -> Mapping[str, Any]:
        return self.searcher.added_domains()

    def build(self, space: Space, goal: Goal, seeds: int, lag: int) -> Search:
        search = self.searcher.build(space, goal, seeds, lag)
        search.batch = self.limit if self.batch else 1
        return search
