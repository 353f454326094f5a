"""RLlib's objects within a config as plain sections, without importing Ray."""

import ast
import dataclasses
import re
import sys
from typing import Any

_POLICY_FIELDS = ("policy_class", "observation_space", "action_space", "config")
_SECTIONS = ("DefaultModelConfig", "RLModuleSpec", "MultiRLModuleSpec", "SingleAgentRLModuleSpec")
_PRINTED = re.compile(r"<(?:class '(?:[\w.]+\.)?(\w+)'|function ([\w.<>]+) at 0x\w+)>")


def plain(node: Any, key: Any = None) -> Any:
    """A copy in which model configs, module specs and policy specs are dicts."""
    if is_a(node, *_SECTIONS) and dataclasses.is_dataclass(node):
        node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        if node.get("rl_module_specs"):
            node.pop("module_specs", None)  # the same, under its earlier name
    elif isinstance(node, str) and node.startswith("DefaultModelConfig("):
        node = _from_printed(node)
    elif key == "policies" and type(node) is dict and "grid_search" not in node:
        node = {name: _policy(spec) for name, spec in node.items()}
    if type(node) is dict:
        return {name: plain(child, name) for name, child in node.items()}
    return type(node)(map(plain, node)) if type(node) in (list, tuple) else node


def is_a(value: Any, *names: str) -> bool:
    """Whether it is of a class with one of these names."""
    return any(base.__name__ in names for base in type(value).__mro__)


def name_of(code: Any) -> str:
    """Of a class or a function, whether it is given as itself, by its path, or as Tune's params.json prints it."""
    if not isinstance(code, str):
        return getattr(code, "__qualname__", type(code).__name__)
    printed = _PRINTED.fullmatch(code)
    return printed[1] or printed[2] if printed else code.rpartition(".")[2]


def is_printed(value: Any) -> bool:
    return isinstance(value, str) and bool(_PRINTED.fullmatch(value))


def registered_with_ray(category: str, name: str) -> Any:
    """None if it is not, or if the script has not imported Ray."""
    registry = getattr(sys.modules.get("ray.tune.registry"), "_global_registry", None)
    return registry.get(category, name) if registry and registry.contains(category, name) else None


def _policy(spec: Any) -> Any:
    if is_a(spec, "PolicySpec"):
        spec = [getattr(spec, name) for name in _POLICY_FIELDS]
    if not isinstance(spec, list | tuple):
        return spec
    own = dict(zip(_POLICY_FIELDS, spec))
    overrides = own.get("config")
    overrides = overrides.to_dict() if overrides and hasattr(overrides, "to_dict") else overrides
    return {name: it for name, it in (("policy_class", own.get("policy_class")), ("config", overrides)) if it}


def _from_printed(text: str) -> Any:
    """params.json holds the dataclass's repr. It is parsed, and never evaluated."""
    try:
        call: Any = ast.parse(_PRINTED.sub(lambda it: repr(it[0]), text), mode="eval").body
        return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        return text
