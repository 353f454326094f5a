"""The edits to a repeated `train --resume`: how its config differs from the one that the run stored."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from steadyrl.config.changes import by_path
from steadyrl.config.config import Config
from steadyrl.config.mutability import fixed_setting, mutability
from steadyrl.config.policies import unused_keys
from steadyrl.config.resolve import ResolvedConfig, policy_spec_of
from steadyrl.config.resuming import changed_mid_run, names_a_file, owner_of, top_level, with_absolute_paths
from steadyrl.config.stored_code import with_names
from steadyrl.config.storing import holds_objects, plain, stored_name
from steadyrl.core.documents import Document
from steadyrl.core.references import Reference
from steadyrl.core.schedules import ALGORITHM, ENV_ARGUMENTS
from steadyrl.core.settings import Mutability
from steadyrl.core.values import has_mark, is_same, mark, to_stored
from steadyrl.core.yaml_text import read_number

_SET_BY_THE_RUN = ("initial_weights", "env.folder")  # stored as paths of its own, so the two never compare equal


class Edits:
    """What a repeated `train --resume` says that it did not say before, and what it no longer says."""

    def __init__(self, given: Config, stored: Document, keys_before: list[str]) -> None:
        self._given, self._set_mid_run = given, changed_mid_run(stored)
        self.deleted = deleted = set(keys_before) - {*given_keys(given), *_SET_BY_THE_RUN}
        for key in deleted:
            if key.endswith(f"{ALGORITHM}name"):
                raise fixed_setting(key.removesuffix(f".{ALGORITHM}name"))
        self._deleted_live = {key for key in deleted if mutability(key, given._policies) is Mutability.LIVE}
        self.stored = stored.without(deleted - self._deleted_live)  # so they take their defaults again
        self._before = by_path(self.stored.data) | _earlier_edits(stored)
        self._said = top_level(given) | _said_of_policies(given, self._before)

    def overrides(self) -> dict[str, Any]:
        found = {key: value for key, value in self._said.items() if self._is_new(key, value)}
        return {key: with_absolute_paths(self._given._document.folder, key, value) for key, value in found.items()}

    def live_changes(self, resolved: ResolvedConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """`overrides`, and the default of each deleted key that can change mid-run, which follows the env's spaces."""
        found = dict(overrides)
        for name, policy_spec in resolved.policy_specs.items() if self._deleted_live else ():
            fresh = policy_spec_of(self._given, name, policy_spec.spaces, resolved.loop_settings.collect_steps)
            for setting, default in fresh.settings.live_settings():
                key = owner_of(self._given, name) + (path := ALGORITHM + setting)
                is_edit = key in self._deleted_live and not _is_same(default, self._before.get(key))
                if is_edit and path not in unused_keys(policy_spec):
                    found[key] = default
        # A new `lr` clears the separate rates, which the config may still have.
        for name, policy_spec in resolved.policy_specs.items():
            if (section := owner_of(self._given, name) + ALGORITHM) + "lr" in found:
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
    of_policies = [owner_of(config, name) + key for name, it in config._policies.items() for key in by_path(it.given)]
    return [*top_level(config), *of_policies]


def _said_of_policies(given: Config, before: Mapping[str, Any]) -> dict[str, Any]:
    """The run leaves out what a policy has no use for, and so does this."""
    said = {}
    for name, policy in given._policies.items():
        owner = owner_of(given, name)
        for key, value in by_path(policy.given).items():
            is_for_others = key not in policy.own_keys and any(path.endswith(f".{key}") for path in before)
            if owner + key in before or not (value is None or is_for_others):
                said[owner + key] = value.target if isinstance(value, Reference) else value
    return said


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
    if isinstance(said, str) and isinstance(stored, bool):  # such as `yes`
        with suppress(ValidationError):
            return TypeAdapter(bool).validate_python(said) is stored
    return said == "auto" or _spelt(said) == _spelt(stored)


def _spelt(value: Any) -> Any:
    """As the run stores it: a file of the user's without its folder, and a quoted number as a number."""
    if isinstance(value, list | tuple):
        return [_spelt(inner) for inner in value]
    if names_a_file(value):
        return Path(value).name
    if not isinstance(value, str):
        return value
    return value.lower() if (number := read_number(value)) is None else number
