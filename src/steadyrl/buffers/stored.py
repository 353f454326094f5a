"""Stored episodes as one policy sees them, laid out like a replay buffer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED
from steadyrl.core.experience import Rollout
from steadyrl.core.tree import Tree, under
from steadyrl.data.columns import spans
from steadyrl.data.settings import is_offline
from steadyrl.data.stored import StoredData
from steadyrl.nets.actor import ActionCodec
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE
from steadyrl.nets.memory import ACTION
from steadyrl.nets.policy_spec import PolicySpec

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
    """Has the reading methods of a `ReplayBuffer`, so that the same sample transforms make its batches."""

    def __init__(self, data: StoredData, policy_spec: PolicySpec) -> None:
        self.training, self.validation, self.share = data.training, data.validation, data.settings.share or 1.0
        self.is_offline = is_offline(data.settings)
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
        """`count` rows from `start` on, wrapping round at the end of the data, and one row that closes them."""
        rows = np.arange(start, start + count + 1) % self.blank
        is_last = self._after.take(rows) == 0
        end = np.where(is_last, np.where(self.goes_on.take(rows), TRUNCATED, TERMINATED), ONGOING).astype(np.int8)
        acted = ~is_last & (np.arange(count + 1) < count)
        obs = {key: it.take(rows, 0) for key, it in self.obs.items()}
        action = {kind: it.take(rows + 1) * acted[:, None] for kind, it in self.actions.items()}
        reward = np.where(acted, self.unscaled_reward.take(rows + 1), 0).astype(np.float64)
        return Rollout(np.zeros(count + 1, np.int64), acted, end, obs, {}, action, {}, reward)

    def training_observations(self) -> Iterator[Tree]:
        """An even sample of them, in chunks, to fit the normalisers to."""
        total = self.training.transitions
        count = min(total, _FITTED_ROWS, max(1, _FITTED_BYTES // self.row_bytes))
        for span in spans(count, 8 * self.row_bytes):
            places = self.training.places(np.arange(span.start, span.stop) * total // count) - 1
            yield {key: it.take(places, 0) for key, it in self.obs.items()}


def _as_in(column: np.ndarray | None, example: np.ndarray) -> Any:
    """The column in the example's dtype. Data without masks gets the example's, which allows every action."""
    if column is None:
        return Computed(lambda places: example.repeat(len(places), 0))
    return column if column.dtype == example.dtype else Computed(lambda it: column.take(it, 0).astype(example.dtype))
