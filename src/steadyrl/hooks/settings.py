"""The config's sections for the hooks that need torch. They are apart, so that a config is checked without it."""

from collections.abc import Container
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.settings import Settings
from steadyrl.core.urls import from_folder

_METRICS = (
    *("steps", "episodes", "length_mean"),
    *(f"return_{it}" for it in ("mean", "std", "min", "max")),
    *(f"{it}_rate" for it in ("success", "win", "draw", "loss")),
)


class CheckpointSettings(Settings):
    """When the run is saved. There is always a checkpoint at the end."""

    every: int | None = Field(100_000, gt=0, description="Steps between checkpoints; null is none by steps.")
    minutes: float | None = Field(10.0, gt=0, description="The most training time that a kill may lose; null is any.")
    keep: int = Field(3, ge=1, description="How many of the latest are kept.")


class EvaluationSettings(Settings):
    """How a policy is scored, during training and by `steadyrl eval`."""

    every: int | None = Field(None, gt=0, description="Steps between evaluations; null is never.")
    from_return: float | None = Field(None, description="Skip those at which training's return_mean is below this.")
    episodes: int = Field(10, ge=1, le=1_000_000, description="Episodes in each.")
    env_config: dict[str, Any] = Field({}, description="Laid over env_config, for held-out data.")
    sample: bool = Field(False, description="Sample actions as in training, instead of taking the best.")
    seed: int = Field(0, ge=0, description="The same seed gives the same episodes, in every run.")
    max_episode_steps: int = Field(100_000, ge=1, description="For envs whose episodes have no limit otherwise.")
    opponent: str | None = Field(None, description="Plays the other seats: random, a player, RUN or RUN@CHECKPOINT.")
    policy: str | None = Field(None, description="The policy that meets the opponent; null is each in turn.")
    best_by: str = Field("return_mean", description="The evaluation's metric by which the best policy is kept.")
    best_mode: Literal["max", "min"] = Field("max", description="Whether more or less of it is better.")
    video: bool = Field(False, description="Film each evaluation, into the run's videos/.")
    video_episodes: int = Field(1, ge=1, le=1000, description="How many of its episodes a video shows.")
    video_steps: int = Field(5000, ge=1, description="A filmed episode is cut after so many steps.")

    def check_best_by(self) -> None:
        """As far as can be known before an evaluation: the env and the callbacks choose what is under `custom`."""
        section, _, rest = self.best_by.partition(".")
        if self.best_by not in _METRICS and not (section in ("custom", "policies", "scripted") and rest):
            hint = suggestion(self.best_by, _METRICS) or f" For a metric of your own, write custom.{self.best_by}."
            raise SettingError("evaluation.best_by", f"is {self.best_by}, which no evaluation reports.{hint}")

    def located(self, players: Container[str], folder: Path) -> "EvaluationSettings":
        """An opponent that is no player is a run, whose path starts from `folder`."""
        if self.opponent is None or self.opponent in players:
            return self
        return self.model_copy(update={"opponent": from_folder(folder, self.opponent)})


class SelfPlaySettings(Settings):
    """Whom the policies train against."""

    latest: float = Field(0.5, ge=0, le=1, description="The share of episodes against the latest self; to 2 decimals.")
    pool: int = Field(10, ge=1, le=1000, description="How many of the latest snapshots the other episodes draw from.")
    every: int = Field(10_000, ge=1, description="Steps between snapshots.")
