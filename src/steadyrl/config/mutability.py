"""Whether a setting may change: the one answer for `set`, a resume, a repeated `train --resume` and tuning."""

from collections.abc import Mapping
from typing import Any

from steadyrl.config.policies import PolicyConfig
from steadyrl.config.schema import POLICY_SECTIONS, RunSettings
from steadyrl.config.storing import plain, stored_name
from steadyrl.core.errors import SettingError
from steadyrl.core.schedules import FROZEN
from steadyrl.core.settings import Mutability


def mutability(key: str, policies: Mapping[str, PolicyConfig]) -> Mutability:
    """`key` is a dotted path. One in a policy's section that names no policy is for all of them."""
    owner, path = split_policy(key, policies)
    section, _, rest = path.partition(".")
    if path == FROZEN:
        return Mutability.LIVE
    if section not in POLICY_SECTIONS:
        return RunSettings.mutability(path) or Mutability.ON_RESUME
    if path == "algorithm":  # a bare name
        rest = "name"
    declared = {it.classes[section].mutability(rest) for name, it in policies.items() if owner in (None, name)}
    return next((it for it in (Mutability.LIVE, Mutability.FIXED) if it in declared), Mutability.ON_RESUME)


def split_policy(key: str, policies: Mapping[str, Any]) -> tuple[str | None, str]:
    owner = next((name for name in policies if key.startswith(f"policies.{name}.")), None)
    return owner, key.removeprefix(f"policies.{owner}.")


def refuse_fixed(changes: Mapping[str, tuple[Any, Any]], policies: Mapping[str, PolicyConfig]) -> None:
    """`changes` has each key's value before and after."""
    for key, (old, new) in changes.items():
        if mutability(key, policies) is Mutability.FIXED and _identity(old) != _identity(new):
            raise fixed_setting(key)


def fixed_setting(key: str) -> SettingError:
    return SettingError(key, "cannot change in a run. Start a new one from its weights, with initial_weights: RUN.")


def _identity(value: Any) -> Any:
    """Code is the same wherever its file lies, and AdamW has Adam's state."""
    value = plain(value, stored_name)
    return value.lower().replace("adamw", "adam").rpartition(":")[2] if isinstance(value, str) else value
