"""One more env, beside the learners, whose `compute_reward` serves hindsight replay whatever the workers are.

It plays a few short episodes at random first, which show most of the ways in which relabelling could be wrong.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from steadyrl.collect.env_group import EnvGroupSpec
from steadyrl.collect.rollout_buffer import as_rollouts
from steadyrl.collect.scripts import ScriptActorSpec
from steadyrl.collect.worker import RolloutWorker
from steadyrl.core.envs import TERMINATED, Agent
from steadyrl.core.errors import RunError
from steadyrl.core.experience import CollectRequest, Rollout
from steadyrl.core.spaces import GLOBAL_STATE, Spaces
from steadyrl.core.tree import Tree, concatenate, take
from steadyrl.envs.goals import ACHIEVED, DESIRED, GoalFunctions

_EPISODE_STEPS, _STEPS = 6, 48
_TOLERANCE = 1e-3, 1e-4  # relative and absolute, for rewards that are computed from goals rounded to float32
_REWARD, _TERMINATED = "/reward", "/terminated"  # no observation has such keys
_KEEP_EXTRA = "algorithm.replay.hindsight_extra_reward"
_OWN_METHOD = "give that wrapper a compute_reward of its own"
_OTHER_GOALS = (
    "a wrapper changes the goals, so the env's compute_reward cannot read them. Use observations.normalize, "
    f"treatments or frame_stack in its place, or {_OWN_METHOD}."
)


class CannotRelabel(Exception):
    """Its text is the cause and the remedy, and goes after a colon."""


class GoalEnv:
    def __init__(self, training: EnvGroupSpec) -> None:
        """Its number comes after those of training and of evaluation. Every run plays the same episodes."""
        limit = min(training.max_episode_steps or _EPISODE_STEPS, _EPISODE_STEPS)
        spec = EnvGroupSpec(training.source, 0, 1, limit, 2 * training.num_envs, isolate_all=True)
        self._worker = RolloutWorker(replace(spec, close_timeout=training.close_timeout), range(1))
        self.close = self._worker.close

    def functions(self, agents: Iterable[Agent], *, extra_reward: bool) -> GoalFunctions:
        """For agents with the same spaces. `extra_reward` allows a reward besides that of `compute_reward`."""
        agents, layers = list(agents), self._worker.envs.goal_layers(0)
        steps = self._play(agents)
        achieved, desired = steps[ACHIEVED], steps[DESIRED]
        with suppress(AttributeError, LookupError, TypeError):  # it may have no such space
            if layers[-1].observation_space[DESIRED].shape != desired.shape[1:]:
                raise CannotRelabel(_OTHER_GOALS)
        reached = achieved.astype(desired.dtype)
        try:
            examples = np.concatenate([achieved] * 3), np.concatenate([desired, reached, reached[::-1]])
            functions = GoalFunctions(layers, *examples)
            if (functions.reward(achieved, reached) == functions.reward(achieved, desired)).all():
                raise CannotRelabel(
                    "the env's compute_reward gives the same whether or not the two goals are equal. Compute it from "
                    "its first two arguments, and not from the env's own goal or the info."
                )
            if len(layers) > 1 and len(self._worker.envs.time_steps) == 1:
                self._check_wrappers(layers[-1], functions, agents, steps)
            check_steps(functions, steps, extra_reward=extra_reward)
        except RunError as error:
            raise CannotRelabel(str(error)) from None
        _check_other_keys(steps)
        return functions

    def _play(self, agents: list[Agent]) -> Tree:
        worker, spaces = self._worker, self._worker.env_info().agents
        worker.set_actors({agent: ScriptActorSpec({agent: own}, None, learns=True) for agent, own in spaces.items()})
        worker.restart(0, {})
        request = CollectRequest(range(_STEPS), {}, {}, [{agent: agent for agent in spaces}], {})
        rollouts = as_rollouts(worker.collect(request).rows)
        if not (played := [steps_of(rollouts[agent]) for agent in agents if agent in rollouts]):
            raise CannotRelabel(f"{agents[0]} has no turn in an episode's first steps, in which rewards are checked.")
        return concatenate(played)

    def _check_wrappers(self, inner: Any, functions: GoalFunctions, agents: list[Agent], steps: Tree) -> None:
        """Plays again, while the env under the wrappers pays as if each step had reached its goal."""
        with _always_reaching(inner, functions) as shown:
            again = self._play(agents)
        if not shown:
            return
        achieved, desired = again[ACHIEVED], again[DESIRED]
        known = [(own, wanted) for own, wanted in shown if own.shape == wanted.shape == achieved.shape[1:]]
        for pair in zip(achieved, desired):
            if not any(np.allclose(pair, it, equal_nan=True) for it in known):
                raise CannotRelabel(_OTHER_GOALS)
        if np.array_equal(achieved, steps[ACHIEVED]):  # an env that does not repeat cannot be compared
            best, real = (functions.paid(functions.reward(achieved, it)) for it in (achieved, desired))
            if not np.allclose(again[_REWARD] - best, steps[_REWARD] - real, *_TOLERANCE, equal_nan=True):
                raise CannotRelabel(
                    "a wrapper changes the reward in a way that cannot be repeated for another goal. Use "
                    f"algorithm.reward_scale, reward_clip or a linear gymnasium.RewardWrapper, or {_OWN_METHOD}."
                )


@contextmanager
def _always_reaching(env: Any, functions: GoalFunctions) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """Gives the pairs of goals that the env has shown meanwhile."""
    shown, real_step = [], env.step

    def step(action: Any) -> tuple:
        obs, reward, *rest = real_step(action)
        with suppress(LookupError, TypeError):  # a wrapper makes the goals
            achieved, desired = np.array(obs[ACHIEVED]), np.array(obs[DESIRED])
            shown.append((achieved, desired))
            best, real = functions.reward(np.stack([achieved] * 2), np.stack([achieved, desired]))
            reward = reward + best - real
        return obs, reward, *rest

    with suppress(AttributeError):  # a compiled class takes no attributes
        env.step = step
    try:
        yield shown
    finally:
        getattr(env, "__dict__", {}).pop("step", None)


def check_spaces(spaces: Spaces) -> None:
    parts = spaces.observation.parts
    if ACHIEVED not in parts or DESIRED not in parts or spaces.observation.padding_of(DESIRED):
        raise CannotRelabel(f"{ACHIEVED} and {DESIRED} are not one array each. Flatten them.")
    achieved, desired = parts[ACHIEVED], parts[DESIRED]
    if achieved.shape != desired.shape or (achieved.dtype.kind == "f" and desired.dtype.kind != "f"):
        raise CannotRelabel(
            f"{DESIRED} is {desired.to_gymnasium()}, which cannot hold an {ACHIEVED} of {achieved.to_gymnasium()}. "
            "Give both one space."
        )
    if GLOBAL_STATE in parts:
        raise CannotRelabel("the global state would keep the real goal. Leave out central_critic.")


def steps_of(rollout: Rollout) -> Tree:
    """Each transition's next observation, by key, with its reward and whether it terminated."""
    rows = rollout.acted.nonzero()[0]
    outcome = {_REWARD: rollout.reward[rows], _TERMINATED: rollout.end[rows + 1] == TERMINATED}
    return take(rollout.obs, rows + 1) | outcome


def check_steps(functions: GoalFunctions, steps: Tree, *, extra_reward: bool) -> None:
    """A penalty on a step that terminates is taken for that of a failure, which does not depend on the goal."""
    achieved, desired, terminated = steps[ACHIEVED], steps[DESIRED], steps[_TERMINATED]
    paid, expected = steps[_REWARD], functions.paid(functions.reward(achieved, desired))
    differs = np.isfinite(paid - expected) & ~np.isclose(paid, expected, *_TOLERANCE)

    def first_clear(odd: np.ndarray) -> int | None:
        rows = odd.nonzero()[0]
        return next(iter(rows[~functions.is_borderline(achieved[rows], desired[rows])]), None) if len(rows) else None

    if not extra_reward and (row := first_clear(differs & ~(terminated & (paid < expected)))) is not None:
        raise CannotRelabel(
            f"a step paid {paid[row]:.6g} where compute_reward gives {expected[row]:.6g}. If the difference does not "
            f"depend on the goal, as with a cost of actions, set {_KEEP_EXTRA}: true. Otherwise move it into "
            "compute_reward, which must depend on nothing but the two goals, in every env and throughout the run."
        )
    if functions.reward_wrappers and (row := first_clear(differs)) is not None and not _is_affine(functions):
        raise CannotRelabel(
            f"a step paid {paid[row]:.6g} where compute_reward gives {expected[row]:.6g}, and the wrappers mix the "
            "difference with the goal's reward. Remove those that are not linear; algorithm.reward_clip can clip."
        )
    if first_clear(functions.terminated(achieved, desired) & ~terminated) is not None:
        raise CannotRelabel("an episode went on although the env's compute_terminated is true. Make the two agree.")


def _is_affine(functions: GoalFunctions) -> bool:
    rewards = np.array([-1000, -30, -1, -0.1, 0, 0.1, 1, 30, 1000])
    slopes = np.diff(functions.paid(rewards)) / np.diff(rewards)
    return bool(np.allclose(slopes, slopes[0], *_TOLERANCE))


def _check_other_keys(steps: Tree) -> None:
    """Looks for every component of the goal that varies, as it is or as the way to it."""
    rows = len(steps[DESIRED])
    achieved, desired = (steps[key].reshape(rows, -1).astype(np.float64) for key in (ACHIEVED, DESIRED))
    varying = np.ptp(desired, axis=0) > 0
    for key in sorted(steps.keys() - {ACHIEVED, DESIRED, _REWARD, _TERMINATED}) if varying.any() else ():
        columns = steps[key].reshape(rows, -1).T
        for form in (desired, desired - achieved, achieved - desired):
            if all(np.isclose(columns, it, 1e-4, 1e-6).all(1).any() for it in form.T[varying]):
                raise CannotRelabel(
                    f"the observation's key {key} also shows the goal, and would keep the real one. Show it only "
                    f"under {DESIRED}."
                )
