"""`central_critic`: the env's global state, which critics read and actors do not."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from steadyrl.config.policies import has_own_critic
from steadyrl.core.errors import SettingError
from steadyrl.core.spaces import GLOBAL_STATE, Spaces
from steadyrl.core.tree import merged

if TYPE_CHECKING:  # a bad config is refused before torch is imported
    from steadyrl.nets.policy_spec import PolicySpec


def with_central_critic(defaults: dict[str, Any], spaces: Spaces) -> dict[str, Any]:
    """The global state is one more observation key, which critics read and actors do not."""
    separate = {"shared": False} if defaults.get("model", {}).get("shared") else {}
    return merged(defaults, {"model": {"actor_keys": list(spaces.own_observation.parts), **separate}})


def check_central_critic(policy_specs: Iterable[PolicySpec]) -> None:
    in_use = False
    for policy_spec in policy_specs:
        if GLOBAL_STATE in (policy_spec.model.actor_keys or [GLOBAL_STATE]):
            raise SettingError("model.actor_keys", f"takes in {GLOBAL_STATE}, which only critics get. Leave it out.")
        critic_keys = getattr(policy_spec.model, "critic_keys", None) or [GLOBAL_STATE]
        in_use |= has_own_critic(policy_spec) and GLOBAL_STATE in critic_keys
    if not in_use:
        remedy = "Use ppo or sac, without model.shared or a model.critic_keys that leaves it out; or remove it."
        raise SettingError("central_critic", f"would have no effect, since no critic reads {GLOBAL_STATE}. {remedy}")
