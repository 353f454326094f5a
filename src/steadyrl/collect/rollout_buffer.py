"""The rows that one actor writes as one agent, and how all of them are merged into rollouts in env order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrl.collect.actors import ActionNoise, BatchActor
from steadyrl.core.envs import ONGOING, TRUNCATED, TimeStep
from steadyrl.core.experience import Rollout
from steadyrl.core.tree import Tree, concatenate, nest, raw_bytes, section, take, unnest
from steadyrl.workers.calls import Lent

Copies = list[tuple[Any, Any]]  # (to, from)


@dataclass
class AgentView:
    """What the rollout buffers of one agent share. Each array is [env, ...]."""

    time_step: TimeStep
    slot: np.ndarray
    action: Tree  # for the env's next step
    earned: np.ndarray  # since the agent's last row


class RolloutBuffer:
    """Each column is one growing block of bytes, so a tick in which every env acts is a few small copies."""

    def __init__(
        self, actor: BatchActor, agent: AgentView, envs: range, noise: ActionNoise, *, keeps_rows: bool
    ) -> None:
        self.actor, self.agent, self.noise = actor, agent, noise
        count = len(envs)
        inputs = {path: _zeros_like(array, count) for path, array in actor.inputs.items()}
        inputs |= unnest(obs=agent.time_step.obs, noise=noise.now)
        outputs = {path: _zeros_like(array, count) for path, array in actor.outputs.items()}
        self.live, self._memory = section("live", inputs), section("memory", inputs)
        self._tiles = [_tile(actor, inputs, outputs, envs, start) for start in _tile_starts(envs, actor.tile)]
        self._results: Copies = [(array, outputs[f"env_action/{key}"]) for key, array in agent.action.items()]
        self._results += [(array, outputs[f"next_memory/{key}"]) for key, array in self._memory.items()]
        self._all_results = _as_byte_copies(self._results)

        row = {"slot": agent.slot, "earned": agent.earned, "end": agent.time_step.end}
        row |= {path: array for path, array in inputs.items() if path.startswith(("obs/", "memory/"))}
        row |= {path: array for path, array in outputs.items() if path.startswith(("action/", "extras/"))}
        self._row = row if keeps_rows else {}
        self._row_bytes = [raw_bytes(array) for array in self._row.values()]
        self._columns: list[bytearray] = []
        self._count = 0  # of the rows in them
        self._waiting_row = {path: np.zeros_like(array) for path, array in self._row.items()}

        self.playing = np.zeros(count, bool)  # in the env's current episode
        self._open = np.zeros(count, bool)  # it has acted, and no later row has been written
        self._acted: np.ndarray | None = None  # in the latest tick; None is in all envs
        self._flags = [raw_bytes(flags) for flags in (agent.time_step.due, self.playing, self._open)]
        self._every_env, self._all_true = np.arange(count), np.ones((len(self._flags), count), bool).tobytes()

    def arrays(self) -> Tree:
        """Its part of the snapshot: the arrays themselves."""
        return {"playing": self.playing, "open": self._open} | unnest(memory=self._memory, waiting=self._waiting_row)

    def begin_episodes(self, envs: np.ndarray, playing: np.ndarray) -> None:
        self.playing[envs], self._open[envs] = playing, False
        for memory in self._memory.values():
            memory[envs] = 0

    def begin_collection(self) -> None:
        """An agent that waits for its next turn goes on from the row in which it acted."""
        self._columns, self._count = [bytearray() for _ in self._row], 0
        if len(waiting := (self._open > self.agent.time_step.due).nonzero()[0]):
            self.extend(take(self._waiting_row, waiting))

    def act(self, tick: int, stepping: np.ndarray | None) -> None:
        """`stepping` is a mask, or None for all envs."""
        if stepping is None and b"".join(self._flags) == self._all_true:
            envs, self._acted = self._every_env, None
        else:
            due = self.agent.time_step.due & self.playing
            self._acted = due = due if stepping is None else due & stepping
            if not len(envs := due.nonzero()[0]):
                return
            self._open |= due
        everyone = len(envs) == len(self._every_env)
        self.noise.move_to(tick)
        for own, copy_in, copy_out in self._tiles:
            if everyone or due[own].any():
                for target, source in copy_in:
                    target[:] = source
                self.actor.run()
                for target, source in copy_out:
                    target[:] = source
        self._write_rows(envs)
        if everyone:
            for target, source in self._all_results:
                target[:] = source
        else:
            for target, source in self._results:
                target[envs] = source[envs]

    def take_back(self, envs: np.ndarray) -> None:
        """Its latest turn in these envs was never played, so that row becomes the one that ends the episode."""
        acted = self._every_env if self._acted is None else self._acted.nonzero()[0]
        taken_back = np.isin(acted, envs)
        self._open[acted[taken_back]] = False
        if self._row and taken_back.any():
            self._rows()["end"][-len(acted) :][taken_back] = TRUNCATED

    def end(self, envs: np.ndarray) -> None:
        """The agent's episode has ended in these envs."""
        envs = envs[self._open[envs]]
        if len(envs):
            self._write_rows(envs)
            self._open[envs] = False
            for memory in self._memory.values():
                memory[envs] = 0

    def extend(self, rows: Tree) -> None:
        """Adds rows, which have all of its columns."""
        for column, (path, own) in zip(self._columns, self._row.items()):
            column.extend(np.ascontiguousarray(rows[path], own.dtype).data)
        self._count += len(rows.get("slot", ()))

    def end_collection(self) -> Tree | None:
        """Its rows, in time order. The turn that an agent is about to take closes its last transition."""
        due = self.agent.time_step.due
        self._write_rows(closed := (self._open & due).nonzero()[0])
        if not (self._row and self._count):
            return None
        rows = self._rows()
        if len(closed) < len(due) and len(waiting := (self._open > due).nonzero()[0]):
            order = np.argsort(rows["slot"], kind="stable")
            last = order[np.searchsorted(rows["slot"][order], self.agent.slot[waiting], side="right") - 1]
            for path, array in self._waiting_row.items():
                array[waiting] = rows[path][last]
        return rows

    def _write_rows(self, envs: np.ndarray) -> None:
        self._count += len(envs)
        if len(envs) == len(self._every_env):
            for column, own in zip(self._columns, self._row_bytes):
                column += own
            self.agent.earned.fill(0)
        else:
            for column, array in zip(self._columns, self._row.values()):
                column += array.take(envs, 0).data
            self.agent.earned[envs] = 0

    def _rows(self) -> Tree:
        """Views of the columns. While one lasts, no row can be added."""
        columns = zip(self._row.items(), self._columns)
        return {path: np.ndarray((self._count, *it.shape[1:]), it.dtype, column) for (path, it), column in columns}


def _tile(actor: BatchActor, inputs: Tree, outputs: Tree, envs: range, start: int) -> tuple[slice, Copies, Copies]:
    """The worker's envs that fall in one of the actor's tiles, and their copies in and out. Other rows are padding."""
    first, last = max(start, envs.start), min(start + actor.tile, envs.stop)
    own, rows = slice(first - envs.start, last - envs.start), slice(first - start, last - start)
    copy_in = [(array[rows], inputs[path][own]) for path, array in actor.inputs.items()]
    copy_out = [(outputs[path][own], array[rows]) for path, array in actor.outputs.items()]
    return own, _as_byte_copies(copy_in), _as_byte_copies(copy_out)


def _as_byte_copies(copies: Copies) -> Copies:
    """The same copies between raw bytes, which is faster, wherever nothing has to be converted."""
    return [(raw_bytes(a), raw_bytes(b)) if (a.dtype, a.shape) == (b.dtype, b.shape) else (a, b) for a, b in copies]


def _tile_starts(envs: range, tile: int) -> range:
    return range(envs.start - envs.start % tile, envs.stop, tile)


def _zeros_like(array: np.ndarray, rows: int) -> np.ndarray:
    return np.zeros((rows, *array.shape[1:]), array.dtype)


class WorkerRows(dict[str, Tree]):
    """Rows by player. They leave a worker sorted and in shared memory, so the driver copies them only to join them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: Lent(_by_slot(rows)) for name, rows in self.items()},)


def join_rows(results: Sequence[Mapping[str, Tree]]) -> dict[str, Tree]:
    """All workers' rows by player, copied out of the memory that the workers share with the driver."""
    if len(results) == 1 and isinstance(results[0], WorkerRows):  # from this process
        return dict(sorted(results[0].items()))
    rows = {name: [it[name] for it in results if name in it] for name in sorted(set().union(*results))}
    return {name: {path: np.concatenate([it[path] for it in own]) for path in own[0]} for name, own in rows.items()}


def _by_slot(rows: Tree) -> Tree:
    return take(rows, rows["slot"].argsort(kind="stable"))


def as_rollouts(rows: Mapping[str, Tree]) -> dict[str, Rollout]:
    return {name: _rollout(own) for name, own in rows.items()}


def splice_rows(pieces: Sequence[Mapping[str, Tree]]) -> dict[str, Tree]:
    """The rows of consecutive collections of the same envs, as one collection would have written them."""
    players = sorted({name for piece in pieces for name in piece})
    return {name: _spliced([piece[name] for piece in pieces if name in piece]) for name in players}


def _spliced(pieces: list[Tree]) -> Tree:
    """A slot's last row in one piece is the same turn as its first in the next, unless its episode ended there."""
    rows = concatenate(pieces)
    order = rows["slot"].argsort(kind="stable")
    piece = np.repeat(np.arange(len(pieces)), [len(own["slot"]) for own in pieces])[order]
    slot, end = rows["slot"][order], rows["end"][order]
    repeats = (slot[1:] == slot[:-1]) & (piece[1:] != piece[:-1]) & (end[:-1] == ONGOING)
    first, last = order[np.append(True, ~repeats)], order[np.append(~repeats, True)]
    return take(rows, last) | {"earned": rows["earned"][first]}


def _rollout(rows: Tree) -> Rollout:
    is_ready = (slot := rows["slot"]).base is None and (slot[:-1] <= slot[1:]).all()  # our own memory, and sorted
    columns = nest(rows if is_ready else _by_slot(rows))
    slot, end = columns["slot"], columns["end"]
    acted, reward = end == ONGOING, np.zeros(len(slot))
    acted[:-1] &= slot[:-1] == slot[1:]
    acted[-1], reward[:-1] = False, columns["earned"][1:]
    closing = (~acted).nonzero()[0]
    memory, action, extras = (columns.get(name, {}) for name in ("memory", "action", "extras"))
    for column in (reward, *action.values()):
        column[closing] = 0  # what is left there depends on who else was acting
    return Rollout(slot, acted, end, columns["obs"], memory, action, extras, reward)
