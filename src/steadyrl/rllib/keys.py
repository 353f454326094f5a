"""RLlib's keys: how they are spelt, whose they are, and their defaults."""

import functools
import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from steadyrl.config.conversion import KeyMapper
from steadyrl.core.tree import dotted
from steadyrl.rllib.plain import is_printed, name_of
from steadyrl.rllib.stacks import SWITCHES, decide_stack, is_ignored

_KEPT_WHOLE = (
    "env_config",
    "policies",
    "custom_resources_per_env_runner",
    "custom_resources_per_worker",
    "custom_model_config",
    "tf_session_args",
    "local_tf_session_args",
    "stats_cls_lookup",
)
_MAY_BE_MINUS_ONE = ("stop.", "config.v_m", "config.target_entropy")  # elsewhere RLlib marks a retired key with -1
_OFFLINE = ("bc", "marwil", "iql", "cql")
_WHO_IS_EVALUATED = ("evaluation_config.policies", "evaluation_config.policy_mapping_fn")
_KEYS_OF_A_DUMP = 90  # no one writes so many by hand
_SPELLINGS = {
    "model_config_dict": "model_config",
    "lambda_": "lambda",
    "input_": "input",
    "callbacks_class": "callbacks",
    "framework_str": "framework",
    "custom_evaluation_function": "custom_eval_function",
}
# Sections whose keys override the config's own, for all policies or for one. The later wins.
_OVERRIDES = (
    re.compile(r"rl_module_spec\.()(model_config\..*)"),
    re.compile(r"(?:policies|algorithm_config_overrides_per_module)\.([^.]+)\.(?:config\.)?(.*)"),
    re.compile(r"rl_module_spec\.(?:rl_)?module_specs\.([^.]+)\.(.*)"),
)


class Name(NamedTuple):
    """What a key means: its name in Ray 2.61 without a leading underscore, and the one policy that it is for."""

    name: str
    policy: str | None = None
    rank: int = 0

    @classmethod
    def of(cls, key: str, *, is_offline: bool) -> "Name":
        """An offline run plays only in evaluations, so who plays there is all that there is to say."""
        if not key.startswith("config."):
            return cls(f"/{key}")
        name = _respelt(key.removeprefix("config.").removeprefix("multiagent."))
        if is_offline and name.startswith(_WHO_IS_EVALUATED):
            return cls.of(key.replace("evaluation_config.", "", 1), is_offline=False)._replace(rank=len(_OVERRIDES) + 1)
        for rank, pattern in enumerate(_OVERRIDES, 1):
            if found := pattern.fullmatch(name):
                own = _respelt(found[2])
                is_spec = name.startswith("rl_module_spec") and not own.startswith("model_config")
                return cls(f"rl_module_spec.{own}" if is_spec else own, found[1] or None, rank)
        return cls(name)


class Mapper(KeyMapper):
    """Reads by `Name`, and only what the config's API stack reads. With a leading slash, a name is the experiment's.

    With `policy`, that policy's overrides apply.
    """

    def __init__(
        self, experiment: Mapping[str, Any], algorithm: str, *, is_atari: bool = False, policy: str | None = None
    ) -> None:
        self.is_offline = algorithm in _OFFLINE
        given, meaning = dotted(experiment, whole=_is_one_value), functools.partial(Name.of, is_offline=self.is_offline)
        for key in [key for key in given if meaning(key).name == "policies" and isinstance(given[key], dict)]:
            given |= dotted({name: it for name, it in given[key].items() if it}, f"{key}.", _is_one_value)
        super().__init__("RLlib", given)
        self.experiment, self.algorithm, self.is_atari = experiment, algorithm, is_atari
        self.rllib_defaults = _rllib_defaults(algorithm)
        self.names = {key: meaning(key) for key in given}
        is_dump = sum(not it.rank and "model_config" not in it.name for it in self.names.values()) > _KEYS_OF_A_DUMP
        # A DefaultModelConfig spells out all of its fields, as a dump does.
        self.untouched = {
            key
            for key, it in self.names.items()
            if (is_dump or (it.name.startswith("model_config.") and self._is_whole(key))) and self.is_default(key)
        }
        own = (key for key, it in self.names.items() if it.policy in (None, policy) and not self._is_retired(key))
        ranked = sorted(own, key=lambda key: (self.names[key].rank, key not in self.untouched, given[key] is not None))
        self.keys = {self.names[key].name: key for key in ranked}
        self.stack, self.why_stack = "old", ""  # so that the switches can be read
        values = {it.name: given[key] for key, it in self.names.items() if it.name not in SWITCHES}
        values |= {name: self.read(bool, None, name).value for name in SWITCHES if self.has(name)}
        self.stack, self.why_stack = decide_stack(values, algorithm, is_dump=is_dump, is_atari=is_atari)

    @property
    def is_new(self) -> bool:
        return self.stack == "new"

    def for_policy(self, policy: str) -> "Mapper":
        return Mapper(self.experiment, self.algorithm, is_atari=self.is_atari, policy=policy)

    def key_of(self, name: str) -> str | None:
        return None if self.ignores(name) else self.keys.get(name)

    def ignores(self, name: str) -> bool:
        return is_ignored(name, self.stack, self.algorithm)  # type: ignore[arg-type]

    def under(self, prefix: str) -> list[str]:
        return [name for name in self.keys if name.startswith(prefix)]

    def rename(self, algorithm: str) -> None:
        """For where our name of the algorithm is not RLlib's."""
        self.config["algorithm.name"] = algorithm
        if algorithm != self.algorithm:
            self.record("run", "changed", f"algorithm.name={algorithm}")

    def remove(self, target: str, why: str) -> None:
        """Takes back one of our keys that turns out to have no use."""
        del self.config[target]
        self.defaults.pop(target, None)
        self.record(self.sources.pop(target, None), "not needed", why)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def is_default(self, key: str) -> bool:
        name = self.names[key].name
        return self._is_retired(key) or _comparable(self.given[key]) == self.rllib_defaults.get(name, ...)

    def _is_retired(self, key: str) -> bool:
        return type(self.given[key]) is int and self.given[key] == -1 and not key.startswith(_MAY_BE_MINUS_ONE)

    def _is_whole(self, key: str) -> bool:
        return f"{key.rpartition('.')[0]}.fcnet_bias_initializer_kwargs" in self.given


def _respelt(name: str) -> str:
    first, dot, rest = name.removeprefix("_").partition(".")
    return _SPELLINGS.get(first, first) + dot + rest


def _is_one_value(path: str, section: Mapping[Any, Any]) -> bool:
    *_, parent, name = "", *path.split(".")
    is_users = name in _KEPT_WHOLE or name.endswith(("_space", "_kwargs")) or _respelt(parent) == "model_config"
    return is_users or type(section) is not dict or not section


@functools.cache
def _rllib_defaults(algorithm: str) -> dict[str, Any]:
    """What `to_dict()` and `DefaultModelConfig` give in Ray 2.61. A class or function stands there as <its name>."""
    known = json.loads((resources.files(__package__) / "defaults.json").read_bytes())
    return {_respelt(key): value for key, value in (known["common"] | known.get(algorithm, {})).items()}


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(inner) for inner in value]
    is_plain = isinstance(value, str | int | float | None) and not is_printed(value)
    return value if is_plain else f"<{name_of(value)}>"
