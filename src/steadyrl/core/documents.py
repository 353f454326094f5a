"""A config before validation: plain values, and where each of them came from."""

import os
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import InputError, suggestion
from steadyrl.core.yaml_text import MAX_DEPTH, MAX_SIZE, TOO_DEEP, TOO_LARGE, YamlError, decode, read_yaml
from steadyrl.core.yaml_text import to_yaml as to_yaml

_ARGUMENT = re.compile(r"(^|\.)(env_config|wrappers)\..")  # the path of a value that must keep its type
CLAIM_ENDING = ".claim.yaml"
_CONFIG_ENDINGS, _CODE_ENDINGS = (".yaml", ".yml", ".json"), (".py", ".jl")
_RECIPES = Path(__file__).parents[1] / "recipes" / "shipped"


@dataclass(frozen=True)
class Document:
    data: dict[str, Any]
    folder: Path
    """Where the files that the config names are looked for."""
    origins: Mapping[str, str] = field(repr=False)
    """By dotted key; the empty key stands for the whole."""
    resolved: bool = False
    """A run wrote the file, with all its defaults."""
    trusted: bool = False
    """The user has opted in to running whatever code it names, and whatever its opponent holds."""

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Document":
        file = Path(path).expanduser()
        name = str(file)
        try:
            with file.open("rb") as stream:
                raw = stream.read(MAX_SIZE + 1)
        except FileNotFoundError:
            neighbours = (other.name for other in file.parent.glob("*"))
            raise InputError(f"{name} does not exist.{suggestion(file.name, neighbours)}") from None
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}. Give a YAML or JSON file.") from None
        if len(raw) > MAX_SIZE:
            raise InputError(f"{name} {TOO_LARGE}")
        try:
            data, lines = read_yaml(decode(raw, name))
        except YamlError as error:
            raise InputError(f"{name}:{error.line}: {error.problem}") from None
        origins = {key: f"{name}:{line}" for key, line in lines.items()}
        return cls(_copy({} if data is None else data, name), file.absolute().parent, origins | {"": name})

    @classmethod
    def of(cls, mapping: Mapping[str, Any], source: str = "config") -> "Document":
        return cls(_copy(mapping, source), Path.cwd(), {"": source})

    def trusting(self, trust_code: bool) -> "Document":
        return replace(self, trusted=self.trusted or trust_code)

    def where(self, key: str) -> str:
        """The origin of a dotted key, or of its nearest ancestor that is present."""
        while key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins[key]

    def is_recorded(self, key: str) -> bool:
        """Whether a run wrote this key, and nobody has asked for it since."""
        return self.resolved and self.where(key).startswith(f"{self.origins['']}:")

    def overridden(self, changes: Mapping[str, Any], source: str = "command line") -> "Document":
        data, origins = _copy(self.data, source), dict(self.origins)
        for key, value in _copy(changes, source).items():
            if key == "data" and isinstance(value, str | Path) and isinstance(data.get(key), dict):
                key = "data.path"  # the rest says how to read it
            *sections, name = parts = str(key).split(".")
            if not all(parts):
                raise InputError(f"{source}: '{key}' is not a setting's path. Write one such as algorithm.lr.")
            section = data
            for depth, part in enumerate(sections, 1):
                path, part = ".".join(sections[:depth]), _own_key(section, part)
                if section.get(part) is None or section[part] is True:  # `self_play: true` is its defaults
                    section[part] = {}
                    origins.setdefault(path, source)
                elif isinstance(section[part], str | Path):
                    section[part] = {"path" if path == "data" else "name": section[part]}
                elif not isinstance(section[part], dict) or (depth > 1 and _has_type(section[part])):
                    raise InputError(f"{source}: {key} cannot be set, since {path} has no keys. Set {path} whole.")
                section = section[part]
            section[_own_key(section, name)] = value
            origins = {path: place for path, place in origins.items() if not path.startswith(f"{key}.")}
            origins[key] = source
        return replace(self, data=_copy(data, source), origins=origins)

    def without(self, keys: Container[str]) -> "Document":
        return replace(self, data=_without(self.data, keys, ""))


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Reads `a.b=value` arguments, the values as in a file. Of two for one key, the later wins."""
    changes: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not key or not equals:
            raise InputError(f"command line: '{argument}' is not a setting. Write key=value, as in algorithm.lr=1e-4.")
        if not text:
            raise InputError(f"command line: {key} has no value. Write {key}=VALUE without spaces, or {key}=null.")
        if len(text) > MAX_SIZE:
            raise InputError(f"command line: {key} {TOO_LARGE}")
        changes.pop(key, None)
        try:
            changes[key] = read_yaml(text)[0]
        except YamlError as error:
            raise InputError(f"command line: {key}: {error.problem}") from None
    return _copy(changes, "command line")


def _without(section: Mapping[Any, Any], keys: Container[str], prefix: str) -> dict[Any, Any]:
    """A section goes with its last key."""
    kept = {}
    for name, value in section.items():
        rest = _without(value, keys, f"{prefix}{name}.") if isinstance(value, dict) else value
        if f"{prefix}{name}" not in keys and not (isinstance(value, dict) and value and not rest):
            kept[name] = rest
    return kept


def _own_key(section: dict[Any, Any], name: str) -> Any:
    """A path is text, but the key that it means may be a number."""
    return next((key for key in section if str(key) == name), name)


def _copy(mapping: Any, source: str) -> dict[str, Any]:
    """A copy that shares no container, with itself or with the original."""
    if not isinstance(mapping, Mapping):
        raise InputError(f"{source} must hold settings, a `key: value` on each line, such as `env: CartPole-v1`.")
    size = 0

    def copy(value: Any, depth: int, path: str) -> Any:
        nonlocal size
        size += max(len(value), 1) if isinstance(value, str | bytes) else 1
        if size > MAX_SIZE:
            raise InputError(f"{source} {TOO_LARGE}")
        is_argument = bool(_ARGUMENT.search(path))
        is_section = isinstance(value, Mapping) and (not is_argument or _is_plain_dict(value))
        if not is_section and type(value) not in (list, tuple):
            is_number = isinstance(value, np.generic) and (not is_argument or path.endswith(".schedule."))
            return value.item() if is_number else value
        if depth > MAX_DEPTH:
            raise InputError(f"{source} {TOO_DEEP}")
        if is_section:
            return {copy(key, depth + 1, path): copy(item, depth + 1, f"{path}{key}.") for key, item in value.items()}
        return type(value)([copy(item, depth + 1, path) for item in value])

    return copy(mapping, 1, "")


def _has_type(section: dict[Any, Any]) -> bool:
    return len(section) == 1 and str(next(iter(section))).startswith("$")


def _is_plain_dict(value: Any) -> bool:
    """The tuner's locked dicts stand for plain ones."""
    return type(value) is dict or (isinstance(value, dict) and type(value).__module__.startswith("steadyrl."))


def read_source(source: str | os.PathLike[str]) -> Document:
    """A file, or else the name of a recipe or of an env."""
    path, name, recipes = path_of(source), os.fspath(source), shipped_recipes()
    if name in recipes and not path.is_file():
        return replace(Document.read(recipes[name]), folder=Path.cwd())  # where the files of an override are
    if (path / "config.yaml").is_file():
        raise InputError(f"{path} is a folder. Use `steadyrl resume {path}`, or train from {path / 'config.yaml'}.")
    if path.suffix.lower() in _CONFIG_ENDINGS or (path.is_file() and path.suffix not in _CODE_ENDINGS):
        return Document.read(path)
    like_a_recipe = re.fullmatch(r"([a-z]+)[-_][\w-]+", name.lower()) if not re.search(r"[-_]v\d+$", name) else None
    if like_a_recipe and any(known.startswith(f"{like_a_recipe[1]}-") for known in recipes):
        raise unknown_recipe(name)
    return Document.of({"env": name}, "command line")


def path_of(source: str | os.PathLike[str]) -> Path:
    """One that can be asked whether it exists."""
    try:
        (path := Path(source).expanduser()).exists()
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"{os.fspath(source)[:100]} cannot be opened: {reason}. Check the name.") from None
    return path


def shipped_recipes() -> dict[str, Path]:
    """Each one's config, by name."""
    names = sorted(path.name.removesuffix(CLAIM_ENDING) for path in _RECIPES.glob(f"*{CLAIM_ENDING}"))
    return {name: _RECIPES / f"{name}.yaml" for name in names}


def unknown_recipe(name: str) -> InputError:
    return InputError(f"There is no recipe {name!r}.{suggestion(name, shipped_recipes())} See: steadyrl recipes")
