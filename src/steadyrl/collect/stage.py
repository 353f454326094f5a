"""A worker's envs and the episodes in them: starting, stepping, and bringing back by replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrl.collect.bookmarks import MAX_REPLAY, TAPED, Bookmarks
from steadyrl.collect.tape import FINGERPRINT, Tape
from steadyrl.core.references import Reference
from steadyrl.core.streams import derive_seed
from steadyrl.core.tree import Tree, under
from steadyrl.envs.opening import open_envs
from steadyrl.envs.source import EnvSource

_STEPS_BETWEEN_STATES = 256  # of an env that can save itself


@dataclass(frozen=True)
class StageSpec:
    """The same for every worker."""

    source: EnvSource
    seed: int
    num_envs: int
    max_episode_steps: int | None = None
    first_number: int = 0  # the `env_index` of env 0
    episodes: int | None = None  # envs fall idle once so many episodes have been started
    callbacks: tuple[Reference, ...] = ()  # those with `on_episode_end`
    policy_map: Reference | None = None  # a function of agent and episode, asked in place of the orders' lineups
    isolate_all: bool = False  # swap every global random generator, used or not


class Stage:
    def __init__(self, spec: StageSpec, envs: range) -> None:
        self._spec, self._numbers = spec, np.array(envs)
        indices = range(spec.first_number + envs.start, spec.first_number + envs.stop)
        self.envs = open_envs(spec.source, indices, spec.seed, isolate_all=spec.isolate_all)
        self.episode, self.length, self._taped = np.zeros((3, len(envs)), np.int64)
        self.notes: list[dict[str, Any]] = [{} for _ in envs]
        self.changed_notes: set[int] = set()
        self._without_state: set[int] = set()
        with self.envs.in_use():
            self.reset(np.arange(len(envs)), {})
        self.turns = self.envs.turns
        self.actions = {agent: turn.spaces.action.zeros(len(envs)) for agent, turn in self.turns.items()}
        self.tape = Tape(self.turns, self.actions)

    def arrays(self) -> Tree:
        """Its part of the bookmarks: the arrays themselves."""
        arrays = {"episode": self.episode, "length": self.length, TAPED: self._taped}
        for index, turn in enumerate(self.turns.values()):
            arrays |= under(f"turn/{index}", {"due": turn.due} | under("obs", turn.obs))
        return arrays

    def serial_numbers(self, envs: np.ndarray) -> np.ndarray:
        """Each env's current episode, counted over all envs."""
        return self.episode[envs] * self._spec.num_envs + self._numbers[envs]

    def reset(self, envs: np.ndarray, settings: Mapping[str, Any]) -> None:
        which = envs.tolist()
        for env in which:
            if settings or self.notes[env]:
                self.envs.configure(env, settings)
                self._note(env, {"settings": settings} if settings else {})
        seeds = [derive_seed(self._spec.seed, "reset", serial) for serial in self.serial_numbers(envs).tolist()]
        self.envs.reset(which, seeds)
        self.length[envs] = self._taped[envs] = 0

    def step(self, which: list[int], stepping: np.ndarray) -> None:
        self.envs.step(which, self.actions)
        self.tape.record(stepping)
        self.length += stepping
        self._taped += stepping

    def save_env_states(self) -> None:
        """An env that keeps something across resets must be saved after each, and a long replay is cut short."""
        for env in range(len(self.notes)) if len(self._without_state) < len(self.notes) else ():
            if "state" not in self.notes[env] or self._taped[env] >= _STEPS_BETWEEN_STATES:
                if (state := self.envs.get_state(env)) is None:
                    self._without_state.add(env)
                else:
                    due = [bool(turn.due[env]) for turn in self.turns.values()]
                    self._note(env, self.notes[env] | {"state": state, "due": due})
                    self._taped[env] = 0

    def replay(self, bookmarks: Bookmarks) -> dict[int, str]:
        """Brings the envs to their bookmarks. Returns those that could not be, with the reason."""
        self.episode[:] = bookmarks.arrays["episode"]
        lost = {env: reason for env in range(len(self.notes)) if (reason := self._rewind(env, bookmarks))}
        lengths = bookmarks.tape_lengths
        starts, alive = np.cumsum(lengths) - lengths, np.array([env not in lost for env in range(len(lengths))])
        for tick in range(lengths.max()):
            stepping = alive & (tick < lengths)
            envs = stepping.nonzero()[0]
            for path, array in self.tape.actions.items():
                array[envs] = bookmarks.tape[path][starts[envs] + tick]
            self.step(envs.tolist(), stepping)
            differs = self.tape.take()[FINGERPRINT][0, envs] != bookmarks.tape[FINGERPRINT][starts[envs] + tick]
            for env in envs[differs].tolist():
                alive[env] = False
                step = bookmarks.arrays["length"][env] - lengths[env] + tick + 1
                lost[env] = f"with the same seed and actions it took another path, at step {step} of its episode"
        self.notes, self.changed_notes = list(bookmarks.notes), set()
        for turn in self.turns.values():
            turn.end[:] = 0
        return lost

    def _rewind(self, env: int, bookmarks: Bookmarks) -> str | None:
        """Brings an env to the start of its tape, or says why that cannot be done."""
        note = bookmarks.notes[env]
        if not self.envs.can_replay(env) and "state" not in note:
            return "it forbids replay"
        if bookmarks.arrays[TAPED][env] > MAX_REPLAY:
            return f"its episode is longer than the {MAX_REPLAY:,} steps that are replayed, and it has no get_state()"
        self.reset(np.array([env]), note.get("settings", {}))
        if "state" in note:
            self.envs.set_state(env, note["state"])
            for turn, due in zip(self.turns.values(), note["due"]):
                turn.due[env] = due
            return None if self.envs.can_replay(env) or not bookmarks.arrays[TAPED][env] else "it forbids replay"
        if not bookmarks.arrays["length"][env]:
            for index, turn in enumerate(self.turns.values()):
                saved = (bookmarks.arrays[f"turn/{index}/obs/{key}"][env] for key in turn.obs)
                if turn.due[env] and any(a[env].tobytes() != b.tobytes() for a, b in zip(turn.obs.values(), saved)):
                    return "with the same seed it began its episode differently"
        return None

    def _note(self, env: int, note: dict[str, Any]) -> None:
        self.notes[env] = note
        self.changed_notes.add(env)
