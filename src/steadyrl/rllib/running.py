"""What is the same for every algorithm: limits, evaluation, checkpoints, loggers and several policies."""

from typing import Any, Literal

from steadyrl.rllib.envs import Task
from steadyrl.rllib.ledger import Count, Found, Ledger, Positive, Size

_STEPS = ("timesteps_total", "num_env_steps_sampled_lifetime", "num_env_steps_sampled")
_RETURN = ("episode_reward_mean", "episode_return_mean")
_METRICS = {"episodes_total": "episodes", "num_episodes_lifetime": "episodes", "episode_len_mean": "length_mean"}
_WANDB_OPTIONS = ("project", "entity", "group", "name", "tags")


def translate_running(ledger: Ledger, task: Task, iteration: int) -> None:
    """`iteration` is the steps of one of RLlib's."""
    ledger.carry("seed", Count, None, "seed")
    ledger.carry("episode_window", Size, 100, "metrics_num_episodes_for_smoothing", "metrics_smoothing_episodes")
    _evaluation(ledger, iteration)
    _stop(ledger, task, iteration)
    _policies(ledger)
    every = ledger.read(Count, 0, "/checkpoint_freq", "/checkpoint_config.checkpoint_frequency")
    if every.key:
        ledger.put(
            "checkpoint.every", every.value * iteration or None, every, how=f"an iteration is {iteration:,} steps"
        )
    ledger.carry("checkpoint.keep", Size, None, "/keep_checkpoints_num", "/checkpoint_config.num_to_keep")
    if (samples := ledger.read(Size, 1, "/num_samples")).value > 1:
        ledger.put("tune.seeds", samples.value, samples, how="RLlib's repeats had random seeds")
    else:
        ledger.settle(samples.key, "not needed", "it is one run")
    for option in _WANDB_OPTIONS:
        ledger.carry(f"loggers.wandb.{option}", Any, None, f"logger_config.wandb.{option}", f"wandb.{option}")


def _stop(ledger: Ledger, task: Task, iteration: int) -> None:
    def limit(target: str, value: float, found: Found, how: str = "") -> None:
        ledger.put(target, min(value, ledger.config.get(target, value)), found, how=how)

    for key in [key for key in ledger.given if key.startswith("stop.") and ledger.given[key] is not None]:
        *sections, name = key.replace("/", ".").split(".")[1:]
        evaluates = "evaluation" in sections
        found = ledger.read(
            Positive if name not in _RETURN and "custom_metrics" not in sections else float, 0, f"/{key}"
        )
        if name in _STEPS:
            limit("stop.steps", round(found.value), found)
        elif name == "training_iteration":
            limit("stop.steps", round(found.value * iteration), found, f"an iteration is {iteration:,} steps")
        elif name == "time_total_s":
            limit("stop.minutes", found.value / 60, found, "in minutes")
        elif name in _RETURN:
            how = f"the mean over {task.agents} agents, where RLlib took their sum" * (task.agents > 1)
            limit(f"stop.{'evaluation.' * evaluates}return_mean", found.value / task.agents, found, how)
            if task.continuous is None and ledger.has("multiagent.policies"):
                ledger.notes.append(
                    "RLlib's return is the sum over agents, and ours their mean. Divide stop.return_mean."
                )
        elif name in _METRICS and not evaluates:
            limit(f"stop.{_METRICS[name]}", found.value, found)
        elif "custom_metrics" in sections and name.endswith("_mean") and not evaluates:
            limit(
                f"stop.custom.{name.removesuffix('_mean')}", found.value, found, 'the env gives it in info["metrics"]'
            )
        else:
            ledger.settle(key, "unsupported", "a run stops on steps, minutes, or any path in metrics.jsonl")
    if not any(key.startswith("stop.") for key in ledger.config):
        ledger.put("stop.steps", None)
        ledger.notes.append("There is no limit, so like RLlib's the run goes on until Ctrl-C. Set stop.steps for one.")


def _evaluation(ledger: Ledger, iteration: int) -> None:
    interval = ledger.read(Count, 0, "evaluation_interval")
    video = ledger.read(Any, False, "record_env", "monitor", "evaluation_config.record_env")
    if not interval.value and not video.value:
        unused = (key.removeprefix("config.") for key in ledger.given if key.startswith("config.evaluation_"))
        ledger.drop("nothing is evaluated", *unused)
        ledger.settle(video.key, "not needed", "there is no video unless it is asked for")
        return
    every = interval.value * iteration or max(100_000, iteration)
    ledger.put("evaluation.every", every, interval, how=f"an iteration is {iteration:,} steps")
    ledger.put("evaluation.video", bool(video.value), video, how="of evaluation episodes, in the run's videos/")
    unit = ledger.read(Literal["episodes", "timesteps"], "episodes", "evaluation_duration_unit")
    duration = ledger.read(Size | Literal["auto"], 10, "evaluation_duration", "evaluation_num_episodes")
    if unit.value == "episodes" and duration.value != "auto":
        ledger.put("evaluation.episodes", duration.value, duration, unit)
    else:
        ledger.put("evaluation.episodes", 10, duration, unit, how="an evaluation is a fixed number of whole episodes")
    ledger.carry("evaluation.sample", bool, ledger.algorithm in ("ppo", "sac"), "evaluation_config.explore")
    ledger.carry("evaluation.env_config", dict[str, Any], None, "evaluation_config.env_config")


def _policies(ledger: Ledger) -> None:
    found = ledger.read(list[str] | set[str] | dict[str, Any], [], "multiagent.policies", "policies")
    mapping = ledger.read(
        Any, None, "multiagent.policy_mapping_fn", "multiagent.policy_mapping_fn.type", "policy_mapping_fn"
    )
    trained = ("multiagent.policies_to_train", "policies_to_train")
    specs = found.value.values() if isinstance(found.value, dict) else ()
    if len(found.value) > 1:
        learning = ledger.read(Any, found.value, *trained)
        names = sorted(found.value) if isinstance(found.value, set) else found.value
        still = [] if callable(learning.value) else [name for name in names if name not in learning.value]
        rates = {key.removeprefix("algorithm."): 0 for key in ledger.config if key.endswith(("_lr", ".lr"))}
        policies = {name: {"algorithm": dict(rates)} if name in still else {} for name in names}
        ledger.put("policies", policies, found, learning, how="a policy that is not trained has lr 0" * bool(still))
        if callable(learning.value):
            ledger.settle(learning.key, "unsupported", "it is code; call trainer.freeze(NAME) instead")
        ledger.settle(
            mapping.key, "unsupported", "it is code; write policy_map: {AGENT: POLICY}, where AGENT may be red_*"
        )
    else:
        for key in (found.key, mapping.key):
            ledger.settle(key, "not needed", "all agents share one policy unless there is a policy_map")
        ledger.drop("there is one policy", *trained)
    if any(getattr(spec, "config", None) or (isinstance(spec, list | tuple) and any(spec[::3])) for spec in specs):
        ledger.settle(
            found.key, "unsupported", "a policy's own class or config is not read; put it under policies.NAME"
        )
