"""Validates a section of the config, and words its first mistake in the user's terms."""

import re
import reprlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.settings import Refused, Settings, choices, option_of_kind, options, part

S = TypeVar("S", bound=Settings)

_DEMANDS = {
    "greater_than": "must be greater than {gt:.15g}",
    "greater_than_equal": "must be at least {ge:.15g}",
    "less_than": "must be less than {lt:.15g}",
    "less_than_equal": "must be at most {le:.15g}",
    "multiple_of": "must be a multiple of {multiple_of:.15g}",
    "finite_number": "must be a finite number",
    "too_short": "must have a length of at least {min_length}",
    "too_long": "must have a length of at most {max_length}",
    "string_too_short": "must have a length of at least {min_length}",
    "string_pattern_mismatch": "must match {pattern}",
    "value_error": "{error}",
}
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    PurePath: "a path",
    BaseModel | Mapping: "a section of keys, such as {key: value}",
    Sequence: "a list, in square brackets",
    Callable: "a function or class",
}
_UNKNOWN = ("extra_forbidden", "invalid_key")


def validate(cls: type[S], data: Any, at: str = "") -> S:
    """`at` is the section's own dotted key."""
    data = {} if data is None else data
    try:
        return cls.model_validate(data)
    except ValidationError as failure:
        path, error = _first_mistake(failure.errors(), data)
    annotations: list[Any] = [cls]
    for key in path:
        annotations.append(part(annotations[-1], key))
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        depth = _section_depth(annotations, path, cause.key)
        raise SettingError(_dotted(at, *path[:depth], cause.key), cause.problem)
    if error["type"] in _UNKNOWN:
        problem = _unknown(str(path[-1]), option_of_kind(annotations[-2], BaseModel), _dotted(at, *path[:-1]))
    elif error["type"] == "missing" and annotations[-1] is Any:
        problem = f"is missing. {option_of_kind(annotations[-2], BaseModel).model_fields[path[-1]].description or ''}"
    elif error["type"] == "missing":
        problem = f"is missing. It must be {_describe(annotations[-1])}."
    else:
        problem = _wrong_value(error, annotations[-1])
    raise SettingError(_dotted(at, *path), problem)


@contextmanager
def located(document: Document) -> Iterator[None]:
    """Adds the file and line to a SettingError raised inside."""
    try:
        yield
    except SettingError as error:
        raise InputError(f"{document.where(error.key)}: {str(error).lstrip()}") from None


def _first_mistake(errors: list[ErrorDetails], data: Any) -> tuple[list[Any], ErrorDetails]:
    mistakes = [(_path(error, data), error) for error in errors]
    first, error = mistakes[0]
    if error["type"] == "missing":  # most likely it is there, misspelt
        return next((mistake for mistake in mistakes if mistake[1]["type"] in _UNKNOWN), mistakes[0])
    # A union fails once for each member. The member that got furthest is the one that was meant.
    rivals = [(path, error) for path, error in mistakes if path[: len(first)] == first]
    return max(rivals, key=lambda rival: (len(rival[0]) > len(first), rival[1]["type"] in _DEMANDS))


def _path(error: ErrorDetails, data: Any) -> list[Any]:
    """The error's place, without the names of union members that pydantic puts in it."""
    path = []
    for position, key in enumerate(error["loc"], 1):
        is_last = position == len(error["loc"])
        if isinstance(data, list):  # a section that may also be written as a list of its keys
            data = next((entry for entry in data if isinstance(entry, Mapping) and key in entry), data)
        if isinstance(data, Mapping) and (own := [name for name in data if str(name) == str(key)]):
            data = data[own[0]]
        elif isinstance(data, list | tuple) and isinstance(key, int) and key < len(data):
            data = data[key]
        elif not (is_last and error["type"] in ("missing", *_UNKNOWN)):
            continue
        path.append(key)
    return path


def _section_depth(annotations: list[Any], path: list[Any], key: str) -> int:
    """How much of `path` leads to the section whose validator named `key`."""
    head = key.partition(".")[0]
    for depth in range(len(path), 0, -1):
        section = option_of_kind(annotations[depth], BaseModel)
        if section and (head in section.model_fields or head != path[depth - 1]):
            return depth
    return 0


def _unknown(name: str, section: type[BaseModel], at: str) -> str:
    own = list(section.model_fields)
    paths = {key.rpartition(".")[2]: key for key in reversed(list(_keys(section)))} | {key: key for key in own}
    if "." in name and name in _keys(section):
        head, _, rest = name.partition(".")
        return f"is written with a dot, as on the command line. Nest it: {head}: {{{rest}: ...}}"
    if nearest := suggestion(name, paths).removeprefix(" Did you mean ").removesuffix("?"):
        return f"is not a setting. Did you mean {nearest if nearest in own else _dotted(at, paths[nearest])}?"
    return f"is not a setting. The settings here are: {', '.join(own)}."


def _keys(section: type[BaseModel], outer: tuple[type, ...] = ()) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield name
        if (inner := option_of_kind(field.annotation, BaseModel)) and inner not in outer:
            yield from (f"{name}.{key}" for key in _keys(inner, (*outer, section)))


def _wrong_value(error: ErrorDetails, annotation: Any) -> str:
    value = error["input"].value if isinstance(error["input"], Refused) else error["input"]
    if error["type"] in _DEMANDS:
        demand = _DEMANDS[error["type"]].format(**error.get("ctx", {}))
    else:
        demand = f"must be {_describe(annotation)}"
    if not demand.endswith((".", "?")):
        demand += "."
    if isinstance(value, str):
        demand += suggestion(value, (choice for choice in choices(annotation) if isinstance(choice, str)))
        if option_of_kind(annotation, BaseModel | Mapping) and re.match(r"\w+:\S", value):
            demand += " Put a space after each colon."
    if not demand.startswith("must"):
        return f"is not valid: {demand}"
    if isinstance(value, Mapping) and error["type"] == "value_error" and option_of_kind(annotation, BaseModel):
        return demand
    return f"is {_show(value)}, but it {demand}"


def _describe(annotation: Any) -> str:
    kinds = [choice if isinstance(choice, str) else _show(choice) for choice in choices(annotation)]
    for option in options(annotation):
        if option is str:
            kinds.append("text")
        kinds += [words for kind, words in _KINDS.items() if option_of_kind(option, kind)][:1]
    if types.NoneType in options(annotation):
        kinds.append("null")
    *others, last = list(dict.fromkeys(kinds)) or ["a value of another type"]
    return f"{', '.join(others)} or {last}" if others else last


def _show(value: Any) -> str:
    if value is None:
        return "empty"
    return str(value).lower() if isinstance(value, bool) else reprlib.repr(value)


def _dotted(*parts: Any) -> str:
    return ".".join(str(part) for part in parts if part != "")
