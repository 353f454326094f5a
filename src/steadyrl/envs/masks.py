"""Action masks that an env gives by a method, and what is wrong with masks that come and go."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from steadyrl.core.errors import SettingError
from steadyrl.envs.layers import layers_of

_KEY, _METHOD = "spaces.action_mask", "action_masks"


def mask_method(env: Any) -> Callable[[], Any] | None:
    """sb3-contrib's `action_masks()`, of the outermost layer that has it. A vector's gives a mask for each env."""
    for layer in layers_of(env):
        if _METHOD in dir(layer) and callable(method := getattr(layer, _METHOD)):
            return method
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(layer.call("has_wrapper_attr", _METHOD)):
            return partial(_masks_of_each, layer)
        if getattr(layer, "unwrapped", layer) is layer:
            break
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
