"""The config that a run goes on with: its own, under a resume's overrides or the edits to a repeated command."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.config.changes import by_path
from steadyrl.config.config import Config
from steadyrl.config.mutability import fixed_setting, mutability, refuse_fixed
from steadyrl.config.numerics import has_device
from steadyrl.config.policies import DEFAULT_POLICY, unused_keys
from steadyrl.config.resolve import ResolvedConfig, policy_spec_of
from steadyrl.config.schema import POLICY_SECTIONS, ResourceSettings
from steadyrl.config.stored_code import with_names
from steadyrl.config.storing import holds_objects, plain, stored_name
from steadyrl.core.documents import Document
from steadyrl.core.references import Reference
from steadyrl.core.schedules import ALGORITHM, ENV_ARGUMENTS, ENV_CONFIG
from steadyrl.core.settings import Mutability
from steadyrl.core.tree import dotted
from steadyrl.core.validation import located, validate
from steadyrl.core.values import has_mark, is_same, mark, to_stored
from steadyrl.envs.wrappers import with_paths_from
from steadyrl.runs.folder import RunFolder

OPPONENT = "evaluation.opponent"
_SOURCE = "the overrides"
_LISTS_OF_CODE = ("callbacks", "doctor.checks")
_ON_BY_PRESENCE = ("loggers", "self_play")  # so even an empty section says something, and each is compared whole
_SET_BY_THE_RUN = ("initial_weights", "env.folder")  # stored as paths of its own, so the two never compare equal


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
    said = _top_level(config)
    for name, policy in config._policies.items():
        said |= {_owner(config, name) + key: it for key, it in by_path(policy.given).items()}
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


class Edits:
    """What a repeated `train --resume` says that it did not say before, and what it no longer says."""

    def __init__(self, given: Config, stored: Document, keys_before: list[str]) -> None:
        self._given, self._set_mid_run = given, changed_mid_run(stored)
        deleted = set(keys_before) - {*given_keys(given), *_SET_BY_THE_RUN}
        for key in deleted:
            if key.endswith(f"{ALGORITHM}name"):
                raise fixed_setting(key.removesuffix(f".{ALGORITHM}name"))
        self._deleted_live = {key for key in deleted if mutability(key, given._policies) is Mutability.LIVE}
        self.stored = stored.without(deleted - self._deleted_live)  # so they take their defaults again
        self._before = by_path(self.stored.data) | _earlier_edits(stored)
        self._said = _top_level(given) | _said_of_policies(given, self._before)

    def overrides(self) -> dict[str, Any]:
        found = {key: value for key, value in self._said.items() if self._is_new(key, value)}
        return {key: with_absolute_paths(self._given._document.folder, key, value) for key, value in found.items()}

    def live_changes(self, resolved: ResolvedConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """`overrides`, and the default of each deleted key that can change mid-run, which follows the env's spaces."""
        found = dict(overrides)
        for name, policy_spec in resolved.policy_specs.items() if self._deleted_live else ():
            fresh = policy_spec_of(self._given, name, policy_spec.spaces, resolved.loop_settings.collect_steps)
            for setting, default in fresh.settings.live_settings():
                key = _owner(self._given, name) + (path := ALGORITHM + setting)
                is_edit = key in self._deleted_live and not _is_same(default, self._before.get(key))
                if is_edit and path not in unused_keys(policy_spec):
                    found[key] = default
        # A new `lr` clears the separate rates, which the config may still have.
        for name, policy_spec in resolved.policy_specs.items():
            if (section := _owner(self._given, name) + ALGORITHM) + "lr" in found:
                rates = (section + rate for rate in policy_spec.settings.separate_rates())
                found |= {key: self._said[key] for key in rates if key in self._said}
        return found

    def _is_new(self, key: str, value: Any) -> bool:
        if key in _SET_BY_THE_RUN:
            return False
        if key not in self._before:
            return True
        if key == "wrappers":
            return _are_other_wrappers(self._given, self._before[key])
        if not key.startswith(ENV_ARGUMENTS):
            return holds_objects(value) or not _is_same(value, self._before[key])
        # A value that was stored without its type gets it again, unless that would undo a change made mid-run.
        said, before = to_stored(value), self._before[key]
        return has_mark(said) or not (is_same(before, said) and (key in self._set_mid_run or is_same(said, before)))


def given_keys(config: Config) -> list[str]:
    """Under the paths that the run stores them by."""
    of_policies = [_owner(config, name) + key for name, it in config._policies.items() for key in by_path(it.given)]
    return [*_top_level(config), *of_policies]


def _top_level(config: Config) -> dict[str, Any]:
    data = {key: it for key, it in config.to_dict().items() if key not in (*POLICY_SECTIONS, "policies", "changes")}
    whole = {key: data.pop(key) for key in _ON_BY_PRESENCE if key in data}
    if config.data:  # as the run stores it
        data["data"] = (data["data"] if isinstance(data["data"], dict) else {}) | {"path": config.data.path}
    said = by_path(data) | whole
    return said | ({OPPONENT: config._evaluation_from(config._document.folder).opponent} if OPPONENT in said else {})


def _said_of_policies(given: Config, before: Mapping[str, Any]) -> dict[str, Any]:
    """The run leaves out what a policy has no use for, and so does this."""
    said = {}
    for name, policy in given._policies.items():
        owner = _owner(given, name)
        for key, value in by_path(policy.given).items():
            is_for_others = key not in policy.own_keys and any(path.endswith(f".{key}") for path in before)
            if owner + key in before or not (value is None or is_for_others):
                said[owner + key] = value.target if isinstance(value, Reference) else value
    return said


def _owner(config: Config, policy: str) -> str:
    return "" if list(config._policies) == [DEFAULT_POLICY] else f"policies.{policy}."


def _earlier_edits(stored: Document) -> dict[str, Any]:
    edits: dict[str, Any] = {}
    edited = [change for change in stored.data.get("changes", ()) if change.get("edited")]
    for change in edited:
        owner = f"policies.{change['policy']}." if change["policy"] else ""
        edits |= {owner + path: value for path, value in change["set"].items() if path.startswith(ALGORITHM)}
    return edits


def _are_other_wrappers(given: Config, stored: Any) -> bool:
    """As with any file of the user's, an edit to its contents is no edit to the config."""

    def name(reference: Reference) -> str:
        return stored_name(reference) if isinstance(reference.target, str) else mark(reference.target)

    said = plain({"wrappers": given.wrappers}, name)["wrappers"]
    return with_names(said, _spelt) != with_names(stored, _spelt) or has_mark(said)


def _is_same(said: Any, stored: Any) -> bool:
    return said == "auto" or _spelt(said) == _spelt(stored)


def _spelt(value: Any) -> Any:
    """Without its folder, a file of the user's is named as the run's copy of it is."""
    if isinstance(value, list | tuple):
        return [_spelt(inner) for inner in value]
    if names_a_file(value):
        return Path(value).name
    return value.lower() if isinstance(value, str) else value
