"""The `loggers` section."""

import importlib.util
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, model_validator

from steadyrl.core.errors import SettingError, missing_extra
from steadyrl.core.settings import Settings


class DestinationSettings(Settings):
    needs: ClassVar[str | None] = None  # the module that the extra of the logger's name installs

    closing_seconds: float = Field(
        60.0, ge=0, description="Seconds to wait for this logger to flush when the run ends."
    )


class CsvSettings(DestinationSettings):
    """metrics.csv in the run's folder."""


class TensorBoardSettings(DestinationSettings):
    """Event files for TensorBoard."""

    needs = "tensorboardX"

    folder: str = Field("tensorboard", description="Output folder, relative to the run's folder unless absolute.")


class TrackerSettings(DestinationSettings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    project: str = Field("steadyrl", description="The project, which MLflow calls an experiment.")
    name: str | None = Field(None, description="The run's name; null uses its folder name.")


class WandbSettings(TrackerSettings):
    """Weights & Biases. The key comes from `wandb login` or WANDB_API_KEY."""

    needs = "wandb"

    entity: str | None = Field(None, description="The user or team; null is the account's default.")
    group: str | None = Field(None, description="Runs of one group are shown together.")
    tags: tuple[str, ...] = Field((), description="Labels to filter by.")
    mode: Literal["online", "offline"] | None = Field(None, description="null uses WANDB_MODE.")


class MlflowSettings(TrackerSettings):
    """MLflow tracking."""

    needs = "mlflow"

    tracking_uri: str | None = Field(None, description="null is MLFLOW_TRACKING_URI, or else mlflow.db beside the run.")
    tags: dict[str, str] | tuple[str, ...] = Field((), description="Labels, or labels with values.")


class LoggerSettings(Settings):
    """Where metrics go besides metrics.jsonl: `[tensorboard, csv]`, or with options, `{wandb: {project: lander}}`."""

    tensorboard: TensorBoardSettings | None = None
    wandb: WandbSettings | None = None
    mlflow: MlflowSettings | None = None
    csv: CsvSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        """To name a logger turns it on, unless its value is false."""
        if isinstance(value, str):
            value = value.replace(",", " ").split()
        named: dict[str, Any] = {}
        for entry in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(entry, str | Mapping):
                raise ValueError("must name loggers, such as [tensorboard, csv] or {wandb: {project: lander}}")
            named |= {entry: True} if isinstance(entry, str) else entry
        return {
            str(name).lower(): {} if options is None or options is True else options
            for name, options in named.items()
            if options is not False
        }

    def __iter__(self) -> Any:
        """Only those that are on."""
        return ((name, options) for name, options in super().__iter__() if options is not None)

    def check_installed(self) -> None:
        for name, options in self:
            if options.needs and importlib.util.find_spec(options.needs) is None:
                raise SettingError("loggers", f"cannot be used: {missing_extra(name, name)}")
