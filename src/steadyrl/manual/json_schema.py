"""Every setting, from the types, as a JSON Schema for editors."""

import functools
import math
import pkgutil
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from steadyrl.algorithms import BUILT_IN
from steadyrl.config.schema import RunSettings
from steadyrl.core.settings import Live
from steadyrl.nets.actions import ActionSettings
from steadyrl.nets.algorithm import Algorithm
from steadyrl.nets.observations import ObservationSettings
from steadyrl.tune.domains import FORMS
from steadyrl.tune.plan import TuneSettings

Schema = dict[str, Any]

_DRAFT = "http://json-schema.org/draft-07/schema#"  # the one that every editor knows
_NUMBER_AS_TEXT = r"^[-+]?[0-9][0-9_]*(\.[0-9_]*)?([eE][-+]?[0-9]+)?$"  # to some readers, 100_000 and 1e-4 are text
_LIMITS = {name: {"description": f"Stop at this many {name}."} for name in ("steps", "minutes", "episodes")}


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
