"""What a worker holds. A collection is a function of an order and the bookmarks; the collector is only a cache."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadyrl.collect.actors import ActorSpec, BatchActor
from steadyrl.collect.env_group import EnvGroup, EnvGroupSpec, EnvInfo
from steadyrl.collect.recovery import EnvRecovery, Unrestored
from steadyrl.collect.referee import Referee
from steadyrl.collect.snapshots import EnvSnapshot, SnapshotUpdate
from steadyrl.core.experience import CollectRequest, Episode
from steadyrl.core.tree import State, Tree
from steadyrl.envs.habits import Habits
from steadyrl.nets.program import torch_threads


@dataclass
class Share:
    """One worker's part of a collection."""

    rows: dict[str, Tree]  # by player
    episodes: list[Episode]
    progress: SnapshotUpdate
    seconds: dict[str, float]
    why_eager: str | None
    events: list[dict[str, Any]]
    habits: dict[str, str]
    left_out: dict[str, str]  # by name: why it is in no report
    statistics: State


class Collector:
    def __init__(self, spec: EnvGroupSpec, envs: range) -> None:
        with torch_threads(1):
            self._group = EnvGroup(spec, envs)
        self._recovery = EnvRecovery(self._group)
        self._referee = Referee(self._group, self._recovery)
        self._actors: dict[str, BatchActor] = {}
        self._arrays: Tree = {}  # all that the bookmarks copy
        self._habits = Habits(self._group.envs)

    def env_info(self) -> EnvInfo:
        return self._group.info()

    def set_actors(self, actor_specs: Mapping[str, ActorSpec]) -> None:
        for name, actor_spec in actor_specs.items():
            for agent, actor in actor_spec.actors(self._group.spec.num_envs, self._group.envs.device).items():
                self._actors[name] = actor  # one with weights is the same for all its agents
                self._referee.add_actor(agent, name, actor, keeps_rows=actor_spec.learns)
        self._arrays = self._group.arrays() | self._referee.arrays()

    def restart(self, episode: int, env_settings: dict[str, Any]) -> SnapshotUpdate:
        """Starts this episode in every env."""
        self._group.episode[:] = episode
        self._recovery.log.forget_streaks()
        self._referee.restart()
        with torch_threads(1), self._group.envs.in_use():
            if self._group.spec.episodes is None:
                self._recovery.reset(np.arange(len(self._group.numbers)), env_settings)
            else:
                self._group.start_over(self._recovery.reset)
        return self._progress()

    def use_statistics(self, statistics: State) -> None:
        with self._group.envs.in_use():
            self._group.use_statistics(statistics)

    def restore(self, snapshot: EnvSnapshot, replay: bool = True) -> dict[int, Unrestored]:
        """Returns the numbers of the envs that could not be brought back, with the reason."""
        with torch_threads(1), self._group.envs.in_use():
            lost = self._recovery.restore(snapshot, replay=replay)
        for path, array in self._arrays.items():
            array[...] = snapshot.arrays[path]
        self._referee.abandon(list(lost))
        return {self._group.numbers[env]: reason for env, reason in lost.items()}

    def collect(self, request: CollectRequest) -> Share:
        started = time.perf_counter()
        with torch_threads(1), self._group.envs.in_use():
            for name, weights in request.weights.items():
                self._actors[name].load(weights)
            acting = self._referee.play(request)
            self._group.save_env_states()
            habits, statistics = self._habits.look(), self._group.envs.statistics()
        rows, episodes = self._referee.results()
        progress, events = self._progress(), self._recovery.log.take()
        seconds = {"envs": time.perf_counter() - started - acting, "acting": acting}
        why_eager = next((actor.why_eager for actor in self._actors.values() if actor.why_eager), None)
        return Share(rows, episodes, progress, seconds, why_eager, events, habits, self._referee.left_out(), statistics)

    def close(self) -> None:
        self._group.envs.close()

    def _progress(self) -> SnapshotUpdate:
        notes = {env: self._group.notes[env] for env in self._group.changed_notes}
        self._group.changed_notes.clear()
        arrays = {path: array.copy() for path, array in self._arrays.items()}
        return SnapshotUpdate(arrays, notes, self._recovery.take_action_log())
