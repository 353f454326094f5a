"""The settings `wrappers` and `max_episode_steps`: reading them, and putting them round an env of any kind."""

import copy
import importlib
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.references import Reference, name_of, parameters_of, takes_keywords, user_traceback
from steadyrl.envs.layers import close_env, is_wrapper, layers_of, outer_layers
from steadyrl.envs.multi import has_several_agents
from steadyrl.envs.old_gym import AsGymnasium, modernised

KEY = "wrappers"
_SINGLE, _VECTOR, _SEVERAL = "gymnasium.wrappers", "gymnasium.wrappers.vector", "pettingzoo.utils.wrappers"
_EXAMPLE = "Write each as NAME or as NAME: {ARGUMENT: VALUE}, as in [ClipAction, {DelayObservation: {delay: 2}}]."
_LIMIT = "max_episode_steps"


@dataclass(frozen=True)
class Wrapper:
    code: str | Reference  # a bare name is looked up in the library of the env's kind
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        target = self.code.target if isinstance(self.code, Reference) else self.code
        return (target if isinstance(target, str) else name_of(target)).rpartition(":")[2]

    def written(self) -> Any:
        """As a run's config has it."""
        return [self.code, dict(self.arguments)] if self.arguments else self.code

    def load(self, library: str) -> Any:
        """None if it is a bare name that the library lacks."""
        if isinstance(self.code, Reference):
            return self.code.load()
        return getattr(importlib.import_module(library), self.code, None) if self.code in _names(library) else None

    def around(self, env: Any, library: str) -> Any:
        if (make := self.load(library)) is None:
            raise SettingError(KEY, f"names {self.name}, but {library}, which suits this env, has no such wrapper.")
        arguments = {key: _as_taken(make, key, value) for key, value in self.arguments.items()}
        try:
            wrapped = make(env, **arguments)
        except InputError:
            raise
        except Exception as error:
            problem = f"names {self.name}, which cannot wrap this {type(env).__name__}."
            raise SettingError(KEY, f"{problem} Correct it or its arguments:\n{user_traceback(error)}") from None
        if not hasattr(wrapped, "step"):
            raise SettingError(KEY, f"names {self.name}, which returns a {type(wrapped).__name__}. Return the env.")
        return wrapped


def read_wrappers(entries: Sequence[Any], folder: Path) -> tuple[Wrapper, ...]:
    return tuple(_read(*_split(entry), folder) for entry in entries)


def with_paths_from(folder: Path, entries: Any) -> Any:
    """The setting, with the files that it names given by their whole paths."""

    def whole(value: Any) -> Any:
        is_file = isinstance(value, str) and value.rpartition(":")[0].endswith(".py")
        return str(folder / Path(value).expanduser()) if is_file else value

    pairs = [_split(entry) for entry in as_list(entries)]
    return [[whole(code), {key: whole(it) for key, it in own.items()}] if own else whole(code) for code, own in pairs]


def as_list(entries: Any) -> Sequence[Any]:
    """One wrapper needs no list round it."""
    return entries if isinstance(entries, list | tuple) else () if entries is None else [entries]


def wrap(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    """The first is the innermost."""
    if not hasattr(env, "step"):
        raise SettingError(KEY, "needs an env in Python. Wrap one in another program there, or remove the setting.")
    try:
        for wrapper in wrappers:
            if isinstance(env, VectorEnv):
                env = _wrap_vector(env, wrapper)
            elif has_several_agents(env):
                env = wrapper.around(env, _SEVERAL)
            else:
                env = wrapper.around(env if isinstance(env, gymnasium.Env) else AsGymnasium(modernised(env)), _SINGLE)
    except InputError:
        close_env(env)
        raise
    return env


def _wrap_vector(vector: VectorEnv, wrapper: Wrapper) -> VectorEnv:
    """A wrapper of single envs goes round each of them, where the vector is made of such."""
    found = wrapper.load(_VECTOR)
    if found is not None and not (isinstance(found, type) and issubclass(found, gymnasium.Wrapper)):
        return wrapper.around(vector, _VECTOR)
    if type(vector) is SyncVectorEnv:
        makers: list[Any] = [partial(wrap, env, [wrapper]) for env in vector.envs]
        vector.closed = True  # its envs live on in the new one
        return SyncVectorEnv(makers, vector.copy, vector.observation_mode, vector.autoreset_mode)
    if type(vector) is AsyncVectorEnv:
        vector.close()
        options = {key: getattr(vector, key) for key in ("shared_memory", "copy", "context", "observation_mode")}
        makers = [partial(_made_and_wrapped, make, wrapper) for make in vector.env_fns]
        return AsyncVectorEnv(makers, autoreset_mode=vector.autoreset_mode, **options)
    problem = f"names {wrapper.name}, which wraps single envs, but the env is by then a {type(vector).__name__}."
    raise SettingError(KEY, f"{problem} Put it before the vector's own wrappers, or use one from {_VECTOR}.")


def _made_and_wrapped(make: Callable[[], Any], wrapper: Wrapper) -> Any:
    return wrap(make(), [wrapper])


def _split(entry: Any) -> tuple[Any, dict[str, Any]]:
    code, arguments = entry, None
    if isinstance(entry, Mapping) and len(entry) == 1:
        [(code, arguments)] = entry.items()
    elif isinstance(entry, list | tuple) and len(entry) == 2:
        code, arguments = entry
    if not (isinstance(code, str | Reference) or callable(code)) or not isinstance(arguments, Mapping | None):
        raise SettingError(KEY, f"has the entry {entry!r}, which is no wrapper. {_EXAMPLE}")
    if isinstance(code, partial) and not code.args:  # it has no name that a run could store
        return code.func, {**code.keywords, **(arguments or {})}
    return code, dict(arguments or {})


def _read(code: Any, arguments: dict[str, Any], folder: Path) -> Wrapper:
    libraries = [_SINGLE, _VECTOR, _SEVERAL]
    if not isinstance(code, Reference) and (not isinstance(code, str) or ":" in code):
        code = Reference.find(KEY, code, folder)
    wrapper = Wrapper(code)
    if (make := next((found for it in libraries if (found := wrapper.load(it)) is not None), None)) is None:
        hint = suggestion(wrapper.name, [name for library in libraries for name in _names(library)])
        if "." in wrapper.name:
            hint = f" Did you mean {':'.join(wrapper.name.rsplit('.', 1))}?"
        remedy = hint or " Name any other as package.module:Class or file.py:Class."
        raise SettingError(KEY, f"names {wrapper.name}, which is no wrapper of Gymnasium or PettingZoo.{remedy}")
    if not callable(make):
        raise SettingError(KEY, f"names {wrapper.name}, which is no class or function. Name one that takes an env.")
    taken = list(parameters_of(make))[1:]
    for key in (key for key in arguments if key not in taken and not takes_keywords(make)):
        hint = suggestion(str(key), taken) or f" It takes: {', '.join(taken) or 'nothing'}."
        raise SettingError(KEY, f"gives {wrapper.name} the argument {key}, which it does not take.{hint}")
    for key, value in arguments.items():
        if "Callable" in _annotation(make, key) and (callable(value) or (isinstance(value, str) and ":" in value)):
            arguments[key] = Reference.find(KEY, value, folder)
            arguments[key].load()
    return Wrapper(code, arguments)


def _names(library: str) -> list[str]:
    return importlib.import_module(library).__all__ if importlib.util.find_spec(library.partition(".")[0]) else []


def _as_taken(make: Callable[..., Any], key: str, value: Any) -> Any:
    """YAML has neither tuples nor functions, so a parameter's annotation says where one is meant."""
    if isinstance(value, Reference):
        return value.load()
    annotation = _annotation(make, key).lower()
    if isinstance(value, list) and "tuple" in annotation and "list" not in annotation:
        value = tuple(value)
    return copy.deepcopy(value)


def _annotation(make: Callable[..., Any], key: str) -> str:
    return str(getattr(parameters_of(make).get(key), "annotation", ""))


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
    """An env that no `TimeLimit` of its own ends before `steps`. The rollout worker makes the cut."""
    if isinstance(env, VectorEnv):
        if isinstance(vector := env.unwrapped, SyncVectorEnv):
            vector.envs = [with_time_limit(own, steps) for own in vector.envs]
        elif isinstance(vector, AsyncVectorEnv):
            for spec in vector.get_attr("spec"):
                _refuse_shorter(getattr(spec, _LIMIT, None), steps, "the vector's envs have")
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
    wrappers = filter(is_wrapper, outer_layers(env))
    return [it for it in wrappers if vars(it).get("_max_episode_steps") and "_elapsed_steps" in vars(it)]


def _refuse_shorter(own: int | None, steps: int, whose: str) -> None:
    if own and own < steps:
        problem = f"is {steps}, but {whose} a limit of {own}, which cannot be raised from outside."
        raise SettingError(_LIMIT, f"{problem} Raise it where the env is made, or leave {_LIMIT} out.")
