"""An entry's env: its id, arguments and wrappers, and the treatment of its observations."""

import contextlib
import importlib.util
import re
import warnings
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from steadyrl.config.conversion import Found, KeyMapper, Positive, Size, current_env_id
from steadyrl.core.errors import SettingError

_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_ATARI_ARGUMENTS = {
    "noop_max": "noop_max",
    "frame_skip": "frame_skip",
    "screen_size": "frame_size",
    "action_repeat_probability": "repeat_action_probability",
}
_SAME_WRAPPERS = {"rl_zoo3.wrappers.YAMLCompatResizeObservation": "gymnasium.wrappers.ResizeObservation"}
_REGISTERED_BY = {"BulletEnv-v0": "pybullet_envs_gymnasium", "BulletDuckEnv-v0": "pybullet_envs_gymnasium"}


class Env(NamedTuple):
    is_known: bool  # whether it could be made here
    half_ranges: np.ndarray | None  # of continuous actions
    clips_rewards: bool
    scales_rewards: Found


def is_atari(env: str) -> bool:
    return bool(re.fullmatch(r"ALE/\w+-v5|\w+NoFrameskip-v[04]", env))


def translate_env(mapper: KeyMapper, env: Found) -> Env:
    name = current_env_id(env.value)
    if name != env.value:
        mapper.notes.append(f"Gymnasium has retired {env.value}, so the env is {name}. Scores may differ.")
    package = next((package for ending, package in _REGISTERED_BY.items() if name.endswith(ending)), None)
    mapper.config["env"] = f"{package}:{name}" if package else name
    arguments = mapper.read(dict[str, Any], {}, "env_kwargs")
    mapper.config |= {f"env_config.{key}": value for key, value in arguments.value.items()}
    mapper.record(arguments.key, "carried over", "env_config")
    clips_rewards = _wrappers(mapper, is_atari(name))
    stack = mapper.read(Size, 1, "frame_stack")
    how = "an episode's first frame fills the stack, not zeros" if stack.value > 1 else ""
    mapper.put("observations.frame_stack", stack.value, stack, how=how)
    actions = gymnasium.spaces.Discrete(2) if is_atari(name) else _action_space(name)
    if actions is None:
        remedy = f"Install {package}" if package else "If a package of yours registers it, write env: package:ID"
        mapper.notes.append(f"Gymnasium alone cannot make {name} here, so its actions are unknown. {remedy}.")
    half_ranges = (actions.high - actions.low) / 2 if isinstance(actions, gymnasium.spaces.Box) else None
    return Env(actions is not None, half_ranges, clips_rewards, _normalization(mapper))


def _action_space(name: str) -> gymnasium.Space | None:
    """Only of an id that is registered already: `module:ID` would import what the file names."""
    if name.startswith("MiniGrid-"):
        return gymnasium.spaces.Discrete(7)
    if name in gymnasium.registry:
        with (
            contextlib.suppress(gymnasium.error.Error, ImportError, TypeError),
            warnings.catch_warnings(action="ignore"),
            contextlib.closing(gymnasium.make(name)) as env,
        ):
            return env.action_space
    return None


def _wrappers(mapper: KeyMapper, atari: bool) -> bool:
    """Returns whether rewards are clipped."""
    found = mapper.read(Any, [], "env_wrapper")
    listed = found.value if isinstance(found.value, list) else [found.value]
    wrappers, needed, clips_rewards, is_preprocessed = [], set(), False, False
    for name, arguments in map(_wrapper, listed):
        if name == _ATARI_WRAPPER and atari:
            is_preprocessed, clips_rewards = True, arguments.pop("clip_reward", True)
            _atari(mapper, found, arguments)
            continue
        module, _, own = _SAME_WRAPPERS.get(name, name).rpartition(".")
        module = "gymnasium.wrappers" if re.match(r"gym(nasium)?\.wrappers", module) else module
        wrappers.append({f"{module}:{own}": arguments} if arguments else f"{module}:{own}")
        needed.add(module.partition(".")[0])
    if wrappers:
        mapper.put("wrappers", wrappers, found)
        mapper.notes += [
            f"A wrapper needs {it}, which is not installed here."
            for it in sorted(needed)
            if not importlib.util.find_spec(it)
        ]
        mapper.notes.append("Returns are those that the wrappers give. RL Zoo reports the env's own.")
    elif not is_preprocessed:
        mapper.record(found.key, "not needed", "it is empty")
    if is_preprocessed and mapper.config["env"].startswith("ALE/"):
        mapper.notes.append("A step skips frames once here. In RL Zoo, a v5 id and AtariWrapper both skip them.")
    if atari and not is_preprocessed:
        mapper.notes.append("An Atari id is always preprocessed here, though this entry has no AtariWrapper.")
    return clips_rewards


def _wrapper(given: Any) -> tuple[str, dict[str, Any]]:
    name, arguments = next(iter(given.items())) if isinstance(given, dict) and len(given) == 1 else (given, {})
    if not (isinstance(name, str) and re.fullmatch(r"(\w+\.)+\w+", name) and isinstance(arguments, dict | None)):
        forms = "package.module.Class, or that with its arguments indented under it"
        raise SettingError("env_wrapper", f"has {given!r}, but each wrapper must be {forms}.")
    return name, dict(arguments or {})


def _atari(mapper: KeyMapper, found: Found, arguments: dict[str, Any]) -> None:
    how = "an Atari id is preprocessed in the same way"
    if arguments.pop("terminal_on_life_loss", True):
        how += ", but a lost life ends no episode"
    mapper.config |= {
        f"env_config.{own}": arguments.pop(key) for key, own in _ATARI_ARGUMENTS.items() if key in arguments
    }
    if arguments:
        mapper.record(found.key, "unsupported", f"AtariWrapper has no {min(arguments)}")
    else:
        mapper.record(found.key, "changed", how)


def _normalization(mapper: KeyMapper) -> Found:
    """Returns whether rewards are to be scaled, which the algorithm's settings do."""
    whole = mapper.read(bool, any(key.startswith("normalize.") for key in mapper.given), "normalize")
    observations, rewards = (
        own if (own := mapper.read(bool, True, f"normalize.{name}")).key else whole
        for name in ("norm_obs", "norm_reward")
    )
    mapper.put("observations.normalize", observations.value, observations)
    if observations.value:
        mapper.carry("observations.normalized_limit", Positive, 10.0, "normalize.clip_obs")
        mapper.config["observations.normalize_until"] = None
    else:
        mapper.drop("observations are not normalised", "normalize.clip_obs")
    mapper.drop("the algorithm's own is used", "normalize.gamma")
    return rewards
