"""Toy envs whose agents join, leave and wait, in each of the three APIs."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from support.probes import one_hot


class Shifts(ParallelEnv):
    """Each agent acts from its first step up to its last, and earns 1 for each action. It sees the time.

    With `spread`, each episode's shifts end up to so many steps later. With `silent`, leavers get no flag.
    """

    metadata = {"name": "shifts"}  # noqa: RUF012

    def __init__(self, shifts=None, spread=0, silent=False):
        self.shifts, self.spread, self.silent = shifts or {"short": (0, 2), "long": (0, 5)}, spread, silent
        self.possible_agents = list(self.shifts)
        self.size = max(last for _, last in self.shifts.values()) + spread + 1

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.size,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.late = np.random.default_rng(seed).integers(self.spread + 1, size=len(self.shifts)).tolist()
        self.time = 0
        self.agents = self.at_work()
        return {agent: one_hot(0, self.size) for agent in self.agents}, {agent: {} for agent in self.agents}

    def at_work(self):
        shifts = zip(self.shifts.items(), self.late)
        return [agent for (agent, (first, last)), late in shifts if first <= self.time < last + late]

    def step(self, actions):
        assert list(actions) == self.agents, f"{list(actions)} acted at time {self.time}"
        self.time += 1
        self.agents = self.at_work()
        left = [agent for agent in actions if agent not in self.agents]
        told = self.agents + ([] if self.silent else left)
        observations = {agent: one_hot(self.time, self.size) for agent in told}
        infos = {agent: {"metrics": {"left_at": self.time}} if agent in left else {} for agent in told}
        terminations = {agent: agent in left for agent in told}
        return observations, dict.fromkeys(actions, 1.0), terminations, dict.fromkeys(told, False), infos


class SavedShifts(Shifts):
    def get_state(self):
        return [self.time, self.late]

    def set_state(self, state):
        self.time, self.late = state
        self.agents = self.at_work()


class MultiAgentEnv:
    """Stands for RLlib's base class, which is known by its name."""


class Relay(MultiAgentEnv):
    """As RLlib users write them: numbered agents move in turn, with an empty step between moves.

    Each move pays the other agent its number plus 1. `__all__` ends the episode, and only the mover sees that.
    """

    def __init__(self, config):
        self.moves, self.flag = config.get("moves", 4), config.get("flag", "terminated")
        self.agents = [0, 1]
        self.observation_space = spaces.Dict({0: spaces.Discrete(10), 1: spaces.Box(0, 9, (2,), np.float32)})
        self.action_space = spaces.Dict({0: spaces.Discrete(2), 1: spaces.Box(-1, 1, (1,), np.float32)})

    def reset(self, *, seed=None, options=None):
        self.made, self.pausing = 0, False
        return self.shown(0), {}

    def shown(self, agent):
        return {agent: np.float32([self.made] * 2) if agent else self.made}

    def step(self, actions):
        going_on = {"__all__": False}
        mover = self.made % 2
        assert list(actions) == ([] if self.pausing else [mover])
        if self.pausing:
            self.pausing = False
            return self.shown(mover), {}, going_on, going_on, {}
        assert self.action_space[mover].contains(actions[mover])
        self.made += 1
        rewards, self.pausing = {1 - mover: mover + 1}, self.made < self.moves
        if self.pausing:
            return {}, rewards, going_on, going_on, {}
        flags = {"__all__": self.flag == "terminated"}, {"__all__": self.flag == "truncated"}
        return self.shown(mover), rewards, *flags, {"__common__": {"metrics": {"moves": self.made}}}


class Knockout(AECEnv):
    """A, B and C move in turn. A's second move knocks out C, who hears of it only after B's move.

    Every move pays 1 to each agent that is still listed, and C's `step(None)` pays A 100. The seventh move ends it.
    """

    metadata = {"name": "knockout"}  # noqa: RUF012
    possible_agents = ("a", "b", "c")

    def __init__(self, removes=True):
        super().__init__()
        self.removes = removes

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list("abc"), "a", 0
        self.rewards, self._cumulative_rewards = dict.fromkeys("abc", 0), dict.fromkeys("abc", 0)
        self.terminations, self.truncations = dict.fromkeys("abc", False), dict.fromkeys("abc", False)
        self.infos = {agent: {} for agent in "abc"}

    def observe(self, agent):
        return self.moves

    def step(self, action):
        mover = self.agent_selection
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        assert (action is None) == self.terminations[mover]
        if action is None:
            if self.removes:
                self.agents.remove(mover)
                del self.rewards[mover], self._cumulative_rewards[mover]
            if mover == "c" and self.moves < 7:
                self._cumulative_rewards["a"] += 100
            return  # `rewards` is left as it was
        self.moves += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: 1 for agent in self.agents if self.removes or agent != "c" or self.moves <= 5}
        self.terminations = {agent: self.moves >= (4 if agent == "c" else 7) for agent in "abc"}
        self._accumulate_rewards()


class OneRound(ParallelEnv):
    metadata = {"name": "one_round"}  # noqa: RUF012
    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.sign = float(np.random.default_rng(seed).choice([-1, 1]))
        return self.shown(), {}

    def shown(self):
        return {agent: np.zeros(1, np.float32) for agent in self.possible_agents}

    def step(self, actions):
        self.agents = []
        return self.shown(), self.pay(**actions), dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


class RockPaperScissors(OneRound):
    def action_space(self, agent):
        return spaces.Discrete(3)

    def pay(self, left, right):
        won = [0, 1, -1][(left - right) % 3]
        return {"left": won, "right": -won}


class OnlyRightSees(OneRound):
    """Both are paid a sign that only the right agent sees."""

    def action_space(self, agent):
        return spaces.Discrete(2)

    def shown(self):
        return {"left": np.zeros(1, np.float32), "right": np.float32([self.sign])}

    def pay(self, left, right):
        return dict.fromkeys(self.possible_agents, self.sign)


class WithState(OnlyRightSees):
    def state(self):
        return np.float64([self.sign, 0, 0])


def any_legal(obs, mask, rng):
    return rng.choice(mask.nonzero()[0])


def in_rotation(agent, episode):
    return ["default", "bot", "default", "random"][(episode + (agent == "white")) % 4]
