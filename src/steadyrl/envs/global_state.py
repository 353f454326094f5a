"""What a centralised critic sees of an env with several agents."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from steadyrl.core.envs import TimeStep
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.spaces import GLOBAL_STATE, Part


class GlobalState:
    """The env's own `state()`, or else every agent's observation.

    `time_steps` are the agents' own, with one more key in their observations.
    """

    def __init__(self, env: Any, own_steps: Mapping[Any, TimeStep]) -> None:
        self._own_steps = own_steps
        example = _own_state(env)
        self.joins_observations = example is None
        self._part = _part_like(self._joined(0, ()) if example is None else example)
        self.time_steps = {str(key): self._widened(time_step) for key, time_step in own_steps.items()}

    def show(self, own: Any, env: int, present: Collection[Any], *, to: Collection[Any]) -> None:
        """The observations of the agents that are `present` must be current."""
        state = self._joined(env, present) if self.joins_observations else np.asarray(own.state())
        if state.shape != self._part.shape:
            raise InputError(f"The env's state() had shape {self._part.shape}, and now {state.shape}. Keep one shape.")
        for key in to:
            self.time_steps[str(key)].obs[GLOBAL_STATE][env] = state

    def _joined(self, env: int, present: Collection[Any]) -> np.ndarray:
        """Flat, with discrete values one-hot and zeros for the agents that are absent."""
        pieces = []
        for key, time_step in self._own_steps.items():
            for name, part in time_step.spaces.observation.parts.items():
                piece = time_step.obs[name][env].ravel()
                if part.kind in ("discrete", "multi_discrete"):
                    indices = piece - part.low.ravel()
                    piece = np.concatenate([np.arange(count) == it for count, it in zip(part.choices, indices)])
                pieces.append(piece if key in present else np.zeros(piece.shape))
        return np.concatenate(pieces, dtype=np.float32)

    def _widened(self, time_step: TimeStep) -> TimeStep:
        own = time_step.spaces.observation
        spaces = replace(time_step.spaces, observation=replace(own, parts=own.parts | {GLOBAL_STATE: self._part}))
        blank = np.zeros((len(time_step.due), *self._part.shape), self._part.dtype)
        return replace(time_step, spaces=spaces, obs=time_step.obs | {GLOBAL_STATE: blank})


def _own_state(env: Any) -> np.ndarray | None:
    if not callable(getattr(env, "state", None)):
        return None
    try:
        state = np.asarray(env.state())
    except NotImplementedError:
        return None
    if state.dtype.kind not in "biuf":
        raise SettingError("central_critic", "needs the env's state() to return one array of numbers. Flatten it.")
    return state


def _part_like(state: np.ndarray) -> Part:
    """Bytes stay bytes, since they may be an image."""
    low, high, dtype = (0, 255, np.uint8) if state.dtype == np.uint8 else (-np.inf, np.inf, np.float32)
    return Part("box", (GLOBAL_STATE,), np.full(state.shape, low, dtype), np.full(state.shape, high, dtype))
