"""Toy envs with several agents."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

from support.probes import one_hot


class TakeTurns(AECEnv):
    """A and B make `moves` moves in turn. Then A gets +1 if its first was action 1, else -1, and B the opposite."""

    metadata = {"name": "take_turns"}  # noqa: RUF012

    def __init__(self, moves=2):
        super().__init__()
        self.moves, self.possible_agents = moves, ["a", "b"]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.moves + 1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.made = ["a", "b"], "a", []
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = dict.fromkeys("ab", False), dict.fromkeys("ab", False)
        self.infos = {"a": {}, "b": {}}

    def observe(self, agent):
        return one_hot(len(self.made), self.moves + 1)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.made.append(action)
        if len(self.made) == self.moves:
            won = 1 if self.made[0] == 1 else -1
            self.rewards, self.terminations = {"a": won, "b": -won}, dict.fromkeys("ab", True)
        self.agent_selection = "ab"[len(self.made) % 2]
        self._accumulate_rewards()
