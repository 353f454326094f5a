"""Where each env stands, in a form from which any worker can restore it: its seed, and the actions since."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from steadyrl.core.envs import Agent, TimeStep
from steadyrl.core.streams import stream
from steadyrl.core.tree import State, Tree, concatenate, nest, raw_bytes, under

MAX_REPLAY = 200_000  # steps of one episode. Past this, an env without get_state() is not restored
LOGGED, STEPPED, ATTRIBUTES = "taped", "stepped", "attributes"
FINGERPRINT = "fingerprint"
_TICKS_BETWEEN_TRIMS = 1024
_MOST_WORDS = 64  # of an observation that is logged as it is, and hashed only when the log is read


@dataclass
class EnvSnapshot:
    """Where consecutive envs stand."""

    arrays: Tree  # [env, ...]: episode numbers, turns, memory, open transitions
    notes: list[dict[str, Any]]  # the env's settings and attributes at the reset, or its own saved state
    action_log: Tree  # [step, ...]: actions and fingerprints since the reset or the saved state, env after env

    @property
    def log_lengths(self) -> np.ndarray:
        return np.where(self.arrays[LOGGED] > MAX_REPLAY, 0, self.arrays[LOGGED])

    def select(self, envs: range) -> "EnvSnapshot":
        start, stop = self.log_lengths[: envs.start].sum(), self.log_lengths[: envs.stop].sum()
        arrays = {path: array[envs.start : envs.stop] for path, array in self.arrays.items()}
        action_log = {path: array[start:stop] for path, array in self.action_log.items()}
        return EnvSnapshot(arrays, self.notes[envs.start : envs.stop], action_log)

    @classmethod
    def join(cls, parts: Sequence["EnvSnapshot"]) -> "EnvSnapshot":
        notes = [note for part in parts for note in part.notes]
        return cls(
            concatenate([part.arrays for part in parts]), notes, concatenate([part.action_log for part in parts])
        )

    def state(self) -> State:
        notes = [note | {ATTRIBUTES: attributes_in(note)} if ATTRIBUTES in note else note for note in self.notes]
        return {"arrays": self.arrays, "notes": notes, "tape": self.action_log}

    @classmethod
    def from_state(cls, state: State) -> "EnvSnapshot":
        return cls(state["arrays"], state["notes"], state["tape"])

    def with_new_env(self, env: int) -> "EnvSnapshot":
        """Without what earlier episodes have left in this env, for a simulator that fails from long use."""
        notes = [
            note | {ATTRIBUTES: saved | {"before": {}}} if index == env and (saved := attributes_in(note)) else note
            for index, note in enumerate(self.notes)
        ]
        return replace(self, notes=notes)


def attributes_in(note: Mapping[str, Any]) -> State | None:
    """The note's attributes as plain data, which is costly to make and so is made only when it is needed."""
    found = note.get(ATTRIBUTES)
    return found if found is None or isinstance(found, dict) else found.state()


class Records(NamedTuple):
    """The values of some arrays at several times, as bytes, which cost far less to copy and to send than arrays."""

    layout: np.dtype
    data: bytes | bytearray

    def read(self) -> Tree:
        """[time, ...]."""
        records = np.frombuffer(self.data, self.layout)
        return {path: records[path] for path in self.layout.names or ()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _records, (_pickled(self.layout), self.data)


# A layout never changes, and takes longer to unpickle than all the rest of a worker's result.
_pickled, _unpickled = lru_cache(pickle.dumps), lru_cache(pickle.loads)


def _records(layout: bytes, data: bytes | bytearray) -> Records:
    return Records(_unpickled(layout), data)


class Recorder:
    def __init__(self, arrays: Tree) -> None:
        self.layout = np.dtype([(path, array.dtype, array.shape) for path, array in arrays.items()])
        self.parts = [raw_bytes(array) for array in arrays.values()]

    def record(self) -> Records:
        return Records(self.layout, b"".join(self.parts))


class SnapshotUpdate(NamedTuple):
    """How one collection moved a worker's snapshot."""

    arrays: Records  # one: as they are now
    notes: dict[int, dict[str, Any]]  # those that changed
    action_log: Records  # one for each tick


class SnapshotStore:
    """The driver's copy of one worker's snapshot. Keeping it costs little; `snapshot` does the work."""

    def __init__(self, envs: int, start: EnvSnapshot | None = None) -> None:
        self._start = start
        self._notes = list(start.notes) if start else [{} for _ in range(envs)]
        self._latest: SnapshotUpdate | None = None  # since `_start`
        self._action_log, self._ticks_to_trim = bytearray(), 0

    def record(self, snapshot_update: SnapshotUpdate) -> None:
        self._latest, (layout, ticks) = snapshot_update, snapshot_update.action_log
        for env, note in snapshot_update.notes.items():
            self._notes[env] = note
        self._action_log += ticks
        self._ticks_to_trim -= len(ticks) // layout.itemsize
        if self._ticks_to_trim < 0 and (start := self.snapshot()):
            self._start, self._latest, self._action_log = start, None, bytearray()
            self._ticks_to_trim = max(_TICKS_BETWEEN_TRIMS, int(start.arrays[LOGGED].max()))

    def snapshot(self) -> EnvSnapshot | None:
        """None before the first collection, when an env's place is simply its first reset."""
        if self._latest is None:
            return self._start
        recent = read_action_log(Records(self._latest.action_log.layout, bytes(self._action_log)))
        arrays = {path: array[0].copy() for path, array in self._latest.arrays.read().items()}
        result = EnvSnapshot(arrays, list(self._notes), {})
        # Steps are laid out env by env, the earlier ones first; of each env's, the last few are kept.
        envs, ticks = np.nonzero(recent.pop(STEPPED).T)
        steps = {path: array[ticks, envs] for path, array in recent.items()}
        if self._start:
            envs = np.concatenate([np.repeat(np.arange(len(self._notes)), self._start.log_lengths), envs])
            steps = concatenate([self._start.action_log, steps])
        order = np.argsort(envs, kind="stable")
        ends = np.cumsum(np.bincount(envs, minlength=len(self._notes)))
        kept = order[np.arange(len(order)) >= (ends - result.log_lengths)[envs[order]]]
        result.action_log = {path: array[kept] for path, array in steps.items()}
        return result


class ActionLog:
    """Each step's actions, and what came of them, of which `read_action_log` makes a fingerprint."""

    def __init__(self, time_steps: Mapping[Agent, TimeStep], actions: Mapping[Agent, Tree]) -> None:
        self.actions: Tree = {}
        for index, own in enumerate(actions.values()):
            self.actions |= under(str(index), own)
        everyone = np.ones(len(next(iter(self.actions.values()))), bool)
        self._stepped, self._everyone = raw_bytes(everyone), everyone.tobytes()
        watched = under("action", self.actions) | {STEPPED: everyone}
        self._hashed: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # observations too large to keep
        for index, (agent, time_step) in enumerate(time_steps.items()):
            own = {
                "due": time_step.due,
                "end": time_step.end.view(np.uint8),
                "reward": time_step.reward.view(np.uint64),
            }
            for path, words in under(f"obs/{agent}", {key: _words(it) for key, it in time_step.obs.items()}).items():
                own[path] = words if words.shape[1] <= _MOST_WORDS else np.zeros(len(words), np.uint64)
                if own[path] is not words:
                    self._hashed.append((words, _factors(path, words.shape[1]), own[path]))
            watched |= under(str(index), own)
        self._recorder, self._records = Recorder(watched), bytearray()

    def record(self, stepped: np.ndarray | None = None) -> None:
        """Called after every step, so it does little but copy bytes. `stepped` is a mask, or None for all envs."""
        self._stepped[:] = self._everyone if stepped is None else stepped.tobytes()
        for words, factors, hashes in self._hashed:
            np.matmul(words, factors, hashes)
        self._records += b"".join(self._recorder.parts)

    def take(self) -> Records:
        """What was recorded since the last call."""
        records, self._records = self._records, bytearray()
        return Records(self._recorder.layout, records)


def read_action_log(records: Records) -> Tree:
    """The actions, `STEPPED` and `FINGERPRINT`, each [tick, env, ...]."""
    agents = nest(records.read())
    actions, stepped = agents.pop("action"), agents.pop(STEPPED)
    fingerprint = np.zeros(stepped.shape, np.uint64)
    for own in agents.values():
        due, end, reward = own.pop("due"), own.pop("end"), own.pop("reward")
        fingerprint = fingerprint * np.uint64(0x9E3779B97F4A7C15) + reward + end
        for path, words in own.items():
            hashes = words if words.ndim == 2 else words @ _factors(path, words.shape[2])
            fingerprint += hashes * np.logical_or(due, end)  # other observations are stale
    return actions | {STEPPED: stepped, FINGERPRINT: fingerprint}


@cache
def _factors(path: str, words: int) -> np.ndarray:
    """An observation's hash is a random linear combination of its words."""
    return np.asarray(stream(0, "fingerprint", path).bit_generator.random_raw(words)) | np.uint64(1)


def _words(array: np.ndarray) -> np.ndarray:
    """A view, [env, word]."""
    octets = array.reshape(len(array), -1).view(np.uint8)
    return octets if octets.shape[1] % 4 else octets.view(np.uint32)
