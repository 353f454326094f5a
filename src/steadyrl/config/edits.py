"""What a repeated `train --resume` says that it did not say before, and what it no longer says."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyrl.config.changes import by_path
from steadyrl.config.config import Config
from steadyrl.config.plan import Plan, blueprint_of
from steadyrl.config.policies import DEFAULT_POLICY, unused_keys
from steadyrl.config.resuming import OPPONENT, changed_mid_run, fixed_for_good, names_a_file, seen_from
from steadyrl.config.schema import POLICY_SECTIONS
from steadyrl.config.storing import holds_objects, plain, stored_name
from steadyrl.core.documents import Document
from steadyrl.core.references import Reference
from steadyrl.core.timeline import ALGORITHM, ENV_CONFIG

_ON_BY_PRESENCE = ("loggers", "self_play")  # so even an empty section says something, and each is compared whole
_SET_BY_THE_RUN = ("initial_weights", "env.folder")


class Edits:
    def __init__(self, given: Config, stored: Document, keys_before: list[str]) -> None:
        self._given, self._set_mid_run = given, changed_mid_run(stored)
        deleted = set(keys_before) - {*given_keys(given), *_SET_BY_THE_RUN}
        for key in (key for key in deleted if key.endswith(f"{ALGORITHM}name")):
            raise fixed_for_good(key.removesuffix(f".{ALGORITHM}name"))
        self._deleted_live = deleted & set(_live_keys(given))
        self.stored = stored.without(deleted - self._deleted_live)  # so they take their defaults again
        self._before = by_path(self.stored.data) | _earlier_edits(stored)
        self._said = _top_level(given) | _said_of_policies(given, self._before)

    def overrides(self) -> dict[str, Any]:
        found = {key: value for key, value in self._said.items() if self._is_new(key, value)}
        return {key: seen_from(self._given._document.folder, key, value) for key, value in found.items()}

    def live_changes(self, plan: Plan, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """`overrides`, and the default of each deleted key that can change mid-run, which follows the env's spaces."""
        found = dict(overrides)
        for name, blueprint in plan.blueprints.items() if self._deleted_live else ():
            fresh = blueprint_of(self._given, name, blueprint.spaces, plan.pace.collect_steps)
            for setting, default in fresh.settings.live_settings():
                key = _owner(self._given, name) + (path := ALGORITHM + setting)
                is_edit = key in self._deleted_live and not _is_same(key, default, self._before.get(key))
                if is_edit and path not in unused_keys(blueprint):
                    found[key] = default
        # A new `lr` clears the separate rates, which the config may still have.
        owners = tuple(key.removesuffix("lr") for key in found if key.endswith(f"{ALGORITHM}lr"))
        return found | {key: it for key, it in self._said.items() if key.startswith(owners) and key.endswith("_lr")}

    def _is_new(self, key: str, value: Any) -> bool:
        if key in _SET_BY_THE_RUN:
            return False
        # The file holds a tuple as a list, and an env may care. One that was changed mid-run must not be set back.
        needs_its_tuples = key.startswith(ENV_CONFIG) and _has_tuple(value) and key not in self._set_mid_run
        is_known = key in self._before and _is_same(key, value, self._before[key])
        return holds_objects(value) or needs_its_tuples or not is_known


def given_keys(config: Config) -> list[str]:
    """Under the paths that the run stores them by."""
    of_policies = [_owner(config, name) + key for name, it in config._policies.items() for key in by_path(it.given)]
    return [*_top_level(config), *of_policies]


def _top_level(config: Config) -> dict[str, Any]:
    data = {key: it for key, it in config.to_dict().items() if key not in (*POLICY_SECTIONS, "policies", "changes")}
    whole = {key: data.pop(key) for key in _ON_BY_PRESENCE if key in data}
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


def _live_keys(config: Config) -> Iterator[str]:
    for name, policy in config._policies.items():
        yield from dict(policy.sections({})["algorithm"].live_settings(_owner(config, name) + ALGORITHM))


def _earlier_edits(stored: Document) -> dict[str, Any]:
    edits: dict[str, Any] = {}
    for change in (it for it in stored.data.get("changes", ()) if it.get("edited")):
        owner = f"policies.{change['policy']}." if change["policy"] else ""
        edits |= {owner + path: value for path, value in change["set"].items() if path.startswith(ALGORITHM)}
    return edits


def _has_tuple(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, tuple) or any(map(_has_tuple, inner))


def _is_same(key: str, said: Any, stored: Any) -> bool:
    if key.startswith(ENV_CONFIG):
        return plain(said, stored_name) == stored
    return said == "auto" or _spelt(said) == _spelt(stored)


def _spelt(value: Any) -> Any:
    """Without its folder, a file of the user's is named as the run's copy of it is."""
    if isinstance(value, list | tuple):
        return [_spelt(inner) for inner in value]
    if names_a_file(value):
        return Path(value).name
    return value.lower() if isinstance(value, str) else value
