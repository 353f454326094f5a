"""Which algorithm suits an env, by its spaces. It is advice: the config alone decides which one trains."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from steadyrl.collect.env_group import EnvInfo
from steadyrl.config.policies import DEFAULT_POLICY
from steadyrl.core.spaces import Spaces
from steadyrl.doctor.task_checks import GOAL_ENV
from steadyrl.envs.goals import has_goals
from steadyrl.nets.policy_spec import PolicySpec


class Suited(NamedTuple):
    name: str
    why: str  # goes after "since"
    otherwise: str = ""


def suited_algorithm(spaces: Spaces, env_info: EnvInfo) -> Suited:
    if len(spaces.choices) + bool(spaces.continuous) > 1:
        return Suited("ppo", "its action has several discrete parts, or mixes kinds, which Q-learning does not take")
    if not spaces.has_action_bounds:
        return Suited("ppo", "its actions have no bounds, which the off-policy algorithms need")
    off_policy = "sac" if spaces.continuous else "apex" if spaces.has_images else "dqn"
    if has_goals(spaces) and env_info.computes_rewards:
        why = "it has goals and compute_reward, so hindsight replay can learn from the episodes that fail"
        return Suited("sac" if spaces.continuous else "dqn", why)
    if len(env_info.agents) > 1:
        why = "its agents change what the others face as they learn, which outdates a replay buffer"
        return Suited("ppo", why, "If they are rivals, self_play=true also plays their past selves.")
    why = f"its actions are {'continuous' if spaces.continuous else 'discrete'} and it has no goals to relabel"
    fewer = f"If the env's steps are slow or few, {off_policy} learns more from each: algorithm.name={off_policy}"
    return Suited("ppo", f"{why}, so many cheap updates on fresh steps will do", fewer)


def describe_suited(policy_specs: Mapping[str, PolicySpec], env_info: EnvInfo) -> Iterator[str]:
    for policy, spec in policy_specs.items():
        suited = suited_algorithm(spec.spaces, env_info)
        whose = f" for {policy}" * (len(policy_specs) > 1)
        yield f"{suited.name} suits this env{whose}, since {suited.why}."
        if spec.settings.name != suited.name:
            yield f"This config has another algorithm{whose}. For that one: {_key(policy)}={suited.name}"
        elif suited.otherwise:
            yield suited.otherwise


def goal_notes(policy_specs: Mapping[str, PolicySpec], env_info: EnvInfo) -> Iterator[dict[str, Any]]:
    """For each policy that could have hindsight replay, but has no replay buffer. The doctor reads these events."""
    for policy, spec in policy_specs.items():
        name = suited_algorithm(spec.spaces, env_info).name
        if has_goals(spec.spaces) and name != "ppo" and not hasattr(spec.settings, "replay"):
            message = f"The env has goals. With {_key(policy)}={name}, hindsight replay learns from missed ones too."
            yield {"kind": GOAL_ENV, "message": message, "policy": policy, "algorithm": name}


def _key(policy: str) -> str:
    return f"policies.{policy}." * (policy != DEFAULT_POLICY) + "algorithm.name"
