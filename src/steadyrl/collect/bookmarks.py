"""Where each env stands, in a form from which any worker can bring it back."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steadyrl.core.tree import State, Tree, concatenate

MAX_REPLAY = 200_000  # steps of one episode. Past this, an env without get_state() is not brought back
TAPED, STEPPED, ATTRIBUTES = "taped", "stepped", "attributes"


@dataclass
class Bookmarks:
    """Of consecutive envs."""

    arrays: Tree  # [env, ...]: episode numbers, turns, memory, open transitions
    notes: list[dict[str, Any]]  # the env's settings and attributes at the reset, or its own saved state
    tape: Tree  # [step, ...]: actions and fingerprints since the reset or the saved state, env after env

    @property
    def tape_lengths(self) -> np.ndarray:
        return np.where(self.arrays[TAPED] > MAX_REPLAY, 0, self.arrays[TAPED])

    def select(self, envs: range) -> "Bookmarks":
        start, stop = self.tape_lengths[: envs.start].sum(), self.tape_lengths[: envs.stop].sum()
        arrays = {path: array[envs.start : envs.stop] for path, array in self.arrays.items()}
        tape = {path: array[start:stop] for path, array in self.tape.items()}
        return Bookmarks(arrays, self.notes[envs.start : envs.stop], tape)

    @classmethod
    def join(cls, parts: Sequence["Bookmarks"]) -> "Bookmarks":
        notes = [note for part in parts for note in part.notes]
        return cls(concatenate([part.arrays for part in parts]), notes, concatenate([part.tape for part in parts]))

    def state(self) -> State:
        notes = [note | {ATTRIBUTES: attributes_in(note)} if ATTRIBUTES in note else note for note in self.notes]
        return {"arrays": self.arrays, "notes": notes, "tape": self.tape}

    @classmethod
    def from_state(cls, state: State) -> "Bookmarks":
        return cls(state["arrays"], state["notes"], state["tape"])

    def with_new_env(self, env: int) -> "Bookmarks":
        """For a simulator that fails from long use, and so must not get back what earlier episodes have left."""
        notes = [
            note | {ATTRIBUTES: saved | {"before": {}}} if index == env and (saved := attributes_in(note)) else note
            for index, note in enumerate(self.notes)
        ]
        return replace(self, notes=notes)


def attributes_in(note: Mapping[str, Any]) -> State | None:
    """As plain data, which is costly to make and so is made only when it is needed."""
    found = note.get(ATTRIBUTES)
    return found if found is None or isinstance(found, dict) else found.state()


@dataclass
class Progress:
    """How one collection moved a worker's bookmarks."""

    arrays: Tree
    notes: dict[int, dict[str, Any]]  # those that changed
    tape: Tree  # [tick, env, ...], with `STEPPED` marking the steps that were taken


class Ledger:
    """The driver's copy of one worker's bookmarks. Keeping it costs little; `bookmarks` does the work."""

    def __init__(self, envs: int, start: Bookmarks | None = None) -> None:
        self._start = start
        self._arrays = start.arrays if start else None
        self._notes = list(start.notes) if start else [{} for _ in range(envs)]
        self._tapes: deque[Tree] = deque()
        self._ticks_kept = self._trim_at = 0

    def record(self, progress: Progress) -> None:
        self._arrays = progress.arrays
        for env, note in progress.notes.items():
            self._notes[env] = note
        self._tapes.append(progress.tape)
        self._ticks_kept += len(progress.tape[STEPPED]) or 1
        if self._ticks_kept > self._trim_at:
            self._start = self.bookmarks()
            self._tapes.clear()
            self._ticks_kept, self._trim_at = 0, max(1024, int(progress.arrays[TAPED].max()))

    def bookmarks(self) -> Bookmarks | None:
        """None before the first collection, when an env's place is simply its first reset."""
        if self._arrays is None or not self._tapes:
            return self._start
        recent = concatenate(self._tapes)
        result = Bookmarks(self._arrays, list(self._notes), {})
        # Steps are laid out env by env, the earlier ones first; of each env's, the last few are kept.
        envs, ticks = np.nonzero(recent[STEPPED].T)
        steps = {path: array[ticks, envs] for path, array in recent.items() if path != STEPPED}
        if self._start:
            envs = np.concatenate([np.repeat(np.arange(len(self._notes)), self._start.tape_lengths), envs])
            steps = concatenate([self._start.tape, steps])
        order = np.argsort(envs, kind="stable")
        ends = np.cumsum(np.bincount(envs, minlength=len(self._notes)))
        kept = order[np.arange(len(order)) >= (ends - result.tape_lengths)[envs[order]]]
        result.tape = {path: array[kept] for path, array in steps.items()}
        return result
