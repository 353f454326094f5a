"""What happens between the env and the network: filters, connectors, and the scaling of actions and rewards."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import gymnasium

from steadyrl.config.conversion import Found, Positive
from steadyrl.core.errors import InputError
from steadyrl.core.references import parameters_of
from steadyrl.envs.multi import has_several_agents
from steadyrl.rllib.envs import EnvInfo, Probe
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.plain import is_a

_NO_LIMIT = 1e9
_FILTER, _STACKING = "MeanStdFilter", "FrameStacking"


def translate_connectors(mapper: Mapper, info: EnvInfo, probe: Probe) -> EnvInfo:
    """Returns what is known of the env as the network sees it."""
    found = mapper.read(Any, None, "env_to_module_connector")
    if not callable(found.value) or "env" not in mapper.config:
        return info
    try:
        with contextlib.nullcontext() if info.problem else contextlib.closing(probe.source(mapper).make(0)) as env:
            pieces = _pieces(found.value, env)
    except Exception as error:
        mapper.record(found.key, "unsupported", f"it fails when it is called ({error!r}); wrap the env instead")
        return info
    own = max((place + 1 for place, piece in enumerate(pieces) if not _is_built_in(piece)), default=0)
    if any(is_a(piece, _FILTER) for piece in pieces[:own]):
        mapper.record(found.key, "unsupported", f"observations are normalised last, so move {_FILTER} to the end")
        return info
    if own:
        wrappers = [Connectors(found.value, own)]
        if (wrapped := probe.look(mapper, wrappers)).problem:
            mapper.record(found.key, "unsupported", f"{wrapped.problem.rstrip('.')}; wrap the env instead")
            return info
        names = ", ".join(type(piece).__name__ for piece in pieces[:own])
        how = f"each env runs its own {names}, which needs Ray; the saved policy takes what comes out"
        mapper.put("wrappers", wrappers, found, how=how)
        info = wrapped
    mapper.record(found.key if not own else None, "not needed", "the networks flatten observations themselves")
    for piece in pieces:
        _built_in(mapper, piece, found)
    return info


def translate_observations(mapper: Mapper) -> None:
    kinds = Literal["NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"]
    found = mapper.read(kinds, "NoFilter", "observation_filter")
    if "observations.normalize" not in mapper.config:
        mapper.put("observations.normalize", found.value != "NoFilter", found)
    if found.value != "NoFilter":
        mapper.put("observations.normalized_limit", _NO_LIMIT, found)  # only the new stack's filter clips


def translate_scales(mapper: Mapper, info: EnvInfo) -> None:
    clip = mapper.read(Literal[True, False] | Positive, info.atari and not mapper.is_new, "clip_rewards")
    how = "RLlib took each reward's sign" * (clip.value is True and not info.atari)
    mapper.put("algorithm.reward_clip", float(clip.value) or None, clip, how=how)
    scales = mapper.read(bool, True, "normalize_actions")
    if info.continuous and not scales.value and mapper.algorithm in ("ppo", "appo", "impala"):
        how = "" if mapper.read(bool, False, "clip_actions").value else "actions are clipped to the env's bounds"
        mapper.put("actions.scale", "none", scales, how=how)
    mapper.record(None if scales.key in mapper.entries else scales.key, "not needed", "actions fill the env's bounds")
    mapper.drop("actions are always kept within the env's bounds", "clip_actions")


def _built_in(mapper: Mapper, piece: Any, found: Found) -> None:
    if is_a(piece, _FILTER):
        mapper.put("observations.normalize", True, found)
        mapper.put("observations.normalized_limit", piece.clip_by_value or _NO_LIMIT, found)
        if not (piece.de_mean_to_zero and piece.de_std_to_one and piece._update_stats):
            mapper.record(found.key, "unsupported", "observations.normalize always centres, scales and updates")
    elif is_a(piece, _STACKING):
        mapper.put("observations.frame_stack", piece.num_frames, found)
        twin = mapper.read(Any, None, "learner_connector")
        with contextlib.suppress(Exception):  # one that fails stays unread, and so is listed as unsupported
            if all(is_a(it, _STACKING) and it.num_frames == piece.num_frames for it in _listed(twin.value(None, None))):
                mapper.record(twin.key, "not needed", "observations.frame_stack holds for learning too")


def _is_built_in(piece: Any) -> bool:
    """By its own class, since a subclass may do anything."""
    name = type(piece).__name__
    return name in (_FILTER, _STACKING) or (name == "FlattenObservations" and not getattr(piece, "_keys_to_remove", 0))


def _pieces(make: Callable[..., Any], env: Any) -> list[Any]:
    """RLlib passes a vector of envs. Before Ray 2.44 that was the only argument."""
    vector = spaces = None
    if env is not None:
        seen, actions = _spaces(env)
        vector = SimpleNamespace(envs=[env], num_envs=1, single_observation_space=seen, single_action_space=actions)
        vector.observation_space, vector.action_space, vector.unwrapped = seen, actions, vector
        spaces = {"__env__": (seen, actions), "__env_single__": (seen, actions)}
    parameters = list(parameters_of(make).values())
    takes_one = len(parameters) == 1 and parameters[0].kind != parameters[0].VAR_POSITIONAL
    return _listed(make(vector) if takes_one else make(vector, spaces, None))


def _listed(pieces: Any) -> list[Any]:
    return list(pieces) if isinstance(pieces, list | tuple) else [pieces]


def _spaces(env: Any) -> tuple[Any, Any]:
    if not has_several_agents(env) or not hasattr(env, "get_observation_space"):
        return env.observation_space, env.action_space
    seen, actions = (
        gymnasium.spaces.Dict({agent: space_of(agent) for agent in env.possible_agents or env.agents})
        for space_of in (env.get_observation_space, env.get_action_space)
    )
    return seen, actions


@dataclass(frozen=True, repr=False)
class Connectors:
    """A wrapper that runs the first `count` of the user's connectors on RLlib's own record of the episode."""

    make: Callable[..., Any]
    count: int

    def __call__(self, env: Any) -> Any:
        pieces = [piece for piece in _pieces(self.make, env)[: self.count] if not is_a(piece, _STACKING)]
        return (_SeveralConnected if has_several_agents(env) else _Connected)(env, pieces)

    def __repr__(self) -> str:
        return f"Connectors({self.make!r})"


class _Connected(gymnasium.Wrapper):
    def __init__(self, env: Any, pieces: list[Any]) -> None:
        super().__init__(env)
        seen, actions = self._given = _spaces(env)
        pipeline = importlib.import_module("ray.rllib.connectors.env_to_module").EnvToModulePipeline
        self._pipeline = pipeline(input_observation_space=seen, input_action_space=actions, connectors=pieces)
        self.observation_space = self._pipeline.observation_space
        self._episode: Any = None

    def reset(self, **arguments: Any) -> Any:
        obs, info = self.env.reset(**arguments)
        self._start("single_agent_episode", "SingleAgentEpisode").add_env_reset(obs, info)
        return self._connected().get_observations(-1), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._episode.add_env_step(obs, action, reward, info, terminated=terminated, truncated=truncated)
        return self._connected().get_observations(-1), reward, terminated, truncated, info

    def _start(self, module: str, name: str) -> Any:
        episode = getattr(importlib.import_module(f"ray.rllib.env.{module}"), name)
        self._episode = episode(observation_space=self._given[0], action_space=self._given[1])
        return self._episode

    def _connected(self) -> Any:
        if self._pipeline(rl_module=None, batch={}, episodes=[self._episode], explore=True, shared_data={}):
            raise InputError("A connector writes to the batch, and only changes to the episode reach the network.")
        return self._episode


class _SeveralConnected(_Connected):
    def __init__(self, env: Any, pieces: list[Any]) -> None:
        super().__init__(env, pieces)
        self.possible_agents = list(env.possible_agents or env.agents)
        self.observation_spaces, self.action_spaces = dict(self._pipeline.observation_space), dict(self._given[1])

    def reset(self, **arguments: Any) -> Any:
        obs, infos = self.env.reset(**arguments)
        self._start("multi_agent_episode", "MultiAgentEpisode").add_env_reset(observations=obs, infos=infos)
        return self._latest(obs), infos

    def step(self, action: Any) -> Any:
        obs, rewards, terminated, truncated, infos = self.env.step(action)
        self._episode.add_env_step(obs, action, rewards, infos, terminateds=terminated, truncateds=truncated)
        return self._latest(obs), rewards, terminated, truncated, infos

    def _latest(self, agents: Any) -> dict[Any, Any]:
        episodes = self._connected().agent_episodes
        return {agent: episodes[agent].get_observations(-1) for agent in agents if agent in episodes}
