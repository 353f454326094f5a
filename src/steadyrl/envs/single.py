"""Gymnasium's API: one agent."""

from collections.abc import Mapping
from typing import Any

from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED, Agent
from steadyrl.core.spaces import MASK, Spaces, given_mask
from steadyrl.core.tree import Tree
from steadyrl.envs.env_list import EnvList, unpack
from steadyrl.envs.masks import mask_method

AGENT = "agent"


class SingleAgentEnvs(EnvList):
    _asks_for_masks = False

    def __init__(self, envs: list[Any], *others: Any) -> None:
        super().__init__(envs, *others)
        self._mask_methods: list[Any] = [None] * len(envs)

    def _reset(self, env: int, seed: int) -> None:
        own = self._envs[env]
        observation, info = unpack(own.reset(seed=seed), "observation, info")
        if not self.time_steps:
            has_method = given_mask(observation, info) is None and mask_method(own) is not None
            has_masks = MASK in info or has_method
            spaces = Spaces.of(own.observation_space, own.action_space, self._space_settings, mask_in_info=has_masks)
            self._asks_for_masks = has_method and spaces.masked
            self._add_agents({AGENT: spaces})
        if self._asks_for_masks:
            self._mask_methods[env] = mask_method(own)
            info = {**info, MASK: self._mask_methods[env]()}
        self.time_steps[AGENT].due[env] = True
        self._show(self.time_steps[AGENT], env, observation, info)

    def _step(self, env: int, actions: Mapping[Agent, Tree]) -> None:
        time_step = self.time_steps[AGENT]
        result = self._envs[env].step(time_step.spaces.action.unflatten(actions[AGENT], env))
        if type(result) is not tuple or len(result) != 5:
            result = unpack(result, "observation, reward, terminated, truncated, info")
        observation, reward, terminated, truncated, info = result
        time_step.reward[env] = reward.item() if type(reward) is not float and hasattr(reward, "item") else reward
        time_step.end[env] = end = TERMINATED if terminated else TRUNCATED if truncated else ONGOING
        time_step.due[env] = not end
        if self._asks_for_masks and not terminated:
            info = {**info, MASK: self._mask_methods[env]()}
        self._show(time_step, env, observation, info)
