"""Steps a group of envs with their actors. It is only a cache: a result is a function of a request and a snapshot."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from steadyrl.collect.actors import ActionNoise, ActorSpec, BatchActor, choose_assignment
from steadyrl.collect.env_group import EnvGroup, EnvGroupSpec, EnvInfo
from steadyrl.collect.episodes import EpisodeTracker
from steadyrl.collect.recovery import EnvRecovery, Unrestored
from steadyrl.collect.rollout_buffer import AgentView, RolloutBuffer, WorkerRows
from steadyrl.collect.snapshots import EnvSnapshot, Recorder, SnapshotUpdate
from steadyrl.collect.tensor_rollout import FusedRollout
from steadyrl.core.envs import TERMINATED, TRUNCATED, Agent
from steadyrl.core.experience import CollectRequest, Episode
from steadyrl.core.tree import State, Tree, concatenate, under
from steadyrl.envs.habits import Habits
from steadyrl.nets.torch_settings import torch_threads


@dataclass
class WorkerResult:
    """One worker's part of a collection."""

    rows: dict[str, Tree]  # by player
    episodes: list[Episode]
    snapshot_update: SnapshotUpdate
    seconds: dict[str, float]
    why_eager: str | None
    events: list[dict[str, Any]]
    habits: dict[str, str]
    left_out: dict[str, str]  # by name: why it is in no report
    statistics: State


class RolloutWorker:
    def __init__(self, spec: EnvGroupSpec, envs: range) -> None:
        with torch_threads(1):
            group = EnvGroup(spec, envs)
        self._recovery, self._habits = EnvRecovery(group), Habits(group.envs)
        self._actors: dict[str, BatchActor] = {}
        self._arrays: Tree = {}  # all that a snapshot copies
        self._recorder = Recorder(self._arrays)
        self._group, self._spec, self._numbers = group, group.spec, np.array(group.numbers)
        self.envs = group.envs
        self._time_steps, count = list(group.time_steps.values()), len(group.numbers)
        self._agents = {
            agent: AgentView(
                time_step, self._numbers * len(self._time_steps) + index, group.actions[agent], np.zeros(count)
            )
            for index, (agent, time_step) in enumerate(group.time_steps.items())
        }
        self._buffers: dict[tuple[Agent, str], RolloutBuffer] = {}
        self._episodes = EpisodeTracker(group)
        self._fused: FusedRollout | None = None  # a tensor env's compiled form of `_take_steps`
        self._was_asked_for_a_limit = self._spec.source.max_episode_steps not in (None, self._spec.source.time_limit)
        self._assigned = np.zeros(count, bool)
        self._busy = np.zeros(count, bool)  # false once an env has played its last episode
        self._lost = np.zeros(count, np.int8)  # episodes to pass over, from this one, when the next request begins
        self._ticks_to_limit: float = 0  # no episode reaches the time limit sooner
        self._forget_episodes()

    def env_info(self) -> EnvInfo:
        return self._group.info()

    def set_actors(self, actor_specs: Mapping[str, ActorSpec]) -> None:
        envs, spec = self._group.numbers, self._spec
        for name, actor_spec in actor_specs.items():
            for agent, actor in actor_spec.actors(spec.num_envs, self._group.envs.device).items():
                self._actors[name] = actor  # one with weights is the same for all its agents
                noise, view = ActionNoise(actor.noise, spec.seed, agent, envs, spec.num_envs), self._agents[agent]
                self._buffers[agent, name] = RolloutBuffer(actor, view, envs, noise, keeps_rows=actor_spec.learns)
        self._arrays = self._group.arrays() | self._own_arrays()
        self._recorder = Recorder(self._arrays)
        self._fused = FusedRollout.of(self._group, list(self._buffers.values()), self._episodes)

    def collect(self, request: CollectRequest) -> WorkerResult:
        started = time.perf_counter()
        with torch_threads(1), self._group.envs.in_use():
            for name, weights in request.weights.items():
                self._actors[name].load(weights)
            self._begin(request)
            acting = (self._fused or self._take_steps)(request)
            self._group.save_env_states()
            habits, statistics = self._habits.look() if self._habits.looks_left else {}, self._group.envs.statistics()
        self._episodes.look_at_open_episode()
        return WorkerResult(
            rows=self._rows(),
            episodes=self._episodes.episodes,
            snapshot_update=self._snapshot_update(),
            seconds={"envs": time.perf_counter() - started - acting, "acting": acting},
            why_eager=next((actor.why_eager for actor in self._actors.values() if actor.why_eager), None),
            events=self._recovery.log.take(),
            habits=habits,
            left_out=dict(self._episodes.left_out),
            statistics=statistics,
        )

    def restart(self, episode: int, env_settings: dict[str, Any]) -> SnapshotUpdate:
        """Starts this episode in every env."""
        self._group.episode[:] = episode
        self._recovery.log.forget_streaks()
        self._forget_episodes()
        with torch_threads(1), self._group.envs.in_use():
            if self._group.spec.episodes is None:
                self._recovery.reset(np.arange(len(self._group.numbers)), env_settings)
            else:
                self._group.start_over(self._recovery.reset)
        return self._snapshot_update()

    def restore(self, snapshot: EnvSnapshot, replay: bool = True) -> dict[int, Unrestored]:
        """Returns the numbers of the envs that could not be restored, with the reason."""
        with torch_threads(1), self._group.envs.in_use():
            lost = self._recovery.restore(snapshot, replay=replay)
        for path, array in self._arrays.items():
            array[...] = snapshot.arrays[path]
        self._ticks_to_limit = 0
        self._lost[list(lost)] = np.maximum(self._lost[list(lost)], 1)  # truncated when the next request begins
        return {self._group.numbers[env]: reason for env, reason in lost.items()}

    def use_statistics(self, statistics: State) -> None:
        with self._group.envs.in_use():
            self._group.use_statistics(statistics)

    def close(self) -> None:
        self._group.envs.close()

    def _take_steps(self, request: CollectRequest) -> float:
        """Takes the request's steps, a tick being one step of every env. Returns the seconds spent acting."""
        buffers, width = list(self._buffers.values()), self._spec.num_envs
        numbers, steps, acting, returns = self._numbers, request.steps, 0.0, self._episodes.returns
        whole_ticks = range(-(-steps.start // width), steps.stop // width) if self._spec.episodes is None else ()
        every_env, ends = list(range(len(numbers))), self._time_steps[0].end
        no_ends = (
            bytes(len(numbers)) if len(self._time_steps) == 1 else None
        )  # with several agents, any step may end an episode
        rewards = [(view.time_step.reward, view.earned, returns[:, i]) for i, view in enumerate(self._agents.values())]
        for tick in range(steps.start // width, -(-steps.stop // width)):
            stepping, which = None, every_env
            if tick not in whole_ticks:
                step = tick * width + numbers
                stepping = self._busy & (step >= steps.start) & (step < steps.stop)
                which = stepping.nonzero()[0].tolist()
                if not which:
                    continue
            before = time.perf_counter()
            for buffer in buffers:
                buffer.act(tick, stepping)
            acting += time.perf_counter() - before
            self._recovery.step(which, stepping)
            if self._recovery.cut:
                self._cut(request)
            for reward, earned, total in rewards:
                reward = reward if stepping is None else np.where(stepping, reward, 0)
                earned += reward
                total += reward
            self._ticks_to_limit -= 1
            if self._ticks_to_limit <= 0 or ends.tobytes() != no_ends:
                self._end_episodes(tick, request)
        return acting

    def _begin(self, request: CollectRequest) -> None:
        self._episodes.episodes, envs = [], self._group.numbers
        for (_, name), buffer in self._buffers.items():
            for key, values in buffer.live.items():
                values[:] = request.live[name][key][envs.start : envs.stop]
            buffer.noise.use_exponent(request.noise_exponents.get(name, 0.0))
            buffer.begin_collection()
        if np.count_nonzero(self._assigned) < len(envs):
            self._assign_actors((~self._assigned).nonzero()[0], request)
        if len(lost := self._lost.nonzero()[0]):
            self._truncate(lost)
            self._end_turns()
            self._group.episode[lost] += self._lost[lost] - 1
            self._start_episodes(lost, request)
            self._lost[:] = 0

    def _cut(self, request: CollectRequest) -> None:
        """Ends, as truncations, the episodes whose latest step was never taken."""
        envs, self._recovery.cut = np.array(self._recovery.cut), []
        for time_step in self._time_steps:
            time_step.end[envs] = TRUNCATED
        for buffer in self._buffers.values():
            buffer.take_back(envs)
            buffer.end(envs)
        for time_step in self._time_steps:
            time_step.end[envs], time_step.reward[envs], time_step.due[envs] = 0, 0, False
        self._start_episodes(envs, request)

    def _end_episodes(self, tick: int, request: CollectRequest) -> None:
        """Applies the time limit, closes what the latest step has ended, and resets those envs."""
        time_steps, limit = self._time_steps, self._spec.max_episode_steps or math.inf
        if self._ticks_to_limit <= 0:
            self._ticks_to_limit = limit - self._group.length.max().item()
        if self._ticks_to_limit <= 0:
            late = ((self._group.length >= limit) & self._busy & self._anyone_due()).nonzero()[0]
            self._group.envs.observe(late.tolist())
            self._truncate(late)
        if len(time_steps) == 1 and not np.count_nonzero(time_steps[0].end):
            return
        over = (self._busy & ~self._anyone_due()).nonzero()[0]
        if len(time_steps) > 1:
            self._episodes.took_part |= np.array([time_step.due for time_step in time_steps]).T
            for time_step in time_steps:  # an env may drop an agent without setting a flag
                time_step.end[over] = np.maximum(time_step.end[over], TERMINATED)
        if self._was_asked_for_a_limit:
            self._episodes.look_for_early_truncation(over)
        self._end_turns()
        for env in over.tolist():
            players = {agent: name for (agent, name), buffer in self._buffers.items() if buffer.playing[env]}
            self._episodes.close(env, tick, players)
        if len(over):
            self._start_episodes(over, request)

    def _anyone_due(self) -> np.ndarray:
        return reduce(np.logical_or, [time_step.due for time_step in self._time_steps])

    def _truncate(self, envs: np.ndarray) -> None:
        for time_step in self._time_steps:
            time_step.end[envs] = np.where(time_step.end[envs], time_step.end[envs], TRUNCATED)
            time_step.due[envs] = False

    def _end_turns(self) -> None:
        for (agent, _), buffer in self._buffers.items():
            buffer.end(self._agents[agent].time_step.end.nonzero()[0])
        for time_step in self._time_steps:
            time_step.end[:] = 0

    def _start_episodes(self, envs: np.ndarray, request: CollectRequest) -> None:
        self._group.episode[envs] += 1
        if self._spec.episodes is not None:
            self._busy[envs] = self._group.serial_numbers(envs) < self._spec.episodes
            envs = envs[self._busy[envs]]
        self._recovery.reset(envs, request.env_settings)
        self._assign_actors(envs, request)

    def _assign_actors(self, envs: np.ndarray, request: CollectRequest) -> None:
        assignments = request.assignments * len(envs)
        if len(request.assignments) > 1 or self._spec.policy_map:
            episodes = self._group.serial_numbers(envs).tolist()
            assignments = [
                choose_assignment(self._spec, request.assignments, episode, self._buffers) for episode in episodes
            ]
        for (agent, name), buffer in self._buffers.items():
            buffer.begin_episodes(envs, np.array([assignment[agent] == name for assignment in assignments], bool))
        self._assigned[envs] = True
        self._episodes.open(envs)

    def _rows(self) -> dict[str, Tree]:
        """The collection's rows, by the name of each player that learns."""
        rows: dict[str, list[Tree]] = {}
        for (_, name), buffer in self._buffers.items():
            if own := buffer.end_collection():
                rows.setdefault(name, []).append(own)
        return WorkerRows({name: concatenate(own) for name, own in rows.items()})

    def _snapshot_update(self) -> SnapshotUpdate:
        notes = {env: self._group.notes[env] for env in self._group.changed_notes}
        self._group.changed_notes.clear()
        return SnapshotUpdate(self._recorder.record(), notes, self._recovery.take_action_log())

    def _own_arrays(self) -> Tree:
        """Its part of the snapshot: the arrays themselves."""
        arrays: Tree = {"returns": self._episodes.returns, "took_part": self._episodes.took_part}
        arrays |= {"seated": self._assigned, "busy": self._busy, "lost": self._lost}
        arrays |= {f"earned/{index}": view.earned for index, view in enumerate(self._agents.values())}
        for (agent, name), buffer in self._buffers.items():
            arrays |= under(f"seat/{agent}/{name}", buffer.arrays())
        return arrays

    def _forget_episodes(self) -> None:
        """Every env is at the start of an episode, whose players the next request assigns."""
        self._assigned[:], self._lost[:] = False, 0
        self._busy[:] = self._numbers < (self._spec.episodes or self._spec.num_envs)
