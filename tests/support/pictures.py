"""Toy envs that draw themselves."""

import numpy as np

from support.envs import Walk
from support.games import TakeTurns


class Brightening(Walk):
    """Its picture has odd sides, and gets brighter with each step."""

    def render(self):
        return np.full((131, 201, 3), 20 * self.time, np.uint8)


class Board(TakeTurns):
    def __init__(self, render_mode=None):
        super().__init__(moves=4)
        self.render_mode = render_mode

    def render(self):
        return np.full((3, 3), len(self.made) / 4) if self.render_mode == "rgb_array" else None
