"""Hindsight replay (Andrychowicz et al., 2017): a transition is drawn as if its goal were one that was reached.

With g the real goal, g' the new one, and R the env's `compute_reward`, each of a transition's steps gets

    reward      r - R(achieved, g) + R(achieved, g'), which keeps what no goal changes, such as a crash's penalty
    termination that of g', or the real one unless g caused it. The steps after a new termination are dropped
"""

import math
from typing import Literal, TypeAlias

import numpy as np

from steadyrl.buffers.replay import ReplayBuffer
from steadyrl.buffers.transforms import GOES_ON, PLACES, REWARDS, STEPS, SampleTransform
from steadyrl.core.experience import Batch, LiveValues
from steadyrl.core.tree import State
from steadyrl.envs.goals import ACHIEVED, DESIRED, GoalFunctions
from steadyrl.nets.columns import Rows

Strategy: TypeAlias = Literal["future", "final", "episode"]
_RELABELLED, _GOALS = "draw/relabelled", "draw/goals"  # a mask over the places, and a goal for each that it picks


class Hindsight(SampleTransform):
    """Draws the new goals, and recomputes rewards and ends. It goes before the n-step return."""

    def __init__(self, functions: GoalFunctions, share: float, strategy: Strategy, reward_scale: float) -> None:
        self._functions, self._share, self._strategy, self._scale = functions, share, strategy, reward_scale
        self._endings = GoalEndings(functions)

    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        functions, chosen = self._functions, generator.random(batch[PLACES].shape) < self._share
        sources = self._choose_goals(batch[PLACES][chosen], buffer, generator)
        steps = batch[STEPS][:, chosen]  # [step, row]
        achieved, desired = _goals_at(buffer, steps.ravel())
        goals = Rows(buffer.obs[ACHIEVED], sources).fetch().astype(desired.dtype)
        wanted = np.concatenate([goals] * len(steps))

        before, after = functions.reward(achieved, desired), functions.reward(achieved, wanted)
        gain = self._scale * (functions.paid(after) - functions.paid(before))
        batch[REWARDS][:, chosen] += gain.reshape(steps.shape)

        ends = ~buffer.goes_on.take(steps.ravel())
        ends[ends] = ~self._endings(achieved[ends], desired[ends], before[ends])
        ends = (ends | self._endings(achieved, wanted, after)).reshape(steps.shape)
        last = np.where(ends.any(0), ends.argmax(0), len(steps))
        batch[STEPS][:, chosen] = np.take_along_axis(steps, np.minimum(np.arange(len(steps))[:, None], last), 0)
        batch[GOES_ON][chosen] = ~ends.any(0)
        return batch | {_RELABELLED: chosen, _GOALS: goals}

    def on_add(self, buffer: ReplayBuffer, places: np.ndarray) -> None:
        self._endings.read(buffer, places)

    def state(self) -> State:
        return {"hindsight": self._endings.state()}

    def restore(self, state: State, buffer: ReplayBuffer) -> None:
        if "hindsight" in state:
            self._endings.restore(state["hindsight"])
        else:  # it has just been turned on
            self._endings.read(buffer, buffer.usable.nonzero()[0])

    def _choose_goals(self, places: np.ndarray, buffer: ReplayBuffer, generator: np.random.Generator) -> np.ndarray:
        """An episode that is still going on, or is partly overwritten, offers the rows that are held."""
        latest = buffer.steps_left(places)
        if self._strategy == "final":
            return buffer.moved(places, latest)
        earliest = -buffer.steps_before(places) if self._strategy == "episode" else 0
        return buffer.moved(places, generator.integers(earliest, latest, endpoint=True))


class NewGoals(SampleTransform):
    """Writes the goals that `Hindsight` drew into every frame, except the blank ones before an episode's start."""

    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        chosen, goals = batch[_RELABELLED], batch[_GOALS]
        for path in (f"obs/{DESIRED}", f"next_obs/{DESIRED}"):
            frames, batch[path] = batch[path].places, batch[path].fetch()
            owners = np.full(chosen.shape, -1)
            owners[chosen] = np.arange(len(goals))
            owners = np.where((frames == buffer.ring.blank).T, -1, owners.T).T
            batch[path][owners >= 0] = goals[owners[owners >= 0]]
        return batch


class GoalEndings:
    """Whether a goal would have terminated the episode at a step.

    Few envs have `compute_terminated`, so the steps are read too. If some that terminated had a better goal reward than
    any that went on, then the env terminates on success, and such a reward is one. For a sparse reward that is exact
    from the first success on. For a dense one, the bound closes in on the env's own as steps come near to it.
    """

    def __init__(self, functions: GoalFunctions) -> None:
        self._functions = functions
        self._best_going_on = self._best_ending = -math.inf

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        ends = self._functions.terminated(achieved, desired)
        return ends | (rewards > self._best_going_on) if self._best_ending > self._best_going_on > -math.inf else ends

    def read(self, buffer: ReplayBuffer, places: np.ndarray) -> None:
        places = places[buffer.usable.take(places)]
        (achieved, desired), goes_on = _goals_at(buffer, places), buffer.goes_on.take(places)
        rewards = self._functions.reward(achieved, desired)
        rows = (rewards > np.where(goes_on, self._best_going_on, self._best_ending)).nonzero()[0]
        if not len(rows):
            return
        goals = achieved[rows], desired[rows]
        unclear = self._functions.is_borderline(*goals) | self._functions.terminated(*goals)
        if desired.dtype.kind == "f":  # an observation that was not finite has been zeroed, and would look a success
            unclear |= goes_on[rows] & ~np.logical_or(*goals).reshape(len(rows), -1).any(1)
        rewards, goes_on = rewards[rows[~unclear]], goes_on[rows[~unclear]]
        self._best_going_on = float(rewards[goes_on].max(initial=self._best_going_on))
        self._best_ending = float(rewards[~goes_on].max(initial=self._best_ending))

    def state(self) -> State:
        return {"best_rewards": np.array([self._best_going_on, self._best_ending])}

    def restore(self, state: State) -> None:
        self._best_going_on, self._best_ending = state["best_rewards"].tolist()


def _goals_at(buffer: ReplayBuffer, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return Rows(buffer.obs[ACHIEVED], places).fetch(), Rows(buffer.obs[DESIRED], places).fetch()
