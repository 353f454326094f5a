"""What is the same for every algorithm: the env, limits, evaluation, checkpoints, loggers and several policies."""

import contextlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium

from steadyrl.config.conversion import Count, Found, Positive, Size
from steadyrl.core.errors import SettingError
from steadyrl.envs.opening import open_envs
from steadyrl.envs.source import EnvSource
from steadyrl.rllib.keys import Mapper

_ATARI = re.compile(r"(?:ale_py:)?(ALE/)?([A-Za-z0-9]+?)(NoFrameskip|Deterministic)?-v([045])")
_ATARI_ARGUMENTS = ("full_action_space", "repeat_action_probability", "mode", "difficulty")
_STEPS = ("timesteps_total", "num_env_steps_sampled_lifetime", "num_env_steps_sampled")
_RETURN = ("episode_reward_mean", "episode_return_mean")
_METRICS = {"episodes_total": "episodes", "num_episodes_lifetime": "episodes", "episode_len_mean": "length_mean"}
_ITERATION = "an iteration is {:,} steps"
_WANDB_OPTIONS = ("project", "entity", "group", "name", "tags")


@dataclass(frozen=True)
class EnvInfo:
    """What is known of the env."""

    continuous: bool | None = None
    images: bool = False
    atari: bool = False
    agents: int = 1
    time_limit: int | None = None


def translate_env(mapper: Mapper, folder: Path, seen: dict[str, EnvInfo]) -> EnvInfo:
    """`seen` holds the envs that have been made, since a grid would make each many times."""
    found = mapper.read(Any, None, "/env", "env")
    if not (isinstance(found.value, str) or callable(found.value)):
        raise SettingError(found.key or "env", "must name the env, such as CartPole-v1.")
    env, how, is_atari = _successor(found.value) if isinstance(found.value, str) else (found.value, "", False)
    mapper.put("env", env, found, how=how)
    arguments = mapper.read(dict[str, Any], {}, "env_config")
    if is_atari:
        _atari(mapper, arguments)
        info = EnvInfo(continuous=False, images=True, atari=True)
    else:
        mapper.config |= {f"env_config.{key}": value for key, value in arguments.value.items()}
        mapper.record(arguments.key, "carried over", "env_config")
        if (identity := repr((env, arguments.value))) not in seen:
            seen[identity] = _look_at(env, arguments.value, folder)
        info = seen[identity]
    if info.continuous is None:
        mapper.notes.append(
            "The env could not be made here, so its actions are unknown. Name yours as env: file.py:factory (one that "
            "takes env_config works as it is) and convert again, so that the defaults that depend on it are written."
        )
    _horizon(mapper, info)
    return info


def _successor(name: str) -> tuple[str, str, bool]:
    if (atari := _ATARI.fullmatch(name)) and (atari[1] or atari[3] or _is_a_game(atari[2])):
        new = f"ALE/{atari[2]}-v5" if atari[1] else f"{atari[2]}NoFrameskip-v{atari[4]}"
        return new, "" if new == name else "the same game, with 4 frames to a step", True
    if re.fullmatch(r"[\w.]+\.\w+", name):
        return ":".join(name.rsplit(".", 1)), "a class is named as module:name", False
    base = re.fullmatch(r"(.+)-v\d+", name)
    versions = {spec.version: spec for spec in gymnasium.registry.values() if base and spec.name == base[1]}
    spec = gymnasium.registry.get(name)
    if versions and (spec is None or getattr(spec.entry_point, "__module__", "") == "gymnasium.envs"):
        return versions[max(it or 0 for it in versions)].id, "the old id is retired; scores may differ", False
    return name, "", False


def _is_a_game(name: str) -> bool:
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    return f"ALE/{name}-v5" in gymnasium.registry


def _atari(mapper: Mapper, arguments: Found) -> None:
    given = dict(arguments.value)
    if given.pop("nondeterministic", None) is False:
        given.setdefault("repeat_action_probability", 0.0)
    if (skip := given.pop("frameskip", 1)) not in (1, 4):  # with 1, RLlib's own wrapper skips 4
        mapper.config["env_config.frame_skip"] = skip
    mapper.config |= {f"env_config.{key}": given.pop(key) for key in _ATARI_ARGUMENTS if key in given}
    if given:
        mapper.record(arguments.key, "unsupported", f"our Atari env has no {', '.join(given)}")
    else:
        kept = ", ".join(f"{key}={value}" for key, value in mapper.config.items() if key.startswith("env_config."))
        mapper.record(arguments.key, "changed", kept or "our Atari env does the same unasked")
    mapper.carry("env_config.frame_size", Size, 84, "model.dim")
    stacks = mapper.read(bool, True, "model.framestack")
    mapper.put("observations.frame_stack", 4 if stacks.value else 1, stacks, how="a number of frames")
    mapper.drop("Atari frames are always grey, from 0 to 1", "model.grayscale", "model.zero_mean", "preprocessor_pref")
    mapper.notes.append("An Atari episode is a whole game here, where RLlib ends one with each life for learning.")


def _look_at(env: Any, arguments: dict[str, Any], folder: Path) -> EnvInfo:
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    if spec and str(spec.entry_point).startswith("gymnasium.envs.mujoco"):  # known without the extra
        return EnvInfo(continuous=True, time_limit=spec.max_episode_steps)
    with contextlib.suppress(Exception):  # training will say what is wrong with it
        if not (isinstance(env, str) and env.startswith("ray.")):
            source = EnvSource.find(env, arguments, folder)
            with contextlib.closing(open_envs(source, range(1), 0, isolate_all=False)) as envs, envs.in_use():
                envs.reset([0], [0])
                spaces = next(iter(envs.time_steps.values())).spaces
                return EnvInfo(
                    bool(spaces.continuous), spaces.has_images, False, len(envs.time_steps), source.time_limit
                )
    return EnvInfo(time_limit=spec.max_episode_steps if spec else None)


def _horizon(mapper: Mapper, info: EnvInfo) -> None:
    horizon = mapper.read(Size, None, "horizon")
    if horizon.key and info.time_limit and info.time_limit <= horizon.value:
        mapper.record(horizon.key, "not needed", f"the env's own limit of {info.time_limit} steps comes no later")
    elif horizon.key:
        how = "a cut is a truncation, which bootstraps; RLlib took it for a true end unless told otherwise"
        mapper.put("max_episode_steps", horizon.value, horizon, how=how)
    mapper.carry("algorithm.bootstrap_terminations", bool, None, "no_done_at_end")
    soft, why = mapper.read(bool, False, "soft_horizon"), "an env is always reset when its episode is cut"
    mapper.record(soft.key, "unsupported" if soft.value else "not needed", why)


def translate_run(mapper: Mapper, info: EnvInfo, iteration: int) -> None:
    """`iteration` is the steps of one of RLlib's."""
    mapper.carry("seed", Count, None, "seed")
    mapper.carry("episode_window", Size, 100, "metrics_num_episodes_for_smoothing", "metrics_smoothing_episodes")
    _evaluation(mapper, iteration)
    _stop(mapper, info, iteration)
    _policies(mapper)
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
        found = mapper.read(float if name in _RETURN or is_custom else Positive, 0, f"/{key}")
        if name in _STEPS:
            limit("stop.steps", round(found.value), found)
        elif name == "training_iteration":
            limit("stop.steps", round(found.value * iteration), found, _ITERATION.format(iteration))
        elif name == "time_total_s":
            limit("stop.minutes", found.value / 60, found, "in minutes")
        elif name in _RETURN:
            how = f"the mean over {info.agents} agents, where RLlib took their sum" * (info.agents > 1)
            limit(f"stop.{'evaluation.' * evaluates}return_mean", found.value / info.agents, found, how)
            if info.continuous is None and mapper.has("multiagent.policies"):
                mapper.notes.append(
                    "RLlib's return is the sum over agents, and ours their mean. Divide stop.return_mean."
                )
        elif name in _METRICS and not evaluates:
            limit(f"stop.{_METRICS[name]}", found.value, found)
        elif is_custom and name.endswith("_mean") and not evaluates:
            how = 'the env gives it in info["metrics"]'
            limit(f"stop.custom.{name.removesuffix('_mean')}", found.value, found, how)
        else:
            mapper.record(key, "unsupported", "a run stops on steps, minutes, or any path in metrics.jsonl")
    if not any(key.startswith("stop.") for key in mapper.config):
        mapper.put("stop.steps", None)
        mapper.notes.append("There is no limit, so like RLlib's the run goes on until Ctrl-C. Set stop.steps for one.")


def _evaluation(mapper: Mapper, iteration: int) -> None:
    interval = mapper.read(Count, 0, "evaluation_interval")
    video = mapper.read(Any, False, "record_env", "monitor", "evaluation_config.record_env")
    if not interval.value and not video.value:
        unused = (key.removeprefix("config.") for key in mapper.given if key.startswith("config.evaluation_"))
        mapper.drop("nothing is evaluated", *unused)
        mapper.record(video.key, "not needed", "there is no video unless it is asked for")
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
    mapper.carry("evaluation.sample", bool, mapper.algorithm not in ("dqn", "apex"), "evaluation_config.explore")
    mapper.carry("evaluation.env_config", dict[str, Any], None, "evaluation_config.env_config")


def _policies(mapper: Mapper) -> None:
    found = mapper.read(list[str] | set[str] | dict[str, Any], [], "multiagent.policies", "policies")
    spellings = ("multiagent.policy_mapping_fn", "multiagent.policy_mapping_fn.type", "policy_mapping_fn")
    mapping = mapper.read(Any, None, *spellings)
    trained = ("multiagent.policies_to_train", "policies_to_train")
    specs = found.value.values() if isinstance(found.value, dict) else ()
    if len(found.value) > 1:
        learning = mapper.read(Any, found.value, *trained)
        names = sorted(found.value) if isinstance(found.value, set) else found.value
        still = [] if callable(learning.value) else [name for name in names if name not in learning.value]
        rates = {key.removeprefix("algorithm."): 0 for key in mapper.config if key.endswith(("_lr", ".lr"))}
        policies = {name: {"algorithm": dict(rates)} if name in still else {} for name in names}
        mapper.put("policies", policies, found, learning, how="a policy that is not trained has lr 0" * bool(still))
        if callable(learning.value):
            mapper.record(learning.key, "unsupported", "it is code; call trainer.freeze(NAME) instead")
        remedy = "it is code; write policy_map: {AGENT: POLICY}, where AGENT may be red_*"
        mapper.record(mapping.key, "unsupported", remedy)
    else:
        for key in (found.key, mapping.key):
            mapper.record(key, "not needed", "all agents share one policy unless there is a policy_map")
        mapper.drop("there is one policy", *trained)
    if any(getattr(spec, "config", None) or (isinstance(spec, list | tuple) and any(spec[::3])) for spec in specs):
        remedy = "a policy's own class or config is not read; put it under policies.NAME"
        mapper.record(found.key, "unsupported", remedy)
