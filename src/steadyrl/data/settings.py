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
    """Each is a column name or a pattern such as joint_*. null detects common names; false ignores the column."""

    obs: Columns = Field(
        None, description="Observation columns. A list forms a vector, and a mapping a Dict observation."
    )
    next_obs: Columns = Field(
        None, description="Next observation, given like obs. Default: the next row's observation."
    )
    action: Columns = Field(None, description="Action columns, given like obs.")
    reward: Column = Field(None, description="The reward for the row's action.")
    terminated: Column = Field(None, description="True on a terminal step.")
    truncated: Column = Field(None, description="True on the last step of a truncated episode.")
    done: Column = Field(None, description="True on an episode's last step, for either reason.")
    episode: Names | Literal[False] | None = Field(None, description="The episode's id, in one column or several.")
    episode_start: Column = Field(None, description="True on an episode's first step.")
    step: Column = Field(None, description="A step index or timestamp that orders an episode's rows.")
    action_mask: Names | Literal[False] | None = Field(None, description="1 for each legal action.")


class DataSettings(Settings):
    """An offline dataset to learn from. `data: PATH` is short for `data: {path: PATH}`."""

    path: Free[str | Path] = Field(description="A file, folder or glob pattern, or the id of a local Minari dataset.")
    share: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Fraction of each batch from this data; 1 is fully offline. Default: 1 offline, else 0.5.",
    )
    validation: float | None = Field(
        None, ge=0, lt=1, description="Fraction of episodes held out for validation. Default: 0.1 offline, else 0."
    )
    columns: ColumnSettings = ColumnSettings()
    episode_ids: Literal["auto", "global", "per_file"] = Field(
        "auto", description="Whether episode ids are unique across files or only within each."
    )
    time_limit: PositiveInt | Literal["auto"] | None = Field(
        "auto",
        description="Treat episodes of this length as truncated, regardless of their flags. null uses the flags.",
    )
    ends: Literal["auto", "terminated", "truncated"] = Field(
        "auto", description="How to treat other episode ends that have no flag."
    )
    missing: Literal["refuse", "drop"] = Field(
        "refuse", description="drop skips steps with missing or non-finite values, and truncates the episode there."
    )
    action_kind: Literal["auto", "discrete", "continuous"] = Field(
        "auto", description="The action type if there is no env. auto: discrete if all actions are small integers."
    )
    action_bounds: tuple[float | tuple[float, ...], float | tuple[float, ...]] | Literal["env"] | None = Field(
        None, description="[low, high]: the stored values that map to the action bounds. env: the env's bounds."
    )

    @model_validator(mode="before")
    @classmethod
    def _a_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value


def is_offline(data: DataSettings | Mapping[str, Any] | None) -> bool:
    """Whether a run learns from stored episodes alone, by its `data` section as resolved or as stored."""
    return dict(data or {}).get("share") == 1
