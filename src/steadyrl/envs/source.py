"""What `env` in a config means: a registered id, a factory in a module or a file, or a callable."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.references import Reference, name_of, parameters_of
from steadyrl.core.spaces import SpaceSettings
from steadyrl.core.tensor_env import TensorEnv
from steadyrl.envs.factories import (
    Registry,
    call_factory,
    check_arguments,
    find_registration,
    looks_like_an_id,
    takes_any_key,
)
from steadyrl.envs.foreign.launch import find_launch, is_foreign
from steadyrl.envs.wrappers import Wrapper, with_time_limit, wrap


class _TorchDefaults:
    """Takes the script's default dtype along to a worker, for an env that computes with torch."""

    def __init__(self, dtype: Any = None) -> None:
        if dtype is not None:
            sys.modules["torch"].set_default_dtype(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        torch = sys.modules.get("torch")
        return _TorchDefaults, (torch.get_default_dtype() if torch else None,)


@dataclass(frozen=True)
class EnvSource:
    """Builds one env. It is found once, in the driver, and sent to the workers."""

    # These come first, so that they are unpickled first. `named` is as the config has it.
    torch_defaults: _TorchDefaults = field(default_factory=_TorchDefaults, kw_only=True, compare=False, repr=False)
    named: str | Reference | Mapping[str, Any] = field(default="", kw_only=True)
    factory: Reference
    config: Mapping[str, Any]
    time_limit: int | None = None  # the registered one, where the rollout worker applies it in place of a wrapper
    frame_stack: int = 1  # the default
    global_state: bool = False  # add it to the observations, for a centralised critic
    wrappers: tuple[Wrapper, ...] = ()  # the registration's, then the config's
    max_episode_steps: int | None = None  # the config's, to which the env's own limit gives way
    spaces: SpaceSettings = field(default_factory=SpaceSettings)
    registry: Registry = field(default_factory=Registry, compare=False, repr=False)

    @classmethod
    def find(
        cls,
        env: Any,
        config: Mapping[str, Any],
        folder: Path,
        wrappers: Sequence[Wrapper] = (),
        max_episode_steps: int | None = None,
    ) -> "EnvSource":
        source = cls._unwrapped(env, config, folder)
        source = replace(source, wrappers=(*source.wrappers, *wrappers), max_episode_steps=max_episode_steps)
        if source.wrappers and source.time_limit:  # as in gymnasium.make, it lies under the wrappers, which may read it
            limit = Wrapper("TimeLimit", {"max_episode_steps": max_episode_steps or source.time_limit})
            return replace(source, wrappers=(limit, *source.wrappers), time_limit=None)
        return source

    @classmethod
    def _unwrapped(cls, env: Any, config: Mapping[str, Any], folder: Path) -> "EnvSource":
        if is_foreign(env):
            launch, named = find_launch(env, folder)
            return cls(Reference("env", launch), config, named=named)
        if isinstance(env, str) and ":" not in env:
            return cls._registered(env, config, env)
        reference = Reference.find("env", env, folder)
        if isinstance(reference.target, str):
            name, module = reference.target.rpartition(":")[2], reference.module()
            if not hasattr(module, name.partition(".")[0]) and looks_like_an_id(name):
                return cls._registered(name, config, reference)
        if not callable(factory := reference.load()):
            raise SettingError("env", f"is {env}, which is no class or function. Name one that returns an env.")
        check_arguments(factory, config)
        return cls(reference, config, named=reference)

    @classmethod
    def _registered(cls, name: str, config: Mapping[str, Any], named: str | Reference) -> "EnvSource":
        found = find_registration(name, config)
        factory = Reference("env", found.factory)
        return cls(factory, config, found.time_limit, found.frame_stack, wrappers=found.wrappers, named=named)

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
        factory = self.factory.load()
        with self.registry.installed():
            env = call_factory(factory, self.config, index)
        if isinstance(env, TensorEnv):
            _refuse_for_tensors(self, factory)
        elif callable(step := getattr(env, "step", None)) and [*parameters_of(step)] == ["state", "action", "noise"]:
            raise SettingError("env", "has the step of a tensor env, but is none. Derive it from steadyrl.TensorEnv.")
        env = wrap(env, [_told(it, index) for it in self.wrappers]) if self.wrappers else env
        return with_time_limit(env, self.max_episode_steps) if self.max_episode_steps else env

    def watch(self, env: Any, *methods: str) -> None:
        """A video's source films `env` after each call of these."""


def _told(wrapper: Wrapper, index: int) -> Wrapper:
    """Like an env, a wrapper of the user's may ask for `env_index`."""
    asks = isinstance(wrapper.code, Reference) and "env_index" in parameters_of(wrapper.code.load())
    return replace(wrapper, arguments={"env_index": index, **wrapper.arguments}) if asks else wrapper


def _refuse_for_tensors(source: EnvSource, factory: Any) -> None:
    if source.wrappers:
        raise SettingError("wrappers", "cannot go round a tensor env. Subclass it, and override its methods.")
    if "env_index" in parameters_of(factory):
        raise SettingError("env", "takes env_index, but one tensor env serves many rows. Vary them in reset, by noise.")


def check_reconfigurable(source: EnvSource, key: str) -> None:
    """A misspelt setting must be refused when it is set, not at the env's next reset."""
    parameters = parameters_of(factory := source.factory.load())
    if key not in source.config and key not in parameters and not takes_any_key(factory):
        raise SettingError(f"env_config.{key}", f"is not an argument of the env.{suggestion(key, parameters)}")
