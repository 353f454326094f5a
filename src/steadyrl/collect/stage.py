"""A worker's envs and the episodes in them: starting them, stepping them, and saving their states."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steadyrl.collect.bookmarks import TAPED
from steadyrl.collect.mending import Mender
from steadyrl.collect.tape import Tape
from steadyrl.core.envs import EnvError
from steadyrl.core.references import Reference
from steadyrl.core.streams import derive_seed
from steadyrl.core.tree import Tree, under
from steadyrl.core.values import from_stored
from steadyrl.envs.opening import open_envs
from steadyrl.envs.source import EnvSource
from steadyrl.envs.timed import Timeouts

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
    timeouts: Timeouts | None = None
    max_faults: int = 10
    lockstep: bool = False  # the envs are one vector, which is known only once it is made


class Stage:
    def __init__(self, spec: StageSpec, envs: range) -> None:
        indices = range(spec.first_number + envs.start, spec.first_number + envs.stop)
        self.envs = open_envs(spec.source, indices, spec.seed, isolate_all=spec.isolate_all, timeouts=spec.timeouts)
        if self.envs.lockstep:
            spec, envs = replace(spec, num_envs=self.envs.count, lockstep=True), range(self.envs.count)
        self.spec, self.numbers, self._numbers = spec, envs, np.array(envs)
        self.episode, self.length, self.taped = np.zeros((3, len(envs)), np.int64)
        self.notes: list[dict[str, Any]] = [{} for _ in envs]
        self.changed_notes: set[int] = set()
        self._without_state: set[int] = set()
        with self.envs.in_use():
            self.begin(np.arange(len(envs)), {})
        self.turns = self.envs.turns
        self.actions = {agent: turn.spaces.action.zeros(len(envs)) for agent, turn in self.turns.items()}
        self.tape = Tape(self.turns, self.actions)
        self.mender = Mender(self)

    def arrays(self) -> Tree:
        """Its part of the bookmarks: the arrays themselves."""
        arrays = {"episode": self.episode, "length": self.length, TAPED: self.taped}
        for index, turn in enumerate(self.turns.values()):
            arrays |= under(f"turn/{index}", {"due": turn.due} | under("obs", turn.obs))
        return arrays

    def serial_numbers(self, envs: np.ndarray) -> np.ndarray:
        """Each env's current episode, counted over all envs."""
        return self.episode[envs] * self.spec.num_envs + self._numbers[envs]

    def reset(self, envs: np.ndarray, settings: Mapping[str, Any]) -> None:
        try:
            self.begin(envs, settings)
        except EnvError as error:
            self.mender.finish_reset(error, envs, settings)
        self.length[envs] = self.taped[envs] = 0

    def begin(self, envs: np.ndarray, settings: Mapping[str, Any]) -> None:
        """One try at a reset."""
        which = envs.tolist()
        for env in which:
            if settings or self.notes[env]:
                self.envs.configure(env, from_stored(dict(settings)))
                self._note(env, {"settings": settings} if settings else {})
        seeds = [derive_seed(self.spec.seed, "reset", serial) for serial in self.serial_numbers(envs).tolist()]
        self.envs.reset(which, seeds)

    def step(self, which: list[int], stepping: np.ndarray) -> None:
        if self.spec.lockstep:  # an env that spends this step on its reset takes none
            stepping = stepping & next(iter(self.turns.values())).due
        try:
            self.envs.step(which, self.actions)
        except EnvError as error:
            self.mender.finish_step(error, which)
        self.tape.record(stepping)
        self.length += stepping
        self.taped += stepping

    def save_env_states(self) -> None:
        """An env that keeps something across resets must be saved after each, and a long replay is cut short."""
        if len(self._without_state) == len(self.notes):
            return
        for env in range(len(self.notes)):
            if "state" not in self.notes[env] or self.taped[env] >= _STEPS_BETWEEN_STATES:
                if (state := self.envs.get_state(env)) is None:
                    self._without_state.add(env)
                else:
                    due = [bool(turn.due[env]) for turn in self.turns.values()]
                    self._note(env, self.notes[env] | {"state": state, "due": due})
                    self.taped[env] = 0

    def _note(self, env: int, note: dict[str, Any]) -> None:
        self.notes[env] = note
        self.changed_notes.add(env)
