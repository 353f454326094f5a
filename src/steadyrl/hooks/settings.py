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

    every: int | None = Field(100_000, gt=0, description="Steps between checkpoints; null disables step-based ones.")
    minutes: float | None = Field(10.0, gt=0, description="Minutes between checkpoints; null disables time-based ones.")
    keep: int = Field(3, ge=1, description="Number of recent checkpoints to keep.")


class EvaluationSettings(Settings):
    """How a policy is evaluated, during training and by `steadyrl eval`."""

    every: int | None = Field(None, gt=0, description="Steps between evaluations; null disables them.")
    from_return: float | None = Field(None, description="Skip evaluation while the training return_mean is below this.")
    episodes: int = Field(10, ge=1, le=1_000_000, description="Episodes per evaluation.")
    env_config: dict[str, Any] = Field({}, description="Overrides of env_config for evaluation, such as held-out data.")
    sample: bool = Field(False, description="Sample actions as in training, instead of acting deterministically.")
    seed: int = Field(0, ge=0, description="The same seed gives the same episodes, in every run.")
    max_episode_steps: int = Field(100_000, ge=1, description="Episode length limit for envs that have none.")
    opponent: str | None = Field(
        None, description="Controls the other agents: random, a policy's name, RUN or RUN@CHECKPOINT."
    )
    policy: str | None = Field(
        None, description="The policy evaluated against the opponent; null evaluates each in turn."
    )
    best_by: str = Field("return_mean", description="The evaluation metric that selects the best policy.")
    best_mode: Literal["max", "min"] = Field("max", description="Whether to maximise or minimise the metric.")
    video: bool = Field(False, description="Record a video of each evaluation in the run's videos/.")
    video_episodes: int = Field(1, ge=1, le=1000, description="Episodes per video.")
    video_steps: int = Field(5000, ge=1, description="Maximum steps recorded per episode.")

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
    """Self-play opponents."""

    latest: float = Field(
        0.5, ge=0, le=1, description="Fraction of episodes against the current policy, to 2 decimals."
    )
    pool: int = Field(10, ge=1, le=1000, description="Number of recent snapshots in the opponent pool.")
    every: int = Field(10_000, ge=1, description="Steps between snapshots.")
