"""How `env_config` reaches a factory, and what is refused before one is called."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.references import parameters_of

_WHOLE_MAPPING = ({"config"}, {"env_config"})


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
    parameters = parameters_of(factory)
    takes_keywords = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    return takes_keywords or set(parameters) - {"env_index"} in _WHOLE_MAPPING


def check_arguments(factory: Callable[..., Any], config: Mapping[str, Any]) -> None:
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
