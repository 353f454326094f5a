"""The off-policy feed and its size. Updates and target syncs are owed by the count of steps, never by who is ready."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import psutil
from pydantic import Field

from steadyrl.buffers.hindsight import Hindsight, Strategy
from steadyrl.buffers.replay import ACTED_Q, ReplayBuffer, example_row, row_bytes
from steadyrl.buffers.samplers import Prioritized, Uniform
from steadyrl.buffers.sequences import Sequences
from steadyrl.buffers.transforms import DRAW, PLACES, Columns, NStep, SampleTransform, Steps, clipped, observations
from steadyrl.core.envs import TERMINATED
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Batch, LiveValues, Rollout
from steadyrl.core.settings import Live, NonNegative, Scheduled, Settings, Share
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import draw_noise
from steadyrl.core.tree import State, Tree, concatenate, section, under
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings, FeedContext

BEST_Q = "best_q"  # an actor's own estimate for the best action
HINDSIGHT_KEYS = "hindsight_share", "hindsight_strategy", "hindsight_extra_reward"

_ACTED_Q_COLUMN = f"extras/{ACTED_Q}"
_UPDATES_AT_ONCE = 64
_ROUNDING = 1e-9  # so that ten steps at 0.1 owe an update
_LINK_BYTES, _PRIORITY_BYTES = 17, 5
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class ReplaySettings(Settings):
    """What is kept to learn from, and how it is drawn."""

    capacity: int = Field(1_000_000, ge=2, description="Transitions kept. Each episode's start takes a place too.")
    prioritized: bool = Field(False, description="Draw transitions with large errors more often.")
    priority_exponent: float = Field(0.6, ge=0, le=2, description="0 draws evenly, 1 in proportion to the error.")
    priority_floor: float = Field(1e-6, ge=1e-12, description="Added to each error, so that all can be drawn.")
    importance_exponent: Share = Field(
        ((0, 0.4), (1_000_000, 1.0)), description="How much of the bias of priorities is weighted away; 1 is all."
    )
    hindsight: bool | Literal["auto"] = Field(
        "auto", description="Relabel goals with those reached. auto: if the env has goal keys and compute_reward."
    )
    hindsight_share: float = Field(0.8, gt=0, le=1, description="The share of drawn transitions that is relabelled.")
    hindsight_strategy: Strategy = Field(
        "future", description="The new goal is what the episode achieved later, at its end, or at any step."
    )
    hindsight_extra_reward: bool = Field(
        False, description="The env pays more or less than compute_reward gives, by amounts that no goal changes."
    )
    save: bool = Field(True, description="Keep the replay buffer in checkpoints. Without it, a resume is not exact.")


class FeedSettings(AlgorithmSettings):
    """The keys that the feed reads."""

    batch_size: int = Field(256, ge=1, le=1 << 20, description="Transitions in each update.")
    updates_per_step: NonNegative = Field(
        1.0, description="Updates for each env step, whatever the number of envs and workers. It may be a fraction."
    )
    learning_starts: int = Field(1000, ge=0, description="Steps before the first update.")
    random_start: bool = Field(True, description="Actions are random in those steps. With initial_weights: false.")
    n_step: int = Field(1, ge=1, le=1000, description="Rewards summed before a target bootstraps.")
    tau: Share = Field(0.005, description="How far a sync moves the target networks; 1 copies.")
    target_sync_every: Annotated[Scheduled, Live(least=0, whole=True)] = Field(
        0, description="Env steps between syncs of the target networks; 0 is after every update."
    )
    reward_clip: float | None = Field(None, gt=0, description="Learn from rewards clipped to ± this; null is off.")
    bootstrap_terminations: bool = Field(False, description="Treat true ends like time limits, and bootstrap there.")
    replay: ReplaySettings = ReplaySettings()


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
        self.transforms: list[SampleTransform] = [
            Steps(settings.n_step),
            NStep(settings.reward_clip, settings.bootstrap_terminations),
            Columns([*under("action", section("action", example)), *(() if sequences else columns or ())]),
            observations,
        ]
        self._hindsight = None
        if context.goal_functions:
            choice = replay.hindsight_share, replay.hindsight_strategy
            self._hindsight = Hindsight(context.goal_functions, *choice, settings.reward_scale)
            self.transforms.insert(1, self._hindsight.relabel)
            self.transforms.append(self._hindsight.show_goals)
        example |= {_ACTED_Q_COLUMN: np.zeros(1, np.float32)} if actor_priorities else {}
        self._buffer = ReplayBuffer(example, replay.capacity, context.slots, frame_stack, context.storage)
        self._sequences = sequences
        common = (self._buffer, context.generator, settings.batch_size // (sequences.length if sequences else 1))
        self._sampler = (
            Prioritized(*common, replay.priority_exponent, replay.priority_floor)
            if replay.prioritized
            else Uniform(*common)
        )
        self._generator, self._noise = context.generator, context.noise
        self._at_once = 1 if replay.prioritized else _UPDATES_AT_ONCE  # each update changes the next one's priorities
        self._filled = 0  # steps collected since the start, or since the replay buffer was lost
        self._owed = 0.0
        self._synced: int | None = None  # the step up to which syncs are done
        self._drawn = np.zeros(0, np.int64)
        self._counted = self._random_share = 0.0

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        settings, buffer, self._counted = self._settings, self._buffer, 0.0
        if rollout is not None and len(rollout.slot):
            numbers, places = buffer.add(rollout)
            self._sampler.admit(places)
            if self._hindsight:
                self._hindsight.endings.read(buffer, places)
            if self._actor_priorities:
                self._rank_by_acted_values(rollout, numbers, live["gamma"])
        random_until = settings.learning_starts * settings.random_start
        self._random_share = len(range(steps.start, min(steps.stop, random_until))) / len(steps)
        earning = steps[max(0, settings.learning_starts - self._filled) :]
        self._filled += len(steps)
        if not earning or not self._has_transitions():
            return
        self._synced = earning.start if self._synced is None else self._synced
        self._owed += live["updates_per_step"] * len(earning)
        count = int(self._owed + _ROUNDING)
        self._owed -= count
        self._counted = count / len(steps)
        for done in range(0, count, self._at_once):
            # Updates stand at even steps through the iteration, so that its length does not move the syncs.
            updates = range(done + 1, min(done + self._at_once, count) + 1)
            batches = concatenate([self._draw(earning.start + len(earning) * it // count, live) for it in updates])
            if self._sequences:
                batches = self._sequences(batches, buffer, self._generator, live)
            self._drawn = batches[PLACES]
            for transform in self.transforms:
                batches = transform(batches, buffer, self._generator, live)
            yield {path: it for path, it in batches.items() if not path.startswith(DRAW)}

    def feedback(self, outputs: Tree) -> bool:
        if not self._settings.replay.prioritized:
            return True
        if "priority" not in outputs:
            problem = "is true, but the algorithm's Loss has no priority. Give it each transition's error,"
            raise SettingError("algorithm.replay.prioritized", f"{problem} or set this to false.")
        places, errors = self._drawn[0], outputs["priority"][0]
        errors = self._sequences.priorities(errors) if self._sequences else errors
        if not outputs["finite"][0]:  # the transitions to blame would keep their priority, and fail update after update
            places = places[~np.isfinite(errors)]
            errors = np.zeros(len(places))
        self._sampler.rank(places, errors)
        return True

    def skip(self) -> None:
        self._buffer.break_off()
        self._synced = None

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
            "owed": self._owed,
            "synced": self._synced,
            **({"hindsight": self._hindsight.endings.state()} if self._hindsight else {}),
        }

    def restore(self, state: State) -> list[str]:
        self._filled, self._owed, self._synced = state["filled"], state["owed"], state["synced"]
        lost = self._buffer.restore(state["transitions"])
        self._sampler.restore(state["sampler"])
        if self._hindsight and "hindsight" in state:
            self._hindsight.endings.restore(state["hindsight"])
        elif self._hindsight:  # it has just been turned on
            self._hindsight.endings.read(self._buffer, self._buffer.usable.nonzero()[0])
        if lost:
            self._filled, self._synced = 0, None
        wait = self._settings.learning_starts
        return [f"{what} It refills for {wait:,} steps before learning goes on." for what in lost]

    def _draw(self, step: int, live: LiveValues) -> Tree:
        """What one update needs besides its transitions, as a stack of one."""
        places, weight = self._sampler.draw(live["replay.importance_exponent"])
        mix = self._sync(step, live)
        drawn = {PLACES: places[None], "weight": weight[None], "target_mix": np.array([mix], np.float32)}
        return drawn | draw_noise(self._noise, self._generator, (1,))

    def _has_transitions(self) -> bool:
        ring, usable = self._buffer.ring, self._buffer.usable
        return bool(usable[(ring.count - 1) % ring.capacity] or usable[usable.argmax()])

    def _sync(self, step: int, live: LiveValues) -> float:
        """How far the targets move for the syncs that fall due by `step`."""
        every = round(live["target_sync_every"])
        due = step // every - (self._synced or 0) // every if every else 1
        self._synced = step
        return 1 - (1 - live["tau"]) ** due

    def _rank_by_acted_values(self, rollout: Rollout, numbers: np.ndarray, gamma: float) -> None:
        """A window's error is known once its last row has been acted on, or has ended the episode."""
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


def memory_columns(algorithm: Algorithm) -> Tree:
    return {f"memory/{name}": np.zeros((1, size), np.float32) for name, size in algorithm.memory_sizes.items()}


def replay_bytes(algorithm: Algorithm) -> int:
    replay, row = algorithm.settings.replay, row_bytes(example_row(algorithm.spaces) | memory_columns(algorithm))
    return replay.capacity * (row + _LINK_BYTES + replay.prioritized * _PRIORITY_BYTES)


def check_memory(policy: Algorithm, policies: Iterable[Algorithm]) -> None:
    """Refuses `policy` if the replay of all `policies` does not fit together, and its own is the largest."""
    if not isinstance(policy.settings, FeedSettings):
        return
    capacity, own = policy.settings.replay.capacity, replay_bytes(policy)
    sizes = [replay_bytes(it) for it in policies if isinstance(it.settings, FeedSettings)]
    needed, present = sum(sizes), _machine_bytes()
    if needed > present and own == max(sizes):
        together = f", or {needed / 1e9:,.1f} GB with the other policies' replay buffers" if len(sizes) > 1 else ""
        others = " and theirs in proportion" if len(sizes) > 1 else ""
        raise SettingError(
            "algorithm.replay.capacity",
            f"is {capacity:,}, which needs {own / 1e9:,.1f} GB when full{together}, and this machine has "
            f"{present / 1e9:,.1f} GB. Lower it to {capacity * present // needed // 2:,}{others}, which takes half "
            "of that, or make the observations smaller.",
        )


def _machine_bytes() -> int:
    present = psutil.virtual_memory().total
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            present = min(present, int(Path(limit).read_text()))
    return present
