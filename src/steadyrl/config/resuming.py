"""The config that a run resumes with: its own, under the overrides."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.config.changes import by_path
from steadyrl.config.config import Config
from steadyrl.config.mutability import mutability, refuse_fixed
from steadyrl.config.numerics import has_device
from steadyrl.config.policies import DEFAULT_POLICY
from steadyrl.config.schema import POLICY_SECTIONS, ResourceSettings
from steadyrl.config.storing import holds_objects
from steadyrl.core.documents import Document
from steadyrl.core.references import Reference
from steadyrl.core.schedules import ENV_CONFIG
from steadyrl.core.settings import Mutability
from steadyrl.core.tree import dotted
from steadyrl.core.validation import located, validate
from steadyrl.envs.wrappers import with_paths_from
from steadyrl.runs.folder import RunFolder

OPPONENT = "evaluation.opponent"
_SOURCE = "the overrides"
_LISTS_OF_CODE = ("callbacks", "doctor.checks")
_ON_BY_PRESENCE = ("loggers", "self_play")  # so even an empty section says something, and each is compared whole


def read_stored(folder: RunFolder, trust_code: bool) -> Document:
    return replace(folder.read_config(), resolved=True, trusted=trust_code)


def resumed(stored: Document, overrides: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
    """Also returns the live overrides, which become `changes` at the checkpoint's step for reproducibility."""
    overrides = {key: with_absolute_paths(Path.cwd(), key, value) for key, value in overrides.items()}
    code = {key: value for key, value in overrides.items() if holds_objects(value)}
    before = with_code(stored, code)
    of_policies = [key for key in overrides if key.partition(".")[0] in (*POLICY_SECTIONS, "policies")]
    policies = Config(before)._policies if set(of_policies) - code.keys() else {}
    said = {key: it for key, it in _for_each_policy(stored, overrides).items() if not holds_objects(it)}
    values = dotted(stored.data)
    with located(Document.of({}, _SOURCE)):
        refuse_fixed({key: (values.get(key, values.get(f"{key}.name")), it) for key, it in said.items()}, policies)
    live_keys = {key for key in overrides if mutability(key, policies) is Mutability.LIVE}
    fixed = {key: value for key, value in overrides.items() if key not in live_keys}
    # An earlier change to an env's setting would be made again at the next reset, so it needs a later one.
    live_keys |= {key for key in changed_mid_run(stored) if key.startswith(ENV_CONFIG)}
    if not has_device(stored.data.get("numerics", {}).get("device", "cpu")):
        fixed.setdefault("numerics.device", "auto")
    document = stored.overridden(_for_each_policy(stored, fixed), _SOURCE)
    config = Config(document.overridden(_left_behind(document, fixed), _SOURCE))
    if OPPONENT in fixed:
        config = Config(config, {OPPONENT: config._evaluation_from(Path.cwd()).opponent})
    return config, {key: value for key, value in overrides.items() if key in live_keys}


def with_code(stored: Document, code: Mapping[str, Any]) -> Document:
    """With the Python objects that the run was given, and could not store, in their places again."""
    return stored.overridden(_for_each_policy(stored, code), _SOURCE)


def objects_in(config: Config) -> dict[str, Any]:
    """The settings that hold Python objects, under the paths that the run stores them by."""
    said = top_level(config)
    for name, policy in config._policies.items():
        said |= {owner_of(config, name) + key: it for key, it in by_path(policy.given).items()}
    targets = {key: it.target if isinstance(it, Reference) else it for key, it in said.items()}
    return {key: it for key, it in targets.items() if holds_objects(it)}


def changed_mid_run(stored: Document) -> set[str]:
    return {path for change in stored.data.get("changes", ()) for path in change["set"]}


def names_a_file(value: Any) -> bool:
    return isinstance(value, str) and (value.rpartition(":")[0].endswith(".py") or value.endswith(".jl"))


def with_absolute_paths(folder: Path, key: str, value: Any) -> Any:
    """Code that an override names lies in `folder`, and not in the run, where its config would look."""
    if key == "wrappers":
        return with_paths_from(folder, value)
    if key in _LISTS_OF_CODE and isinstance(value, list | tuple):
        return [with_absolute_paths(folder, key, inner) for inner in value]
    is_code = names_a_file(value) and ENV_CONFIG not in key
    return str(folder / Path(value).expanduser()) if is_code else value


def _left_behind(document: Document, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What only the earlier backend could use does not stand in the way of another."""
    with located(document):
        resources = validate(ResourceSettings, document.data.get("resources"), "resources")
    return {
        f"resources.{key}": ResourceSettings.model_fields[key].default
        for key in resources.unused()
        if not any(f"{path}.".startswith(f"resources.{key}.") for path in overrides)
    }


def _for_each_policy(stored: Document, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Several policies are stored whole, so an override at the top level must be given to each that has the key."""
    policies = stored.data.get("policies")
    spread: dict[str, Any] = {}
    for key, value in overrides.items():
        if policies and key.partition(".")[0] in POLICY_SECTIONS:
            held = {name: dotted(own)[key] for name, own in policies.items() if key in dotted(own)}
            with_code = [name for name, it in held.items() if callable(value) and ":" in str(it)]
            owners = with_code or held or policies
            spread |= {f"policies.{name}.{key}": value for name in owners}
        else:
            spread[key] = value
    return spread


def top_level(config: Config) -> dict[str, Any]:
    data = {key: it for key, it in config.to_dict().items() if key not in (*POLICY_SECTIONS, "policies", "changes")}
    whole = {key: data.pop(key) for key in _ON_BY_PRESENCE if key in data}
    if config.data:  # as the run stores it
        data["data"] = (data["data"] if isinstance(data["data"], dict) else {}) | {"path": config.data.path}
    said = by_path(data) | whole
    return said | ({OPPONENT: config._evaluation_from(config._document.folder).opponent} if OPPONENT in said else {})


def owner_of(config: Config, policy: str) -> str:
    return "" if list(config._policies) == [DEFAULT_POLICY] else f"policies.{policy}."
