"""Gymnasium's API: one agent."""

from collections.abc import Mapping

from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED, Agent
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import Tree
from steadyrl.envs.env_list import EnvList, unpack

AGENT = "agent"


class SingleAgentEnvs(EnvList):
    def _reset(self, env: int, seed: int) -> None:
        own = self._envs[env]
        observation, info = unpack(own.reset(seed=seed), "observation, info")
        if not self.turns:
            spaces = Spaces.of(own.observation_space, own.action_space, self._space_settings, mask_in_info=MASK in info)
            self._add_agents({AGENT: spaces})
        self.turns[AGENT].due[env] = True
        self._show(self.turns[AGENT], env, observation, info)

    def _step(self, env: int, actions: Mapping[Agent, Tree]) -> None:
        turn = self.turns[AGENT]
        result = self._envs[env].step(turn.spaces.action.unflatten(actions[AGENT], env))
        if type(result) is not tuple or len(result) != 5:
            result = unpack(result, "observation, reward, terminated, truncated, info")
        observation, reward, terminated, truncated, info = result
        turn.reward[env] = reward.item() if hasattr(reward, "item") else reward
        turn.end[env] = end = TERMINATED if terminated else TRUNCATED if truncated else ONGOING
        turn.due[env] = not end
        self._show(turn, env, observation, info)
