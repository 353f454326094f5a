"""What a section of the config is: a frozen, closed pydantic model, some of whose numbers take schedules."""

import bisect
import itertools
import math
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator
from pydantic_core import PydanticUseDefault, core_schema

from steadyrl.core.yaml_text import SWITCH_WORDS, read_number

Schedule: TypeAlias = tuple[tuple[int, float], ...]
Scheduled: TypeAlias = float | Schedule
_SWITCHES = SWITCH_WORDS | {"true": True, "false": False}


class Mutability(Enum):
    """When a setting may change. A field declares it in `Annotated`, for itself and all that is in it."""

    LIVE = "Can change at any time."
    FREE = "Does not affect results."
    ON_RESUME = "Can change on resume."  # that of a field that declares nothing
    RESTARTS_ENVS = "Changing it resets the envs."
    FIXED = "Fixed for the run."


Value = TypeVar("Value")
Free: TypeAlias = Annotated[Value, Mutability.FREE]
RestartsEnvs: TypeAlias = Annotated[Value, Mutability.RESTARTS_ENVS]
Fixed: TypeAlias = Annotated[Value, Mutability.FIXED]


class Settings(BaseModel):
    """One section of the config. It is defined beside the code that reads it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        is_optional = any(isinstance(mark, Live) and mark.optional for mark in field.metadata)
        conformed = conform(Scheduled | None if is_optional else field.annotation, value)
        if value is None and conformed == {} and not field.is_required():
            raise PydanticUseDefault
        return conformed

    def live_settings(self, prefix: str = "") -> Iterator[tuple[str, Scheduled | None]]:
        """The dotted path and value of each setting that can change mid-run."""
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, Settings):
                yield from value.live_settings(f"{prefix}{name}.")
            elif any(isinstance(mark, Live) for mark in field.metadata):
                yield prefix + name, value

    @classmethod
    def mutability(cls, path: str) -> Mutability | None:
        """What the innermost field on this dotted path declares, if any does."""
        name, _, rest = path.partition(".")
        if (field := cls.model_fields.get(name)) is None:
            return None
        marks = (Mutability.LIVE if isinstance(mark, Live) else mark for mark in field.metadata)
        own = next((mark for mark in marks if isinstance(mark, Mutability)), None)
        section = option_of_kind(field.annotation, Settings)
        return (section and section.mutability(rest)) or own

    @classmethod
    def separate_rates(cls) -> list[str]:
        fields = cls.model_fields.items()
        return [name for name, field in fields if any(isinstance(mark, SeparateRate) for mark in field.metadata)]


@dataclass(frozen=True)
class Live:
    """Marks a number that can change mid-run, and so takes a schedule too: `Annotated[Scheduled, Live(least=0)]`."""

    least: float = -math.inf
    most: float = math.inf
    whole: bool = False
    optional: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(self.read)

    def read(self, value: Any) -> Scheduled | None:
        if value is None and self.optional:
            return None
        if not isinstance(value, list | tuple):
            return self._number(value)
        if not value or not all(isinstance(point, list | tuple) and len(point) == 2 for point in value):
            raise ValueError("must be a number, or a schedule such as [[0, 3e-4], [100_000, 0]]")
        try:
            steps = [int(_STEP._number(step)) for step, _ in value]
        except ValueError:
            raise ValueError("must start each point of the schedule with a step: a whole number from 0") from None
        schedule = tuple(zip(steps, (self._number(number) for _, number in value)))
        if any(first[0] >= second[0] for first, second in itertools.pairwise(schedule)):
            raise ValueError("must have steps that rise from each point of the schedule to the next")
        return schedule

    def _number(self, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
            raise ValueError("must be a number, or a schedule such as [[0, 3e-4], [100_000, 0]]")
        if self.whole and value != int(value):
            raise ValueError("must be a whole number")
        if value < self.least:
            raise ValueError(f"must be at least {self.least:g}")
        if value > self.most:
            raise ValueError(f"must be at most {self.most:g}")
        return int(value) if self.whole else float(value)


class SeparateRate(Live):
    """Marks the learning rate of one parameter group. While null it follows `lr`, and setting `lr` makes it null."""


NonNegative: TypeAlias = Annotated[Scheduled, Live(least=0)]
NonNegativeOrOff: TypeAlias = Annotated[Scheduled | None, Live(least=0, optional=True)]
Share: TypeAlias = Annotated[Scheduled, Live(least=0, most=1)]
LearningRate: TypeAlias = Annotated[Scheduled | None, SeparateRate(least=0, optional=True)]
_STEP = Live(least=0, whole=True)


def value_at(setting: Scheduled, step: int) -> float:
    """A schedule is linear between its points and level beyond them."""
    if not isinstance(setting, tuple):
        return setting
    after = bisect.bisect_right(setting, (step, math.inf))
    if after in (0, len(setting)):
        return setting[0 if after == 0 else -1][1]
    (start, first), (end, second) = setting[after - 1], setting[after]
    return first + (second - first) * (step - start) / (end - start)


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
