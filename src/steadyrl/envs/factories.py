"""Env factories: how `env_config` reaches one, and those behind the ids of Gymnasium, Atari and PettingZoo.

An id keeps all that it was registered with, in every process.
"""

import copy
import importlib.util
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from steadyrl.core.errors import SettingError, import_extra, missing_extra, suggestion
from steadyrl.core.references import Reference, parameters_of, takes_keywords
from steadyrl.envs.atari import has_standard_preprocessing, make_atari
from steadyrl.envs.packages import register_from_packages
from steadyrl.envs.wrappers import Wrapper
from steadyrl.workers.calls import Parts, copied, pack, unpack

_WHOLE_MAPPING = ({"config"}, {"env_config"})
_EXTRAS = {"gymnasium.envs.mujoco": ("mujoco", "mujoco"), "gymnasium.envs.box2d": ("Box2D", "box2d")}
_OLD_ATARI_ID = re.compile(r"[A-Z]\w+-v[04]")
_MPE_NAMES = ("simple_", "mpe2")
_FAMILIES = ("atari", "butterfly", "classic", "sisl")
_REGISTRIES = (("gymnasium", "registry"), ("pettingzoo", "parallel_registry"), ("pettingzoo", "aec_registry"))


class EnvContext(dict):
    """`env_config` as RLlib hands it over."""

    def __init__(self, values: Mapping[str, Any], index: int) -> None:
        super().__init__(values)
        self.worker_index, self.vector_index = index + 1, 0  # RLlib counts its remote workers from 1


def call_factory(factory: Callable[..., Any], config: Mapping[str, Any], index: int) -> Any:
    config, parameters = copy.deepcopy(dict(config)), set(parameters_of(factory))
    number = {"env_index": index} if "env_index" in parameters else {}
    if parameters - {"env_index"} in _WHOLE_MAPPING:
        return factory(**{(parameters - {"env_index"}).pop(): EnvContext(config, index)}, **number)
    return factory(**config, **number)


def takes_any_key(factory: Callable[..., Any]) -> bool:
    return takes_keywords(factory) or set(parameters_of(factory)) - {"env_index"} in _WHOLE_MAPPING


def check_arguments(factory: Callable[..., Any], config: Mapping[str, Any]) -> None:
    parameters = {name: p for name, p in parameters_of(factory).items() if name != "env_index"}
    if set(parameters) in _WHOLE_MAPPING:
        return
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if not takes_keywords(factory):
        for key in config.keys() - named.keys():
            hint = suggestion(str(key), named) or f" It takes: {', '.join(named) or 'nothing'}."
            hint = " Set max_episode_steps at the top level." if key == "max_episode_steps" else hint
            raise SettingError(f"env_config.{key}", f"is not an argument of the env.{hint}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in config:
            raise SettingError(f"env_config.{name}", "is missing, and the env has no default for it. Give it a value.")


@dataclass(frozen=True)
class Registration:
    factory: Callable[..., Any]
    time_limit: int | None = None
    wrappers: tuple[Wrapper, ...] = ()
    frame_stack: int = 1


class Registry:
    """Takes this process's registrations along to a worker, for a factory that makes its env by an id."""

    def __init__(self, packed: list[tuple[str, str, Any]] | None = None) -> None:
        self._packed = packed or []

    def __reduce__(self) -> tuple[Any, ...]:
        packed = []
        for library, name in _REGISTRIES:
            for spec in list(getattr(sys.modules.get(library), name, {}).values()):
                if library == "pettingzoo" and spec.namespace in _FAMILIES:
                    continue  # importing it registers them
                with suppress(Exception):  # most are of no concern to the run, and must not stand in its way
                    packed.append((library, name, copied(pack(_importing_nothing(_travelling(spec))))))
        return Registry, (self._packed or packed,)

    @contextmanager
    def installed(self) -> Iterator[None]:
        while self._packed:
            library, name, parts = self._packed.pop()
            with suppress(Exception):
                spec = unpack(parts)
                getattr(importlib.import_module(library), name)[spec.id] = spec
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")  # by a package that the factory imports
            yield


def looks_like_an_id(name: str) -> bool:
    return name in gymnasium.registry or "/" in name or "-v" in name or bool(re.search(r"_v\d+$", name))


def find_registration(name: str, config: Mapping[str, Any]) -> Registration:
    if name.startswith("ALE/") or (name not in gymnasium.registry and "NoFrameskip" in name):
        import_extra("ale_py", "atari", name)
    elif name not in gymnasium.registry and _OLD_ATARI_ID.fullmatch(name) and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    if name in gymnasium.registry:
        return _of_gymnasium(gymnasium.registry[name], config)
    if factory := _of_pettingzoo(name) or _of_mpe(name):
        return Registration(factory)
    if "-v" in name and not _versions_of(name):
        register_from_packages(name)
    if name in gymnasium.registry:
        return _of_gymnasium(gymnasium.registry[name], config)
    versions = _versions_of(name)
    hint = f" Did you mean {versions[-1]}?" if versions else suggestion(name, gymnasium.registry)
    if name.endswith(".py"):
        hint = f" Name the class or function in it: {name}:NAME."
    elif hint and not versions and "-v" in name:
        hint += f" If a package or a file registers it, write package:{name} or file.py:{name}."
    remedy = hint or " Give a Gymnasium or PettingZoo id, package:ID, package.module:factory or file.py:factory."
    raise SettingError("env", f"is {name!r}, which is not a known env.{remedy}")


def _versions_of(name: str) -> list[str]:
    base = name.rpartition("-v")[0] or name
    return sorted(known for known in gymnasium.registry if known.rpartition("-v")[0].lower() == base.lower())


def _of_gymnasium(spec: EnvSpec, config: Mapping[str, Any]) -> Registration:
    entry = spec.entry_point
    if has_standard_preprocessing(spec):
        check_arguments(atari := partial(make_atari, spec), config)
        return Registration(atari, spec.max_episode_steps, frame_stack=4)
    if getattr(entry, "__module__", "") == "gymnasium.envs":  # a retired id, which only raises
        newest = max(known for known, other in gymnasium.registry.items() if other.name == spec.name)
        raise SettingError("env", f"is {spec.id}, which Gymnasium has retired. Use {newest}.")
    for prefix, (module, extra) in _EXTRAS.items():
        if str(entry).startswith(prefix) and importlib.util.find_spec(module) is None:
            raise missing_extra(spec.id, extra)
    if entry is None:
        raise SettingError("env", f"is {spec.id}, which is registered without an entry point. Give it one.")
    check_arguments(Reference.find("env", entry, Path.cwd()).load(), {**spec.kwargs, **config})
    bare = replace(_travelling(spec), max_episode_steps=None, additional_wrappers=())
    listed = [(it, Reference.find("env", it.entry_point, Path.cwd())) for it in spec.additional_wrappers]
    wrappers = (Wrapper(Reference("env", partial(_with_registered_wrappers, listed))),) if listed else ()
    return Registration(partial(_make_gymnasium, bare), spec.max_episode_steps, wrappers)


def _with_registered_wrappers(listed: list[tuple[WrapperSpec, Reference]], env: gymnasium.Env) -> gymnasium.Env:
    """A spec that was copied from an env starts with the wrappers that its entry point puts on anyway."""
    there = [it.name for it in env.spec.additional_wrappers] if env.spec else []
    skipped = len(there) if there == [spec.name for spec, _ in listed[: len(there)]] else 0
    for spec, code in listed[skipped:]:
        if spec.kwargs is None:
            problem = f"is registered with the wrapper {spec.name}, but no kwargs."
            raise SettingError("env", f"{problem} Give it some, or {{}}.")
        env = code.load()(env=env, **copy.deepcopy(spec.kwargs))
    return env


def _make_gymnasium(spec: EnvSpec, /, **arguments: Any) -> gymnasium.Env:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return gymnasium.make(spec, disable_env_checker=True, **arguments)


def _travelling(spec: Any) -> Any:
    """What only this process can import, such as the script or a file, travels as the object."""
    if not isinstance(spec.entry_point, str) or spec.entry_point.partition(":")[0] not in sys.modules:
        return spec
    return replace(spec, entry_point=Reference.find("env", spec.entry_point, Path.cwd()).target)


def _importing_nothing(spec: Any) -> Any:
    """Its entry point is unpacked only if it is called."""
    if not callable(spec.entry_point):
        return spec
    return replace(spec, entry_point=partial(_call_packed, copied(pack(spec.entry_point))))


def _call_packed(parts: Parts, /, **arguments: Any) -> Any:
    return unpack(parts)(**arguments)


def _of_pettingzoo(name: str) -> Callable[..., Any] | None:
    """Takes `classic/tictactoe-v3` and `tictactoe_v3` alike. Board games are played in turns, the rest in parallel."""
    if importlib.util.find_spec("pettingzoo") is None:
        if not name.startswith(_MPE_NAMES) and (name.startswith(("classic/", "butterfly/", "sisl/")) or "_v" in name):
            raise missing_extra(f"{name}, if it is a PettingZoo env,", "pettingzoo")
        return None
    pettingzoo, wanted = importlib.import_module("pettingzoo"), re.sub(r"_v(?=\d+$)", "-v", name)
    kinds = dict.fromkeys(pettingzoo.aec_registry, "aec")
    kinds |= {it: "parallel" for it in pettingzoo.parallel_registry if not (it in kinds and it.startswith("classic/"))}
    matches = [wanted] if wanted in kinds else [known for known in kinds if known.rpartition("/")[2] == wanted]
    if len(matches) > 1:
        raise SettingError("env", f"is {name}, which may mean {' or '.join(matches)}. Give the whole id.")
    if not matches:
        return None
    spec = getattr(pettingzoo, f"{kinds[matches[0]]}_registry")[matches[0]]
    return partial(pettingzoo.make, kinds[spec.id], _travelling(spec))


def _of_mpe(name: str) -> Callable[..., Any] | None:
    if not name.startswith(_MPE_NAMES):
        return None
    import_extra("mpe2", "pettingzoo", name)
    short = name.rpartition("/")[2].replace("-v", "_v")
    known = short.isidentifier() and importlib.util.find_spec(f"mpe2.{short}")
    return importlib.import_module(f"mpe2.{short}").parallel_env if known else None
