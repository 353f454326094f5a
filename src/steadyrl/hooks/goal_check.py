"""Ends a run as soon as its env does something that hindsight replay would relabel wrongly."""

from collections.abc import Mapping

from steadyrl.collect.goal_env import CannotRelabel, check_steps, steps_of
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import CollectResult
from steadyrl.envs.goals import GoalFunctions
from steadyrl.loop import Hook, Run


class GoalCheck(Hook):
    """A hook sees the env's own rewards, before any scale or bonus."""

    def __init__(self, functions: Mapping[str, GoalFunctions]) -> None:
        self._functions = functions

    def on_result(self, run: Run, result: CollectResult) -> None:
        for name in sorted(self._functions.keys() & result.rollouts.keys()):
            extra_reward = run.learners[name].algorithm.settings.replay.hindsight_extra_reward
            try:
                check_steps(self._functions[name], steps_of(result.rollouts[name]), extra_reward=extra_reward)
            except CannotRelabel as why:
                problem = f"cannot go on, so resume with it set to false or remove the cause: {why}"
                run.fail(SettingError("algorithm.replay.hindsight", problem))
