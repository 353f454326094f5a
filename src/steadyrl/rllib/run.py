"""What is the same for every algorithm: limits, evaluation, checkpoints and loggers."""

import math
from typing import Any, Literal

from steadyrl.config.conversion import Count, Found, Positive, Size
from steadyrl.rllib.envs import EnvInfo
from steadyrl.rllib.keys import Mapper

_STEPS = ("timesteps_total", "num_env_steps_sampled_lifetime", "num_env_steps_sampled")
_TRAINED = ("num_env_steps_trained", "num_env_steps_trained_lifetime")
_RETURN = tuple(f"episode_{word}_{which}" for word in ("reward", "return") for which in ("mean", "min", "max"))
_OF_A_POLICY = ("module_episode_returns_mean", "policy_reward_mean")
_METRICS = {"episodes_total": "episodes", "num_episodes_lifetime": "episodes", "episode_len_mean": "length_mean"}
_ITERATION = "an iteration is {:,} steps"
_WANDB_OPTIONS = ("project", "entity", "group", "name", "tags")


def translate_run(mapper: Mapper, info: EnvInfo, iteration: int) -> None:
    """`iteration` is the steps of one of RLlib's."""
    mapper.carry("seed", Count, None, "seed")
    mapper.carry("episode_window", Size, 100, "metrics_num_episodes_for_smoothing", "metrics_smoothing_episodes")
    _evaluation(mapper, iteration)
    _stop(mapper, info, iteration)
    every = mapper.read(Count, 0, "/checkpoint_freq", "/checkpoint_config.checkpoint_frequency")
    if every.key:
        mapper.put("checkpoint.every", every.value * iteration or None, every, how=_ITERATION.format(iteration))
    mapper.carry("checkpoint.keep", Size, None, "/keep_checkpoints_num", "/checkpoint_config.num_to_keep")
    if (samples := mapper.read(Size, 1, "/num_samples")).value > 1:
        mapper.put("tune.seeds", samples.value, samples, how="RLlib's repeats had random seeds")
    else:
        mapper.record(samples.key, "not needed", "it is one run")
    for option in _WANDB_OPTIONS:
        mapper.carry(f"loggers.wandb.{option}", Any, None, f"logger_config.wandb.{option}", f"wandb.{option}")


def _stop(mapper: Mapper, info: EnvInfo, iteration: int) -> None:
    def limit(target: str, value: float, found: Found, how: str = "") -> None:
        mapper.put(target, min(value, mapper.config.get(target, value)), found, how=how)

    for key in [key for key in mapper.given if key.startswith("stop.") and mapper.given[key] is not None]:
        *sections, name = key.replace("/", ".").split(".")[1:]
        evaluates, is_custom = "evaluation" in sections, "custom_metrics" in sections
        is_policys = bool(sections) and sections[-1] in _OF_A_POLICY and name in mapper.config.get("policies", ())
        found = mapper.read(
            Positive if name in (*_STEPS, "training_iteration", "time_total_s") else float, 0, f"/{key}"
        )
        agents, prefix = len(info.agents) or 1, "stop.evaluation" if evaluates else "stop"
        if evaluates and "evaluation.every" not in mapper.config:
            mapper.record(key, "not needed", "nothing is evaluated, so RLlib never reached it either")
        elif math.isinf(found.value):
            mapper.record(key, "not needed", "it is never reached")
        elif is_policys:
            limit(f"{prefix}.policies.{name}.return_mean", found.value, found)
        elif mapper.is_offline and name in (*_STEPS, *_TRAINED):
            updates = math.ceil(found.value / mapper.config["algorithm.batch_size"])
            limit("stop.steps", updates, found, "a step is an update")
        elif mapper.is_offline and name in _RETURN and not evaluates:
            mapper.record(key, "not needed", "training has no episodes, so RLlib never reached it either")
        elif name in _STEPS:
            limit("stop.steps", round(found.value), found)
        elif name == "training_iteration":
            limit("stop.steps", round(found.value * iteration), found, _ITERATION.format(iteration))
        elif name == "time_total_s":
            limit("stop.minutes", found.value / 60, found, "in minutes")
        elif name in _RETURN:
            how = f"the mean over {agents} agents, where RLlib took their sum" * (agents > 1)
            limit(f"{prefix}.return_{name.rpartition('_')[2]}", found.value / agents, found, how)
            if mapper.is_new and not evaluates:
                mapper.note(
                    "A limit on the return goes by a full episode_window of episodes. Ray 2.61 averages only those of "
                    "the latest iteration, whatever metrics_num_episodes_for_smoothing says, and so stops sooner."
                )
            if info.problem and "policies" in mapper.config:
                mapper.note("RLlib's return is the sum over agents, and ours their mean. Divide stop.return_mean.")
        elif name in _METRICS and not evaluates:
            limit(f"stop.{_METRICS[name]}", found.value, found)
        elif is_custom and name.endswith("_mean") and not evaluates:
            how = 'a callback gives it, or the env does in info["metrics"]'
            limit(f"stop.custom.{name.removesuffix('_mean')}", found.value, found, how)
        else:
            mapper.record(key, "unsupported", "a run stops on steps, minutes, or any path in metrics.jsonl")
    if not any(key.startswith("stop.") for key in mapper.config):
        mapper.put("stop.steps", None)
        mapper.note("There is no limit, so like RLlib's the run goes on until Ctrl-C. Set stop.steps for one.")


def _evaluation(mapper: Mapper, iteration: int) -> None:
    interval = mapper.read(Count, 0, "evaluation_interval")
    video = mapper.read(Any, False, "record_env", "monitor", "evaluation_config.record_env")
    if not interval.value and not video.value:
        mapper.drop("nothing is evaluated", *mapper.under("evaluation_"))
        mapper.record(video.key, "not needed", "there is no video unless it is asked for")
        return
    if "env" not in mapper.config:
        mapper.record(interval.key, "unsupported", "there is no env to evaluate on; name one as env")
        return
    every = interval.value * iteration or max(100_000, iteration)
    mapper.put("evaluation.every", every, interval, how=_ITERATION.format(iteration))
    mapper.put("evaluation.video", bool(video.value), video, how="of evaluation episodes, in the run's videos/")
    unit = mapper.read(Literal["episodes", "timesteps"], "episodes", "evaluation_duration_unit")
    duration = mapper.read(Size | Literal["auto"], 10, "evaluation_duration", "evaluation_num_episodes")
    if unit.value == "episodes" and duration.value != "auto":
        mapper.put("evaluation.episodes", duration.value, duration, unit)
    else:
        mapper.put("evaluation.episodes", 10, duration, unit, how="an evaluation is a fixed number of whole episodes")
    mapper.carry(
        "evaluation.sample", bool, mapper.algorithm not in ("dqn", "apex", "td3", "ddpg"), "evaluation_config.explore"
    )
    mapper.carry("evaluation.env_config", dict[str, Any], None, "evaluation_config.env_config")
