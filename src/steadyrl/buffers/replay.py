"""Transitions of any length, and stacks of any depth, from observations that are each stored once.

A row holds an observation, the action and reward that led to it, and how many rows back the observation before it
lies. So a row is complete when it is written, and never changes. A transition goes by the place of the row it leads to.
Of further columns, `extras/*` belong to that action, and `memory/*` is what the actor had on seeing that observation.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from steadyrl.buffers.jumps import EARLIER, LATER, Jumps
from steadyrl.core.envs import TERMINATED
from steadyrl.core.errors import Damaged
from steadyrl.core.experience import Rollout
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import Segment, State, Tree, section, under
from steadyrl.nets.columns import HOST, Rows, Storage, blank_column, write_rows
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE
from steadyrl.runs.migrations import upgraded_replay_rows

ACTED_Q = "q"  # an actor's own estimate for the action that it took

# A slot's tail is the number of the row with which its next rollout begins, or one of these.
_BETWEEN_EPISODES, _UNKNOWN = -1, -2
_OUT_OF_REACH = 1 << 40
_OF_THE_ACTION = ("action", "extras")
_SEGMENT_BYTES = 64 << 20  # what a save or a resume holds in memory at once


class Ring:
    """Rows are numbered for good, and row n lies at place n % capacity. Rows `first` to `count` - 1 are held.

    One more place, `blank`, stays zero. A column is an array, unless `devices` names a device for it.
    """

    def __init__(self, example: Tree, capacity: int, devices: dict[str, str]) -> None:
        self.example, self.capacity, self.blank = example, capacity, capacity
        self.columns: dict[str, Any] = {
            key: blank_column(row, capacity + 1, devices.get(key, HOST)) for key, row in example.items()
        }
        self.first = self.count = 0
        self.cuts = [0]  # the rows at which segments start, and where the last one stops
        self._segment_rows = max(1, _SEGMENT_BYTES // row_bytes(example))

    def __len__(self) -> int:
        return self.count - self.first

    def places(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % self.capacity

    def append(self, rows: Tree, size: int) -> np.ndarray:
        """Returns the places of those of the rows that fit."""
        skipped = max(0, size - self.capacity)
        start = (self.count + skipped) % self.capacity
        wrap = skipped + self.capacity - start  # the first of the rows that goes round to place 0
        for key, column in self.columns.items():
            write_rows(column, start, rows[key][skipped:wrap])
            if wrap < size:
                write_rows(column, 0, rows[key][wrap:])
        self.count += size
        self.first = max(self.first, self.count - self.capacity)
        return self.places(self.count - size + skipped, self.count)

    def segments(self) -> list[Segment]:
        """All rows held. Segments given before are given again, and what was added since makes new ones."""
        while len(self.cuts) > 1 and self.cuts[1] <= self.first:
            del self.cuts[0]
        if len(self.cuts) == 1:
            self.cuts = [self.first]
        while self.cuts[-1] < self.count:
            self.cuts.append(min(self.count, self.cuts[-1] + self._segment_rows))
        spans = zip(self.cuts, self.cuts[1:])
        return [Segment(f"rows-{start}-{stop}", partial(self._read, start, stop)) for start, stop in spans]

    def _read(self, start: int, stop: int) -> Tree:
        """Rows that were overwritten are left off the front: no later checkpoint needs them either."""
        places = self.places(max(start, self.first), stop)
        return {key: Rows(column, places).fetch() for key, column in self.columns.items()}


def row_bytes(example: Tree) -> int:
    return sum(row[:1].nbytes for row in example.values())


def example_row(spaces: Spaces) -> Tree:
    """The columns that every replay buffer has."""
    action = {DISCRETE: np.zeros((1, len(spaces.choices)), np.int64)}
    action[CONTINUOUS] = np.zeros((1, spaces.continuous), np.float32)
    row = under("obs", spaces.blank_observations(1)) | {f"action/{kind}": a for kind, a in action.items() if a.size}
    return row | {"reward": np.zeros(1, np.float32), "goes_on": np.zeros(1, bool), "back": np.zeros(1, np.int64)}


class ReplayBuffer:
    def __init__(self, example: Tree, capacity: int, slots: int, frame_stack: int, storage: Storage) -> None:
        obs = under("obs", section("obs", example))  # the other columns are small, and the host reads them
        device = storage.place("Replay's observations", (capacity + 1) * row_bytes(obs))
        self.ring, self._frame_stack = Ring(example, capacity, dict.fromkeys(obs, device)), frame_stack
        self.columns = columns = self.ring.columns
        self.obs = section("obs", columns)
        self._copied = [(path, *path.split("/", 1)) for path in columns if "/" in path]  # from a rollout's trees
        self.reward, self.goes_on, self._back = columns["reward"], columns["goes_on"], columns["back"]
        self._tails = np.full(slots, _BETWEEN_EPISODES)
        # The rest follows from the rows.
        self.usable = np.zeros(capacity + 1, bool)  # a transition leads here, and all of its frames are still held
        self.previous = np.zeros(capacity + 1, np.int64)  # the blank place where there is none
        self.previous[self.ring.blank] = self.ring.blank
        self._next = np.zeros(capacity + 1, np.int64)  # the place itself where there is none
        self._jumps: Jumps | None = None  # kept up only once hindsight replay has needed them

    def add(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """Returns the number that each of the rollout's rows has, and the places where `usable` was written."""
        slot, tails = rollout.slot, self._tails.take(rollout.slot)
        tails[1:][slot[1:] == slot[:-1]] = _BETWEEN_EPISODES  # only a slot's first row can repeat its tail
        numbers, new = tails.copy(), (tails < 0).nonzero()[0]
        numbers[new] = own = np.arange(self.ring.count, self.ring.count + len(new))
        self._tails[slot] = np.where(rollout.end, _BETWEEN_EPISODES, numbers)

        before = new - 1
        back = np.where(rollout.acted.take(before), own - numbers.take(before), 0)
        if self._frame_stack > 1:
            back[tails.take(new) == _UNKNOWN] = _OUT_OF_REACH
        rows = {"back": back, "reward": rollout.reward.take(before), "goes_on": rollout.end.take(new) != TERMINATED}
        for path, tree, key in self._copied:
            rows[path] = getattr(rollout, tree)[key].take(before if tree in _OF_THE_ACTION else new, 0)
        return numbers, self._append(rows)

    def break_off(self) -> None:
        """The next rollout does not continue the last."""
        self._tails[:] = _UNKNOWN

    def following(self, places: np.ndarray, length: int) -> np.ndarray:
        """[length, ...]: each place and those after it. The last or newest row of an episode repeats."""
        if length == 1:
            return places[None]
        steps = np.empty((length, *places.shape), np.int64)
        steps[0] = places
        for step in range(1, length):
            self._next.take(steps[step - 1], None, steps[step], "clip")  # in its default mode, `take` copies twice
        return steps

    def preceding(self, places: np.ndarray, length: int) -> np.ndarray:
        """[length, ...]: each place and those before it. The earliest that is held with all its frames repeats."""
        steps = [places]
        for _ in range(1, length):
            steps.append(np.where(self.usable.take(steps[-1]), self.previous.take(steps[-1]), steps[-1]))
        return np.stack(steps)

    def frames(self, newest: np.ndarray) -> np.ndarray:
        """With a frame stack, the places [..., frame] of its frames. Those before an episode's start are blank."""
        if self._frame_stack == 1:
            return newest
        frames = np.empty((*newest.shape, self._frame_stack), np.int64)
        for frame in reversed(range(self._frame_stack)):
            frames[..., frame] = newest
            newest = self.previous.take(newest)
        return frames

    def steps_left(self, places: np.ndarray) -> np.ndarray:
        """How many rows each place's episode has after it, so far."""
        return self._built_jumps().count(places, LATER)

    def steps_before(self, places: np.ndarray) -> np.ndarray:
        """How many rows of each place's episode, before it, are still held."""
        return self._built_jumps().count(places, EARLIER)

    def moved(self, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The places so many steps later in their episodes, or if negative, earlier. Those rows must be held."""
        if (steps < 0).any():
            places = self._built_jumps().move(places, np.maximum(-steps, 0), EARLIER)
        return self._built_jumps().move(places, np.maximum(steps, 0), LATER)

    def state(self, *, with_rows: bool) -> State:
        ring = self.ring
        segments = ring.segments() if with_rows else []
        cuts = list(ring.cuts) if with_rows else [ring.count]
        return {"first": ring.first, "cuts": cuts, "segments": segments, "tails": self._tails.copy()}

    def restore(self, state: State) -> list[str]:
        """The buffer must be empty. Returns what was lost; the rows that came after it are kept."""
        ring, cuts = self.ring, list(state["cuts"])
        ring.first = ring.count = max(state["first"], cuts[0])
        lost = ["Replay was left out of the checkpoint."] if cuts[0] > state["first"] else []
        for stop, segment in zip(cuts[1:], state["segments"]):
            try:
                rows = upgraded_replay_rows(segment.read())
                if not _layout(rows).items() >= _layout(ring.example).items():
                    raise Damaged("it was stored under other settings.")
            except Damaged as error:
                lost = [f"Replay lost its oldest {stop - state['first']:,} rows: {error}"]
                self.usable[ring.places(ring.first, ring.count)] = False
                ring.first = ring.count = stop
                continue
            self._append({key: column[ring.count - stop :] for key, column in rows.items()})
        ring.cuts = cuts
        if len(state["tails"]) == len(self._tails):
            self._tails[:] = state["tails"]
        else:
            self.break_off()
        return lost

    def _built_jumps(self) -> Jumps:
        if self._jumps is None:
            self._jumps, places = Jumps(self.ring.capacity), self.ring.places(self.ring.first, self.ring.count)
            is_held = np.arange(len(places)) >= self._back.take(places)
            self._jumps.add(places, np.where(is_held, self.previous.take(places), self.ring.blank))
        return self._jumps

    def _append(self, rows: Tree) -> np.ndarray:
        ring, size, jumps = self.ring, len(rows["back"]), self._jumps
        overwritten = min(ring.count, ring.count + size - ring.capacity)
        orphans = list(self._orphan(ring.places(ring.first, overwritten))) if overwritten > ring.first else []
        if jumps:
            jumps.forget(ring.places(ring.first, overwritten))
        places = ring.append(rows, size)
        back = self._back.take(places)
        earlier = np.arange(ring.count - len(places), ring.count) - back
        linked = (back > 0) & (earlier >= ring.first)
        previous = np.where(linked, earlier % ring.capacity, ring.blank)
        self.previous[places], self._next[places] = previous, places
        self._next[previous] = places
        if jumps:
            jumps.add(places, previous)
        for _ in range(self._frame_stack - 1):
            earlier -= self._back.take(earlier % ring.capacity)
            linked &= earlier >= ring.first
        self.usable[places] = linked
        return np.concatenate([*orphans, places]) if orphans else places

    def _orphan(self, places: np.ndarray) -> Iterator[np.ndarray]:
        """Rules out the transitions that need the frames at `places`."""
        for _ in range(self._frame_stack):
            places = self._next.take(places)
            self.usable[places] = False
            yield places


def _layout(rows: Tree) -> dict[str, tuple]:
    return {key: (column.shape[1:], column.dtype) for key, column in rows.items()}
