"""Batches of stored episodes: alone in an offline run, or as a share of each batch of a replay buffer's."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from steadyrl.buffers.sequences import Sequences
from steadyrl.buffers.settings import FeedSettings
from steadyrl.buffers.stored import Computed, StoredBuffer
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
    observations_at,
    transformed,
)
from steadyrl.buffers.update_counter import UpdateCounter
from steadyrl.core.experience import Batch, Feed, LiveValues, Rollout
from steadyrl.core.streams import draw_noise, stream
from steadyrl.core.tree import State, Tree, under
from steadyrl.data.columns import spans
from steadyrl.data.stored import Split
from steadyrl.nets.algorithm import FeedContext
from steadyrl.nets.columns import Rows, batch_at, fetch
from steadyrl.nets.observations import SHIFT
from steadyrl.nets.program import Program, Tensors

_UPDATES_AT_ONCE, _BYTES_AT_ONCE = 64, 32 << 20
_VALIDATION_BATCHES = 8


class ReturnsToGo(SampleTransform):
    """Adds `return_to_go`, and for what lies beyond a truncation, `final_discount` and `final_obs`."""

    def __init__(self, reward_clip: float | None) -> None:
        self._clip, self._gamma = reward_clip, -1.0

    def __call__(self, batch: Batch, buffer: Any, generator: np.random.Generator, live: LiveValues) -> Batch:
        if live["gamma"] != self._gamma:
            self._gamma, self._returns = live["gamma"], self._computed(buffer, live["gamma"])
        places = batch[PLACES]
        final = places + (left := buffer.steps_left(places))
        batch["return_to_go"] = self._returns.take(places)
        batch["final_discount"] = (self._gamma ** (left + 1) * buffer.goes_on.take(final)).astype(np.float32)
        return batch | observations_at("final_obs", buffer, final)

    def _computed(self, buffer: StoredBuffer, gamma: float) -> np.ndarray:
        """Every row's return, from the last chunk to the first. Within one, each pass doubles a sum's reach."""
        with tempfile.TemporaryFile() as file:
            returns = np.memmap(file, np.float32, "w+", shape=buffer.blank + 1).view(np.ndarray)
        for span in reversed(list(spans(buffer.blank, 64))):
            rows = np.arange(span.start, span.stop)
            sums = np.append(clipped(buffer.reward.take(rows), self._clip).astype(np.float64), returns[span.stop])
            discounts, reach = np.append(gamma * (buffer.steps_left(rows) > 0), 0), 1
            while discounts.any():
                sums[:-reach] += discounts[:-reach] * sums[reach:]
                discounts[:-reach] *= discounts[reach:].copy()
                reach *= 2
            returns[span] = sums[:-1]
        return returns


class StoredBatches:
    """Makes stacks of batches as `ReplayFeed` does, less their noise and `target_mix`."""

    def __init__(
        self, buffer: StoredBuffer, settings: FeedSettings, size: int, sequences: Sequences | None, returns: bool
    ) -> None:
        self.buffer, self.size, self.length = buffer, size, sequences.length if sequences else 1
        self._transforms: list[SampleTransform] = [
            *([sequences] if sequences else []),
            Steps(settings.n_step),
            NStep(settings.reward_clip, settings.bootstrap_terminations),
            Columns(under("action", buffer.actions)),
            Observations(),
            *([RandomShifts(settings.random_shift)] if settings.random_shift else []),
            *([ReturnsToGo(settings.reward_clip)] if returns else []),
        ]

    def draw(self, episodes: Split, count: int, generator: np.random.Generator, live: LiveValues) -> Batch:
        shape = count, self.size // self.length
        # In order, the search for their episodes and the gathering of their rows both stay in the cache.
        numbers = np.sort(generator.integers(episodes.transitions, size=shape))
        batch = {PLACES: episodes.places(numbers), "weight": np.full(shape, 1 / shape[1], np.float32)}
        batch = for_the_update(transformed(batch, self._transforms, self.buffer, generator, live))
        return {path: _worked_out(it) for path, it in batch.items()}


def _worked_out(value: Any) -> Any:
    return value.column.take(value.places) if isinstance(value, Rows) and isinstance(value.column, Computed) else value


class DataFeed:
    """The feed of an offline run, in which a step owes `updates_per_step` updates. Rollouts mean nothing to it.

    `validate` gives the statistics of a batch that is held out.
    """

    def __init__(
        self,
        stored: StoredBatches,
        settings: FeedSettings,
        context: FeedContext,
        validate: Callable[[dict[str, Any]], Tensors],
    ) -> None:
        self._make_validation, self._statistics = partial(context.program, validate), dict[str, float]()
        self._validation: Program | None = None
        self._stored, self._generator, self._noise = stored, context.generator, context.noise
        self._at_once = max(1, min(_UPDATES_AT_ONCE, _BYTES_AT_ONCE // (settings.batch_size * stored.buffer.row_bytes)))
        self._updates = UpdateCounter()

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        mixes = np.array(self._updates.due(steps, live))
        for done in range(0, len(mixes), self._at_once):
            yield self._draw(self._stored.buffer.training, mixes[done : done + self._at_once], self._generator, live)
        if len(self._stored.buffer.validation):
            self._validate(live)

    def feedback(self, outputs: Tree) -> bool:
        return True

    def skip(self) -> None:
        self._updates.skip()

    def statistics(self) -> dict[str, float]:
        return self._statistics

    def state(self) -> State:
        return self._updates.state()

    def restore(self, state: State) -> list[str]:
        self._updates.restore(state)
        return []

    def _validate(self, live: LiveValues) -> None:
        """Always on the same transitions, unshifted, and on noise in which the run's own generator has no part."""
        count = min(self._at_once, _VALIDATION_BATCHES)
        batches = self._draw(self._stored.buffer.validation, np.zeros(count), stream(0, "validation"), live)
        batches = {path: it for path, it in batches.items() if not path.endswith(SHIFT)}
        batches |= {f"live/{key}": np.full(count, np.inf if it is None else it, np.float32) for key, it in live.items()}
        self._validation = self._validation or self._make_validation(fetch(batch_at(batches, 0)))
        outputs = self._validation.repeat(batches, range(count))
        self._statistics = {name: float(values.mean()) for name, values in outputs.items()}

    def _draw(self, episodes: Split, mix: np.ndarray, generator: np.random.Generator, live: LiveValues) -> Batch:
        batches = self._stored.draw(episodes, len(mix), generator, live) | {"target_mix": mix.astype(np.float32)}
        return batches | draw_noise(self._noise, generator, (len(mix),))


class MixedFeed:
    """Fills up each batch of `online` with stored transitions (Ball et al., 2023). Every row counts the same."""

    def __init__(self, online: Feed, stored: StoredBatches, settings: FeedSettings, context: FeedContext) -> None:
        self._online, self._stored, self._generator = online, stored, context.generator
        self._share = stored.size / settings.batch_size
        self._drawn_online = (settings.batch_size - stored.size) // stored.length

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        for online in map(fetch, self._online.batches(rollout, steps, live)):
            count = len(online["weight"])
            stored = fetch(self._stored.draw(self._stored.buffer.training, count, self._generator, live))
            online["weight"], stored["weight"] = online["weight"] * (1 - self._share), stored["weight"] * self._share
            yield online | {path: self._joined(path, [online[path], it]) for path, it in stored.items()}

    def feedback(self, outputs: Tree) -> bool:
        if "priority" in outputs:
            by_time = outputs["priority"].reshape(len(outputs["priority"]), self._stored.length, -1)
            outputs = outputs | {"priority": by_time[..., : self._drawn_online].reshape(len(by_time), -1)}
        return self._online.feedback(outputs)

    def skip(self) -> None:
        self._online.skip()

    def statistics(self) -> dict[str, float]:
        return self._online.statistics() | {"data_share": self._share}

    def state(self) -> State:
        return self._online.state()

    def restore(self, state: State) -> list[str]:
        return self._online.restore(state)

    def _joined(self, path: str, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Rows lie [time × sequence], with one time unless there is a memory."""
        if path.startswith("times/"):
            return np.concatenate(parts, 2)
        updates, rows, *rest = parts[0].shape
        by_time = [it.reshape(updates, rows // self._drawn_online, -1, *rest) for it in parts]
        return np.concatenate(by_time, 2).reshape(updates, -1, *rest)


def stored_rows(batch_size: int, share: float, sequence_length: int) -> int:
    """How many rows of a batch come from stored data, in whole sequences. A mixed batch has some of each kind."""
    sequences = batch_size // sequence_length
    return sequence_length * min(max(round(share * sequences), 1), sequences - (share < 1))
