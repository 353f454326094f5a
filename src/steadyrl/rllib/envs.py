"""The env: its name or creator, its arguments, and what making it once shows."""

import contextlib
import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium

from steadyrl.config.conversion import Found, Size, current_env_id
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.references import Reference, parameters_of
from steadyrl.core.spaces import Spaces
from steadyrl.envs.multi import MultiAgentEnvs
from steadyrl.envs.opening import open_envs
from steadyrl.envs.source import EnvSource
from steadyrl.envs.wrappers import read_wrappers
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.plain import is_printed, registered_with_ray
from steadyrl.tune.registry import ENVS

_ATARI = re.compile(r"(?:ale_py:)?(ALE/)?([A-Za-z0-9]+?)(NoFrameskip|Deterministic)?-v([045])")
_ATARI_ARGUMENTS = ("full_action_space", "repeat_action_probability", "mode", "difficulty")


@dataclass(frozen=True)
class EnvInfo:
    """What is known of the env. With several agents, it describes the first, and `agents` has each by the env's key."""

    continuous: bool | None = None
    image: tuple[int, ...] | None = None  # its height and width
    has_other_keys: bool = False  # beside the image
    atari: bool = False
    time_limit: int | None = None
    agents: Mapping[Any, "EnvInfo"] = field(default_factory=dict)
    problem: str = ""  # why it could not be made
    spaces: Spaces | None = None

    @classmethod
    def of(cls, spaces: Spaces) -> "EnvInfo":
        parts = spaces.observation.parts.values()
        image = next((part.shape[:2] for part in parts if part.kind == "box" and len(part.shape) == 3), None)
        return cls(bool(spaces.continuous), image, len(parts) > 1, spaces=spaces)


@dataclass(frozen=True)
class Creator:
    """Hands `env_config` over as RLlib does: as the first argument, whatever that is called."""

    create: Callable[[Any], Any]

    def __call__(self, env_config: Any) -> Any:
        return self.create(env_config)


class Probe:
    """Makes each env once, though a search space converts many configs with it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen: dict[str, EnvInfo] = {}

    def source(self, mapper: Mapper, wrappers: Sequence[Any] = ()) -> EnvSource:
        config = mapper.config
        arguments = {key.partition(".")[2]: it for key, it in config.items() if key.startswith("env_config.")}
        return EnvSource.find(config["env"], arguments, self.folder, read_wrappers(wrappers, self.folder))

    def look(self, mapper: Mapper, wrappers: Sequence[Any] = ()) -> EnvInfo:
        identity = repr([wrappers, *(it for it in mapper.config.items() if it[0].startswith("env"))])
        if identity not in self._seen:
            self._seen[identity] = self._look(mapper, wrappers)
        return self._seen[identity]

    def _look(self, mapper: Mapper, wrappers: Sequence[Any]) -> EnvInfo:
        env = mapper.config["env"]
        spec = gymnasium.registry.get(env) if isinstance(env, str) else None
        unknown = EnvInfo(time_limit=spec.max_episode_steps if spec else None)
        is_mujoco = spec and str(spec.entry_point).startswith("gymnasium.envs.mujoco")
        if is_mujoco and not wrappers and not _needs_spaces(mapper):
            return replace(unknown, continuous=True)  # known without the extra
        try:
            source = self.source(mapper, wrappers)
            with contextlib.closing(open_envs(source, range(1), 0, isolate_all=False)) as envs, envs.in_use():
                envs.reset([0], [0])
                each = [EnvInfo.of(time_step.spaces) for time_step in envs.time_steps.values()]
                agents = dict(zip(envs.agent_keys, each)) if isinstance(envs, MultiAgentEnvs) else {}
                return replace(each[0], time_limit=source.time_limit, agents=agents)
        except Exception as error:  # the account says so, and training says it in full
            return replace(unknown, problem=(str(error).strip() or repr(error)).splitlines()[-1])


def translate_env(mapper: Mapper, probe: Probe) -> EnvInfo:
    found = mapper.read(Any, None, "/env", "env", *["evaluation_config.env"] * mapper.is_offline)
    if found.value is None and mapper.is_offline:
        mapper.drop("there is no env", "env_config")
        return _declared(mapper)
    if found.value is None and (runner := mapper.read(Any, None, "env_runner_cls")).key:
        problem = "takes the env's place, and steadyrl runs no env runner of RLlib's."
        raise SettingError(runner.key, f"{problem} For a simulator that connects by itself, see docs/serving.md.")
    if not (isinstance(found.value, str) or callable(found.value)):
        raise SettingError(found.key or "env", "must name the env, such as CartPole-v1.")
    arguments = mapper.read(dict[str, Any], {}, "env_config")
    if mapper.is_offline:  # the env is only evaluated on
        held_out = mapper.read(dict[str, Any], {}, "evaluation_config.env_config")
        arguments = arguments._replace(value=arguments.value | held_out.value)
    if creator := isinstance(found.value, str) and _registered(found.value):
        env, how = creator, "the creator that it was registered for"
    else:
        env, how = _successor(found.value) if isinstance(found.value, str) else (found.value, "")
    parameter = _config_parameter(env, arguments.value, probe.folder)
    mapper.put("env", Creator(env) if parameter and callable(env) else env, found, how=how)
    if mapper.is_atari:
        info = _atari(mapper, arguments)
        return replace(info, spaces=probe.look(mapper).spaces) if _needs_spaces(mapper) else info
    if parameter and not callable(env):  # a file can name no wrapper round it
        mapper.put(f"env_config.{parameter}", arguments.value, arguments, how="as the env's one argument")
    else:
        mapper.config |= {f"env_config.{key}": value for key, value in arguments.value.items()}
        mapper.record(arguments.key, "carried over", "env_config")
    if (info := probe.look(mapper)).problem:
        mapper.note(
            f"The env could not be made here ({info.problem.rstrip('.')}), so its spaces and agents are unknown. Call "
            "register_env first, or name it as env: file.py:creator, and convert again, so that the settings that "
            "depend on them are written."
        )
    return info


def is_atari(env: Any) -> bool:
    atari = _ATARI.fullmatch(env) if isinstance(env, str) and not _registered(env) else None
    return bool(atari and (atari[1] or atari[3] or _is_a_game(atari[2])))


def translate_episodes(mapper: Mapper, info: EnvInfo) -> None:
    horizon = mapper.read(Size, None, "horizon")
    if horizon.key and info.time_limit and info.time_limit <= horizon.value:
        mapper.record(horizon.key, "not needed", f"the env's own limit of {info.time_limit} steps comes no later")
    elif horizon.key:
        how = "a cut is a truncation, which bootstraps; RLlib took it for a true end unless told otherwise"
        mapper.put("max_episode_steps", horizon.value, horizon, how=how)
    mapper.carry("algorithm.bootstrap_terminations", bool, None, "no_done_at_end")
    soft, why = mapper.read(bool, False, "soft_horizon"), "an env is always reset when its episode is cut"
    mapper.record(soft.key, "unsupported" if soft.value else "not needed", why)


def _needs_spaces(mapper: Mapper) -> bool:
    """The user's own module is tried on them."""
    return mapper.has("rl_module_spec.module_class", "model.custom_model")


def _declared(mapper: Mapper) -> EnvInfo:
    """By the spaces that the config gives in an env's place."""
    seen, actions = (mapper.given.get(mapper.keys.get(f"{it}_space", "")) for it in ("observation", "action"))
    if not isinstance(actions, gymnasium.Space):
        mapper.note("The config has no env and no action_space, so the settings that depend on the actions are ours.")
        return EnvInfo()
    return EnvInfo.of(Spaces.of(seen if isinstance(seen, gymnasium.Space) else actions, actions))


def _registered(name: str) -> Any:
    """With our `register_env`, or with Ray's if the script still imports that."""
    return ENVS.get(name) or registered_with_ray("env_creator", name)


def _config_parameter(env: Any, arguments: Mapping[str, Any], folder: Path) -> str | None:
    """The first parameter of a factory that wants all of `env_config` in it, under a name that we would not fill."""
    if isinstance(env, str):
        try:
            env = Reference.find("env", env, folder).load()
        except InputError:  # it is an id, or the probe will say what is wrong
            return None
    parameters = parameters_of(env) if callable(env) else {}
    first = next(iter(parameters.values()), None)
    if first is None or set(parameters) - {"env_index"} in ({"config"}, {"env_config"}, set()):
        return None
    takes_keywords = (arguments and arguments.keys() <= parameters.keys()) or first.kind >= first.KEYWORD_ONLY
    wants_mapping = first.default in (first.empty, None) or isinstance(first.default, dict)
    return first.name if wants_mapping and not takes_keywords else None


def _successor(name: str) -> tuple[str, str]:
    if is_atari(name) and (atari := _ATARI.fullmatch(name)):
        new = f"ALE/{atari[2]}-v5" if atari[1] else f"{atari[2]}NoFrameskip-v{atari[4]}"
        return new, "" if new == name else "the same game, with 4 frames to a step"
    path = name.split("'")[1] if is_printed(name) and "'" in name else name
    if re.fullmatch(r"[\w.]+\.\w+", path):
        return ":".join(path.rsplit(".", 1)), "a class is named as module:name"
    new = current_env_id(name)
    return new, "the old id is retired; scores may differ" * (new != name)


def _is_a_game(name: str) -> bool:
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    return f"ALE/{name}-v5" in gymnasium.registry


def _atari(mapper: Mapper, arguments: Found) -> EnvInfo:
    given = dict(arguments.value)
    if given.pop("nondeterministic", None) is False:
        given.setdefault("repeat_action_probability", 0.0)
    if (skip := given.pop("frameskip", 1)) not in (1, 4):  # with 1, RLlib's own wrapper skips 4
        mapper.config["env_config.frame_skip"] = skip
    mapper.config |= {f"env_config.{key}": given.pop(key) for key in _ATARI_ARGUMENTS if key in given}
    if given:
        mapper.record(arguments.key, "unsupported", f"our Atari env has no {', '.join(given)}")
    else:
        kept = ", ".join(f"{key}={value}" for key, value in mapper.config.items() if key.startswith("env_config."))
        mapper.record(arguments.key, "changed", kept or "our Atari env does the same unasked")
    side = mapper.carry("env_config.frame_size", Size, 84, "model.dim")
    stacks = mapper.read(bool, True, "model.framestack")
    mapper.put("observations.frame_stack", 4 if stacks.value else 1, stacks, how="a number of frames")
    mapper.drop("Atari frames are always grey, from 0 to 1", "model.grayscale", "model.zero_mean", "preprocessor_pref")
    if mapper.is_new:
        mapper.note("RLlib's new API stack gives a game's raw frames. Here they are skipped, grey, 84×84 and stacked.")
    else:
        mapper.note("An Atari episode is a whole game here, where RLlib ends one with each life for learning.")
    return EnvInfo(continuous=False, image=(side, side), atari=True)
