"""What happens between the env and the network: filters, connectors, and the scaling of actions and rewards."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

from steadyrl.config.conversion import Found, Positive
from steadyrl.core.errors import InputError
from steadyrl.core.references import parameters_of
from steadyrl.rllib.envs import EnvInfo, Probe
from steadyrl.rllib.episodes import RecordingEnv, spaces_of
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.modules import has_own_module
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
    flattens = not has_own_module(mapper)
    own = max((place + 1 for place, piece in enumerate(pieces) if not _is_built_in(piece, flattens)), default=0)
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


def _is_built_in(piece: Any, networks_flatten: bool) -> bool:
    """By its own class, since a subclass may do anything."""
    if (name := type(piece).__name__) == "FlattenObservations":
        return networks_flatten and not getattr(piece, "_keys_to_remove", None)
    return name in (_FILTER, _STACKING)


def _pieces(make: Callable[..., Any], env: Any) -> list[Any]:
    """RLlib passes a vector of envs. Before Ray 2.44 that was the only argument."""
    vector = spaces = None
    if env is not None:
        seen, actions = spaces_of(env)
        vector = SimpleNamespace(envs=[env], num_envs=1, single_observation_space=seen, single_action_space=actions)
        vector.observation_space, vector.action_space, vector.unwrapped = seen, actions, vector
        spaces = {"__env__": (seen, actions), "__env_single__": (seen, actions)}
    parameters = list(parameters_of(make).values())
    takes_one = len(parameters) == 1 and parameters[0].kind != parameters[0].VAR_POSITIONAL
    return _listed(make(vector) if takes_one else make(vector, spaces, None))


def _listed(pieces: Any) -> list[Any]:
    return list(pieces) if isinstance(pieces, list | tuple) else [pieces]


@dataclass(frozen=True, repr=False)
class Connectors:
    """A wrapper that runs the first `count` of the user's connectors on RLlib's own record of the episode."""

    make: Callable[..., Any]
    count: int

    def __call__(self, env: Any) -> Any:
        pieces = [piece for piece in _pieces(self.make, env)[: self.count] if not is_a(piece, _STACKING)]
        return _Connected(env, pieces)

    def __repr__(self) -> str:
        return f"Connectors({self.make!r})"


class _Connected(RecordingEnv):
    def __init__(self, env: Any, pieces: list[Any]) -> None:
        super().__init__(env)
        seen, actions = self.own_spaces
        pipeline = importlib.import_module("ray.rllib.connectors.env_to_module").EnvToModulePipeline
        self._pipeline = pipeline(input_observation_space=seen, input_action_space=actions, connectors=pieces)
        self.observation_space = self._pipeline.observation_space
        if self.is_multi_agent:
            self.observation_spaces = dict(self._pipeline.observation_space)

    def after_step(self, obs: Any) -> Any:
        if self._pipeline(rl_module=None, batch={}, episodes=[self.episode], explore=True, shared_data={}):
            raise InputError("A connector writes to the batch, and only changes to the episode reach the network.")
        if not self.is_multi_agent:
            return self.episode.get_observations(-1)
        episodes = self.episode.agent_episodes
        return {agent: episodes[agent].get_observations(-1) for agent in obs if agent in episodes}
