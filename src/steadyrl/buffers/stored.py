"""Batches of stored episodes: alone in an offline run, or as a share of each batch of a replay buffer's."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from steadyrl.buffers.replay_feed import FeedSettings
from steadyrl.buffers.sequences import Sequences
from steadyrl.buffers.transforms import DRAW, PLACES, Columns, NStep, Steps, clipped, observations
from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED
from steadyrl.core.experience import Batch, Feed, LiveValues, Rollout
from steadyrl.core.spaces import MASK
from steadyrl.core.streams import draw_noise, stream
from steadyrl.core.tree import State, Tree, under
from steadyrl.data.columns import spans
from steadyrl.data.stored import Episodes, StoredData
from steadyrl.nets.actor import ActionCodec
from steadyrl.nets.algorithm import FeedContext
from steadyrl.nets.columns import Rows, batch_at, fetch
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE
from steadyrl.nets.memory import ACTION
from steadyrl.nets.policy_spec import PolicySpec
from steadyrl.nets.program import Program, Tensors

_UPDATES_AT_ONCE, _BYTES_AT_ONCE = 64, 32 << 20
_VALIDATION_BATCHES = 8
_ROUNDING = 1e-9
_FITTED_ROWS, _FITTED_BYTES = 1 << 20, 256 << 20  # a normaliser sees at most so much, evenly spread


@dataclass(frozen=True)
class Computed:
    """A column whose rows are worked out as they are drawn, so that the cache serves any policy."""

    rows: Callable[[np.ndarray], np.ndarray]  # of places [row]

    def take(self, places: np.ndarray, axis: int = 0) -> np.ndarray:
        rows = self.rows(places.ravel())
        return rows.reshape(*places.shape, *rows.shape[1:])

    __getitem__ = take


class StoredBuffer:
    """Is read as a `ReplayBuffer` is, so the same sample transforms make its batches."""

    def __init__(self, data: StoredData, policy_spec: PolicySpec) -> None:
        self.training, self.validation, self.share = data.training, data.validation, data.settings.share or 1.0
        self.spaces, self._frame_stack = data.spaces, policy_spec.observations.frame_stack
        stored, codec = data.dataset.columns, ActionCodec(data.spaces, policy_spec.actions)
        self.goes_on, self._before, self._after = stored["goes_on"], stored["before"], stored["after"]
        self.blank, scale = len(self.goes_on) - 1, np.float32(policy_spec.settings.reward_scale)
        self.unscaled_reward = stored["reward"]
        self.reward = Computed(lambda places: stored["reward"].take(places) * scale)
        self.previous = Computed(lambda places: places - 1)
        self.obs = {key: _as_in(data.obs.get(key), it) for key, it in self.spaces.blank_observations(1).items()}
        self.row_bytes = sum(it.nbytes for it in self.spaces.blank_observations(1).values())

        def action(kind: str) -> Computed:
            return Computed(lambda places: codec.inverse(data.env_actions(places), kind))

        sizes = {DISCRETE: len(self.spaces.choices), CONTINUOUS: self.spaces.continuous}
        self.actions = {kind: action(kind) for kind, size in sizes.items() if size}
        self.columns: dict[str, Any] = under("obs", self.obs) | under("action", self.actions)

    def add_memory(self, sizes: dict[str, int]) -> None:
        """No actor's state was stored, so a burn-in starts from zeros."""

        def previous_action(places: np.ndarray) -> np.ndarray:
            taken = {kind: it.take(places) for kind, it in self.actions.items()}
            parts = [taken[DISCRETE][:, [at]] == np.arange(count) for at, count in enumerate(self.spaces.choices)]
            parts += [taken[CONTINUOUS]] if CONTINUOUS in taken else []
            return np.hstack(parts).astype(np.float32) * (self._before.take(places) > 0)[:, None]

        def zeros(size: int) -> Computed:
            return Computed(lambda places: np.zeros((len(places), size), np.float32))

        for name, size in sizes.items():
            self.columns[f"memory/{name}"] = Computed(previous_action) if name == ACTION else zeros(size)

    def following(self, places: np.ndarray, length: int) -> np.ndarray:
        if length == 1:
            return places[None]
        return places + np.minimum.outer(np.arange(length), self._after.take(places))

    def preceding(self, places: np.ndarray, length: int) -> np.ndarray:
        return places - np.minimum.outer(np.arange(length), self._before.take(places))

    def frames(self, newest: np.ndarray) -> np.ndarray:
        if self._frame_stack == 1:
            return newest
        back = np.arange(self._frame_stack)[::-1]
        return np.where(back <= self._before.take(newest)[..., None], newest[..., None] - back, self.blank)

    def steps_left(self, places: np.ndarray) -> np.ndarray:
        return self._after.take(places)

    def rollout(self, start: int, count: int) -> Rollout:
        """So many rows from this one, counted round the set, and one that closes them."""
        rows = np.arange(start, start + count + 1) % self.blank
        is_last = self._after.take(rows) == 0
        end = np.where(is_last, np.where(self.goes_on.take(rows), TRUNCATED, TERMINATED), ONGOING).astype(np.int8)
        acted = ~is_last & (np.arange(count + 1) < count)
        obs = {key: it.take(rows, 0) for key, it in self.obs.items()}
        action = {kind: it.take(rows + 1) * acted[:, None] for kind, it in self.actions.items()}
        reward = np.where(acted, self.unscaled_reward.take(rows + 1), 0).astype(np.float64)
        return Rollout(np.zeros(count + 1, np.int64), acted, end, obs, {}, action, {}, reward)

    def training_observations(self) -> Iterator[Tree]:
        """In chunks, for the normalisers."""
        total = self.training.transitions
        count = min(total, _FITTED_ROWS, max(1, _FITTED_BYTES // self.row_bytes))
        for span in spans(count, 8 * self.row_bytes):
            places = self.training.places(np.arange(span.start, span.stop) * total // count) - 1
            yield {key: it.take(places, 0) for key, it in self.obs.items()}


def _as_in(column: np.ndarray | None, example: np.ndarray) -> Any:
    """Only a mask may be lacking."""
    if column is None:
        return Computed(lambda places: example.repeat(len(places), 0))
    return column if column.dtype == example.dtype else Computed(lambda it: column.take(it, 0).astype(example.dtype))


class ReturnsToGo:
    """Adds `return_to_go`, and for what lies beyond a truncation, `final_discount` and `final_obs`."""

    def __init__(self, reward_clip: float | None) -> None:
        self._clip, self._gamma = reward_clip, -1.0

    def __call__(self, batch: Batch, buffer: StoredBuffer, generator: np.random.Generator, live: LiveValues) -> Batch:
        if live["gamma"] != self._gamma:
            self._gamma, self._returns = live["gamma"], self._computed(buffer, live["gamma"])
        places = batch[PLACES]
        final = places + (left := buffer.steps_left(places))
        batch["return_to_go"] = self._returns.take(places)
        batch["final_discount"] = (self._gamma ** (left + 1) * buffer.goes_on.take(final)).astype(np.float32)
        frames = buffer.frames(final)
        return batch | {f"final_obs/{k}": Rows(it, final if k == MASK else frames) for k, it in buffer.obs.items()}

    def _computed(self, buffer: StoredBuffer, gamma: float) -> np.ndarray:
        """Backwards, a chunk at a time. Within one, each pass doubles the number of rewards in a sum."""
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
        self._transforms: list[Any] = [
            *[sequences] * bool(sequences),
            Steps(settings.n_step),
            NStep(settings.reward_clip, settings.bootstrap_terminations),
            Columns(under("action", buffer.actions)),
            observations,
            *[ReturnsToGo(settings.reward_clip)] * returns,
        ]

    def draw(self, episodes: Episodes, count: int, generator: np.random.Generator, live: LiveValues) -> Batch:
        shape = count, self.size // self.length
        # In order, the search for their episodes and the gathering of their rows both stay in the cache.
        numbers = np.sort(generator.integers(episodes.transitions, size=shape))
        batch = {PLACES: episodes.places(numbers), "weight": np.full(shape, 1 / shape[1], np.float32)}
        for transform in self._transforms:
            batch = transform(batch, self.buffer, generator, live)
        return {path: _worked_out(it) for path, it in batch.items() if not path.startswith(DRAW)}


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
        self._owed, self._synced = 0.0, 0

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        self._owed += live["updates_per_step"] * len(steps)
        count = int(self._owed + _ROUNDING)
        self._owed -= count
        self._synced = steps.start if self._synced < 0 else self._synced
        for done in range(0, count, self._at_once):
            at = steps.start + len(steps) * np.arange(done + 1, min(done + self._at_once, count) + 1) // count
            every = round(live["target_sync_every"])
            due = np.diff(at // every, prepend=self._synced // every) if every else np.ones(len(at))
            self._synced = int(at[-1])
            yield self._draw(self._stored.buffer.training, 1 - (1 - live["tau"]) ** due, self._generator, live)
        if len(self._stored.buffer.validation):
            self._validate(live)

    def feedback(self, outputs: Tree) -> bool:
        return True

    def skip(self) -> None:
        self._synced = -1

    def statistics(self) -> dict[str, float]:
        return self._statistics

    def state(self) -> State:
        return {"owed": self._owed, "synced": self._synced}

    def restore(self, state: State) -> list[str]:
        self._owed, self._synced = state["owed"], state["synced"]
        return []

    def _validate(self, live: LiveValues) -> None:
        """Always on the same transitions and noise, which the run's own generator has no part in."""
        count = min(self._at_once, _VALIDATION_BATCHES)
        batches = self._draw(self._stored.buffer.validation, np.zeros(count), stream(0, "validation"), live)
        batches |= {f"live/{key}": np.full(count, np.inf if it is None else it, np.float32) for key, it in live.items()}
        self._validation = self._validation or self._make_validation(fetch(batch_at(batches, 0)))
        outputs = self._validation.repeat(batches, range(count))
        self._statistics = {name: float(values.mean()) for name, values in outputs.items()}

    def _draw(self, episodes: Episodes, mix: np.ndarray, generator: np.random.Generator, live: LiveValues) -> Batch:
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
            stored = fetch(
                self._stored.draw(self._stored.buffer.training, len(online["weight"]), self._generator, live)
            )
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
    """In whole sequences. A batch that is mixed has at least one of each kind."""
    sequences = batch_size // sequence_length
    return sequence_length * min(max(round(share * sequences), 1), sequences - (share < 1))
