"""Stand-ins for the built-in algorithms' settings, which find most mistakes in a config without importing torch.

An algorithm's file defines its settings, and imports torch, which takes seconds. So `stand_ins.json` lists each key,
and what a number, a switch or a choice may be. A stand-in refuses only what the real class does, in the same words,
and the real class has the last word. After changing a setting, run `python -m steadyrl.config.stand_ins`.
"""

import functools
import json
import operator
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_origin

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from steadyrl.algorithms import BUILT_IN
from steadyrl.config.schema import POLICY_SECTIONS
from steadyrl.core.settings import Live, Scheduled, Settings, choices, option_of_kind, options

TABLE = Path(__file__).with_suffix(".json")
_TYPES = {kind.__name__: kind for kind in (bool, int, float, NoneType)}
_BOUNDS = ("gt", "ge", "lt", "le")

Entry = dict[str, Any]  # empty for a key whose value only the real class can judge


def section_classes(algorithm: Any) -> dict[str, type[Settings]]:
    """The real ones, by section."""
    from steadyrl.nets.actions import ActionSettings
    from steadyrl.nets.observations import ObservationSettings

    return dict(zip(POLICY_SECTIONS, (algorithm.Settings, algorithm.Model, ObservationSettings, ActionSettings)))


@functools.cache
def stand_in(path: str) -> type[Settings]:
    """For a section of a built-in algorithm, such as `ppo.model`."""
    fields: dict[str, Any] = {}
    for key, entry in _table().items():
        section, _, name = key.rpartition(".")
        if section == path:
            fields[name] = _annotation(key, entry), Field(None, **entry.get("bounds", {}))
    return create_model(path, __base__=Settings, **fields)


def table_text() -> str:
    """From the real classes."""
    sections = (
        (f"{name}.{section}", settings)
        for name, path in BUILT_IN.items()
        for section, settings in section_classes(pkgutil.resolve_name(path)).items()
    )
    lines = (f'"{key}": {json.dumps(entry)}' for section in sections for key, entry in _entries(*section))
    return "{\n" + ",\n".join(lines) + "\n}\n"


@functools.cache
def _table() -> dict[str, Entry]:
    return json.loads(TABLE.read_bytes())


def _annotation(key: str, entry: Entry) -> Any:
    if "live" in entry:
        return Annotated[Scheduled, Live(**entry["live"])]
    kinds: list[Any] = [stand_in(key)] if "section" in entry else []
    kinds += [Literal[tuple(entry["choices"])]] if entry.get("choices") else []
    kinds += [_TYPES[name] for name in entry.get("types", ())]
    return functools.reduce(operator.or_, kinds) if kinds else Any


def _entries(path: str, settings: type[Settings]) -> Iterator[tuple[str, Entry]]:
    for name, field in settings.model_fields.items():
        yield f"{path}.{name}", (entry := _entry(field))
        if "section" in entry:
            yield from _entries(f"{path}.{name}", option_of_kind(field.annotation, Settings))


def _entry(field: FieldInfo) -> Entry:
    if live := next((mark for mark in field.metadata if isinstance(mark, Live)), None):
        return {"live": {name: value for name, value in vars(live).items() if value != getattr(Live, name)}}
    allowed, section = options(field.annotation), option_of_kind(field.annotation, Settings)
    if not all(kind in (section, *_TYPES.values()) or get_origin(kind) is Literal for kind in allowed):
        return {}
    entry = {
        "section": section is not None,
        "choices": choices(field.annotation),
        "types": [kind.__name__ for kind in allowed if kind in _TYPES.values()],
        "bounds": {name: getattr(mark, name) for mark in field.metadata for name in _BOUNDS if hasattr(mark, name)},
    }
    return {name: value for name, value in entry.items() if value}


if __name__ == "__main__":
    TABLE.write_text(table_text())
