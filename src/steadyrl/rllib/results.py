"""A report's figures under the names that they have in RLlib's results."""

from typing import Any

from steadyrl.config.policies import DEFAULT_POLICY
from steadyrl.tune.values import MISSING, lookup

_OF_EPISODES = {
    **{f"episode_{old}_{kind}": f"return_{kind}" for old in ("return", "reward") for kind in ("mean", "min", "max")},
    "episode_len_mean": "length_mean",
}
_OF_STEPS = {"num_env_steps_sampled_lifetime": "steps", "num_episodes_lifetime": "episodes"}
_RLLIBS_METRICS = {
    **{f"env_runners/{name}": own for name, own in (_OF_EPISODES | _OF_STEPS).items()},
    **{f"evaluation/env_runners/{name}": f"evaluation.{own}" for name, own in _OF_EPISODES.items()},
    **{name: own for name, own in _OF_EPISODES.items() if "return" not in name},
    **_OF_STEPS,
    "sampler_results/episode_reward_mean": "return_mean",
    "evaluation/episode_reward_mean": "evaluation.return_mean",
    "timesteps_total": "steps",
    "episodes_total": "episodes",
}
_OF_POLICIES = {  # sections that hold each policy's return, and ours that has `policies`
    f"{where}/".lstrip("/") + name: f"{where}.".lstrip(".")
    for where in ("", "evaluation")
    for name in ("env_runners/module_episode_returns_mean", "env_runners/policy_reward_mean", "policy_reward_mean")
}


def own_metric(name: str) -> str:
    section, _, policy = name.rpartition("/")
    if section in _OF_POLICIES:
        return f"{_OF_POLICIES[section]}policies.{DEFAULT_POLICY if policy == 'default_policy' else policy}.return_mean"
    return _RLLIBS_METRICS.get(name, name.replace("/", "."))


def under_rllibs_names(row: dict[str, Any], agents: int) -> dict[str, Any]:
    """RLlib's return of an episode is the sum over its agents, and ours their mean."""
    policies = ["default_policy" if it == DEFAULT_POLICY else it for it in row["policies"]]
    found = {}
    for name in (*_RLLIBS_METRICS, *(f"{section}/{policy}" for section in _OF_POLICIES for policy in policies)):
        if (value := lookup(row, own_metric(name))) is not MISSING:
            is_sum = value is not None and "return_" in _RLLIBS_METRICS.get(name, "")
            found[name.replace("/", ".")] = value * agents if is_sum else value
    return found
