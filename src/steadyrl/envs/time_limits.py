"""Lets `max_episode_steps` take the place of a `TimeLimit` inside the env."""

import math
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from steadyrl.core.errors import SettingError
from steadyrl.envs.layers import layers_of

_KEY = "max_episode_steps"


class AgentTimeLimit(gymnasium.Wrapper):
    """Has the limits under it count the agent's steps, however many of the env's a wrapper makes of each."""

    def __init__(self, env: gymnasium.Env, steps: int) -> None:
        super().__init__(env)
        self._steps, self._elapsed_steps = steps, 0
        self._limits = [limit for limit in _limits(env) if limit._max_episode_steps <= steps]
        for limit in _limits(env):
            limit._max_episode_steps = math.inf

    def reset(self, **arguments: Any) -> Any:
        self._elapsed_steps = 0
        self._allow(math.inf)
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        self._elapsed_steps += 1
        if self._elapsed_steps >= self._steps:
            self._allow(0)  # so that the wrappers see the truncation too
        return self.env.step(action)

    def _allow(self, steps: float) -> None:
        for limit in self._limits:
            limit._max_episode_steps = steps


def with_time_limit(env: Any, steps: int) -> Any:
    """An env that no limit of its own ends before `steps`. The rollout worker makes the cut."""
    if isinstance(env, VectorEnv):
        if isinstance(vector := env.unwrapped, SyncVectorEnv):
            vector.envs = [with_time_limit(own, steps) for own in vector.envs]
        elif isinstance(vector, AsyncVectorEnv):
            for spec in vector.get_attr("spec"):
                _refuse_shorter(getattr(spec, _KEY, None), steps, "the vector's envs have")
        return env
    if not _limits(env):
        return env
    for layer in layers_of(env):
        if isinstance(layer, gymnasium.wrappers.TimeAwareObservation):
            _refuse_shorter(layer.max_timesteps, steps, "the env's TimeAwareObservation was made for")
    if isinstance(env, gymnasium.Env):
        return AgentTimeLimit(env, steps)
    for limit in _limits(env):
        _refuse_shorter(limit._max_episode_steps, steps, "the env has")
    return env


def _limits(env: Any) -> list[Any]:
    """Old gym's `TimeLimit` too, but none inside the user's own env, whose episodes may span several of those."""
    layers = layers_of(env)
    wrappers = next((n for n, it in enumerate(layers) if getattr(it, "unwrapped", it) is it), len(layers))
    return [it for it in layers[:wrappers] if vars(it).get("_max_episode_steps") and "_elapsed_steps" in vars(it)]


def _refuse_shorter(own: int | None, steps: int, whose: str) -> None:
    if own and own < steps:
        problem = f"is {steps}, but {whose} a limit of {own}, which cannot be raised from outside."
        raise SettingError(_KEY, f"{problem} Raise it where the env is made, or leave {_KEY} out.")
