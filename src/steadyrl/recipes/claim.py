"""What a person claims of a recipe, and what only a measured run may write."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from steadyrl.core.errors import SettingError
from steadyrl.core.settings import Settings

FORMAT_VERSION = 1
PACKAGE_OF_EXTRA = {"atari": "ale-py", "box2d": "Box2D", "mujoco": "mujoco", "pettingzoo": "pettingzoo"}


class Published(Settings):
    score: str | float
    steps: int = Field(ge=1)
    source: str


class Outcome(Settings):
    """One seed's run. A run that failed has no score, and one that was killed and continued has no times."""

    seed: int
    score: float | None
    steps: int
    failure: str | None
    seconds: float | None  # of the whole process
    cpu_seconds: float | None
    shared_cores: bool
    empty_compile_cache: bool
    workers: int
    precision: str | None
    hardware: str
    versions: dict[str, str]
    date: str


class FirstUpdates(Settings):
    """The settings that a recipe leaves to the library, and the numbers that a moment of training gives."""

    defaults: dict[str, Any]
    numbers: dict[str, float]


class Measured(Settings):
    """NAME.measured.json."""

    format_version: int = FORMAT_VERSION
    config_sha256: str
    runs: list[Outcome] = Field([])
    first_updates: FirstUpdates

    @property
    def latest(self) -> list[Outcome]:
        """A seed that was run again counts once. Its earlier runs stay in the file."""
        by_seed = {run.seed: run for run in self.runs}
        return [by_seed[seed] for seed in sorted(by_seed)]


class Claim(Settings):
    """NAME.claim.yaml."""

    format_version: int = Field(FORMAT_VERSION, ge=1)
    metric: str = "return_mean"
    at_least: float | None = None
    at_most: float | None = None
    steps: int = Field(ge=1)
    scored_by: Literal["last_weights", "own_evaluation"] = "last_weights"
    episodes: int = Field(100, ge=1, le=1_000_000)
    holds_for: Literal["every_seed", "mean"] = "every_seed"
    seeds: list[Annotated[int, Field(ge=0)]] = Field([11, 12, 13], min_length=1)
    extra: Literal["atari", "box2d", "mujoco", "pettingzoo"] | None = None
    quick: bool = False
    published: list[Published] = Field([])

    @model_validator(mode="after")
    def _has_one_bar(self) -> Self:
        if (self.at_least is None) == (self.at_most is None):
            raise SettingError("at_least", "or else at_most must give the score to reach. Set one of the two.")
        return self

    @property
    def bar(self) -> str:
        side, bar = ("least", self.at_least) if self.at_most is None else ("most", self.at_most)
        return f"{self.metric} at {side} {bar:,.10g}"

    def is_met_by(self, runs: Sequence[Outcome]) -> bool:
        scores = [run.score for run in runs if run.score is not None and run.steps <= self.steps]
        if not runs or len(scores) < len(runs):
            return False
        return all(map(self._reaches, [statistics.fmean(scores)] if self.holds_for == "mean" else scores))

    def _reaches(self, score: float) -> bool:
        return (self.at_least is None or score >= self.at_least) and (self.at_most is None or score <= self.at_most)
