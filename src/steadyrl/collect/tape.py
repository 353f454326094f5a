"""A record of the steps taken: the actions, and a fingerprint of what came back, by which a replay is checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from steadyrl.collect.bookmarks import STEPPED
from steadyrl.core.envs import Agent, TimeStep
from steadyrl.core.streams import stream
from steadyrl.core.tree import Tree, under

FINGERPRINT = "fingerprint"


class Tape:
    def __init__(self, time_steps: Mapping[Agent, TimeStep], actions: Mapping[Agent, Tree]) -> None:
        self.actions: Tree = {}
        for index, own in enumerate(actions.values()):
            self.actions |= under(str(index), own)
        # A step's bytes are read back as one record, whose fields are whole words wherever they can be.
        watched = dict(self.actions)
        self._agents: list[tuple[str, str, str, dict[str, np.ndarray]]] = []
        for agent, time_step in time_steps.items():
            words = under(f"obs/{agent}", {key: _words(array) for key, array in time_step.obs.items()})
            ends = under(f"turn/{agent}", {"due": time_step.due, "end": time_step.end.view(np.uint8)})
            watched |= words | ends | {f"reward/{agent}": time_step.reward.view(np.uint64)}
            factors: dict[str, Any] = {
                path: stream(0, "fingerprint", path).bit_generator.random_raw(array.shape[1]) | np.uint64(1)
                for path, array in words.items()
            }
            self._agents.append((f"turn/{agent}/due", f"turn/{agent}/end", f"reward/{agent}", factors))
        fields = sorted(watched.items(), key=lambda field: -field[1].itemsize)
        fields.append(("padding", np.zeros(8 - sum(array.nbytes for _, array in fields) % 8, np.uint8)))
        self._watched = [array for _, array in fields]
        self._layout = np.dtype([(path, array.dtype, array.shape) for path, array in fields])
        self._copies: list[bytes] = []
        self._stepped: list[np.ndarray] = []

    def record(self, stepped: np.ndarray) -> None:
        """Called after every step, so it only copies bytes. `stepped` must not change afterwards."""
        self._stepped.append(stepped)
        self._copies += [array.tobytes() for array in self._watched]

    def take(self) -> Tree:
        """What was recorded since the last call, [tick, env, ...]."""
        steps = np.frombuffer(b"".join(self._copies), self._layout)
        fingerprint: Any = None
        for due, end, reward, factors in self._agents:
            own = steps[reward] + steps[end]
            shown = np.logical_or(steps[due], steps[end])  # other observations are stale
            for path, factor in factors.items():  # a random linear combination of each row's bits
                own += (steps[path] @ factor) * shown
            fingerprint = own if fingerprint is None else fingerprint * np.uint64(0x9E3779B97F4A7C15) + own
        stepped = np.array(self._stepped, bool).reshape(fingerprint.shape)
        self._stepped, self._copies = [], []
        return {path: steps[path].copy() for path in self.actions} | {FINGERPRINT: fingerprint, STEPPED: stepped}


def _words(array: np.ndarray) -> np.ndarray:
    """A view, [env, word]."""
    octets = array.reshape(len(array), -1).view(np.uint8)
    return octets if octets.shape[1] % 4 else octets.view(np.uint32)
