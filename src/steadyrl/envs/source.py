"""What `env` in a config means: a registered id, a factory in a module or a file, or a callable."""

import copy
import importlib.util
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from steadyrl.core.errors import SettingError, import_extra, missing_extra, suggestion
from steadyrl.core.references import Reference, name_of, parameters_of
from steadyrl.envs.foreign.launch import find_launch, is_foreign

_EXTRAS = {"gymnasium.envs.mujoco": ("mujoco", "mujoco"), "gymnasium.envs.box2d": ("Box2D", "box2d")}
_MPE_NAMES = ("simple_", "mpe2")
_WHOLE_MAPPING = ({"config"}, {"env_config"})


class EnvContext(dict):
    """`env_config` as RLlib hands it over."""

    def __init__(self, values: Mapping[str, Any], index: int) -> None:
        super().__init__(values)
        self.worker_index, self.vector_index = index + 1, 0  # RLlib counts its remote workers from 1


@dataclass(frozen=True)
class EnvSource:
    """Builds one env. It is found once, in the driver, and sent to the workers, which need no registry."""

    # As the config has it. It comes first, so that it is unpickled first.
    named: str | Reference | Mapping[str, Any] = field(default="", kw_only=True)
    factory: Reference
    config: Mapping[str, Any]
    time_limit: int | None = None  # the registered one, which the collector applies in place of a wrapper
    frame_stack: int = 1  # the default
    global_state: bool = False  # add it to the observations, for a centralised critic

    @classmethod
    def find(cls, env: Any, config: Mapping[str, Any], folder: Path) -> "EnvSource":
        if is_foreign(env):
            launch, named = find_launch(env, folder)
            return cls(Reference("env", launch), config, named=named)
        if isinstance(env, str) and ":" not in env:
            return replace(_registered(env, config), named=env)
        if env is None:
            raise SettingError("env", "is empty. Name one, such as CartPole-v1.")
        reference = Reference.find("env", env, folder)
        if isinstance(reference.target, str):
            name, module = reference.target.rpartition(":")[2], reference.module()
            if not hasattr(module, name.partition(".")[0]) and (name in gymnasium.registry or "-v" in name):
                return replace(_registered(name, config), named=reference)
        if not callable(factory := reference.load()):
            raise SettingError("env", f"is {env}, which is no class or function. Name one that returns an env.")
        _check_arguments(factory, config)
        return cls(reference, config, named=reference)

    @property
    def title(self) -> str:
        """A short name, for people."""
        named = self.named
        if isinstance(named, Mapping):
            named = named.get("julia") or Path(str(named["command"][-1])).name
        if not isinstance(named, Reference):
            return named
        if not isinstance(named.target, str):
            return name_of(named.target)
        return Path(named.target).name.removesuffix(":") if named.files else named.target

    def make(self, index: int) -> Any:
        factory, config = self.factory.load(), copy.deepcopy(dict(self.config))
        parameters = set(parameters_of(factory))
        number = {"env_index": index} if "env_index" in parameters else {}
        if parameters - {"env_index"} in _WHOLE_MAPPING:
            return factory(**{(parameters - {"env_index"}).pop(): EnvContext(config, index)}, **number)
        return factory(**config, **number)


def check_reconfigurable(source: EnvSource, key: str) -> None:
    """A misspelt setting must be refused when it is set, not at the env's next reset."""
    parameters = parameters_of(source.factory.load())
    takes_any = set(parameters) - {"env_index"} in _WHOLE_MAPPING or any(
        p.kind is p.VAR_KEYWORD for p in parameters.values()
    )
    if key not in source.config and key not in parameters and not takes_any:
        raise SettingError(f"env_config.{key}", f"is not an argument of the env.{suggestion(key, parameters)}")


def _registered(name: str, config: Mapping[str, Any]) -> EnvSource:
    if name.startswith("ALE/") or (name not in gymnasium.registry and "NoFrameskip" in name):
        import_extra("ale_py", "atari", name)
    if name in gymnasium.registry:
        return _gymnasium_source(gymnasium.registry[name], config)
    if factory := _pettingzoo_factory(name):
        return EnvSource(Reference("env", factory), config)
    base = name.rpartition("-v")[0] or name
    versions = sorted(known for known in gymnasium.registry if known.rpartition("-v")[0].lower() == base.lower())
    hint = f" Did you mean {versions[-1]}?" if versions else suggestion(name, gymnasium.registry)
    if name.endswith(".py"):
        hint = f" Name the class or function in it: {name}:NAME."
    remedy = hint or " Give a Gymnasium or PettingZoo id, package.module:factory or file.py:factory."
    raise SettingError("env", f"is {name!r}, which is not a known env.{remedy}")


def _gymnasium_source(spec: EnvSpec, config: Mapping[str, Any]) -> EnvSource:
    entry = spec.entry_point
    if isinstance(entry, str) and entry.startswith("ale_py"):
        from steadyrl.envs.atari import make_atari

        _check_arguments(atari := partial(make_atari, spec.id), config)
        return EnvSource(Reference("env", atari), config, frame_stack=4)
    if getattr(entry, "__module__", "") == "gymnasium.envs":  # a retired id, which only raises
        newest = max(known for known, other in gymnasium.registry.items() if other.name == spec.name)
        raise SettingError("env", f"is {spec.id}, which Gymnasium has retired. Use {newest}.")
    for prefix, (module, extra) in _EXTRAS.items():
        if str(entry).startswith(prefix) and importlib.util.find_spec(module) is None:
            raise missing_extra(spec.id, extra)
    if entry is None:
        raise SettingError("env", f"is {spec.id}, which is registered without an entry point. Give it one.")
    reference = Reference.find("env", entry, Path.cwd())
    creator = reference.load()
    _check_arguments(creator, {**spec.kwargs, **config})
    # A module that only the driver can import, such as the script or a file, travels as the object.
    travelling = replace(spec, entry_point=entry if isinstance(reference.target, str) else creator)
    return EnvSource(Reference("env", partial(_make_gymnasium, travelling)), config, spec.max_episode_steps)


def _make_gymnasium(spec: EnvSpec, /, **arguments: Any) -> gymnasium.Env:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return gymnasium.make(replace(spec, max_episode_steps=None), disable_env_checker=True, **arguments)


def _pettingzoo_factory(name: str) -> Callable[..., Any] | None:
    """Takes `classic/tictactoe-v3`, `tictactoe_v3` and `simple_spread_v4` alike."""
    short = name.rpartition("/")[2].replace("-v", "_v")
    if name.startswith(_MPE_NAMES):
        import_extra("mpe2", "pettingzoo", name)
        known = short.isidentifier() and importlib.util.find_spec(f"mpe2.{short}")
        return importlib.import_module(f"mpe2.{short}").parallel_env if known else None
    if importlib.util.find_spec("pettingzoo") is None:
        if name.startswith(("classic/", "butterfly/", "sisl/")) or "_v" in name:
            raise missing_extra(f"{name}, if it is a PettingZoo env,", "pettingzoo")
        return None
    pettingzoo = importlib.import_module("pettingzoo")
    for kind in ("parallel", "aec"):
        for known in getattr(pettingzoo, f"{kind}_registry"):
            if known.rpartition("/")[2].replace("-v", "_v") == short and (kind == "aec" or "classic" not in known):
                return partial(pettingzoo.make, kind, known)
    return None


def _check_arguments(factory: Callable[..., Any], config: Mapping[str, Any]) -> None:
    parameters = {name: p for name, p in parameters_of(factory).items() if name != "env_index"}
    if set(parameters) in _WHOLE_MAPPING:
        return
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in config.keys() - named.keys():
            hint = suggestion(str(key), named) or f" It takes: {', '.join(named) or 'nothing'}."
            hint = " Set max_episode_steps at the top level." if key == "max_episode_steps" else hint
            raise SettingError(f"env_config.{key}", f"is not an argument of the env.{hint}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in config:
            raise SettingError(f"env_config.{name}", "is missing, and the env has no default for it. Give it a value.")
