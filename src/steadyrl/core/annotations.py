"""What a setting's type annotation allows, and the spellings of a value that count as it."""

import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
from pydantic import BaseModel

from steadyrl.core.yaml_reader import SWITCH_WORDS, read_number

_SWITCHES = SWITCH_WORDS | {"true": True, "false": False}


@dataclass(frozen=True)
class Refused:
    """Stands in for a value that pydantic would wrongly accept, so that it fails and its place is reported."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


def options(annotation: Any) -> list[Any]:
    """The members of a union, or the one type, without their constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return options(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    return [annotation]


def choices(annotation: Any) -> list[Any]:
    return [choice for option in options(annotation) if get_origin(option) is Literal for choice in get_args(option)]


def option_of_kind(annotation: Any, kind: Any) -> Any:
    """The first option that is a subclass of `kind`, or None. Text counts as no sequence."""
    for option in options(annotation):
        origin = get_origin(option) or option
        if isinstance(origin, type) and origin not in (str, bytes) and issubclass(origin, kind):
            return option
    return None


def part(annotation: Any, key: Any) -> Any:
    """The annotation of what is found under `key` in a section, mapping or list."""
    section = option_of_kind(annotation, BaseModel)
    if section and key in section.model_fields:
        return section.model_fields[key].annotation
    if isinstance(key, int) and (items := get_args(option_of_kind(annotation, Sequence))):
        return items[0] if items[-1] is ... else items[min(key, len(items) - 1)]
    return (get_args(option_of_kind(annotation, Mapping)) or [Any])[-1]


def conform(annotation: Any, value: Any) -> Any:
    """Respells `value` as the annotation has it. Refuses the mix-ups of flags and numbers that pydantic lets pass."""
    allowed = options(annotation)
    if Any in allowed:
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (list, tuple):
        return type(value)([conform(part(annotation, index), item) for index, item in enumerate(value)])
    if isinstance(value, Mapping) and (mapping := option_of_kind(annotation, Mapping)):
        has_text_keys = get_args(mapping)[:1] == (str,)
        return {str(key) if has_text_keys else key: conform(part(mapping, key), item) for key, item in value.items()}
    words = {choice.lower(): choice for choice in choices(annotation) if isinstance(choice, str)}
    flags = bool in allowed or any(isinstance(choice, bool) for choice in choices(annotation))
    numbers = int in allowed or float in allowed
    if isinstance(value, str):
        word = value.strip().lower()
        if word in words:
            return words[word]
        if flags and word in _SWITCHES:
            return _SWITCHES[word]
        if word in ("none", "null") and types.NoneType in allowed:
            return None
        if str in allowed:
            return value
        if numbers and (number := read_number(word)) is not None:
            value = number
    if value is None and types.NoneType not in allowed:
        return {} if option_of_kind(annotation, BaseModel | Mapping) else words.get("none")
    if isinstance(value, bool):
        if flags:
            return value
        if meant := [choice for word, choice in words.items() if _SWITCHES.get(word) is value]:
            return meant[0]
        if numbers or choices(annotation):
            return Refused(value)
    elif isinstance(value, int | float) and flags and not numbers:
        return Refused(value)
    elif isinstance(value, float) and int in allowed and float not in allowed and value.is_integer():
        return int(value)
    return value
