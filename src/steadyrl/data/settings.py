"""The config's `data` section."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import Field, PositiveInt, model_validator

from steadyrl.core.settings import Free, Settings

Names: TypeAlias = str | tuple[str, ...]  # several are put side by side
Column: TypeAlias = str | Literal[False] | None
Columns: TypeAlias = Names | dict[str, Names] | Literal[False] | None


class ColumnSettings(Settings):
    """Each is a name, or a pattern such as joint_*. null looks for the usual names, and false reads none."""

    obs: Columns = Field(None, description="A list is one vector, and a mapping is a Dict observation.")
    next_obs: Columns = Field(None, description="As obs. Without it, the next row's observation is taken.")
    action: Columns = Field(None, description="As obs.")
    reward: Column = Field(None, description="What the row's action earned.")
    terminated: Column = Field(None, description="True on the step that ends an episode for good.")
    truncated: Column = Field(None, description="True on the step at which an episode was cut short.")
    done: Column = Field(None, description="True on an episode's last step, for either reason.")
    episode: Names | Literal[False] | None = Field(None, description="The episode's id, in one column or several.")
    episode_start: Column = Field(None, description="True on an episode's first step.")
    step: Column = Field(None, description="A count or a time, which puts an episode's rows in order.")
    action_mask: Names | Literal[False] | None = Field(None, description="1 for each legal action.")


class DataSettings(Settings):
    """Stored episodes to learn from. `data: PATH` is short for `data: {path: PATH}`."""

    path: Free[str | Path] = Field(description="A file, a folder or pattern of files, or a local Minari set's id.")
    share: float | None = Field(
        None, gt=0, le=1, description="Of each batch; 1 steps no env. Default: 1 for an offline algorithm, else 0.5."
    )
    validation: float | None = Field(
        None, ge=0, lt=1, description="The share of episodes that is held out. Default: 0.1 offline, else 0."
    )
    columns: ColumnSettings = ColumnSettings()
    episode_ids: Literal["auto", "global", "per_file"] = Field(
        "auto", description="Whether an id means the same episode in every file."
    )
    time_limit: PositiveInt | Literal["auto"] | None = Field(
        "auto", description="An episode of this length was truncated, whatever its flags say. null trusts them."
    )
    ends: Literal["auto", "terminated", "truncated"] = Field(
        "auto", description="How the other episodes ended, if no flag says that."
    )
    missing: Literal["refuse", "drop"] = Field(
        "refuse", description="drop leaves out each step with an empty or non-finite value, and truncates there."
    )
    action_kind: Literal["auto", "discrete", "continuous"] = Field(
        "auto", description="Without an env. auto: discrete if all are small whole numbers."
    )
    action_bounds: tuple[float | tuple[float, ...], float | tuple[float, ...]] | Literal["env"] | None = Field(
        None, description="[low, high]: the stored values that stand for the action's bounds. env: the env's own."
    )

    @model_validator(mode="before")
    @classmethod
    def _a_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value


def is_offline(data: DataSettings | Mapping[str, Any] | None) -> bool:
    """Whether a run learns from stored episodes alone, by its `data` section as resolved or as stored."""
    return dict(data or {}).get("share") == 1
