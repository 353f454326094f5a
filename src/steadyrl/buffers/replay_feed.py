"""The off-policy feed: adds each rollout to a replay buffer, and draws the batches that its steps owe."""

from collections.abc import Iterator

import numpy as np

from steadyrl.buffers.hindsight import Hindsight, NewGoals
from steadyrl.buffers.replay import ACTED_Q, ReplayBuffer, example_row
from steadyrl.buffers.samplers import Prioritized, Uniform
from steadyrl.buffers.sequences import Sequences
from steadyrl.buffers.settings import FeedSettings
from steadyrl.buffers.transforms import (
    PLACES,
    Columns,
    NStep,
    Observations,
    RandomShifts,
    SampleTransform,
    Steps,
    clipped,
    for_the_update,
    transformed,
)
from steadyrl.buffers.update_counter import UpdateCounter
from steadyrl.core.envs import TERMINATED
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Batch, LiveValues, Rollout
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import draw_noise
from steadyrl.core.tree import State, Tree, concatenate, section, under
from steadyrl.nets.algorithm import FeedContext

BEST_Q = "best_q"  # an actor's own estimate for the best action

_ACTED_Q_COLUMN = f"extras/{ACTED_Q}"
_UPDATES_AT_ONCE = 64


class ReplayFeed:
    """`columns` has an example row, [1, ...], of each `extras/*` and `memory/*` that is to be kept and drawn.

    With `actor_priorities`, rollouts carry the extras `ACTED_Q` and `BEST_Q`, which give first priorities.
    With `sequences`, batches are made of those, and `columns` are the `memory/*` that they draw.
    """

    def __init__(
        self,
        spaces: Spaces,
        frame_stack: int,
        settings: FeedSettings,
        context: FeedContext,
        *,
        columns: Tree | None = None,
        actor_priorities: bool = False,
        sequences: Sequences | None = None,
    ) -> None:
        self._settings, self._actor_priorities, replay = settings, actor_priorities, settings.replay
        example = example_row(spaces) | (columns or {})
        goals, choice = context.goal_functions, (replay.hindsight_share, replay.hindsight_strategy)
        self.transforms: list[SampleTransform] = [
            *([sequences] if sequences else []),
            Steps(settings.n_step),
            *([Hindsight(goals, *choice, settings.reward_scale)] if goals else []),
            NStep(settings.reward_clip, settings.bootstrap_terminations),
            Columns([*under("action", section("action", example)), *(() if sequences else columns or ())]),
            Observations(),
            *([RandomShifts(settings.random_shift)] if settings.random_shift else []),
            *([NewGoals()] if goals else []),
        ]
        example |= {_ACTED_Q_COLUMN: np.zeros(1, np.float32)} if actor_priorities else {}
        self._buffer = ReplayBuffer(example, replay.capacity, context.slots, frame_stack, context.storage)
        common = (self._buffer, context.generator, settings.batch_size // (sequences.length if sequences else 1))
        self._sampler = (
            Prioritized(*common, replay.priority_exponent, replay.priority_floor)
            if replay.prioritized
            else Uniform(*common)
        )
        self._generator, self._noise = context.generator, context.noise
        self._at_once = 1 if replay.prioritized else _UPDATES_AT_ONCE  # each update changes the next one's priorities
        self._filled = 0  # steps collected since the start, or since the replay buffer was lost
        self._updates = UpdateCounter()
        self._drawn = np.zeros(0, np.int64)
        self._counted = self._random_share = 0.0

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        settings, buffer, self._counted = self._settings, self._buffer, 0.0
        if rollout is not None and len(rollout.slot):
            numbers, places = buffer.add(rollout)
            self._sampler.admit(places)
            for transform in self.transforms:
                transform.on_add(buffer, places)
            if self._actor_priorities:
                self._rank_by_acted_values(rollout, numbers, live["gamma"])
        random_until = settings.learning_starts * settings.random_start
        self._random_share = len(range(steps.start, min(steps.stop, random_until))) / len(steps)
        earning = steps[max(0, settings.learning_starts - self._filled) :]
        self._filled += len(steps)
        if not earning or not self._has_transitions():
            return
        mixes = self._updates.due(earning, live)
        self._counted = len(mixes) / len(steps)
        for done in range(0, len(mixes), self._at_once):
            batches = concatenate([self._draw(mix, live) for mix in mixes[done : done + self._at_once]])
            batches = transformed(batches, self.transforms, buffer, self._generator, live)
            self._drawn = batches[PLACES]
            yield for_the_update(batches)

    def feedback(self, outputs: Tree) -> bool:
        if not self._settings.replay.prioritized:
            return True
        if "priority" not in outputs:
            problem = "is true, but the algorithm's Loss has no priority. Give it each transition's error,"
            raise SettingError("algorithm.replay.prioritized", f"{problem} or set this to false.")
        places, errors = self._drawn[0], outputs["priority"][0]
        for transform in self.transforms:
            errors = transform.priorities(errors)
        if not outputs["finite"][0]:  # the transitions to blame would keep their priority, and fail update after update
            places = places[~np.isfinite(errors)]
            errors = np.zeros(len(places))
        self._sampler.rank(places, errors)
        return True

    def skip(self) -> None:
        self._buffer.break_off()
        self._updates.skip()

    def statistics(self) -> dict[str, float]:
        return {
            "counted_updates_per_step": self._counted,
            "counted_samples_per_step": self._counted * self._settings.batch_size,
            "random_start_share": self._random_share,
            "replay_size_max": len(self._buffer.ring),
        }

    def state(self) -> State:
        saved = self._settings.replay.save
        return {
            "transitions": self._buffer.state(with_rows=saved),
            "sampler": self._sampler.state() if saved else {},
            "filled": self._filled,
            **self._updates.state(),
            **{key: own for transform in self.transforms for key, own in transform.state().items()},
        }

    def restore(self, state: State) -> list[str]:
        self._filled = state["filled"]
        self._updates.restore(state)
        lost = self._buffer.restore(state["transitions"])
        self._sampler.restore(state["sampler"])
        for transform in self.transforms:
            transform.restore(state, self._buffer)
        if lost:
            self._filled = 0
            self._updates.skip()
        wait = self._settings.learning_starts
        return [f"{what} It refills for {wait:,} steps before learning goes on." for what in lost]

    def _draw(self, mix: float, live: LiveValues) -> Tree:
        """What one update needs besides its transitions, as a stack of one."""
        places, weight = self._sampler.draw(live["replay.importance_exponent"])
        drawn = {PLACES: places[None], "weight": weight[None], "target_mix": np.array([mix], np.float32)}
        return drawn | draw_noise(self._noise, self._generator, (1,))

    def _has_transitions(self) -> bool:
        ring, usable = self._buffer.ring, self._buffer.usable
        return bool(usable[(ring.count - 1) % ring.capacity] or usable[usable.argmax()])

    def _rank_by_acted_values(self, rollout: Rollout, numbers: np.ndarray, gamma: float) -> None:
        """Ape-X's first priorities. An n-step error is known once its last row has acted, or has ended the episode."""
        settings, buffer, ring = self._settings, self._buffer, self._buffer.ring
        ended = (rollout.end == TERMINATED) & (not settings.bootstrap_terminations)
        known = ((rollout.acted | ended) & (numbers >= ring.first)).nonzero()[0]
        ended, places = ended.take(known), numbers.take(known) % ring.capacity
        target = np.where(ended, 0, rollout.extras[BEST_Q].take(known))
        any_ended, held = ended.any(), True
        for length in range(1, settings.n_step + 1):
            held = held & buffer.usable.take(places)
            target = clipped(buffer.reward.take(places), settings.reward_clip) + gamma * target
            if length == settings.n_step or any_ended:
                whole = held if length == settings.n_step else held & ended
                errors = target - buffer.columns[_ACTED_Q_COLUMN].take(places)
                whole = whole & np.isfinite(errors)
                self._sampler.rank(places[whole], errors[whole])
            places = buffer.previous.take(places)
