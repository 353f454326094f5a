"""Reads a request to change settings mid-run: all of it, or none."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from steadyrl.config.config import check_env_schedule
from steadyrl.config.mutability import fixed_setting, mutability, split_policy
from steadyrl.config.observations import resolve_policy
from steadyrl.config.policies import sections_of, unused_keys
from steadyrl.config.resolve import ResolvedConfig, check_configurable
from steadyrl.config.schema import POLICY_SECTIONS
from steadyrl.config.storing import plain, stored_name
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, NeedsResume, SettingError, suggestion
from steadyrl.core.schedules import (
    ALGORITHM,
    ENV_ARGUMENTS,
    ENV_CONFIG,
    FROZEN,
    Change,
    is_env_schedule,
    stored_env_value,
)
from steadyrl.core.settings import Mutability
from steadyrl.core.tree import dotted
from steadyrl.core.validation import validate
from steadyrl.envs.source import check_reconfigurable
from steadyrl.nets.algorithm import AlgorithmSettings


def read_changes(
    resolved: ResolvedConfig, asked: Mapping[str, Any], policy: str | None, steps: int, *, edited: bool = False
) -> list[Change]:
    if policy is not None and policy not in resolved.policy_specs:
        raise InputError(f"There is no policy {policy!r}. The policies are: {', '.join(resolved.policy_specs)}.")
    by_policy: dict[str | None, dict[str, Any]] = {}
    for name, value in by_path(Document.of(asked).data).items():
        owner, path = split_policy(name, resolved.policies)
        if owner and policy not in (None, owner):
            raise SettingError(name, f"is for {owner}, but the change is for {policy}. Name one of them.")
        owner = owner or policy
        path = _full_path(resolved, path)
        if path.startswith(ENV_CONFIG) and owner:
            raise SettingError(path, "belongs to the env, not to a policy. Set it without naming one.")
        by_policy.setdefault(owner, {})[path] = _checked(resolved, path, value, owner)
    if not by_policy:
        raise InputError("Nothing was given to set. Name a setting and its value, such as lr=1e-4.")
    owners = sorted(by_policy, key=lambda owner: owner is not None)  # one policy's value wins over everyone's
    return [Change(steps=steps, set=by_policy[owner], policy=owner, edited=edited) for owner in owners]


def refuse_without_effect(resolved: ResolvedConfig, changes: Sequence[Change], steps: int) -> None:
    """Judged by the settings as they are once these changes have followed those that are due by `steps`."""
    due = [change for change in resolved.settings.changes if change.steps <= steps]
    schedules = resolved.with_changes([*due, *changes]).schedules()
    schedules.advance(steps)
    for change in changes:
        hyperparameters = [path for path in change.set if path.startswith(ALGORITHM)]
        for path in hyperparameters:
            name, reasons = path.removeprefix(ALGORITHM), []
            for policy, policy_spec in resolved.policy_specs.items():
                if change.policy in (None, policy) and name in (now := schedules.at(policy, steps)):
                    others = {key: it for key, it in now.items() if key not in (name, FROZEN)}
                    settings = _with_values(policy_spec.settings, others)
                    reasons.append(unused_keys(replace(policy_spec, settings=settings)).get(path))
            if all(reasons):
                raise SettingError(path, f"would have no effect, since {reasons[0]}.")


def by_path(data: Mapping[str, Any]) -> dict[str, Any]:
    """A value under `env_config` is the env's own business, and is kept whole."""
    return dotted(data, whole=lambda path, _: path.startswith(ENV_ARGUMENTS) or path == "wrappers")


def _full_path(resolved: ResolvedConfig, name: str) -> str:
    """A bare name is short for the one path that ends in it."""
    live = {ALGORITHM + key for own in resolved.policy_specs.values() for key, _ in own.settings.live_settings()}
    live.add(FROZEN)
    top = {key: value for key, value in resolved.settings if key not in (*POLICY_SECTIONS, "policies")}
    known = live | set(dotted(plain(top, stored_name))) | {f"stop.{limit}" for limit in ("steps", "minutes")}
    for policy_spec in resolved.policy_specs.values():
        known |= set(dotted(plain(sections_of(policy_spec), stored_name)))
    if name in known or name.startswith((ENV_CONFIG, "stop.")):
        return name
    matches = sorted(path for path in known if path.endswith(f".{name}"))
    if len(matches) > 1:
        raise SettingError(name, f"may mean {' or '.join(matches)}. Give the whole path.")
    if not matches:
        short = {path.rpartition(".")[2] for path in known}
        hint = suggestion(name, known if "." in name else short) or f" These can change: {', '.join(sorted(live))}."
        raise SettingError(name, f"is not a setting of this run.{hint}")
    return matches[0]


def _checked(resolved: ResolvedConfig, path: str, value: Any, owner: str | None) -> Any:
    if path == FROZEN:
        if not isinstance(value, bool):
            raise SettingError(path, f"is {value!r}, but it must be true or false.")
        return value
    if path.startswith(ENV_CONFIG):
        return _checked_for_env(resolved, path, value)
    if mutability(path, resolved.policies) is not Mutability.LIVE:
        raise _not_live(resolved, path, value, owner)
    name, checked = path.removeprefix(ALGORITHM), []
    for policy, policy_spec in resolved.policy_specs.items():
        if owner in (None, policy) and name in dict(policy_spec.settings.live_settings()):
            checked.append(dict(_with_values(policy_spec.settings, {name: value}).live_settings())[name])
    if not checked:
        raise SettingError(path, f"would have no effect, since {owner} does not use it.")
    return plain(checked[0], stored_name)


def _with_values(settings: AlgorithmSettings, values: Mapping[str, Any]) -> AlgorithmSettings:
    data = Document.of(plain(settings, lambda it: it)).overridden(values).data
    return validate(type(settings), data, "algorithm")


def _not_live(resolved: ResolvedConfig, path: str, value: Any, owner: str | None) -> SettingError:
    key = f"policies.{owner}.{path}" if owner and path.startswith(POLICY_SECTIONS) else path
    if mutability(key, resolved.policies) is Mutability.FIXED or _changes_the_networks(resolved, path, value, owner):
        return fixed_setting(path)
    return NeedsResume(path, f"{key}={value if isinstance(value, str) else json.dumps(plain(value, stored_name))}")


def _changes_the_networks(resolved: ResolvedConfig, path: str, value: Any, owner: str | None) -> bool:
    """Builds them to see, since `model.config` may change them, as may a setting that adds one unless it is null."""
    section, _, rest = path.partition(".")
    if section not in POLICY_SECTIONS:
        return False
    for name, policy_spec in resolved.policy_specs.items():
        policy = resolved.policies[name]
        if owner in (None, name) and rest.partition(".")[0] in policy.classes[section].model_fields:
            given = Document.of(plain(sections_of(policy_spec), lambda it: it)).overridden({path: value}).data
            changed = resolve_policy(replace(policy, given=given), policy_spec.spaces, {})
            tensors = (it.build().algorithm.state_dict() for it in (policy_spec, changed))
            before, after = ({key: getattr(it, "shape", None) for key, it in own.items()} for own in tensors)
            if before != after:
                return True
    return False


def _checked_for_env(resolved: ResolvedConfig, path: str, value: Any) -> Any:
    if "." in (key := path.removeprefix(ENV_CONFIG)):
        raise SettingError(path, f"is inside a value of the env's. Set {ENV_CONFIG}{key.partition('.')[0]} whole.")
    check_configurable(resolved.env_info, key)
    assert resolved.env_spec  # only an env is configurable
    check_reconfigurable(resolved.env_spec.source, key)
    if is_env_schedule(value):
        check_env_schedule(path, value)
    return stored_env_value(path, value)
