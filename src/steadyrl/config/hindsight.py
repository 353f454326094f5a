"""Resolves `algorithm.replay.hindsight`. Where relabelling would be wrong, `auto` is off, and `true` is an error."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

from steadyrl.buffers.settings import HINDSIGHT_KEYS, FeedSettings
from steadyrl.collect.goal_env import CannotRelabel, GoalEnv, check_spaces
from steadyrl.config.resolve import ResolvedConfig
from steadyrl.config.suitability import goal_notes
from steadyrl.core.errors import RunError, SettingError
from steadyrl.envs.goals import ACHIEVED, DESIRED, GoalFunctions, has_goals

_KEY = "algorithm.replay.hindsight"


def with_hindsight(resolved: ResolvedConfig, cleanup: ExitStack) -> ResolvedConfig:
    @cache
    def goal_env() -> GoalEnv:
        assert resolved.env_spec  # only an env computes rewards
        cleanup.callback((made := GoalEnv(resolved.env_spec)).close)
        return made

    specs, goals, notes = dict(resolved.policy_specs), {}, list(resolved.notes)
    notes += goal_notes(resolved.policy_specs, resolved.env_info)
    for name, spec in resolved.policy_specs.items():
        if not isinstance(spec.settings, FeedSettings) or not (replay := spec.settings.replay).hindsight:
            continue
        is_asked = replay.hindsight is True or not replay.model_fields_set.isdisjoint(HINDSIGHT_KEYS)
        subject = "Hindsight replay" + f" for {name}" * (len(specs) > 1)
        with resolved.policies[name].placing_errors():
            try:
                goals[name] = _goal_functions(resolved, name, goal_env, is_asked=is_asked)
            except CannotRelabel as why:
                if is_asked:
                    raise SettingError(_KEY, f"cannot be used, so set it to false or remove the cause: {why}") from None
                if has_goals(spec.spaces):
                    notes.append({"kind": "hindsight", "message": f"{subject} is off: {why}", "warning": True})
            except RunError as error:  # a default must not depend on the machine, so `auto` fails too
                problem = "needs one more env, in the trainer's process. Allow for that, or set it to false."
                raise SettingError(_KEY, f"{problem} {error}") from None
        if name in goals:
            message = f"{subject} gives {replay.hindsight_share:.0%} of each batch a goal that was reached."
            if not goals[name].reward.takes_batches:
                message += " The env's compute_reward takes no batches, which is slower."
            notes.append({"kind": "hindsight", "message": message})
        replay = replay.model_copy(update={"hindsight": name in goals})
        specs[name] = replace(spec, settings=spec.settings.model_copy(update={"replay": replay}))
    return replace(resolved, policy_specs=specs, goal_functions=goals, notes=notes)


def _goal_functions(
    resolved: ResolvedConfig, name: str, goal_env: Callable[[], GoalEnv], *, is_asked: bool
) -> GoalFunctions:
    spec, info = resolved.policy_specs[name], resolved.env_info
    assert isinstance(spec.settings, FeedSettings)
    if not has_goals(spec.spaces):
        raise CannotRelabel(f"the observation is no Dict with the keys {ACHIEVED} and {DESIRED}. Give it those.")
    if not info.computes_rewards:
        raise CannotRelabel(
            "the env has no compute_reward(achieved_goal, desired_goal, info). Give it one. A vector env, a tensor env "
            "or another program cannot offer it, so name a single env in Python, with num_envs."
        )
    check_spaces(spec.spaces)
    if name in resolved.with_memory:
        raise CannotRelabel("the stored memory has seen the real goal. Use observations.frame_stack in its place.")
    if not (info.replayable or is_asked):
        raise CannotRelabel(
            f"it steps one more env at random, and the env is not replayable. Set {_KEY}: true to allow that."
        )
    agents, extra_reward = resolved.policy_mapping.agents_of(name), spec.settings.replay.hindsight_extra_reward
    return goal_env().functions(agents, extra_reward=extra_reward)
