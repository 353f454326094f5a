"""Goal envs whose rules a test can apply by itself."""

import gymnasium
import numpy as np
from gymnasium import spaces

CRASH = -5.0


class Ledge(gymnasium.Env):
    """Walk to a place from 1 to 8. Place 0 is a crash. A goal's second number names the step that it was seen at."""

    def __init__(self, *, dense=False, ends=True, cost=0.0, continuous=False, log=None):
        self.dense, self.ends, self.cost, self._log = dense, ends, cost, log
        box = spaces.Box(0, 2**24, (2,), np.float32)
        self.observation_space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.steps = 2, int(self.np_random.integers(4, 9)), 0
        self.name = 16 * int(self.np_random.integers(1, 2**19))
        return self._observe(move=0), {}

    def step(self, action):
        move = round(float(action[0]) * 1.49) if np.ndim(action) else int(action) - 1
        self.place, self.steps = min(self.place + move, 8), self.steps + 1
        reward, terminated = self.outcome(self.place, move, self.goal)
        info = {"is_success": self.reaches(self.place, self.goal)}
        return self._observe(move), reward, terminated, self.steps == 12, info

    def reaches(self, place, goal):
        return abs(place - goal) <= self.dense

    def outcome(self, place, move, goal):
        reached, crashed = self.reaches(place, goal), place == 0
        reward = -abs(place - goal) if self.dense else reached - 1
        reward += CRASH * crashed - self.cost * abs(move)
        return float(reward), crashed or (reached and self.ends)

    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = abs(achieved_goal[..., 0] - desired_goal[..., 0])
        return -distance if self.dense else (distance == 0) - 1.0

    def _observe(self, move):
        seen = np.float32([self.place, self.name + self.steps])
        if self._log:
            self._log({self.name + self.steps: (self.place, move, self.goal)})
        return {"observation": seen, "achieved_goal": seen.copy(), "desired_goal": np.float32([self.goal, 0])}


class Ledges:
    """Two walkers, each on a ledge of its own."""

    possible_agents = ("left", "right")

    def __init__(self):
        self._envs = {agent: Ledge() for agent in self.possible_agents}
        self.compute_reward = self._envs["left"].compute_reward

    def observation_space(self, agent):
        return self._envs[agent].observation_space

    def action_space(self, agent):
        return self._envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: self._envs[agent].reset(seed=seed + i)[0] for i, agent in enumerate(self.agents)}, {}

    def step(self, actions):
        results = {agent: self._envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, result in results.items() if not any(result[2:4])]
        return tuple({agent: result[part] for agent, result in results.items()} for part in range(5))
