"""What can be tuned besides a plain function: a `Trainable` class, and either with parameters or resources."""

import dataclasses
import inspect
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.tune import session
from steadyrl.tune.checkpoint import Checkpoint, from_tree, to_tree

_OWN_STATE = ".trainable"  # in a checkpoint: the iteration, and the dict that save_checkpoint returned


class Trainable:
    """Define `setup` and `step`, and for checkpoints `save_checkpoint` and `load_checkpoint`."""

    def __init__(self, config: dict[str, Any] | None = None, **parameters: Any) -> None:
        self.config = config or {}
        self._iteration = 0
        self.setup(self.config, **parameters)

    def setup(self, config: dict[str, Any]) -> None:
        pass

    def step(self) -> dict[str, Any]:
        raise InputError(f"{type(self).__name__} has no step method. Define one that returns a dict of metrics.")

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | str | None:
        """Fills the folder, or returns a dict of numbers, text, arrays and tensors."""
        raise InputError(f"{type(self).__name__} cannot be saved. Define save_checkpoint and load_checkpoint.")

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Gets the dict if save_checkpoint returned one, and otherwise the folder."""
        raise InputError(f"{type(self).__name__} defines save_checkpoint, so it must define load_checkpoint too.")

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """A study never calls it: a trial whose config changes is set up afresh, and loads its checkpoint."""
        return False

    def cleanup(self) -> None:
        pass

    def train(self) -> dict[str, Any]:
        if not isinstance(result := self.step(), Mapping):
            raise InputError(f"{type(self).__name__}.step must return a dict of metrics, not {result!r}.")
        self._iteration += 1
        return {"training_iteration": self._iteration, **result}

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Checkpoint:
        from steadyrl.runs.state import save_state  # with NumPy

        folder = Path(checkpoint_dir or tempfile.mkdtemp(prefix="checkpoint-")).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        returned = self.save_checkpoint(str(folder))
        if not isinstance(returned, dict | None) and Path(str(returned)) != folder:
            raise InputError(f"save_checkpoint must return a dict or None, not {returned!r}. Write into its folder.")
        state = to_tree(returned) if isinstance(returned, dict) else None
        save_state(folder / _OWN_STATE, {"iteration": self._iteration, "returned": state})
        return Checkpoint(folder)

    def restore(self, checkpoint_path: str | os.PathLike[str]) -> None:
        from steadyrl.runs.state import load_state

        state = load_state(Path(checkpoint_path, _OWN_STATE))
        self._iteration = state["iteration"]
        self.load_checkpoint(os.fspath(checkpoint_path) if state["returned"] is None else from_tree(state["returned"]))

    def stop(self) -> None:
        self.cleanup()

    def get_config(self) -> dict[str, Any]:
        return self.config

    @property
    def iteration(self) -> int:
        return self._iteration

    training_iteration = iteration

    @property
    def logdir(self) -> str | None:
        return session.get_context().get_trial_dir()

    @property
    def trial_id(self) -> str | None:
        return session.get_context().get_trial_id()

    @property
    def trial_name(self) -> str | None:
        return session.get_context().get_trial_name()


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """A trial's function, made of a function, a class or an algorithm's name."""

    target: Any
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    resources: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, trainable: Any) -> "Wrapped":
        return trainable if isinstance(trainable, Wrapped) else cls(trainable)

    @property
    def is_class(self) -> bool:
        return inspect.isclass(self.target) and issubclass(self.target, Trainable)

    @property
    def can_save(self) -> bool:
        return self.is_class and self.target.save_checkpoint is not Trainable.save_checkpoint

    def __call__(self, config: dict[str, Any]) -> Any:
        made = self.target(config, **self.parameters)
        if not self.is_class:
            return made
        try:
            if checkpoint := session.get_checkpoint():
                made.restore(checkpoint)
            while True:
                session.report_and_offer(made.train(), made.save if self.can_save else None)
        finally:
            made.stop()


def with_parameters(trainable: Any, **kwargs: Any) -> Any:
    """Each trial gets its own copy of `kwargs`, as arguments of the function or of `setup`. They are not recorded."""
    wrapped = Wrapped.of(trainable)
    if not callable(wrapped.target):
        raise InputError(f"with_parameters takes a function or a Trainable class, not {trainable!r}.")
    return dataclasses.replace(wrapped, parameters=wrapped.parameters | kwargs)


def with_resources(trainable: Any, resources: Mapping[str, Any]) -> Any:
    """What each trial reserves: `cpu`, and on Ray also `gpu` and custom resources."""
    if not isinstance(resources, Mapping) or not {"memory", "object_store_memory"}.isdisjoint(resources):
        raise InputError(
            "with_resources takes resources as a dict of cpu, gpu and custom names, such as {'cpu': 2}. Memory, a "
            "function and a placement group are not supported."
        )
    amounts = {name: amount for name, amount in resources.items() if name != "custom_resources"}
    return dataclasses.replace(Wrapped.of(trainable), resources=amounts | (resources.get("custom_resources") or {}))
