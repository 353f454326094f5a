"""An env as a stack of layers, its wrappers from the outside in and then the env itself, and what is asked of them."""

import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import active_children
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from steadyrl.core.errors import SettingError
from steadyrl.workers.system import kill_tree

_KEY, _METHOD = "spaces.action_mask", "action_masks"


def layers_of(env: Any) -> list[Any]:
    """Wrappers do not forward what they do not know, so each layer must be asked."""
    layers = [env]
    while hasattr(inner := (own := getattr(layers[-1], "__dict__", {})).get("env", own.get("aec_env")), "step"):
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def outer_layers(env: Any) -> Iterator[Any]:
    """Down to the user's own env. What lies under that is the user's business."""
    for layer in layers_of(env):
        yield layer
        if not is_wrapper(layer):
            break


def is_wrapper(layer: Any) -> bool:
    return getattr(layer, "unwrapped", layer) is not layer


def wrapper_names(env: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(kind.__name__ for layer in layers_of(env)[:-1] for kind in type(layer).__mro__))


def offering(env: Any, *methods: str) -> Any:
    """The outermost layer that has these methods."""
    return next((it for it in outer_layers(env) if all(hasattr(type(it), method) for method in methods)), None)


def close_env(env: Any) -> None:
    """An env need not have a `close`."""
    if hasattr(env, "close"):
        env.close()


def end_children(env: Any) -> None:
    """Ends the processes that the env holds in attributes, and so surely owns. Any others end with the worker."""
    for held in (value for layer in layers_of(env) for value in vars(layer).values()):
        if isinstance(held, subprocess.Popen) and held.poll() is None:
            kill_tree(held.pid)
            held.wait()
        elif isinstance(held, BaseProcess) and held in active_children() and held.pid:
            kill_tree(held.pid)
            held.join()


def mask_method(env: Any) -> Callable[[], Any] | None:
    """sb3-contrib's `action_masks()`, of the outermost layer that has it. A vector's gives a mask for each env."""
    for layer in outer_layers(env):
        if _METHOD in dir(layer) and callable(method := getattr(layer, _METHOD)):
            return method
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(layer.call("has_wrapper_attr", _METHOD)):
            return partial(_masks_of_each, layer)
    return None


def _masks_of_each(vector: SyncVectorEnv | AsyncVectorEnv) -> np.ndarray:
    masks = vector.call(_METHOD)
    return np.array([np.concatenate(mask, None) if isinstance(mask, tuple) else mask for mask in masks])


def missing_mask() -> SettingError:
    problem = "is auto, and the env gave an action mask before, but gives none now."
    return SettingError(_KEY, f"{problem} Give one at every step, or set it to optional: then every action is legal.")


def unexpected_mask() -> SettingError:
    problem = "is auto, and the env gives an action mask, but gave none at its reset."
    return SettingError(_KEY, f"{problem} Give one there too, or set it to optional, or to ignored.")
