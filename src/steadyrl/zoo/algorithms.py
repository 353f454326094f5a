"""Each algorithm's hyperparameters, with Stable-Baselines3's defaults written in wherever ours differ."""

import functools
import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from steadyrl.config.conversion import Count, Found, Fraction, KeyMapper, Positive, Size
from steadyrl.core.errors import SettingError
from steadyrl.core.yaml_text import read_number
from steadyrl.zoo.envs import Env
from steadyrl.zoo.networks import translate_networks

_SDE_KEYS = "sde_sample_freq use_sde_at_warmup policy_kwargs.use_expln policy_kwargs.full_std policy_kwargs.clip_mean"
_OU_STEADY_STD = 1 / math.sqrt(2 * 0.15)  # for each unit of sigma, at the theta that Stable-Baselines3 uses
_STEPS_IN_PLACE_OF_AN_EPISODE = 64


def _ppo(mapper: KeyMapper, env: Env) -> None:
    envs, steps = _common(mapper, env, 3e-4), mapper.read(Size, 2048, "n_steps")
    how = "n_steps of each env" if envs > 1 else ""
    mapper.put("collect_steps", collected := steps.value * envs, steps, how=how)
    batch = mapper.read(Size, 64, "batch_size")
    how = "an iteration collects no more" if batch.value > collected else ""
    mapper.put("algorithm.minibatch_size", min(batch.value, collected), batch, how=how)
    mapper.carry("algorithm.epochs", Size, 10, "n_epochs")
    mapper.carry("algorithm.gae_lambda", Fraction, 0.95, "gae_lambda")
    _scheduled(mapper, "algorithm.clip", "clip_range", 0.2)
    if mapper.has("clip_range_vf"):
        if mapper.given["clip_range_vf"] == -1:
            mapper.drop("-1 is off", "clip_range_vf")
        else:
            _scheduled(mapper, "algorithm.value_clip", "clip_range_vf", 0, "the greater of the two errors counts")
    mapper.carry("algorithm.entropy_coef", float, 0.0, "ent_coef")
    mapper.carry("algorithm.value_coef", Positive, 0.5, "vf_coef")
    mapper.carry("algorithm.grad_clip", Positive, 0.5, "max_grad_norm")
    mapper.carry("algorithm.target_kl", Positive | None, None, "target_kl", nullable=True)
    if mapper.carry("algorithm.normalize_advantages", bool, True, "normalize_advantage"):
        mapper.put("algorithm.advantage_floor", 0.0)
        if batch.value < collected:
            mapper.notes.append("Advantages are normalised over each iteration's steps, not over each minibatch.")
    how = "the critic learns scaled returns, and no reward is scaled or clipped" if env.scales_rewards.value else ""
    mapper.put("algorithm.normalize_returns", env.scales_rewards.value, env.scales_rewards, how=how)
    if how and not env.scales_rewards.key:
        mapper.notes.append(f"In place of norm_reward, {how}.")
    translate_networks(mapper, [64, 64], [], "vf")
    mapper.carry("model.orthogonal_init", bool, None, "policy_kwargs.ortho_init")
    _gaussian(mapper, env, uses_sde=_sde(mapper, "the policy's own Gaussian noise"))


def _gaussian(mapper: KeyMapper, env: Env, uses_sde: bool) -> None:
    """Stable-Baselines3's is in the env's units, and ours over bounds scaled to ±1."""
    log_std = Found(0.0, None) if uses_sde else mapper.read(float, 0.0, "policy_kwargs.log_std_init")
    if env.is_known and env.half_ranges is None:
        mapper.record(log_std.key, "not needed", "the actions are discrete")
        return
    if env.is_known or log_std.key or uses_sde:
        mapper.config["model.log_std_bounds"] = [-20.0, 20.0]  # it has none
    if env.half_ranges is not None:
        logs = np.log(np.where(np.isfinite(env.half_ranges), env.half_ranges, 1).astype(float))
        how = "for bounds scaled to ±1" + ", by their mean" * bool(np.ptp(logs)) if logs.any() else ""
        mapper.put("model.initial_log_std", round(log_std.value - float(logs.mean()), 6), log_std, how=how)
        if how:
            mapper.notes.append("The policy's mean and standard deviation are over the bounds scaled to ±1.")
    elif log_std.key or uses_sde:
        mapper.put("model.initial_log_std", log_std.value, log_std, how="the same only if the bounds are ±1")
    else:
        mapper.notes.append("If the actions are continuous, add model.initial_log_std: 0, as Stable-Baselines3 has it.")


def _sac(mapper: KeyMapper, env: Env) -> None:
    collected, updates = _off_policy(mapper, env, lr=3e-4, batch=256, every=1)
    _critics(mapper, [256, 256], twins=True)
    interval = mapper.read(Size, 1, "target_update_interval")
    syncs = math.ceil(updates / interval.value)  # Stable-Baselines3 counts afresh in each round of updates
    every = 0 if syncs == updates else round(collected / syncs)
    mapper.put("algorithm.target_sync_every", every, interval, how="in env steps; 0 is after every update")
    entropy = mapper.read(float | str, "auto", "ent_coef")
    learned, _, first = str(entropy.value).partition("_")
    if learned == "auto":
        mapper.put("algorithm.initial_alpha", _number("ent_coef", first or 1.0, "auto, auto_0.1 or a number"), entropy)
        if (target := mapper.read(float | Literal["auto"], "auto", "target_entropy")).key:
            mapper.put("algorithm.target_entropy", None if target.value == "auto" else target.value, target)
    else:
        mapper.put("algorithm.alpha", _number("ent_coef", entropy.value, "auto, auto_0.1 or a number"), entropy)
        mapper.drop("ent_coef is fixed", "target_entropy")
    mapper.config["algorithm.noise_exponent"] = float(_sde(mapper, "pink noise (algorithm.noise_exponent)"))
    mapper.drop("only gSDE reads it", "policy_kwargs.log_std_init")
    mapper.config["model.log_std_bounds"] = [-20.0, 2.0]


def _td3(mapper: KeyMapper, env: Env, is_ddpg: bool = False) -> None:
    _off_policy(mapper, env, lr=1e-3, batch=256, every=1)
    _critics(mapper, [400, 300], twins=not is_ddpg)
    mapper.carry("algorithm.policy_delay", Size, 1 if is_ddpg else 2, "policy_delay")
    mapper.carry("algorithm.target_noise", Positive, 0.0 if is_ddpg else 0.2, "target_policy_noise")
    mapper.carry("algorithm.target_noise_clip", Positive, 0.5, "target_noise_clip")
    kind = mapper.read(Literal["normal", "ornstein-uhlenbeck"], None, "noise_type")
    std = mapper.read(Positive, None, "noise_std")
    if kind.value is None:
        mapper.put("algorithm.exploration_noise", 0.0)
        mapper.drop("there is no noise_type", "noise_std")
    elif std.value is None:
        raise SettingError("noise_std", "is missing. With noise_type, give the noise's standard deviation.")
    elif kind.value == "normal":
        mapper.put("algorithm.exploration_noise", std.value, kind, std)
    else:
        mapper.put("algorithm.noise_exponent", 2.0, kind, how="red noise, which is close to that process")
        mapper.put("algorithm.exploration_noise", round(std.value * _OU_STEADY_STD, 6), std, how="its steady state's")


def _dqn(mapper: KeyMapper, env: Env) -> None:
    collected, _ = _off_policy(mapper, env, lr=1e-4, batch=32, every=4)
    mapper.config |= {"algorithm.double": False, "algorithm.dueling": False, "algorithm.loss": "huber"}
    mapper.carry("algorithm.grad_clip", Positive, 10.0, "max_grad_norm")
    interval, tau = mapper.read(Size, 10_000, "target_update_interval"), mapper.read(Fraction, 1.0, "tau")
    # Stable-Baselines3 syncs only while it collects, so several syncs between two rounds of updates act as one.
    syncs = max(1.0, collected / interval.value)
    how = "no sync falls within a round of updates" if syncs > 1 else ""
    mapper.put("algorithm.target_sync_every", max(interval.value, collected), interval, how=how)
    mapper.put("algorithm.tau", 1 - (1 - tau.value) ** syncs if how else tau.value, tau, how=how)
    share, first, last = (
        mapper.read(Fraction, default, f"exploration_{name}")
        for name, default in (("fraction", 0.1), ("initial_eps", 1.0), ("final_eps", 0.05))
    )
    end = round(share.value * mapper.config["stop.steps"])
    mapper.put("algorithm.epsilon", [[0, first.value], [end, last.value]] if end else last.value, share, first, last)
    translate_networks(mapper, [64, 64], [], None)


TRANSLATORS: dict[str, Callable[[KeyMapper, Env], None]] = {
    "ppo": _ppo,
    "sac": _sac,
    "td3": _td3,
    "ddpg": functools.partial(_td3, is_ddpg=True),
    "dqn": _dqn,
}


def _common(mapper: KeyMapper, env: Env, lr: float) -> int:
    """Returns the number of envs."""
    _scheduled(mapper, "algorithm.lr", "learning_rate", lr)
    mapper.carry("algorithm.gamma", Fraction, 0.99, "gamma")
    mapper.config["algorithm.reward_clip"] = 1.0 if env.clips_rewards else None
    return mapper.carry("num_envs", Size, 1, "n_envs")


def _off_policy(mapper: KeyMapper, env: Env, lr: float, batch: int, every: int) -> tuple[int, int]:
    """Returns the steps and the updates of an iteration."""
    envs = _common(mapper, env, lr)
    mapper.carry("algorithm.batch_size", Size, batch, "batch_size")
    mapper.carry("algorithm.learning_starts", Count, 100, "learning_starts")
    mapper.carry("algorithm.n_step", Size, 1, "n_steps")
    mapper.carry("algorithm.replay.capacity", Size, 1_000_000, "buffer_size")
    _hindsight(mapper)
    if env.scales_rewards.value:
        why = "rewards are not scaled by their running size; algorithm.reward_scale is a fixed factor"
        mapper.given.setdefault(key := env.scales_rewards.key or "normalize.norm_reward", True)
        mapper.record(key, "unsupported", why)
    elif env.scales_rewards.key not in mapper.entries:
        mapper.record(env.scales_rewards.key, "not needed", "rewards are never scaled unasked")
    period = mapper.read(Size | tuple[Size, Literal["step", "episode"]], every, "train_freq")
    updates = mapper.read(Annotated[int, Field(ge=-1)], 1, "gradient_steps")
    count, unit = period.value if isinstance(period.value, tuple) else (period.value, "step")
    collected = (count if unit == "step" else _STEPS_IN_PLACE_OF_AN_EPISODE) * envs
    done = collected if updates.value == -1 or unit == "episode" else updates.value
    if unit == "episode" and updates.value != -1:
        mapper.record(period.key, "unsupported", "updates are owed by steps, not episodes; there is one for each step")
    how = "updates come between steps, not episodes" if unit == "episode" else "of each env" if envs > 1 else ""
    mapper.put("collect_steps", collected, period, how=how)
    mapper.put("algorithm.updates_per_step", done / collected, updates, how="for each env step")
    return collected, done


def _critics(mapper: KeyMapper, widths: list[int], twins: bool) -> None:
    mapper.carry("algorithm.tau", Fraction, 0.005, "tau")
    mapper.config["algorithm.grad_clip"] = None
    count = mapper.read(Size, 1 + twins, "policy_kwargs.n_critics")
    if count.value > 2:
        mapper.record(count.key, "unsupported", "there are at most two")
    mapper.put("algorithm.twin_critics", count.value > 1, count)
    translate_networks(mapper, widths, [256, 256], "qf")


def _hindsight(mapper: KeyMapper) -> None:
    kind, at = mapper.read(str, "ReplayBuffer", "replay_buffer_class"), "replay_buffer_kwargs."
    if (name := kind.value.rpartition(".")[2]) not in ("ReplayBuffer", "DictReplayBuffer", "HerReplayBuffer"):
        mapper.record(kind.key, "unsupported", "the built-in replay buffer takes its place")
    mapper.put("algorithm.replay.hindsight", name == "HerReplayBuffer", kind)
    if name == "HerReplayBuffer":
        goals = mapper.read(Size, 4, f"{at}n_sampled_goal")
        mapper.put("algorithm.replay.hindsight_share", goals.value / (goals.value + 1), goals, how="as a share")
        strategies = Literal["future", "final", "episode"]
        mapper.carry("algorithm.replay.hindsight_strategy", strategies, "future", f"{at}goal_selection_strategy")
    if mapper.read(bool, True, f"{at}handle_timeout_termination").value:
        mapper.drop("a time limit always bootstraps", f"{at}handle_timeout_termination")


def _sde(mapper: KeyMapper, instead: str) -> bool:
    """Whether the entry explores with generalised state-dependent exploration."""
    found = mapper.read(bool, False, "use_sde")
    if found.value:
        mapper.record(found.key, "unsupported", f"there is no gSDE, and {instead} takes its place")
    else:
        mapper.record(found.key, "not needed", "it is off")
    mapper.drop("only gSDE reads it", *_SDE_KEYS.split(), *["policy_kwargs.log_std_init"] * found.value)
    return found.value


def _scheduled(mapper: KeyMapper, target: str, key: str, default: float, how: str = "") -> None:
    """`lin_3e-4` falls linearly to 0 over the run."""
    found, forms = mapper.read(Any, default, key), "a number, or a falling one such as lin_3e-4"
    if falling := isinstance(found.value, str) and re.fullmatch(r"\s*lin_(.+)", found.value, re.IGNORECASE):
        schedule = [[0, _number(key, falling[1], forms)], [mapper.config["stop.steps"], 0.0]]
        mapper.put(target, schedule, found, how=how or "a schedule, by step")
    else:
        mapper.put(target, _number(key, found.value, forms), found, how=how)


def _number(key: str, given: Any, forms: str) -> float:
    number = read_number(given.strip()) if isinstance(given, str) else given
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise SettingError(key, f"has {given!r}, but it must be {forms}, and not negative.")
    return float(number)
