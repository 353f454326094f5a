"""RLlib's own record of an episode, kept beside an env for the user's connectors and callbacks. It needs Ray."""

import importlib
from typing import Any

import gymnasium

from steadyrl.envs.multi import has_several_agents


def spaces_of(env: Any) -> tuple[Any, Any]:
    """Of its observations and actions. With several agents, each is a Dict by agent."""
    if not has_several_agents(env) or not hasattr(env, "get_observation_space"):
        return env.observation_space, env.action_space
    seen, actions = (
        gymnasium.spaces.Dict({agent: space_of(agent) for agent in env.possible_agents or env.agents})
        for space_of in (env.get_observation_space, env.get_action_space)
    )
    return seen, actions


class RecordingEnv(gymnasium.Wrapper):
    """`episode` is a SingleAgentEpisode or a MultiAgentEpisode. A subclass hears of each addition to it."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.is_multi_agent, self.own_spaces = has_several_agents(env), spaces_of(env)
        self.episode: Any = None
        if self.is_multi_agent:
            self.possible_agents = list(env.possible_agents or env.agents)
            self.observation_spaces, self.action_spaces = map(dict, self.own_spaces)

    def reset(self, **arguments: Any) -> Any:
        kind = "Multi" if self.is_multi_agent else "Single"
        module = importlib.import_module(f"ray.rllib.env.{kind.lower()}_agent_episode")
        seen, actions = self.own_spaces
        self.episode = getattr(module, f"{kind}AgentEpisode")(observation_space=seen, action_space=actions)
        self.before_reset()
        obs, info = self.env.reset(**arguments)
        self.episode.add_env_reset(**{"observations" if self.is_multi_agent else "observation": obs}, infos=info)
        return self.after_reset(obs), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        names = ("terminateds", "truncateds") if self.is_multi_agent else ("terminated", "truncated")
        self.episode.add_env_step(obs, action, reward, info, **dict(zip(names, (terminated, truncated))))
        return self.after_step(obs), reward, terminated, truncated, info

    def get_observation_space(self, agent: Any) -> Any:
        return self.observation_spaces[agent]

    def get_action_space(self, agent: Any) -> Any:
        return self.action_spaces[agent]

    def before_reset(self) -> None:
        pass

    def after_reset(self, obs: Any) -> Any:
        """Returns the observation to pass on."""
        return self.after_step(obs)

    def after_step(self, obs: Any) -> Any:
        raise NotImplementedError
