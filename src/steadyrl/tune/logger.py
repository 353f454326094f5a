"""Callbacks that write each trial's results into its folder, in Ray Tune's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.core.documents import to_yaml
from steadyrl.core.errors import import_extra
from steadyrl.core.secrets import Secrets
from steadyrl.runs.files import strict_json, write_atomically
from steadyrl.tune.callback import Callback
from steadyrl.tune.study import write_csv
from steadyrl.tune.values import as_json, is_number, slashed


class LoggerCallback(Callback):
    def log_trial_start(self, trial: Any) -> None: ...

    def log_trial_restore(self, trial: Any) -> None: ...

    def log_trial_save(self, trial: Any) -> None: ...

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None: ...

    def log_trial_end(self, trial: Any, failed: bool = False) -> None: ...

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.log_trial_end(trial, failed=True)


@dataclass
class JsonLoggerCallback(LoggerCallback):
    """params.json and result.json, written at a trial's end so that they hold no report that a restart took back."""

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        config, *results = _shown(trial, [trial.config, *trial.results])
        write_atomically(Path(trial.local_path, "params.json"), strict_json(config, indent=2) + "\n")
        write_atomically(Path(trial.local_path, "result.json"), "".join(strict_json(it) + "\n" for it in results))


@dataclass
class CSVLoggerCallback(LoggerCallback):
    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        rows = [slashed({key: it for key, it in result.items() if key != "config"}) for result in trial.results]
        write_csv(Path(trial.local_path, "progress.csv"), _shown(trial, rows))


@dataclass
class TBXLoggerCallback(LoggerCallback):
    """TensorBoard's event files."""

    def setup(self, *_: Any, **info: Any) -> None:
        self._writer = import_extra("tensorboardX", "tensorboard", "TBXLoggerCallback").SummaryWriter
        self._open: dict[Any, Any] = {}

    def log_trial_start(self, trial: Any) -> None:
        self.log_trial_end(trial)
        self._open[trial] = self._writer(trial.local_path, flush_secs=30)

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        step = result.get("timesteps_total") or result["training_iteration"]
        for key, value in slashed(result).items():
            if is_number(value) and not key.startswith("config/"):
                self._open[trial].add_scalar(f"ray/tune/{key}", value, step)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if writer := self._open.pop(trial, None):
            writer.close()

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        for trial in trials:
            self.log_trial_end(trial)


def pretty_print(result: dict[str, Any], exclude: Any = None) -> str:
    return to_yaml(as_json({key: it for key, it in result.items() if key not in ("config", *(exclude or ()))}))


def _shown(trial: Any, values: list[Any]) -> list[Any]:
    """Files are made to be shared, so they hold none of the config's secrets."""
    return Secrets(as_json(trial.config)).hidden(as_json(values))
