"""The arguments of a `Tuner`, as Ray Tune has them."""

import datetime
import os
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from steadyrl.tune.arguments import Arguments
from steadyrl.tune.callback import Callback
from steadyrl.tune.search.basic_variant import SearchSettings
from steadyrl.tune.stopper import as_stopper

UNLIMITED = 10**9  # what Ray's -1 stands for


class _Editable(Arguments):
    model_config = ConfigDict(frozen=False, validate_assignment=True, arbitrary_types_allowed=True)


class TuneConfig(_Editable):
    """What a `Tuner` searches for, and how."""

    refused: ClassVar = {"chdir_to_trial_dir": (True, "Set the environment variable RAY_CHDIR_TO_TRIAL_DIR=0.")}

    mode: Literal["max", "min"] | None = None
    metric: str | None = None
    search_alg: Any = None
    scheduler: Any = None
    num_samples: int = Field(1, ge=-1, description="-1 is no limit, for a study that a stopper or a budget ends.")
    max_concurrent_trials: int | None = Field(None, ge=0)
    time_budget_s: float | datetime.timedelta | None = None
    reuse_actors: bool = False  # it only saves time in Ray, and here a trial's process is a cheap fork
    trial_name_creator: Callable[..., str] | None = None
    trial_dirname_creator: Callable[..., str] | None = None

    @field_validator("search_alg")
    @classmethod
    def _read_search(cls, given: Any) -> Any:
        if given == "optuna":
            from steadyrl.tune.search.optuna import OptunaSearch

            return OptunaSearch()
        if given in ("random", "variant_generator"):
            return None
        if not isinstance(given, SearchSettings | None):
            raise ValueError("must be an OptunaSearch, BasicVariantGenerator or ConcurrencyLimiter of steadyrl.tune")
        return given


class CheckpointConfig(_Editable):
    """How often a trial is saved, and which of its checkpoints are kept."""

    num_to_keep: int | None = Field(None, ge=1, description="The best so many are kept, and always the latest.")
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: Literal["max", "min"] = "max"
    checkpoint_frequency: int = Field(0, ge=0, description="In iterations, of a Trainable class or an algorithm.")
    checkpoint_at_end: bool | None = None


class FailureConfig(_Editable):
    """How often a failed trial is tried again, and whether its failure ends the study."""

    max_failures: int = Field(0, ge=-1, description="-1 is no limit.")
    fail_fast: bool | Literal["raise"] = False


class CLIReporter(_Editable):
    """The columns and the pace of the progress table."""

    metric_columns: list[str] | dict[str, str] | None = None
    parameter_columns: list[str] | dict[str, str] | None = None
    max_progress_rows: int = Field(20, ge=1)
    max_report_frequency: float = Field(0.25, ge=0, description="The least time between two drawings, in seconds.")

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        self.metric_columns = self.headings(self.metric_columns) | {metric: representation or metric}

    @staticmethod
    def headings(columns: list[str] | dict[str, str] | None) -> dict[str, str]:
        return columns if isinstance(columns, dict) else {key: key for key in columns or []}


class RunConfig(_Editable):
    """Where a `Tuner` keeps its study, when trials stop, and what is shown meanwhile."""

    refused: ClassVar = {
        "storage_filesystem": (None, "Give storage_path as a URL, such as s3://bucket/studies."),
        "sync_config": (None, "A study whose storage_path is a URL is uploaded as it runs. Leave it out."),
        "local_dir": (None, "Use storage_path."),
    }

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    failure_config: FailureConfig = Field(default_factory=FailureConfig)
    checkpoint_config: CheckpointConfig = Field(default_factory=CheckpointConfig)
    verbose: int | bool | None = None
    stop: Any = None
    callbacks: list[Any] | None = None
    progress_reporter: CLIReporter | None = None
    log_to_file: bool | str | tuple[str, str] = False

    @field_validator("stop")
    @classmethod
    def _check_stop(cls, stop: Any) -> Any:
        as_stopper(stop or {})
        return stop

    @field_validator("callbacks")
    @classmethod
    def _check_callbacks(cls, callbacks: list[Any] | None) -> Any:
        if not all(isinstance(callback, Callback) for callback in callbacks or []):
            raise ValueError("must hold objects of subclasses of steadyrl.tune.Callback")
        return callbacks
