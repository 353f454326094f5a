"""Gomoku, on a board of any size."""

from collections.abc import Iterator
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from steadyrl.core.spaces import MASK
from steadyrl.tasks.options import check_number

_DIRECTIONS = (0, 1), (1, 0), (1, 1), (1, -1)


class FiveInARow:
    """Black and white place stones in turn, black first. It speaks PettingZoo's turn-based API.

    The first to have `line` or more stones in a row, column or diagonal gets +1 and the other -1; a full board is a
    draw. An agent sees [size, size, 2]: its own stones, then the other's. Action `row * size + column` places a stone,
    and the mask allows the empty points.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "five_in_a_row", "render_modes": ["ansi"]}
    render_mode = "ansi"

    def __init__(self, size: int = 9, line: int = 5) -> None:
        check_number("line", line, 2, 100)
        check_number("size", size, line, 100)
        self._size, self._line = int(size), int(line)
        self.possible_agents = ["black", "white"]
        self._action_space = gym.spaces.Discrete(self._size**2)
        stones = gym.spaces.Box(0, 1, (self._size, self._size, 2), np.int8)
        self._observation_space = gym.spaces.Dict({"observation": stones, MASK: gym.spaces.MultiBinary(self._size**2)})
        self.reset()

    @property
    def unwrapped(self) -> "FiveInARow":
        return self

    def observation_space(self, agent: str) -> gym.Space:
        return self._observation_space

    def action_space(self, agent: str) -> gym.Space:
        return self._action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        self.agents, self.agent_selection = list(self.possible_agents), "black"
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict] = {agent: {} for agent in self.agents}
        self._stones = np.zeros((self._size, self._size, 2), np.int8)  # black's, then white's
        self._empty = np.ones(self._size**2, np.int8)

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        stones = self._stones if agent == "black" else self._stones[..., ::-1]
        return {"observation": stones.copy(), MASK: self._empty.copy()}

    def step(self, action: Any) -> None:
        mover = self.agent_selection
        other = "white" if mover == "black" else "black"
        if self.terminations[mover]:
            self.agents.remove(mover)
        else:
            if not (0 <= action < len(self._empty) and self._empty[action]):
                raise ValueError(f"{mover} played {action}, which is not an empty point.")
            row, column = divmod(int(action), self._size)
            own = self._stones[..., int(mover == "white")]
            own[row, column], self._empty[action] = 1, 0
            if won := self._completes_a_line(own, row, column):
                self.rewards = {mover: 1.0, other: -1.0}
            if won or not np.count_nonzero(self._empty):
                self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = other

    def agent_iter(self) -> Iterator[str]:
        while self.agents:
            yield self.agent_selection

    def last(self) -> tuple[dict[str, np.ndarray], float, bool, bool, dict]:
        agent = self.agent_selection
        return self.observe(agent), self.rewards[agent], self.terminations[agent], False, self.infos[agent]

    def render(self) -> str:
        return "\n".join(" ".join(".XO"[black + 2 * white] for black, white in row) for row in self._stones.tolist())

    def close(self) -> None:
        pass

    def _completes_a_line(self, own: np.ndarray, row: int, column: int) -> bool:
        for down, right in _DIRECTIONS:
            length = 1
            for sign in (1, -1):
                y, x = row + sign * down, column + sign * right
                while 0 <= y < self._size and 0 <= x < self._size and own.item(y, x):
                    length, y, x = length + 1, y + sign * down, x + sign * right
            if length >= self._line:
                return True
        return False
