"""Sample transforms, which make batches of the places that a sampler has drawn.

A batch begins with `PLACES`, and each transform adds to it or rewrites it. What is under `DRAW` passes only between
transforms, and never reaches the update. Places may have any shape, such as [update, row].
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrl.buffers.replay import ReplayBuffer
from steadyrl.core.experience import Batch, LiveValues
from steadyrl.core.spaces import MASK
from steadyrl.core.tree import State
from steadyrl.nets.columns import Rows
from steadyrl.nets.observations import SHIFT

DRAW = "draw/"
PLACES = "draw/places"  # of the transitions
STEPS = "draw/steps"  # [step, ...]: each transition's place and those after it. The last repeats where they stop early
REWARDS = "draw/rewards"  # [step, ...], at those places
WINDOW = "draw/window"  # [time, update, sequence]: the places that a memory is unrolled over, if there is one
GOES_ON = "draw/goes_on"  # false where the last step terminates the episode


class SampleTransform:
    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        """It may change `batch`, and return it."""
        raise NotImplementedError

    def on_add(self, buffer: ReplayBuffer, places: np.ndarray) -> None:
        """The buffer has just written these places."""

    def priorities(self, errors: np.ndarray) -> np.ndarray:
        """What the errors of an update's rows, [row], count for as priorities."""
        return errors

    def state(self) -> State:
        """It joins the feed's, so stored runs rely on its keys."""
        return {}

    def restore(self, state: State, buffer: ReplayBuffer) -> None:
        """From the feed's state, once the buffer is restored."""


@dataclass(frozen=True)
class Steps(SampleTransform):
    """Follows each transition for `length` steps, or to its episode's end or newest row."""

    length: int

    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        batch[STEPS] = steps = buffer.following(batch[PLACES], self.length)
        batch[REWARDS], batch[GOES_ON] = buffer.reward.take(steps), buffer.goes_on.take(steps[-1])
        return batch


@dataclass(frozen=True)
class NStep(SampleTransform):
    """`reward` is Σ γ^k r_k over the m steps that there are, and `discount` is γ^m, or 0 after a termination."""

    reward_clip: float | None = None
    bootstrap_terminations: bool = False

    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        steps, rewards = batch[STEPS], clipped(batch[REWARDS], self.reward_clip)
        reward = rewards[0]
        discount: Any = (gamma := np.float32(live["gamma"]))
        for step in range(1, len(steps)):
            moved = steps[step] != steps[step - 1]
            reward = reward + rewards[step] * discount * moved
            discount = np.where(moved, discount * gamma, discount)
        goes_on = np.ones(reward.shape, bool) if self.bootstrap_terminations else batch[GOES_ON]
        batch["reward"], batch["discount"] = reward, discount * goes_on
        return batch


class Observations(SampleTransform):
    """`obs` before the first step and `next_obs` after the last, with their frames stacked."""

    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        batch |= observations_at("obs", buffer, buffer.previous[batch[PLACES]])
        return batch | observations_at("next_obs", buffer, batch[STEPS][-1])


@dataclass(frozen=True)
class RandomShifts(SampleTransform):
    """Draws how far each observation's images move (Kostrikov et al., 2021). The preprocessor moves them.

    The frames of a stack or of a sequence move together, so that nothing seems to be in motion that is not.
    """

    pixels: int

    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        def draw(rows: int) -> np.ndarray:
            return generator.integers(-self.pixels, self.pixels + 1, (len(batch[PLACES]), rows, 2))

        if WINDOW not in batch:
            return batch | {f"{name}/{SHIFT}": draw(batch[PLACES].shape[1]) for name in ("obs", "next_obs")}
        times, _, sequences = batch[WINDOW].shape
        return batch | {f"window/{SHIFT}": np.tile(draw(sequences), (1, times, 1))}


class Columns(SampleTransform):
    """Adds the first step's `action/*` and `extras/*`, and the `memory/*` with which it was decided."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._is_memory = {path: path.startswith("memory/") for path in paths}

    def __call__(self, batch: Batch, buffer: ReplayBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        places = batch[PLACES]
        for path, is_memory in self._is_memory.items():
            batch[path] = Rows(buffer.columns[path], buffer.previous[places] if is_memory else places)
        return batch


def transformed(
    batch: Batch, transforms: Iterable[SampleTransform], buffer: Any, generator: np.random.Generator, live: LiveValues
) -> Batch:
    """`buffer` is a replay buffer, or stored data that is read like one."""
    for transform in transforms:
        batch = transform(batch, buffer, generator, live)
    return batch


def for_the_update(batch: Batch) -> Batch:
    return {path: it for path, it in batch.items() if not path.startswith(DRAW)}


def observations_at(name: str, buffer: Any, places: np.ndarray) -> Batch:
    """Under `name`, with their frames stacked. Of the mask there is only the newest."""
    frames = buffer.frames(places)
    return {f"{name}/{key}": Rows(column, places if key == MASK else frames) for key, column in buffer.obs.items()}


def clipped(rewards: np.ndarray, limit: float | None) -> np.ndarray:
    return rewards if limit is None else np.minimum(np.maximum(rewards, -limit), limit)
