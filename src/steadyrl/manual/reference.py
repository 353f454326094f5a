"""Every setting, from the types: as a JSON Schema for editors, and as docs/settings.md."""

import functools
import inspect
import json
import math
import pkgutil
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from steadyrl.algorithms import BUILT_IN
from steadyrl.config.schema import POLICY_SECTIONS, RunSettings
from steadyrl.core.references import Code
from steadyrl.core.settings import Live, Mutability, choices, option_of_kind, options
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.algorithm import Algorithm
from steadyrl.nets.observation_specs import ObservationSpec
from steadyrl.nets.observations import ObservationSettings
from steadyrl.tune.domains import FORMS
from steadyrl.tune.plan import TuneSettings

Schema = dict[str, Any]

_DRAFT = "http://json-schema.org/draft-07/schema#"  # the one that every editor knows
_NUMBER_AS_TEXT = r"^[-+]?[0-9][0-9_]*(\.[0-9_]*)?([eE][-+]?[0-9]+)?$"  # to some readers, 100_000 and 1e-4 are text
_LIMITS = {name: {"description": f"Stop at this many {name}."} for name in ("steps", "minutes", "episodes")}
_INTRODUCTION = """\
# Settings

Every key of a config. This page is generated from the types: `steadyrl schema --markdown > docs/settings.md`.

Only `env` is required. A *live* number can change mid-run, and also takes a schedule, `[[step, value], ...]`.
Any other
can change on resume, unless its row says otherwise.
*Code* is `file.py:name`, `package.module:name` or, in Python, the object. An algorithm replaces some of these defaults
with ones that suit the env's spaces: `steadyrl train CONFIG --dry-run` prints the values that a run will use.
"""
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "whole number",
    float: "number",
    Mapping: "mapping",
    Sequence: "list",
}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "least": "≥", "most": "≤"}


@functools.cache
def algorithms() -> dict[str, type[Algorithm]]:
    return {name: pkgutil.resolve_name(path) for name, path in BUILT_IN.items()}


def config_schema() -> Schema:
    own = [section for it in algorithms().values() for section in (it.Settings, it.Model)]
    models: list[type[BaseModel]] = [RunSettings, TuneSettings, ObservationSettings, ActionSettings, *own]
    _, whole = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/definitions/{model}", schema_generator=_Generator
    )
    definitions = whole["$defs"]
    top = definitions.pop(RunSettings.__name__)
    names = {"anyOf": [{"enum": list(BUILT_IN)}, {"type": "string", "pattern": ":"}]}
    for algorithm in algorithms().values():
        definitions[algorithm.Settings.__name__].pop("required", None)
        definitions[algorithm.Settings.__name__]["properties"]["name"] |= names
    for sections in (top["properties"], definitions["PolicySections"]["properties"]):
        sections["algorithm"] |= {"type": ["object", "string"], "if": {"type": "string"}, "then": names}
        sections |= {"observations": _link(ObservationSettings), "actions": _link(ActionSettings)}
    loggers = top["properties"]["loggers"]
    logger = {"anyOf": [{"enum": list(definitions["LoggerSettings"]["properties"])}, {"$ref": loggers.pop("$ref")}]}
    loggers["anyOf"] = [*logger["anyOf"], {"type": "array", "items": logger}]
    top["properties"]["self_play"]["anyOf"].append({"type": "boolean"})
    top["properties"]["data"]["anyOf"].append({"type": "string"})
    top["properties"]["wrappers"]["type"] = ["array", "string", "object"]
    top["properties"]["stop"]["properties"] = _LIMITS | {"return_mean": {"description": "Stop at this mean return."}}
    top["properties"]["tune"] = _link(TuneSettings)
    top["allOf"] = [_if_algorithm(name, algorithm) for name, algorithm in algorithms().items()]
    for section in (top, *definitions.values()):
        section["properties"] = {key: _or_searched(it) for key, it in section.get("properties", {}).items()}
    definitions["Search"] = {"type": "object", "propertyNames": {"enum": list(FORMS)}, "minProperties": 1}
    return {"$schema": _DRAFT, **top, "title": "A steadyrl config", "definitions": definitions}


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"non-serializable-default", "skipped-choice"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def int_schema(self, schema: Any) -> Schema:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": _NUMBER_AS_TEXT}

    def float_schema(self, schema: Any) -> Schema:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _NUMBER_AS_TEXT}

    def tuple_schema(self, schema: Any) -> Schema:
        made = super().tuple_schema(schema)
        return made | {"items": made.pop("prefixItems")} if "prefixItems" in made else made

    def function_plain_schema(self, schema: Any) -> Schema:
        live = getattr(schema["function"]["function"], "__self__", None)
        if not isinstance(live, Live):
            return {}  # the name of some code
        bounds = {key: it for key, it in {"minimum": live.least, "maximum": live.most}.items() if math.isfinite(it)}
        number = {"type": ["integer" if live.whole else "number", "string"], "pattern": _NUMBER_AS_TEXT, **bounds}
        point = {"type": "array", "items": [{}, number], "minItems": 2, "maxItems": 2}
        return {
            "anyOf": [number, {"type": "array", "items": point, "minItems": 1}, *[{"type": "null"}] * live.optional]
        }


def _link(model: type) -> Schema:
    return {"$ref": f"#/definitions/{model.__name__}"}


def _if_algorithm(name: str, algorithm: type[Algorithm]) -> Schema:
    """The keys under `algorithm` and `model` depend on the algorithm's name, and PPO needs none."""
    is_named = name != "ppo"
    section = {"type": "object", "properties": {"name": {"const": name}}, "required": ["name"] * is_named}
    keys = {"algorithm": {"if": {"type": "object"}, "then": _link(algorithm.Settings)}, "model": _link(algorithm.Model)}
    condition = {
        "properties": {"algorithm": {"anyOf": [{"const": name}, section]}},
        "required": ["algorithm"] * is_named,
    }
    return {"if": condition, "then": {"properties": keys}}


def _or_searched(setting: Schema) -> Schema:
    shown = {key: setting.pop(key) for key in ("description", "default") if key in setting}
    return shown | {"anyOf": [setting, {"$ref": "#/definitions/Search"}]}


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
    declared = "".join(f" *Changes {mark.value}.*" for mark in field.metadata if isinstance(mark, Mutability))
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
        kinds = ["live whole number" if live.whole else "live number"]
    else:
        kinds = ["name or code"] if Code in marks else [f"`{choice}`" for choice in choices(field.annotation)]
        for option in options(field.annotation):
            named = [it for kind, it in _KINDS.items() if option_of_kind(option, kind)]
            kinds += ["text"] if option is str else named[:1]
    nullable = types.NoneType in get_args(field.annotation)
    return " ".join([" or ".join(dict.fromkeys(kinds)), " and ".join(bounds)]).strip() + ", or null" * nullable
