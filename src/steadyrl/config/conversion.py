"""Converts another library's config key by key, and reports what became of each key."""

import dataclasses
import functools
import re
import reprlib
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium
from pydantic import Field, create_model

from steadyrl.core.documents import Document
from steadyrl.core.errors import SettingError
from steadyrl.core.settings import Live, Scheduled, Settings
from steadyrl.core.validation import validate

Fate = Literal["carried over", "changed", "not needed", "unsupported", "untouched default"]

_WIDTH = 110
_ORDER = ("env", "env_config", "max_episode_steps", "seed", "num_envs", "collect_steps", "stop", "algorithm", "model")
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class Entry(NamedTuple):
    key: str
    value: Any
    fate: Fate
    detail: str


@dataclass(frozen=True)
class Conversion:
    """Another library's config, converted. Printing it says what became of each key, as `entries` and `notes` do."""

    name: str
    _document: Document = field(repr=False)
    entries: list[Entry] = field(repr=False)
    _defaults: dict[str, Any] = field(repr=False)  # the library's, by our keys, where the source was silent
    notes: list[str] = field(repr=False)
    _library: str = field(repr=False)

    @property
    def config(self) -> dict[str, Any]:
        """The config to give to `Trainer`, or to `tune.run` if it has ranges."""
        return self._document.data

    @property
    def unsupported(self) -> list[Entry]:
        """The entries for the keys that were left out, since steadyrl has nothing like them."""
        return self._with("unsupported")

    def __str__(self) -> str:
        lines = [f"{self.name}: {len(self.entries)} keys"]
        for fate in ("carried over", "changed", "not needed", "unsupported"):
            told = [f"{_short(it.key)}: {brief(it.value)} -> {it.detail}" for it in self._with(fate)]
            lines += _block(f"{fate.capitalize()} ({len(told)})", told)
        untouched = [_short(entry.key) for entry in self._with("untouched default")]
        lines += _block(f"Untouched defaults ({len(untouched)})", [", ".join(untouched)])
        written = ", ".join(f"{key}={brief(value)}" for key, value in self._defaults.items())
        lines += _block(f"Written in to match {self._library}'s defaults", [written])
        return "\n".join(lines + _block("Notes", self.notes))

    def _with(self, fate: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.fate == fate]


def brief(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) and value.isprintable() and len(value) < 200 else _BRIEF.repr(value)


def current_env_id(name: str) -> str:
    """For an id that Gymnasium has retired, that of the env's latest version."""
    base, spec = re.fullmatch(r"(.+)-v\d+", name), gymnasium.registry.get(name)
    versions = {own.version or 0: own.id for own in gymnasium.registry.values() if base and own.name == base[1]}
    is_retired = spec is None or getattr(spec.entry_point, "__module__", "") == "gymnasium.envs"
    return versions[max(versions)] if versions and is_retired else name


def _short(key: str) -> str:
    return key.removeprefix("config.")


def _block(heading: str, paragraphs: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, "  ", "      ", break_long_words=False, break_on_hyphens=False)
    lines = [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]
    return ["", heading, *lines] if lines else []


Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[Scheduled, Live(least=0)]
Layers = list[Size]


class Found(NamedTuple):
    value: Any
    key: str | None  # none: the source is silent, and this is the library's default


class KeyMapper:
    """Setting one of our keys also records what became of the library's, so that none is dropped.

    `given` is the source by dotted path. `untouched` are its keys that only spell out a default.
    """

    def __init__(self, library: str, given: dict[str, Any], untouched: Collection[str] = ()) -> None:
        self.library, self.given, self.untouched = library, given, untouched
        self.config: dict[str, Any] = {}  # by dotted path
        self.sources: dict[str, str] = {}
        self.defaults: dict[str, Any] = {}
        self.notes: list[str] = []
        self.entries: dict[str, Entry] = {}
        self.asked: set[str] = set()  # every name that was looked for, by which a misspelt key gets a hint

    def key_of(self, name: str) -> str | None:
        """Where in `given` a name would be, unless it is to count as absent."""
        return name

    def has(self, *names: str) -> bool:
        return bool(self._present(names, None))

    def read(self, kind: Any, default: Any, *names: str, nullable: bool = False) -> Found:
        """The first of several spellings that is there. A null is absent unless it is `nullable`."""
        keys = self._present(names, ... if nullable else None)
        if not keys:
            return Found(default, None)
        for other in keys[1:]:
            self.record(other, "not needed", f"{_short(keys[0])} overrides it")
        try:
            return Found(validate(_model(kind), {"value": self.given[keys[0]]}).value, keys[0])
        except SettingError as error:
            raise SettingError(keys[0], error.problem) from None

    def put(self, target: str, value: Any, *origins: Found, how: str = "") -> None:
        """Sets one of our keys. With `how`, its origins count as changed."""
        self.config[target] = value = _as_lists(value)
        keys = [origin.key for origin in origins if origin.key]
        if all(key in self.untouched for key in keys):
            self.defaults[target] = value
        for key in keys:
            self.sources.setdefault(target, key)
            detail = f"{target}={brief(value)} ({how})" if how else target
            earlier = self.entries.get(key)
            if earlier and earlier.fate in ("carried over", "changed"):
                self.record(key, "changed" if how else earlier.fate, f"{earlier.detail}; {detail}")
            elif not (earlier and earlier.fate == "unsupported"):
                self.record(key, "changed" if how else "carried over", detail)

    def carry(self, target: str, kind: Any, default: Any, *names: str, nullable: bool = False) -> Any:
        """With no default, a key that is absent stays so."""
        found = self.read(kind, default, *names, nullable=nullable)
        if found.key or default is not None or nullable:
            self.put(target, found.value, found)
        return found.value

    def drop(self, why: str, *names: str) -> None:
        for key in self._present(names, None):
            self.record(key, "not needed", why)

    def record(self, key: str | None, fate: Fate, detail: str) -> None:
        if key is not None:
            value = "..." if key.endswith("api_key") else self.given[key]
            is_quiet = key in self.untouched and fate != "unsupported"  # a default may clash with another key
            self.entries[key] = Entry(key, value, "untouched default" if is_quiet else fate, detail)

    def unread(self) -> list[str]:
        """The keys that have no fate yet."""
        return [key for key in self.given if key not in self.entries]

    def conversion(self, name: str, source: Document) -> Conversion:
        """A mistake in the converted config is reported at the line of `source` that it came from."""
        origins = {target: source.where(key) for target, key in self.sources.items()} | {"": source.origins[""]}
        document = dataclasses.replace(source, data=_nested(self.config), origins=origins)
        entries = [self.entries[key] for key in dict.fromkeys([*self.given, *self.entries])]
        return Conversion(name, document, entries, self.defaults, self.notes, self.library)

    def _present(self, names: tuple[str, ...], absent: Any) -> list[str]:
        self.asked.update(names)
        found = [key for key in filter(None, map(self.key_of, names)) if self.given.get(key, absent) is not absent]
        return sorted(found, key=lambda key: key in self.untouched)


@functools.cache
def _model(kind: Any) -> Any:
    return create_model("Value", __base__=Settings, value=(kind, ...))


def _as_lists(value: Any) -> Any:
    return [_as_lists(inner) for inner in value] if type(value) in (list, tuple) else value


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, last = path.split(".", 1 if path.startswith("env_config.") else -1)
        section = data
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return {key: data[key] for key in (*_ORDER, *data) if key in data}
