"""What a goal env says of any pair of goals: the reward, as its wrappers hand it on, and whether that is an end."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from steadyrl.core.errors import RunError
from steadyrl.core.references import user_traceback
from steadyrl.core.spaces import Spaces
from steadyrl.envs.layers import layers_of

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

_NUDGE = 1e-4  # of the way between two goals: more than float32 rounds by
_JUMP = 1e-2  # more than such a nudge moves a smooth reward by


def has_goals(spaces: Spaces) -> bool:
    return {ACHIEVED, DESIRED} <= {part.path[0] for part in spaces.observation.parts.values() if part.path}


def goal_layers(env: Any) -> list[Any]:
    """From the outside in, down to the first that has `compute_reward`. Empty if none has."""
    layers = layers_of(env)
    return next((layers[: depth + 1] for depth, it in enumerate(layers) if "compute_reward" in dir(it)), [])


class GoalFunctions:
    """Goals are [row, ...], and results [row]. The examples show whether the env's functions take batches."""

    def __init__(self, layers: list[Any], achieved: np.ndarray, desired: np.ndarray) -> None:
        self.reward = _Batched(layers[-1], "compute_reward", achieved, desired)
        self._terminated = None
        if owner := [it for it in layers if "compute_terminated" in dir(it)]:
            with suppress(NotImplementedError):  # as a base class leaves it
                self._terminated = _Batched(owner[0], "compute_terminated", achieved, desired)
        self.reward_wrappers = [it for it in reversed(layers[:-1]) if isinstance(it, gymnasium.RewardWrapper)]

    def terminated(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """All false, if the env does not say."""
        return self._terminated(achieved, desired) != 0 if self._terminated else np.zeros(len(achieved), bool)

    def paid(self, rewards: np.ndarray) -> np.ndarray:
        """What the wrappers make of these rewards."""
        if not self.reward_wrappers:
            return rewards
        distinct, inverse = np.unique(rewards, return_inverse=True)
        values = distinct.tolist()
        for wrapper in self.reward_wrappers:
            values = [float(wrapper.reward(value)) for value in values]
        return np.array(values)[inverse]

    def is_borderline(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Whether rounding decides if the goal is reached. An env may judge by more digits than it shows."""
        if desired.dtype.kind != "f":
            return np.zeros(len(achieved), bool)
        nearer, further = (desired + nudge * (desired - achieved) for nudge in (-_NUDGE, _NUDGE))
        jumps = ~np.isclose(self.reward(achieved, nearer), self.reward(achieved, further), _JUMP, _JUMP)
        return jumps | (self.terminated(achieved, nearer) != self.terminated(achieved, further))


class _Batched:
    """Calls a method of the env for each row, unless one call for all was seen to give the same."""

    def __init__(self, layer: Any, name: str, achieved: np.ndarray, desired: np.ndarray) -> None:
        self._name = name
        self._method: Callable[..., Any] = getattr(layer, name)
        self.takes_batches = False
        expected = self(achieved, desired)
        with suppress(Exception):
            self.takes_batches = np.allclose(self._at_once(achieved, desired), expected, equal_nan=True)

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        try:
            if self.takes_batches and len(achieved) > 1:
                return self._at_once(achieved, desired)
            rows = [self._method(*goals, {}) for goals in zip(achieved.copy(), desired.copy())]
            return np.array(rows, np.float64).reshape(len(achieved))
        except Exception as error:
            if isinstance(error, NotImplementedError) and self._name == "compute_terminated":
                raise
            raise RunError(
                f"the env's {self._name}(achieved_goal, desired_goal, info) failed. It must give one number for any "
                f"two goals, with an empty info, since infos are not stored:\n{user_traceback(error)}"
            ) from None

    def _at_once(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        result = self._method(achieved.copy(), desired.copy(), [{}] * len(achieved))
        return np.array(result, np.float64).reshape(len(achieved))
