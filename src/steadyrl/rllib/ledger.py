"""The keys of one experiment. Reading one and saying what became of it are one act, so that none is dropped."""

import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import Annotated, Any, NamedTuple

from pydantic import Field, create_model

from steadyrl.core.errors import SettingError
from steadyrl.core.settings import Live, Scheduled, Settings
from steadyrl.core.tree import dotted
from steadyrl.core.validation import validate
from steadyrl.rllib.account import Entry, Fate, brief

Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[Scheduled, Live(least=0)]
Layers = list[Size]

_KEPT_WHOLE = (
    "env_config",
    "policies",
    "custom_model_config",
    "tf_session_args",
    "local_tf_session_args",
    "stats_cls_lookup",
)
_MAY_BE_MINUS_ONE = ("stop.", "config.v_m", "config.target_entropy")  # elsewhere RLlib marks a retired key with -1
_KEYS_OF_A_DUMP = 90  # no one writes so many by hand


class Found(NamedTuple):
    value: Any
    key: str | None  # none: the source is silent, and this is RLlib's default


class Ledger:
    """Names are of keys under `config`, or with a leading slash, of the experiment's own."""

    def __init__(self, experiment: Mapping[str, Any], algorithm: str) -> None:
        self.algorithm, self.given = algorithm, dotted(experiment, whole=_is_one_value)
        self.config: dict[str, Any] = {}  # by dotted path
        self.sources: dict[str, str] = {}
        self.defaults: dict[str, Any] = {}
        self.notes: list[str] = []
        self.entries: dict[str, Entry] = {}
        self.rllib_defaults = _rllib_defaults(algorithm)
        is_dump = len(self.given) > _KEYS_OF_A_DUMP
        self._untouched = {key for key in self.given if is_dump and self.is_default(key)}

    def is_default(self, key: str) -> bool:
        value = self.given[key]
        return self._is_retired(key) or (key in self.rllib_defaults and _comparable(value) == self.rllib_defaults[key])

    def has(self, *names: str) -> bool:
        return bool(self._present(names, None))

    def read(self, kind: Any, default: Any, *names: str, nullable: bool = False) -> Found:
        """The first of several spellings that is there."""
        keys = self._present(names, ... if nullable else None)
        if not keys:
            return Found(default, None)
        for other in keys[1:]:
            self.settle(other, "not needed", f"{keys[0].removeprefix('config.')} overrides it")
        try:
            return Found(validate(_model(kind), {"value": self.given[keys[0]]}).value, keys[0])
        except SettingError as error:
            raise SettingError(keys[0], error.problem) from None

    def put(self, target: str, value: Any, *origins: Found, how: str = "") -> None:
        """Sets one of our keys. With `how`, its origins count as changed."""
        self.config[target] = value = _as_lists(value)
        keys = [origin.key for origin in origins if origin.key]
        if all(key in self._untouched for key in keys):
            self.defaults[target] = value
        for key in keys:
            self.sources.setdefault(target, key)
            detail = f"{target}={brief(value)} ({how})" if how else target
            if (earlier := self.entries.get(key)) and earlier.fate in ("carried over", "changed"):
                self.settle(key, "changed" if how else earlier.fate, f"{earlier.detail}; {detail}")
            else:
                self.settle(key, "changed" if how else "carried over", detail)

    def carry(self, target: str, kind: Any, default: Any, *names: str, nullable: bool = False) -> Any:
        """With no default, a key that is absent stays so."""
        found = self.read(kind, default, *names, nullable=nullable)
        if found.key or default is not None or nullable:
            self.put(target, found.value, found)
        return found.value

    def drop(self, why: str, *names: str) -> None:
        for key in self._present(names, None):
            self.settle(key, "not needed", why)

    def settle(self, key: str | None, fate: Fate, detail: str) -> None:
        if key is not None:
            value = "..." if key.endswith("api_key") else self.given[key]
            self.entries[key] = Entry(key, value, "untouched default" if key in self._untouched else fate, detail)

    def _is_retired(self, key: str) -> bool:
        return type(self.given[key]) is int and self.given[key] == -1 and not key.startswith(_MAY_BE_MINUS_ONE)

    def _present(self, names: tuple[str, ...], absent: Any) -> list[str]:
        keys = (name[1:] if name.startswith("/") else f"config.{name}" for name in names)
        found = [
            key for key in keys if key in self.given and self.given[key] is not absent and not self._is_retired(key)
        ]
        return sorted(found, key=lambda key: key in self._untouched)


def _is_one_value(path: str, section: Mapping[Any, Any]) -> bool:
    return type(section) is not dict or not section or path.rpartition(".")[2] in _KEPT_WHOLE


@functools.cache
def _model(kind: Any) -> Any:
    return create_model("Value", __base__=Settings, value=(kind, ...))


@functools.cache
def _rllib_defaults(algorithm: str) -> dict[str, Any]:
    """What `to_dict()` gives in Ray 2.61. A class or function stands there as <its name>."""
    known = json.loads((resources.files(__package__) / "defaults.json").read_bytes())
    return {f"config.{key}": value for key, value in (known["common"] | known.get(algorithm, {})).items()}


def _comparable(value: Any) -> Any:
    return json.loads(json.dumps(value, skipkeys=True, default=_name_of))


def _name_of(value: Any) -> str:
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>"


def _as_lists(value: Any) -> Any:
    return [_as_lists(inner) for inner in value] if isinstance(value, list | tuple) else value
