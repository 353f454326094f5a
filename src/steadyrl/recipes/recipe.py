"""A recipe's three files: NAME.yaml, the claim that a person makes of it, and what only a measured run may write."""

import hashlib
import json
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from steadyrl.core.documents import CLAIM_ENDING, Document, path_of, shipped_recipes, unknown_recipe
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.settings import Settings
from steadyrl.core.validation import located, validate
from steadyrl.runs.files import refuse_newer, strict_json
from steadyrl.runs.outputs import write_output

FORMAT_VERSION = 1
PACKAGE_OF_EXTRA = {
    "atari": "ale-py",
    "box2d": "Box2D",
    "highway": "highway-env",
    "minigrid": "minigrid",
    "mujoco": "mujoco",
    "panda": "panda-gym",
    "pettingzoo": "pettingzoo",
    "popgym": "popgym",
}
S = TypeVar("S", bound=Settings)

_MEASURED_ENDING = ".measured.json"
_WITHOUT_EFFECT = {"seed", "resources", "report_every", "checkpoint", "loggers", "doctor"}
_EVALUATION_WITHOUT_EFFECT = {"video", "video_episodes", "video_steps", "best_by", "best_mode"}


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
    scored_by: Literal["last_weights", "own_evaluation", "training"] = "last_weights"
    from_step: int | None = Field(None, ge=1)
    episodes: int = Field(100, ge=1, le=1_000_000)
    holds_for: Literal["every_seed", "mean"] = "every_seed"
    seeds: list[Annotated[int, Field(ge=0)]] = Field([11, 12, 13], min_length=1)
    extra: Literal["atari", "box2d", "highway", "minigrid", "mujoco", "panda", "pettingzoo", "popgym"] | None = None
    quick: bool = False
    published: list[Published] = Field([])

    @model_validator(mode="after")
    def _has_one_bar(self) -> Self:
        if (self.at_least is None) == (self.at_most is None):
            raise SettingError("at_least", "or else at_most must give the score to reach. Set one of the two.")
        return self

    @model_validator(mode="after")
    def _suits_its_scoring(self) -> Self:
        if (self.scored_by == "training") != (self.from_step is not None):
            raise SettingError("from_step", "and `scored_by: training` need each other. Set both or neither.")
        if self.from_step and self.from_step >= self.steps:
            raise SettingError("from_step", f"is {self.from_step:,}. Make it less than the {self.steps:,} steps.")
        if self.from_step and self.metric != "return_mean":
            raise SettingError("metric", f"is {self.metric}, but training scores only return_mean. Remove it.")
        if self.from_step and "episodes" in self.model_fields_set:
            raise SettingError("episodes", "has no effect, since all that end after from_step count. Remove it.")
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


@dataclass(frozen=True)
class Recipe:
    path: Path
    config: Document
    claim: Claim

    @classmethod
    def find(cls, source: str) -> "Recipe":
        """By the name of a shipped one, or by the path of any config that has a claim beside it."""
        path = shipped_recipes().get(source) or path_of(source)
        if not path.suffix and not path.is_file():
            raise unknown_recipe(source)
        for ending in (CLAIM_ENDING, _MEASURED_ENDING):
            if path.name.endswith(ending):
                config_path = path.with_name(f"{path.name.removesuffix(ending)}.yaml")
                raise InputError(f"{path} belongs to a recipe. Name its config: {shlex.quote(str(config_path))}")
        config, claim_path = Document.read(path), path.with_suffix(CLAIM_ENDING)
        if not claim_path.exists():
            raise InputError(
                f"{path} has no claim. Write {claim_path}, with the lines `at_least: SCORE` and `steps: N`."
            )
        return cls(path.absolute(), config, _checked(Claim, Document.read(claim_path), claim_path))

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def measured_path(self) -> Path:
        return self.path.with_suffix(_MEASURED_ENDING)

    @property
    def can_run(self) -> bool:
        """Whether the extra that it needs is installed."""
        return self.claim.extra is None or any(metadata.distributions(name=PACKAGE_OF_EXTRA[self.claim.extra]))

    @property
    def config_sha256(self) -> str:
        """Of all that the two written files say about a score: how it is trained for, and how it is taken."""
        config = {key: value for key, value in self.config.data.items() if key not in _WITHOUT_EFFECT}
        if isinstance(evaluation := config.pop("evaluation", None) or {}, Mapping):
            config["evaluation"] = {key: it for key, it in evaluation.items() if key not in _EVALUATION_WITHOUT_EFFECT}
        scoring = self.claim.model_dump(include={"metric", "scored_by", "episodes", "from_step"}, exclude_none=True)
        return hashlib.sha256(json.dumps(_spelt_alike([config, scoring]), sort_keys=True).encode()).hexdigest()

    def measured(self) -> Measured | None:
        return read_measured(self.measured_path)

    def status(self) -> str:
        """From the files alone. Whether the first updates have changed takes training to tell."""
        measured = self.measured()
        if measured is None or not measured.runs:
            return "unmeasured"
        if measured.config_sha256 != self.config_sha256:
            return "stale"
        if not self.claim.is_met_by(measured.latest):
            return "fails"
        return "holds" if {run.seed for run in measured.runs} >= set(self.claim.seeds) else "incomplete"


def read_measured(path: Path) -> Measured | None:
    if not path.exists():
        return None
    try:
        document = Document.of(json.loads(path.read_bytes()), str(path))
    except (OSError, ValueError, RecursionError):
        raise InputError(f"{path} is damaged. Restore it, or delete it and measure again.") from None
    return _checked(Measured, document, path)


def write_measured(path: Path, measured: Measured) -> None:
    write_output(path, strict_json(measured.model_dump(), indent=1) + "\n")


def _checked(kind: type[S], document: Document, path: Path) -> S:
    if isinstance(version := document.data.get("format_version"), int):
        refuse_newer(path, version, FORMAT_VERSION)
    with located(document):
        return validate(kind, document.data)


def _spelt_alike(value: Any) -> Any:
    """1e5 is 100_000."""
    if isinstance(value, Mapping):
        return {str(key): _spelt_alike(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_spelt_alike(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
