"""The rows that one actor writes as one agent, and how all of them are merged into rollouts in env order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from steadyrl.collect.actors import ActionNoise, BatchActor
from steadyrl.core.envs import ONGOING, TRUNCATED, TimeStep
from steadyrl.core.experience import Rollout
from steadyrl.core.tree import Tree, concatenate, nest, section, take, under

Copies = list[tuple[np.ndarray, np.ndarray]]  # (to, from)


@dataclass
class AgentView:
    """What the rollout buffers of one agent share. Each array is [env, ...]."""

    time_step: TimeStep
    slot: np.ndarray
    action: Tree  # for the env's next step
    earned: np.ndarray  # since the agent's last row


class RolloutBuffer:
    def __init__(
        self, actor: BatchActor, agent: AgentView, envs: range, noise: ActionNoise, *, keeps_rows: bool
    ) -> None:
        self._actor, self._agent, self._noise, self._keeps_rows = actor, agent, noise, keeps_rows
        count = len(envs)
        inputs = {path: _zeros_like(array, count) for path, array in actor.inputs.items()}
        inputs |= under("obs", agent.time_step.obs) | under("noise", noise.now)
        outputs = {path: _zeros_like(array, count) for path, array in actor.outputs.items()}
        self.live, self._memory = section("live", inputs), section("memory", inputs)
        self._tiles = [_Tile(actor, inputs, outputs, envs, start) for start in _tile_starts(envs, actor.tile)]
        self._results: Copies = [(array, outputs[f"env_action/{key}"]) for key, array in agent.action.items()]
        self._results += [(array, outputs[f"next_memory/{key}"]) for key, array in self._memory.items()]

        self._row = {"slot": agent.slot, "earned": agent.earned, "end": agent.time_step.end}
        self._row |= {path: array for path, array in inputs.items() if path.startswith(("obs/", "memory/"))}
        self._row |= {path: array for path, array in outputs.items() if path.startswith(("action/", "extras/"))}
        self._rows: list[Tree] = []
        self.playing = np.zeros(count, bool)  # in the env's current episode
        self._open = np.zeros(count, bool)  # it has acted, and no later row has been written
        self._acted = np.zeros(count, bool)  # in the latest tick
        self._waiting_row = {path: np.zeros_like(array) for path, array in self._row.items()} if keeps_rows else {}

    def arrays(self) -> Tree:
        """Its part of the snapshot: the arrays themselves."""
        waiting = under("waiting", self._waiting_row)
        return {"playing": self.playing, "open": self._open} | under("memory", self._memory) | waiting

    def begin_episodes(self, envs: np.ndarray, playing: np.ndarray) -> None:
        self.playing[envs], self._open[envs] = playing, False
        for memory in self._memory.values():
            memory[envs] = 0

    def begin_collection(self) -> None:
        """An agent that waits for its next turn goes on from the row in which it acted."""
        waiting = (self._open & ~self._agent.time_step.due).nonzero()[0]
        self._rows = [take(self._waiting_row, waiting)] if len(waiting) and self._keeps_rows else []

    def act(self, tick: int, stepping: np.ndarray) -> None:
        self._acted = due = self._agent.time_step.due & self.playing & stepping
        envs = due.nonzero()[0]
        if not len(envs):
            return
        everyone = len(envs) == len(due)
        self._noise.move_to(tick)
        for tile in self._tiles:
            if everyone or due[tile.envs].any():
                tile.run()
        self._write_rows(envs)
        self._open |= due
        for target, source in self._results:
            if everyone:
                target[...] = source
            else:
                target[envs] = source[envs]

    def take_back(self, envs: np.ndarray) -> None:
        """Its latest turn in these envs was never played, so that row becomes the one that ends the episode."""
        envs = envs[self._acted[envs]]
        self._open[envs] = False
        if self._keeps_rows and len(envs):
            self._rows[-1]["end"][np.isin(self._rows[-1]["slot"], self._agent.slot[envs])] = TRUNCATED

    def end(self, envs: np.ndarray) -> None:
        """The agent's episode has ended in these envs."""
        envs = envs[self._open[envs]]
        if len(envs):
            self._write_rows(envs)
            self._open[envs] = False
            for memory in self._memory.values():
                memory[envs] = 0

    def end_collection(self) -> list[Tree]:
        """Its rows, in time order. The turn that an agent is about to take closes its last transition."""
        due = self._agent.time_step.due
        self._write_rows((self._open & due).nonzero()[0])
        waiting = (self._open & ~due).nonzero()[0]
        if len(waiting) and self._keeps_rows:
            rows = concatenate(self._rows)
            order = np.argsort(rows["slot"], kind="stable")
            last = order[np.searchsorted(rows["slot"][order], self._agent.slot[waiting], side="right") - 1]
            for path, array in self._waiting_row.items():
                array[waiting] = rows[path][last]
        return self._rows

    def _write_rows(self, envs: np.ndarray) -> None:
        if self._keeps_rows and len(envs):
            self._rows.append({path: array.take(envs, 0) for path, array in self._row.items()})
        self._agent.earned[envs] = 0


class _Tile:
    """The envs of this worker that fall in one of the player's tiles. The other rows are padding."""

    def __init__(self, actor: BatchActor, inputs: Tree, outputs: Tree, envs: range, start: int) -> None:
        first, last = max(start, envs.start), min(start + actor.tile, envs.stop)
        self.envs, rows = slice(first - envs.start, last - envs.start), slice(first - start, last - start)
        self._actor = actor
        self._copy_in = [(array[rows], inputs[path][self.envs]) for path, array in actor.inputs.items()]
        self._copy_out = [(outputs[path][self.envs], array[rows]) for path, array in actor.outputs.items()]

    def run(self) -> None:
        for target, source in self._copy_in:
            target[...] = source
        self._actor.run()
        for target, source in self._copy_out:
            target[...] = source


def _tile_starts(envs: range, tile: int) -> range:
    return range(envs.start - envs.start % tile, envs.stop, tile)


def _zeros_like(array: np.ndarray, rows: int) -> np.ndarray:
    return np.zeros((rows, *array.shape[1:]), array.dtype)


def join_rows(results: Sequence[Mapping[str, Tree]]) -> dict[str, Tree]:
    if len(results) == 1:
        return dict(sorted(results[0].items()))
    players = sorted({name for result in results for name in result})
    return {name: concatenate([result[name] for result in results if name in result]) for name in players}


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
    columns = nest(take(rows, rows["slot"].argsort(kind="stable")))
    slot, end = columns["slot"], columns["end"]
    acted, reward = np.zeros(len(slot), bool), np.zeros(len(slot))
    acted[:-1] = (slot[:-1] == slot[1:]) & (end[:-1] == ONGOING)
    np.copyto(reward[:-1], columns["earned"][1:], where=acted[:-1])
    for action in columns["action"].values():
        action[~acted] = 0  # what is left there depends on who else was acting
    memory, extras = columns.get("memory", {}), columns.get("extras", {})
    return Rollout(slot, acted, end, columns["obs"], memory, columns["action"], extras, reward)
