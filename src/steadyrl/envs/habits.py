"""Watches one env for bad habits, on the calls that are made anyway."""

from typing import Any

import numpy as np

from steadyrl.core.envs import Envs

_LOOKS = 4
_UNSEEDED = 1 << 64  # Gymnasium draws a seed of 128 bits for an env that it was given none for


class Habits:
    """Call `look` between collections. It holds on to the env's own arrays, to see whether they change afterwards."""

    def __init__(self, envs: Envs) -> None:
        self._envs, self.looks_left = envs, _LOOKS
        self._held = self._latest()

    def look(self) -> dict[str, str]:
        """What is amiss, by the code of its finding."""
        self.looks_left -= 1
        found = {}
        for key, array, content in self._held:
            if array.tobytes() != content:
                found["reused_observation"] = f"the array of {key}"
        self._held = self._latest()
        seed = getattr(self._envs.unwrap(0), "_np_random_seed", None)
        if isinstance(seed, int) and seed >= _UNSEEDED:
            found["nondeterministic_env"] = "it draws from self.np_random, which its reset never seeded"
        return found

    def _latest(self) -> list[tuple[str, np.ndarray, bytes]]:
        return [
            (key, array, array.tobytes())
            for time_step in self._envs.time_steps.values()
            for key, part in time_step.spaces.own_observation.parts.items()
            if isinstance(array := _picked(part, time_step.given.get(0)), np.ndarray)
        ]


def _picked(part: Any, observation: Any) -> Any:
    try:
        return part.pick(observation)
    except (LookupError, TypeError):
        return None
