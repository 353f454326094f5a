"""Names for envs and trainables, which hold in the process that registered them."""

from collections.abc import Callable
from typing import Any

from steadyrl.core.errors import InputError

ENVS: dict[str, Callable[..., Any]] = {}
TRAINABLES: dict[str, Any] = {}


def register_env(name: str, env_creator: Callable[..., Any]) -> None:
    """Lets a config that is given to `Tuner` name `env_creator(env_config)` as its env."""
    if not callable(env_creator):
        raise InputError(f"register_env takes a function of the env's config, not {env_creator!r}.")
    ENVS[name] = env_creator


def register_trainable(name: str, trainable: Any) -> None:
    """Lets `Tuner` and `run` take `name` in place of the trainable."""
    if not callable(trainable):
        raise InputError(f"register_trainable takes a function or a Trainable class, not {trainable!r}.")
    TRAINABLES[name] = trainable
