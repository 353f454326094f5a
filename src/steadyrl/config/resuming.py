"""The config that a run goes on with: its own, under the overrides that a resume is given."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.config.changes import FIXED_FOR_GOOD
from steadyrl.config.config import Config
from steadyrl.config.numerics import has_device
from steadyrl.config.schema import POLICY_SECTIONS, ResourceSettings, RunSettings
from steadyrl.config.storing import holds_objects
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError
from steadyrl.core.timeline import ALGORITHM, ENV_CONFIG, FROZEN
from steadyrl.core.tree import dotted
from steadyrl.core.validation import located, validate
from steadyrl.envs.wrappers import with_paths_from
from steadyrl.runs.folder import RunFolder

OPPONENT = "evaluation.opponent"
_SOURCE = "the overrides"
_LISTS_OF_CODE = ("callbacks", "doctor.checks")
_NEVER_LIVE = RunSettings.model_fields.keys() - {"algorithm", "policies"}


def read_stored(folder: RunFolder, trust_code: bool) -> Document:
    return replace(folder.read_config(), resolved=True, trusted=trust_code)


def resumed(stored: Document, overrides: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
    """Also returns the overrides that are to be changes at the checkpoint's step, so that the config still repeats."""
    overrides = {key: seen_from(Path.cwd(), key, value) for key, value in overrides.items()}
    code = {key: value for key, value in overrides.items() if holds_objects(value)}
    for key in overrides:
        is_named_again = within_policy(key) == "algorithm.name" and overrides[key] == dotted(stored.data).get(key)
        if within_policy(key) in FIXED_FOR_GOOD and key not in code and not is_named_again:
            raise fixed_for_good(key)
    live_keys = _live_keys(stored.overridden(_for_each_policy(stored, code), _SOURCE), overrides)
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


def changed_mid_run(stored: Document) -> set[str]:
    return {path for change in stored.data.get("changes", ()) for path in change["set"]}


def within_policy(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("policies.") else key


def fixed_for_good(key: str) -> InputError:
    return InputError(f"{_SOURCE}: {key} cannot change in a run. Start a new one, with initial_weights: RUN.")


def names_a_file(value: Any) -> bool:
    return isinstance(value, str) and (value.rpartition(":")[0].endswith(".py") or value.endswith(".jl"))


def seen_from(folder: Path, key: str, value: Any) -> Any:
    """Code that an override names lies in `folder`, and not in the run, where its config would look."""
    if key == "wrappers":
        return with_paths_from(folder, value)
    if key in _LISTS_OF_CODE and isinstance(value, list | tuple):
        return [seen_from(folder, key, inner) for inner in value]
    is_code = names_a_file(value) and ENV_CONFIG not in key
    return str(folder / Path(value).expanduser()) if is_code else value


def _live_keys(stored: Document, overrides: Mapping[str, Any]) -> set[str]:
    if not (keys := {key for key in overrides if key.partition(".")[0] not in _NEVER_LIVE}):
        return keys
    algorithms = (policy.sections({})["algorithm"] for policy in Config(stored)._policies.values())
    names = {FROZEN} | {name for algorithm in algorithms for name, _ in algorithm.live_settings()}
    return {key for key in keys if within_policy(key).removeprefix(ALGORITHM) in names}


def _left_behind(document: Document, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What only the earlier back end could use does not stand in the way of another."""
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
