"""A worker's envs and the episodes in them: starting them, stepping them, and saving their states."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from steadyrl.collect.snapshots import ATTRIBUTES, LOGGED, ActionLog
from steadyrl.collect.tensor_envs import TensorEnvs
from steadyrl.core.envs import Agent
from steadyrl.core.references import Reference
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import derive_seed
from steadyrl.core.tree import State, Tree, under
from steadyrl.core.values import from_stored
from steadyrl.envs.opening import open_envs
from steadyrl.envs.source import EnvSource
from steadyrl.envs.timed import CLOSE_TIMEOUT, Timeouts

_STEPS_BETWEEN_STATES = 256  # of an env that can save itself


@dataclass(frozen=True)
class EnvGroupSpec:
    """How to make and run the envs. It is the same for every worker."""

    source: EnvSource
    seed: int
    num_envs: int
    max_episode_steps: int | None = None
    first_number: int = 0  # the `env_index` of env 0
    episodes: int | None = None  # envs fall idle once so many episodes have been started
    callbacks: tuple[Reference, ...] = ()  # those with `on_episode_end`
    policy_map: Reference | None = None  # a function of agent and episode, asked in place of the requests' assignments
    isolate_all: bool = False  # swap every global random generator, used or not
    timeouts: Timeouts | None = None
    on_workers: bool = False  # in other processes than the trainer
    max_faults: int = 10
    lockstep: bool = False  # the envs are one vector, which is known only once it is made
    close_timeout: float = CLOSE_TIMEOUT
    statistics: State = field(default_factory=dict)  # training's, for the normalising wrappers of an evaluation


@dataclass(frozen=True)
class EnvInfo:
    """A source that has no envs gives only the spaces."""

    agents: dict[Agent, Spaces]
    configurable: bool = False
    vector_size: int | None = None  # of an env that is a vector
    resets_singly: bool = True
    settable: list[str] | None = None
    wrappers: tuple[str, ...] = ()
    first_observations: dict[Agent, Tree] = field(default_factory=dict)  # of the first env, for the agents that begin
    computes_rewards: bool = False  # for any goal
    replayable: bool = False


class EnvGroup:
    def __init__(self, spec: EnvGroupSpec, envs: range) -> None:
        indices = range(spec.first_number + envs.start, spec.first_number + envs.stop)
        self.envs = open_envs(
            spec.source,
            indices,
            spec.seed,
            isolate_all=spec.isolate_all,
            timeouts=spec.timeouts,
            close_timeout=spec.close_timeout,
            tensor_adapter=TensorEnvs,
        )
        if self.envs.lockstep:
            spec, envs = replace(spec, num_envs=self.envs.count, lockstep=True), range(self.envs.count)
        self.spec, self.numbers, self._numbers = spec, envs, np.array(envs)
        self.episode, self._step_counts = np.zeros(len(envs), np.int64), np.zeros((2, len(envs)), np.int64)
        self.length, self.logged = self._step_counts  # of the episode's steps: all, and those in the action log
        self._ones = np.ones_like(self._step_counts)  # NumPy adds an array of like shape and type fastest
        self.notes: list[dict[str, Any]] = [{} for _ in envs]
        self.changed_notes: set[int] = set()
        self._without_state: set[int] = set()
        self._unplayed: Tree = {}  # what the envs showed when they were opened, until the first step
        self._as_opened: set[int] = set()
        try:
            with self.envs.in_use():
                if spec.episodes is not None:
                    self.envs.use_statistics(spec.statistics, frozen=True)
                self.begin(np.arange(len(envs)), {})
        except BaseException:
            with suppress(Exception):
                self.envs.close()
            raise
        self.time_steps = self.envs.time_steps
        if not spec.lockstep:
            self._unplayed = {path: it.copy() for path, it in self.arrays().items() if "/" in path}
            self._as_opened = set(range(len(envs)))
        self.actions = {agent: time_step.spaces.action.zeros(len(envs)) for agent, time_step in self.time_steps.items()}
        self.action_log = ActionLog(self.time_steps, self.actions)

    def info(self) -> EnvInfo:
        spaces = {agent: time_step.spaces for agent, time_step in self.time_steps.items()}
        envs = self.envs
        vector_size = envs.count if envs.lockstep else None
        beginners = {agent: time_step for agent, time_step in self.time_steps.items() if time_step.due[0]}
        first = {
            agent: {key: it[0, ...].copy() for key, it in time_step.obs.items()}
            for agent, time_step in beginners.items()
        }
        facts = envs.configurable, vector_size, envs.resets_singly, envs.settable, envs.wrappers
        return EnvInfo(spaces, *facts, first, bool(envs.goal_layers(0)), envs.can_replay(0))

    def arrays(self) -> Tree:
        """Its part of the snapshot: the arrays themselves."""
        arrays = {"episode": self.episode, "length": self.length, LOGGED: self.logged} | under("env", self.envs.state)
        for index, time_step in enumerate(self.time_steps.values()):
            arrays |= under(f"turn/{index}", {"due": time_step.due} | under("obs", time_step.obs))
        return arrays

    def serial_numbers(self, envs: np.ndarray) -> np.ndarray:
        """Each env's current episode, counted over all envs."""
        return self.episode[envs] * self.spec.num_envs + self._numbers[envs]

    def use_statistics(self, statistics: State) -> None:
        self.envs.use_statistics(statistics, frozen=self.spec.episodes is not None)
        self._as_opened.clear()

    def begin(self, envs: np.ndarray, settings: Mapping[str, Any]) -> None:
        """One try at a reset."""
        if self._as_opened:
            envs = np.array([env for env in envs.tolist() if not self._keep_opening(env, settings)], np.int64)
        which = envs.tolist()
        for env in which:
            if settings or self.notes[env]:
                self.envs.configure(env, from_stored(dict(settings)))
                self._note(env, {"settings": settings} if settings else {})
        self.envs.reset(which, self._seeds(envs))

    def log_step(self, which: list[int], stepped: np.ndarray | None) -> None:
        """`stepped` is a mask, or None for all envs."""
        if self._as_opened:
            self._as_opened.difference_update(which)
        self.action_log.record(stepped)
        self._step_counts += self._ones if stepped is None else stepped

    def log_reset(self, envs: np.ndarray) -> None:
        self.length[envs] = self.logged[envs] = 0
        self._note_attributes(envs)

    def start_over(self, reset: Callable[[np.ndarray, Mapping[str, Any]], None]) -> None:
        """Starts the first episodes again, with nothing left of those since."""
        self.episode[:], envs = 0, np.arange(len(self.numbers))
        played = [env for env in envs.tolist() if env not in self._as_opened and self.envs.can_replay(env)]
        reset(envs, {})
        if self.spec.lockstep:
            self.envs.start_over(0, 0)
            reset(envs, {})
        for env in played:
            self.envs.start_over(env, self._seeds(envs[env : env + 1])[0])
        self._note_attributes(envs)

    def save_env_states(self) -> None:
        """An env that keeps something across resets must be saved after each, and a long replay is cut short."""
        if self.envs.state:
            self.logged[:] = 0
        if self.envs.state or len(self._without_state) == len(self.notes):
            return
        for env in range(len(self.notes)):
            most = _STEPS_BETWEEN_STATES if self.envs.can_replay(env) else 1
            if "state" not in self.notes[env] or self.logged[env] >= most:
                if (state := self.envs.get_state(env)) is None:
                    self._without_state.add(env)
                else:
                    due = [bool(time_step.due[env]) for time_step in self.time_steps.values()]
                    note = {key: value for key, value in self.notes[env].items() if key != ATTRIBUTES}
                    self._note(env, note | {"state": state, "due": due})
                    self.logged[env] = 0

    def rebuild(self, env: int) -> None:
        self._as_opened.discard(env)
        self.envs.rebuild(env)

    def _seeds(self, envs: np.ndarray) -> list[int]:
        return [derive_seed(self.spec.seed, "reset", serial) for serial in self.serial_numbers(envs).tolist()]

    def _keep_opening(self, env: int, settings: Mapping[str, Any]) -> bool:
        """Whether the reset that showed the env's spaces can be reused: it is the one wanted, or cannot be undone."""
        was_unplayed = env in self._as_opened
        self._as_opened.discard(env)
        if not was_unplayed or settings or (self.episode[env] and self.envs.can_replay(env)):
            return False
        arrays = self.arrays()
        for path, opening in self._unplayed.items():
            arrays[path][env] = opening[env]
        self._note(env, {})
        return True

    def _note_attributes(self, envs: np.ndarray) -> None:
        for env in envs.tolist():
            if (attributes := self.envs.attributes(env)) is not None:
                self._note(env, self.notes[env] | {ATTRIBUTES: attributes})

    def _note(self, env: int, note: dict[str, Any]) -> None:
        self.notes[env] = note
        self.changed_notes.add(env)
