"""Callbacks, which run in the driver as a study's trials start, report and end."""

from typing import Any


class Callback:
    """Subclass it to follow a study. Hooks get `iteration`, `trials` and, for a trial's events, `trial`, by name."""

    def setup(self, stop: Any = None, num_samples: Any = None, total_num_samples: Any = None, **info: Any) -> None: ...

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None: ...

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None: ...

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None: ...

    def on_trial_restore(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None: ...

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any) -> None:
        """What it sets in `result` is recorded. `should_checkpoint` saves a Trainable, and `done` ends the trial."""

    def on_trial_save(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None: ...

    def on_checkpoint(self, iteration: int, trials: list[Any], trial: Any, checkpoint: Any, **info: Any) -> None: ...

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None: ...

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """After a failure that will be retried."""

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None: ...

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None: ...

    def get_state(self) -> dict[str, Any] | None:
        """Numbers, text and arrays, which `set_state` gets back when the study goes on."""
        return None

    def set_state(self, state: dict[str, Any]) -> None: ...
