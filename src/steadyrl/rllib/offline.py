"""The keys of BC, MARWIL, IQL and CQL, and of their stored episodes. Here a step of such a run is an update."""

import math
import re
from typing import Any

import gymnasium

from steadyrl.config.conversion import Count, Fraction, Positive, Rate, Size
from steadyrl.core.errors import SettingError
from steadyrl.rllib.envs import EnvInfo
from steadyrl.rllib.keys import Mapper
from steadyrl.rllib.models import actor_critic_model, sac_model
from steadyrl.rllib.resources import ENVS_OF_EACH, FRAGMENT, ITERATION, RUNNERS, read_batch, translate_gradient_clip

_UNKNOWN_ITERATION = 100  # updates, in place of a pass over data of unknown size
_COLUMNS = {
    "obs": "obs",
    "new_obs": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "terminateds": "terminated",
    "truncateds": "truncated",
    "dones": "done",
    "eps_id": "episode",
    "t": "step",
}
_READ_METHODS = ("read_parquet", "read_json", "read_csv")
_READ_OPTIONS = {"override_num_blocks", "concurrency", "parallelism", "ray_remote_args"}


def translate_offline(mapper: Mapper, info: EnvInfo) -> int:
    """Returns the updates of one of RLlib's iterations."""
    _input(mapper)
    _stored_actions(mapper, info)
    batch, origins, how = read_batch(mapper, 256 if mapper.algorithm == "cql" else 2000)
    mapper.put("algorithm.batch_size", batch, *origins, how=how)
    translate_gradient_clip(mapper, None)
    {"iql": _iql, "cql": _cql}.get(mapper.algorithm, _marwil)(mapper, info)
    mapper.drop("no env is stepped in training", *RUNNERS, *ENVS_OF_EACH, *FRAGMENT, *ITERATION)
    mapper.drop("batches are drawn evenly from all of the data", *mapper.under("replay_buffer_config."))
    updates = mapper.read(Size, None if mapper.is_new else 1, "dataset_num_iters_per_learner")
    if updates.value is None or mapper.algorithm == "cql":
        mapper.note("An iteration of RLlib's was timed, or a pass over the data. Here it is report_every updates.")
    for target in ("collect_steps", "report_every"):
        mapper.put(target, updates.value or _UNKNOWN_ITERATION, updates)
    return mapper.config["report_every"]


def _input(mapper: Mapper) -> None:
    found = mapper.read(Any, None, "input")
    if found.value == "dataset":
        mapper.drop("a file's ending tells its format", "input", "input_config.format", "input_config.parallelism")
        found = mapper.read(Any, None, "input_config.paths", "input_config.path")
    paths = found.value if isinstance(found.value, list | tuple) else [found.value]
    if not paths or not isinstance(paths[0], str) or paths[0] == "sampler":
        raise SettingError(found.key or "config.input", "must name the stored episodes: a file, a folder or a pattern.")
    path = re.sub(r"^(local|file)://", "", paths[0])
    mapper.put("data.path", path, found)
    mapper.put("data.validation", 0.0)
    if len(paths) > 1 or "://" in path or path.startswith("d4rl."):
        mapper.record(
            found.key, "unsupported", "data.path is one local file, folder or pattern; gather the files there"
        )
    method = mapper.read(Any, _READ_METHODS[0], "input_read_method")
    options = mapper.read(dict[str, Any], {}, "input_read_method_kwargs")
    if method.value in _READ_METHODS:
        mapper.record(method.key, "not needed", "a file's ending tells its format")
    if options.value.keys() <= _READ_OPTIONS:
        mapper.record(options.key, "not needed", "the files are read once, in this process")
    for theirs, ours in _COLUMNS.items():
        mapper.carry(f"data.columns.{ours}", str, None, f"input_read_schema.{theirs}")


def _stored_actions(mapper: Mapper, info: EnvInfo) -> None:
    """The new stack stores a module's outputs, before they are scaled to the bounds."""
    space, has_env = mapper.read(Any, None, "action_space"), "env" in mapper.config
    scales, said = mapper.read(bool, True, "normalize_actions"), mapper.read(bool, False, "actions_in_input_normalized")
    if not has_env and info.continuous is not None:
        mapper.put("data.action_kind", "continuous" if info.continuous else "discrete", space)
    if not info.continuous:
        mapper.record(said.key, "not needed", "the actions are not continuous")
    elif scales.value and (mapper.is_new or said.value):
        mapper.put("data.action_bounds", [-1.0, 1.0], said)
        if not has_env:
            mapper.note("Without an env, the policy's actions are between -1 and 1, like the stored ones.")
    elif has_env:
        mapper.put("data.action_bounds", "env", said)
    elif isinstance(space.value, gymnasium.spaces.Box):
        mapper.put("data.action_bounds", [it.ravel().tolist() for it in (space.value.low, space.value.high)], said)


def _marwil(mapper: Mapper, info: EnvInfo) -> None:
    """BC is MARWIL with a beta of 0."""
    mapper.rename("bc")
    mapper.carry("algorithm.lr", Rate, 1e-4, "lr_schedule", "lr")
    start, rate = (f"moving_average_sqd_adv_norm_{it}" for it in ("start", "update_rate"))
    if beta := mapper.carry("algorithm.beta", Positive, float(mapper.algorithm == "marwil"), "beta"):
        mapper.carry("algorithm.value_coef", Positive, 1.0, "vf_coeff")
        mapper.put("algorithm.max_weight", None)
        first, pace = mapper.read(Positive, 100.0, start), mapper.read(Fraction, 1e-8, rate)
        if pace.value <= 1e-6:
            how = "the root of an average that hardly moves"
            mapper.put("algorithm.advantage_scale", math.sqrt(first.value), first, pace, how=how)
        else:
            mapper.put("algorithm.advantage_scale", None, first, pace, how="each batch's own, in place of an average")
    else:
        mapper.drop("beta is 0", "vf_coeff", "lambda", "use_gae", start, rate)
        mapper.remove("algorithm.gamma", "beta is 0")
    mapper.remove("algorithm.reward_clip", "stored rewards are taken as they are")
    spread = mapper.read(Positive, 0.0, "bc_logstd_coeff")
    mapper.put("algorithm.entropy_coef", spread.value, spread, how="a Gaussian's entropy" * bool(spread.value))
    actor_critic_model(mapper, info, shared=mapper.is_new, has_value=bool(beta))
    if info.continuous:
        mapper.put("model.tanh_mean", False)
    if "model.memory" in mapper.config:
        mapper.carry("model.burn_in", Count, 0, "burnin_len")


def _iql(mapper: Mapper, info: EnvInfo) -> None:
    for name in ("actor_lr", "critic_lr", "value_lr"):
        mapper.carry(f"algorithm.{name}", Rate, 3e-4, name)
    mapper.carry("algorithm.expectile", Fraction, 0.8, "expectile")
    mapper.carry("algorithm.beta", Positive, 0.1, "beta")
    mapper.carry("algorithm.twin_critics", bool, True, "twin_q")
    _targets(mapper, 1.0)
    mapper.drop("RLlib's IQL does not read it", "lr", "vf_coeff", "bc_logstd_coeff", *mapper.under("moving_average_"))
    sac_model(mapper, info)
    if info.continuous:
        mapper.note("The tanh bounds only the policy's mean here, where RLlib's bounds each draw.")


def _cql(mapper: Mapper, info: EnvInfo) -> None:
    """Ours is the paper's form for discrete actions, which has no actor."""
    _targets(mapper, 0.005)
    mapper.carry("algorithm.n_step", Size, 1, "n_step")
    actor, critic = (
        mapper.read(Rate, usual if mapper.is_new else 3e-4, f"{name}_lr", f"optimization.{name}_learning_rate")
        for name, usual in (("actor", 1e-4), ("critic", 1e-3))
    )
    sac_model(mapper, info)
    if info.continuous is False:
        mapper.put("algorithm.lr", critic.value, critic)
        mapper.carry("algorithm.alpha", Positive, 5.0, "min_q_weight")
        mapper.put("algorithm.dueling", False)
        for name in ("hidden", "activation"):
            if f"model.critic_{name}" in mapper.config:
                critics = mapper.config.pop(f"model.critic_{name}")
                mapper.remove(f"model.{name}", "there is no actor")
                mapper.config[f"model.{name}"] = critics
        mapper.note(why := "Our cql learns one Q function and acts by it, with no actor, entropy or second critic.")
        mapper.record(actor.key, "changed", why)
    else:
        mapper.rename("iql")
        mapper.put("algorithm.actor_lr", actor.value, actor)
        mapper.put("algorithm.lr", critic.value, critic)
        mapper.carry("algorithm.twin_critics", bool, True, "twin_q")
        why = "our cql is for discrete actions, so this config trains iql, on the same data with the same networks"
        mapper.record("run", "unsupported", why)
    theirs = "lr bc_iters temperature num_actions lagrangian lagrangian_thresh min_q_weight deterministic_backup twin_q"
    theirs += " alpha_lr initial_alpha target_entropy optimization.entropy_learning_rate"
    for name in theirs.split():
        if (key := mapper.key_of(name)) and key not in mapper.entries:
            mapper.record(key, "changed", why)
    mapper.drop(
        "all of the data is there from the start", "num_steps_sampled_before_learning_starts", "learning_starts"
    )


def _targets(mapper: Mapper, tau: float) -> None:
    mapper.carry("algorithm.tau", Fraction, tau, "tau")
    found = mapper.read(Count, 0, "target_network_update_freq")
    updates = found.value // mapper.config["algorithm.batch_size"]
    mapper.put("algorithm.target_sync_every", updates, found, how="in updates" * bool(found.value))
