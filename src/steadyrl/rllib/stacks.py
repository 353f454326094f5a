"""Which of RLlib's two API stacks a config is on. A `to_dict()` holds the keys of both, so this comes first."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

from steadyrl.core.errors import SettingError

Stack = Literal["old", "new"]

SWITCHES = ("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2")
_ONLY_ON: dict[str, Stack] = {"apex": "old", "td3": "old", "ddpg": "old", "iql": "new"}
# The keys that only one stack reads. After a colon comes the one algorithm of which that is so.
_READ_BY: dict[Stack, str] = {
    "new": (
        "model_config* rl_module_spec* *_connector learner_class learner_config_dict* num_learners grad_clip_by "
        "*circular_buffer* burn_in_len epsilon:dqn actor_lr:sac critic_lr:sac alpha_lr:sac actor_lr:cql "
        "critic_lr:cql alpha_lr:cql"
    ),
    "old": (
        "model model.* exploration_config* observation_filter clip_rewards hiddens noisy sigma0 adam_epsilon opt_type "
        "optimization.* policy_model* q_model_config* Q_model* vf_share_layers train_batch_size:sac"
    ),
}
# Spellings that the stack's own files have, though the other may take them too.
_SPELT_BY: dict[Stack, str] = {
    "new": "train_batch_size_per_learner dataset_num_iters_per_learner input_read_* num_gpus_per_learner",
    "old": (
        "num_workers num_rollout_workers *_per_worker sgd_minibatch_size num_sgd_iter sample_batch_size lr_schedule "
        "entropy_coeff_schedule *learning_starts *prioritized_replay* buffer_size timesteps_per_iteration horizon "
        "exploration_f* use_pytorch /stop.*episode_reward_mean /stop.timesteps_total"
    ),
}


def matches(name: str, patterns: str, algorithm: str = "") -> bool:
    split = (pattern.partition(":") for pattern in patterns.split())
    return any(fnmatchcase(name, pattern) and only in ("", algorithm) for pattern, _, only in split)


def is_ignored(name: str, stack: Stack, algorithm: str) -> bool:
    return matches(name, _READ_BY["new" if stack == "old" else "old"], algorithm)


def decide_stack(given: Mapping[str, Any], algorithm: str, *, is_dump: bool, is_atari: bool) -> tuple[Stack, str]:
    """Also returns the reason. `given` is by the keys' names in Ray 2.61."""
    if algorithm in _ONLY_ON:
        return _ONLY_ON[algorithm], f"RLlib has {algorithm.upper()} on no other"
    if said := {name: given[name] for name in SWITCHES if name in given}:
        (name, is_new), *_ = said.items()
        if len(set(said.values())) > 1:
            raise SettingError(f"config.{SWITCHES[1]}", f"differs from {SWITCHES[0]}. Give both the same value.")
        return "new" if is_new else "old", f"{name} says so"
    if is_dump:
        return "old", f"a whole config without {SWITCHES[0]} is older than the new one"
    stacks: tuple[Stack, ...] = ("new", "old")  # Ray 2.61 runs a config with both kinds of key on the new
    for stack in stacks:
        for name, value in given.items():
            is_own = matches(name, f"{_READ_BY[stack]} {_SPELT_BY[stack]}", algorithm) and name != "grad_clip_by"
            if (is_own and not _is_empty(value)) or _stack_of_value(name, value) == stack:
                return stack, f"it has {name.lstrip('/')}. If that is wrong, set {SWITCHES[0]}"
    if is_atari:
        return "old", "only that one preprocesses Atari games unasked"
    return "new", f"that is RLlib's default. For the old one, set {SWITCHES[0]} to false"


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def _stack_of_value(name: str, value: Any) -> Stack | None:
    if name == "replay_buffer_config.type":
        return "new" if "Episode" in str(value) else "old"
    if name in ("lr", "entropy_coeff", "n_step") and isinstance(value, list | tuple):
        return "new"
    return "old" if name == "framework" and value in ("tf", "tf2", "tfe") else None
