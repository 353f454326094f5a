"""Where each env stands, in a form from which any worker can restore it: its seed, and the actions since."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steadyrl.core.envs import Agent, TimeStep
from steadyrl.core.streams import stream
from steadyrl.core.tree import State, Tree, concatenate, raw_bytes, under

MAX_REPLAY = 200_000  # steps of one episode. Past this, an env without get_state() is not restored
LOGGED, STEPPED, ATTRIBUTES = "taped", "stepped", "attributes"
FINGERPRINT = "fingerprint"


@dataclass
class EnvSnapshot:
    """Of consecutive envs."""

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
class SnapshotUpdate:
    """How one collection moved a worker's snapshot."""

    arrays: Tree
    notes: dict[int, dict[str, Any]]  # those that changed
    action_log: Tree  # [tick, env, ...], with `STEPPED` marking the steps that were taken


class SnapshotStore:
    """The driver's copy of one worker's snapshot. Keeping it costs little; `snapshot` does the work."""

    def __init__(self, envs: int, start: EnvSnapshot | None = None) -> None:
        self._start = start
        self._arrays = start.arrays if start else None
        self._notes = list(start.notes) if start else [{} for _ in range(envs)]
        self._action_logs: deque[Tree] = deque()
        self._ticks_kept = self._trim_at = 0

    def record(self, snapshot_update: SnapshotUpdate) -> None:
        self._arrays = snapshot_update.arrays
        for env, note in snapshot_update.notes.items():
            self._notes[env] = note
        self._action_logs.append(snapshot_update.action_log)
        self._ticks_kept += len(snapshot_update.action_log[STEPPED]) or 1
        if self._ticks_kept > self._trim_at:
            self._start = self.snapshot()
            self._action_logs.clear()
            self._ticks_kept, self._trim_at = 0, max(1024, int(snapshot_update.arrays[LOGGED].max()))

    def snapshot(self) -> EnvSnapshot | None:
        """None before the first collection, when an env's place is simply its first reset."""
        if self._arrays is None or not self._action_logs:
            return self._start
        recent = concatenate(self._action_logs)
        result = EnvSnapshot(self._arrays, list(self._notes), {})
        # Steps are laid out env by env, the earlier ones first; of each env's, the last few are kept.
        envs, ticks = np.nonzero(recent[STEPPED].T)
        steps = {path: array[ticks, envs] for path, array in recent.items() if path != STEPPED}
        if self._start:
            envs = np.concatenate([np.repeat(np.arange(len(self._notes)), self._start.log_lengths), envs])
            steps = concatenate([self._start.action_log, steps])
        order = np.argsort(envs, kind="stable")
        ends = np.cumsum(np.bincount(envs, minlength=len(self._notes)))
        kept = order[np.arange(len(order)) >= (ends - result.log_lengths)[envs[order]]]
        result.action_log = {path: array[kept] for path, array in steps.items()}
        return result


class ActionLog:
    def __init__(self, time_steps: Mapping[Agent, TimeStep], actions: Mapping[Agent, Tree]) -> None:
        self.actions: Tree = {}
        for index, own in enumerate(actions.values()):
            self.actions |= under(str(index), own)
        # A step's bytes are read back as one record, whose fields are whole words wherever they can be.
        everyone = np.ones(len(next(iter(self.actions.values()))), bool)
        self._stepped, self._everyone = raw_bytes(everyone), everyone.tobytes()
        watched = self.actions | {STEPPED: everyone}
        self._agents: list[tuple[str, str, str, dict[str, np.ndarray]]] = []
        for agent, time_step in time_steps.items():
            words = under(f"obs/{agent}", {key: _words(array) for key, array in time_step.obs.items()})
            ends = under(f"turn/{agent}", {"due": time_step.due, "end": time_step.end.view(np.uint8)})
            watched |= words | ends | {f"reward/{agent}": time_step.reward.view(np.uint64)}
            factors: dict[str, Any] = {
                path: stream(0, "fingerprint", path).bit_generator.random_raw(array.shape[1]) | np.uint64(1)
                for path, array in words.items()
            }
            self._agents.append((f"turn/{agent}/due", f"turn/{agent}/end", f"reward/{agent}", factors))
        fields = sorted(watched.items(), key=lambda field: -field[1].itemsize)
        fields.append(("padding", np.zeros(8 - sum(array.nbytes for _, array in fields) % 8, np.uint8)))
        self._watched = [raw_bytes(array) for _, array in fields]
        self._layout = np.dtype([(path, array.dtype, array.shape) for path, array in fields])
        self._records = bytearray()

    def record(self, stepped: np.ndarray | None = None) -> None:
        """Called after every step, so it only copies bytes. `stepped` is a mask, or None for all envs."""
        records, self._stepped[:] = self._records, self._everyone if stepped is None else stepped.tobytes()
        for own in self._watched:
            records += own

    def take(self) -> Tree:
        """What was recorded since the last call, [tick, env, ...]."""
        steps, self._records = np.frombuffer(self._records, self._layout), bytearray()
        fingerprint: Any = None
        for due, end, reward, factors in self._agents:
            own = steps[reward] + steps[end]
            shown = np.logical_or(steps[due], steps[end])  # other observations are stale
            for path, factor in factors.items():  # a random linear combination of each row's bits
                own += (steps[path] @ factor) * shown
            fingerprint = own if fingerprint is None else fingerprint * np.uint64(0x9E3779B97F4A7C15) + own
        return {path: steps[path].copy() for path in (*self.actions, STEPPED)} | {FINGERPRINT: fingerprint}


def _words(array: np.ndarray) -> np.ndarray:
    """A view, [env, word]."""
    octets = array.reshape(len(array), -1).view(np.uint8)
    return octets if octets.shape[1] % 4 else octets.view(np.uint32)
