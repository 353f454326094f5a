"""The base of the classes that take Ray Tune's arguments."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.settings import Settings
from steadyrl.core.validation import validate


class Arguments(Settings):
    """Settings that are made by a call, in which a mistake raises an InputError that names the argument."""

    refused: ClassVar[Mapping[str, tuple[Any, str]]] = {}
    """Ray's arguments that can be honoured only at one value: that value, and what to do instead of another."""

    def __init__(self, /, *values: Any, **named: Any) -> None:
        kind = type(self)
        if len(values) > (most := len(kind.positional())):
            raise InputError(f"{kind.__name__} takes {most} arguments by position. Give the others by name.")
        made = validate(kind, dict(zip(kind.positional(), values)) | named, kind.__name__)
        self.__setstate__(made.__getstate__())

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # or `validate` would call it again

    @classmethod
    def positional(cls) -> list[str]:
        return []

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for name, (only, remedy) in cls.refused.items():
            if given.get(name, only) != only:
                raise SettingError(name, f"is not supported. {remedy}")
        return {name: value for name, value in given.items() if name not in cls.refused}
