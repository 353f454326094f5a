"""Several agents: PettingZoo's turn-based and parallel APIs, and RLlib's dicts with `__all__`."""

from collections.abc import Mapping, Sequence
from typing import Any

from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED, Agent, Turn
from steadyrl.core.errors import InputError
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.tree import Tree
from steadyrl.envs.env_list import EnvList, unpack

_ALL = "__all__"


class _MultiAgentEnvs(EnvList):
    """An env may name its agents by any key; everything else knows them by that key as text."""

    _keys: list[Any]

    def _meet_agents(self, own: Any, seen: Sequence[Any], infos: Mapping[Any, Any]) -> None:
        if not self.turns:
            self._keys = list(getattr(own, "possible_agents", None) or _listed_agents(own) or seen)
            masks = any(MASK in (infos.get(key) or {}) for key in self._keys)
            spaces = {key: (_space(own, "observation", key), _space(own, "action", key)) for key in self._keys}
            self._add_agents({str(key): Spaces.of(*pair, mask_in_info=masks) for key, pair in spaces.items()})

    def _turn(self, key: Any) -> Turn:
        if str(key) not in self.turns:
            raise InputError(f"The env has an agent {key!r} that it did not announce. List it in possible_agents.")
        return self.turns[str(key)]

    def _action(self, key: Any, env: int, actions: Mapping[Agent, Tree]) -> Any:
        return self.turns[str(key)].spaces.action.unflatten(actions[str(key)], env)


class TurnBasedEnvs(_MultiAgentEnvs):
    def _reset(self, env: int, seed: int) -> None:
        own = self._envs[env]
        own.reset(seed=seed)
        self._meet_agents(own, own.agents, own.infos)
        self._pass_the_turn(env)

    def _step(self, env: int, actions: Mapping[Agent, Tree]) -> None:
        own = self._envs[env]
        own.step(self._action(own.agent_selection, env, actions))
        self._clear(env)
        for key, reward in own.rewards.items():
            self._turn(key).reward[env] = reward
        self._pass_the_turn(env)

    def observe(self, which: Sequence[int]) -> None:
        for env in which:
            self._call("observe", env, self._show_everyone)

    def _pass_the_turn(self, env: int) -> None:
        """A finished agent is selected once more, and leaves by `step(None)`."""
        own = self._envs[env]
        while own.agents:
            key = own.agent_selection
            turn = self._turn(key)
            turn.end[env] = end = _end(own.terminations[key], own.truncations[key])
            turn.due[env] = not end
            self._show(turn, env, own.observe(key), own.infos.get(key) or {})
            if not end:
                return
            own.step(None)

    def _show_everyone(self, env: int) -> None:
        own = self._envs[env]
        for key in own.agents:
            self._show(self._turn(key), env, own.observe(key), own.infos.get(key) or {})


class SimultaneousEnvs(_MultiAgentEnvs):
    """Those agents act that were given an observation and have not ended."""

    def _reset(self, env: int, seed: int) -> None:
        observations, infos = unpack(self._envs[env].reset(seed=seed), "observations, infos")
        self._meet_agents(self._envs[env], list(observations), infos)
        self._take_in(env, observations, {}, {}, infos)

    def _step(self, env: int, actions: Mapping[Agent, Tree]) -> None:
        chosen = {key: self._action(key, env, actions) for key in self._keys if self.turns[str(key)].due[env]}
        names = "observations, rewards, terminations, truncations, infos"
        observations, rewards, terminations, truncations, infos = unpack(self._envs[env].step(chosen), names)
        self._clear(env)
        for key, reward in rewards.items():
            self._turn(key).reward[env] = reward
        self._take_in(env, observations, terminations, truncations, infos)

    def _take_in(self, env: int, observations: dict, terminations: dict, truncations: dict, infos: dict) -> None:
        everyone = _end(terminations.get(_ALL), truncations.get(_ALL))
        for key, turn in zip(self._keys, self.turns.values()):
            turn.end[env] = _end(terminations.get(key), truncations.get(key)) or everyone
            turn.info[env] = infos.get(key) or {}
        for key, observation in observations.items():
            turn = self._turn(key)
            turn.due[env] = not turn.end[env]
            self._show(turn, env, observation, turn.info[env])


def has_several_agents(env: Any) -> bool:
    is_rllib = any(base.__name__ == "MultiAgentEnv" for base in type(env).__mro__)
    return is_rllib or any(hasattr(env, name) for name in ("possible_agents", "observation_spaces", "_agent_ids"))


def _end(terminated: Any, truncated: Any) -> int:
    return TERMINATED if terminated else TRUNCATED if truncated else ONGOING


def _listed_agents(own: Any) -> list[Any]:
    return list(getattr(own, "observation_spaces", None) or sorted(getattr(own, "_agent_ids", None) or (), key=str))


def _space(own: Any, kind: str, key: Any) -> Any:
    """A method of the agent, a dict by agent, or one space for all."""
    space = getattr(own, f"{kind}_space", None)
    if callable(space):
        return space(key)
    if by_agent := getattr(own, f"{kind}_spaces", None):
        return by_agent[key]
    inner = getattr(space, "spaces", None)
    return inner[key] if isinstance(inner, Mapping) and key in inner else space
