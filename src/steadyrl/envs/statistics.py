"""The running statistics of normalising wrappers, which a policy trained behind them needs wherever it acts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from steadyrl.core.tree import State
from steadyrl.envs.layers import layers_of

SWITCH = "_update_running_mean"
_FIELDS = ("mean", "var", "count")
_OF_REWARDS = ("return_rms", "ret_rms")


def read_statistics(env: Any) -> State:
    """By the attribute that holds them, such as obs_rms. Of a vector's single envs, the first stands for all."""
    found: State = {}
    for key, layer, running in _normalizers(env):
        if getattr(layer, "update_running_mean", True):  # otherwise they are the factory's, and the same everywhere
            found.setdefault(key, {name: np.array(getattr(running, name)) for name in _FIELDS})
    return found


def of_observations(statistics: Mapping[str, Any]) -> State:
    return {key: values for key, values in statistics.items() if not key.startswith(_OF_REWARDS)}


def load_statistics(env: Any, statistics: Mapping[str, Any], *, frozen: bool) -> list[str]:
    """Returns the keys that found a place. Frozen wrappers learn no more, and leave the rewards as they are."""
    placed = []
    for key, layer, running in _normalizers(env):
        values, is_of_rewards = statistics.get(key), key.startswith(_OF_REWARDS)
        if frozen and is_of_rewards:
            if not getattr(layer, "update_running_mean", False):
                continue
            values = {"mean": 0.0, "var": 1.0 - getattr(layer, "epsilon", 0.0), "count": 1.0}
        elif values is None or np.shape(values["mean"]) != np.shape(running.mean):
            continue
        for name in _FIELDS:
            setattr(running, name, np.array(values[name])[()] if name != "count" else float(values[name]))
        setattr(layer, key.partition(" ")[0], running)
        if frozen and hasattr(layer, "update_running_mean"):
            layer.update_running_mean = False
        placed.append(key)
    return placed


def running_statistics(env: Any) -> list[Any]:
    return [running for _, _, running in _normalizers(env)]


def _normalizers(env: Any) -> Iterator[tuple[str, Any, Any]]:
    """Known by their statistics, so that subclasses and copies of Gymnasium's wrappers count too."""
    layers, inner = layers_of(env), list[str]()
    if isinstance(vector := layers[-1], SyncVectorEnv):
        for own in vector.envs:
            yield from _of_layers(layers_of(own), inner := [])
    elif isinstance(vector, AsyncVectorEnv):
        for name in ("obs_rms", "return_rms"):
            if all(vector.call("has_wrapper_attr", name)):
                yield f"{name} 0", _Remote(vector), vector.get_attr(name)[0]
                inner.append(name)
    yield from _of_layers(layers, inner)


def _of_layers(layers: list[Any], names: list[str]) -> Iterator[tuple[str, Any, Any]]:
    """They are numbered from the inside out, after those in `names`."""
    for layer in reversed(layers):
        for name, value in list(getattr(layer, "__dict__", {}).items()):
            is_running = all(field in getattr(value, "__dict__", ()) for field in _FIELDS) and hasattr(value, "update")
            if is_running and isinstance(value.mean, np.ndarray | np.number | float):
                yield f"{name} {names.count(name)}", layer, value
                names.append(name)


class _Remote:
    """Stands for a wrapper in each of a vector's processes."""

    update_running_mean = True

    def __init__(self, vector: AsyncVectorEnv) -> None:
        vars(self)["vector"] = vector

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["vector"].set_attr(name, value)
