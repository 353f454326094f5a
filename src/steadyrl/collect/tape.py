"""A record of the steps taken: the actions, and a fingerprint of what came back, by which a replay is checked."""

from collections.abc import Mapping

import numpy as np

from steadyrl.collect.bookmarks import STEPPED
from steadyrl.core.envs import Agent, Turn
from steadyrl.core.streams import stream
from steadyrl.core.tree import Tree, under

FINGERPRINT = "fingerprint"


class Tape:
    def __init__(self, turns: Mapping[Agent, Turn], actions: Mapping[Agent, Tree]) -> None:
        self.actions: Tree = {}
        for index, own in enumerate(actions.values()):
            self.actions |= under(str(index), own)
        self._outcomes = [[turn.due, turn.end, turn.reward, *turn.obs.values()] for turn in turns.values()]
        self._watched = [*self.actions.values(), *(array for own in self._outcomes for array in own)]
        self._copies: list[bytes] = []
        self._stepped: list[np.ndarray] = []
        self._factors: dict[int, np.ndarray] = {}

    def record(self, stepped: np.ndarray) -> None:
        """Called after every step, so it only copies bytes. `stepped` must not change afterwards."""
        self._stepped.append(stepped)
        self._copies += [array.tobytes() for array in self._watched]

    def take(self) -> Tree:
        """What was recorded since the last call, [tick, env, ...]."""
        ticks, every, envs = len(self._stepped), len(self._watched), len(self._watched[0])
        columns = iter(
            np.frombuffer(b"".join(self._copies[index::every]), array.dtype).reshape(ticks, *array.shape)
            for index, array in enumerate(self._watched)
        )
        tape = {path: next(columns) for path in self.actions}
        fingerprint = np.zeros((ticks, envs), np.uint64)
        for own in self._outcomes if ticks else ():
            due, end, reward, *obs = (next(columns) for _ in own)
            seen = sum(self._hash(array) for array in obs) * (due | (end > 0))  # other observations are stale
            fingerprint = fingerprint * np.uint64(0x9E3779B97F4A7C15) + seen + self._hash(reward) + end.view(np.uint8)
        stepped = np.array(self._stepped, bool).reshape(ticks, envs)
        self._stepped, self._copies = [], []
        return tape | {FINGERPRINT: fingerprint, STEPPED: stepped}

    def _hash(self, array: np.ndarray) -> np.ndarray:
        """A random linear combination of each row's bits."""
        octets = array.reshape(*array.shape[:2], -1).view(np.uint8)
        words = octets if octets.shape[-1] % 4 else octets.view(np.uint32)
        size = words.shape[-1]
        if size not in self._factors:
            self._factors[size] = stream(0, "fingerprint").bit_generator.random_raw(size) | np.uint64(1)
        return np.einsum("tew,w->te", words, self._factors[size], dtype=np.uint64)
