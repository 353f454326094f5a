"""Every setting, from the types, as docs/settings.md."""

import inspect
import json
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from steadyrl.config.schema import POLICY_SECTIONS, RunSettings
from steadyrl.core.references import Code
from steadyrl.core.settings import Live, Mutability, choices, option_of_kind, options
from steadyrl.manual.json_schema import algorithms
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.observation_specs import ObservationSpec
from steadyrl.nets.observations import ObservationSettings
from steadyrl.tune.plan import TuneSettings

_INTRODUCTION = """\
# Settings

Every key of a config. This page is generated from the types: `steadyrl schema --markdown > docs/settings.md`.

Only `env` is required. A *live* number can change mid-run, and also takes a schedule, `[[step, value], ...]`.
Any other setting can be changed on resume, unless it is marked as fixed.
*Code* is `file.py:name`, `package.module:name` or, in Python, the object. An algorithm replaces some of these defaults
with ones that suit the env's spaces: `steadyrl train CONFIG --dry-run` prints the values that a run will use.
"""
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "integer",
    float: "number",
    Mapping: "mapping",
    Sequence: "list",
}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "least": "≥", "most": "≤"}


def settings_page() -> str:
    tables = [_INTRODUCTION, *_tables("", RunSettings, RunSettings.model_fields.keys() - POLICY_SECTIONS)]
    for section, attribute in (("algorithm", "Settings"), ("model", "Model")):
        tables += _by_algorithm(section, {name: getattr(it, attribute) for name, it in algorithms().items()})
    others: dict[str, type[BaseModel]] = {
        "observations": ObservationSettings,
        "observations.specs.KEY": ObservationSpec,
        "actions": ActionSettings,
        "tune": TuneSettings,
    }
    for section, model in others.items():
        tables += _tables(section, model, model.model_fields.keys())
    return "\n".join(tables)


def _by_algorithm(section: str, models: dict[str, type[BaseModel]]) -> Iterator[str]:
    """Each key stands once, under the algorithms that share it."""
    owners: dict[tuple[str, str], list[str]] = {}
    for name, model in models.items():
        for key, field in model.model_fields.items():
            owners.setdefault((key, _row(key, field)), []).append(name)
    for names in sorted(dict.fromkeys(map(tuple, owners.values())), key=len, reverse=True):
        keys = {key for (key, _), own in owners.items() if tuple(own) == names}
        yield from _tables(section, models[names[0]], keys, "" if len(names) == len(models) else ", ".join(names))


def _tables(path: str, model: type[BaseModel], keys: Any, only_for: str | None = None) -> Iterator[str]:
    fields = {key: field for key, field in model.model_fields.items() if key in keys}
    inner = {key: found for key, field in fields.items() if (found := option_of_kind(field.annotation, BaseModel))}
    heading = f"`{path}`" + (f" for {only_for}" if only_for else "") if path else "Top level"
    about = inspect.cleandoc(model.__doc__ or "") if path and only_for is None else ""
    rows = [_row(key, field) for key, field in fields.items() if key not in inner]
    table = ["| key | takes | default | meaning |", "|---|---|---|---|", *rows, ""] if rows else []
    yield "\n".join([f"## {heading}", "", *([about, ""] if about else []), *table]).rstrip() + "\n"
    for key, section in inner.items():
        yield from _tables(f"{path}.{key}".lstrip("."), section, section.model_fields.keys())


def _row(key: str, field: FieldInfo) -> str:
    default = "" if field.is_required() else f"`{json.dumps(field.default, default=dict)}`".replace('"', "")
    declared = "".join(f" *{mark.value}*" for mark in field.metadata if isinstance(mark, Mutability))
    cells = f"`{key}`", _takes(field), default, (field.description or "") + declared
    return f"| {' | '.join(cell.replace('|', '&#124;').replace('<', '&lt;') for cell in cells)} |"


def _takes(field: FieldInfo) -> str:
    bounds = [
        f"{sign} {value:,.10g}"
        for mark in field.metadata
        for name, sign in _BOUNDS.items()
        if (value := getattr(mark, name, None)) is not None and math.isfinite(value)
    ]
    marks = {Live if isinstance(mark, Live) else type(mark): mark for mark in field.metadata}
    if live := marks.get(Live):
        kinds = ["live integer" if live.whole else "live number"]
    else:
        kinds = ["name or code"] if Code in marks else [f"`{choice}`" for choice in choices(field.annotation)]
        for option in options(field.annotation):
            named = [it for kind, it in _KINDS.items() if option_of_kind(option, kind)]
            kinds += ["string"] if option is str else named[:1]
    nullable = types.NoneType in get_args(field.annotation)
    return " ".join([" or ".join(dict.fromkeys(kinds)), " and ".join(bounds)]).strip() + ", or null" * nullable
