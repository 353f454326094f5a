"""Moves any number of steps through an episode, scattered over the replay buffer, in logarithmic time."""

import numpy as np

LATER, EARLIER = 0, 1


class Jumps:
    """Level k holds, in each direction, the place 2^k steps away from every row, or `blank` if that row is not held.

    There are as many levels as the longest episode needs.
    """

    def __init__(self, capacity: int) -> None:
        self._blank = capacity
        self._levels: list[np.ndarray] = []  # [direction, place]

    def add(self, places: np.ndarray, previous: np.ndarray) -> None:
        blank, earlier, depth = self._blank, previous, 0
        while depth < len(self._levels) or (earlier != blank).any():
            if depth == len(self._levels):
                self._levels.append(np.full((2, blank + 1), blank, np.min_scalar_type(blank)))
            level = self._levels[depth]
            level[EARLIER, places], level[LATER, places] = earlier, blank
            level[LATER, earlier] = places
            level[LATER, blank] = blank
            earlier, depth = level[EARLIER].take(earlier), depth + 1

    def forget(self, places: np.ndarray) -> None:
        """The oldest rows, before they are overwritten."""
        for level in self._levels:
            level[EARLIER, level[LATER].take(places)] = self._blank

    def count(self, places: np.ndarray, direction: int) -> np.ndarray:
        """How many steps can be taken."""
        steps = np.zeros(places.shape, np.int64)
        for level in reversed(self._levels):
            onward = level[direction].take(places)
            is_held = onward != self._blank
            places, steps = np.where(is_held, onward, places), 2 * steps + is_held
        return steps

    def move(self, places: np.ndarray, steps: np.ndarray, direction: int) -> np.ndarray:
        for depth, level in enumerate(self._levels):
            places = np.where(steps & (1 << depth), level[direction].take(places), places)
        return places
