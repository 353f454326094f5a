"""Plays an order out: it seats the players, calls their turns, steps the envs, and ends and starts episodes."""

import time
from functools import reduce

import numpy as np

from steadyrl.collect.actors import ActionNoise, BatchActor, choose_assignment
from steadyrl.collect.env_group import EnvGroup
from steadyrl.collect.episodes import EpisodeTracker
from steadyrl.collect.recovery import EnvRecovery
from steadyrl.collect.rollout_buffer import AgentView, RolloutBuffer
from steadyrl.core.envs import TERMINATED, TRUNCATED, Agent
from steadyrl.core.experience import CollectRequest, Episode
from steadyrl.core.tree import Tree, concatenate, under


class Referee:
    def __init__(self, group: EnvGroup, recovery: EnvRecovery) -> None:
        self._recovery = recovery
        self._group, self._spec, self._numbers = group, group.spec, np.array(group.numbers)
        self._time_steps, count = list(group.time_steps.values()), len(group.numbers)
        self._agents = {
            agent: AgentView(
                time_step, self._numbers * len(self._time_steps) + index, group.actions[agent], np.zeros(count)
            )
            for index, (agent, time_step) in enumerate(group.time_steps.items())
        }
        self._buffers: dict[tuple[Agent, str], RolloutBuffer] = {}
        self._episodes = EpisodeTracker(group)
        self._was_asked_for_a_limit = self._spec.source.max_episode_steps not in (None, self._spec.source.time_limit)
        self._assigned = np.zeros(count, bool)
        self._busy = np.zeros(count, bool)  # false once an env has played its last episode
        self._lost = np.zeros(count, np.int8)  # episodes to pass over, from this one, when the next order begins
        self.restart()

    def add_actor(self, agent: Agent, name: str, actor: BatchActor, *, keeps_rows: bool) -> None:
        envs = self._group.numbers
        noise = ActionNoise(actor.noise, self._spec.seed, agent, envs, self._spec.num_envs)
        self._buffers[agent, name] = RolloutBuffer(actor, self._agents[agent], envs, noise, keeps_rows=keeps_rows)

    def arrays(self) -> Tree:
        """Its part of the bookmarks: the arrays themselves."""
        arrays: Tree = {"returns": self._episodes.returns, "took_part": self._episodes.took_part}
        arrays |= {"seated": self._assigned, "busy": self._busy, "lost": self._lost}
        arrays |= {f"earned/{index}": view.earned for index, view in enumerate(self._agents.values())}
        for (agent, name), buffer in self._buffers.items():
            arrays |= under(f"seat/{agent}/{name}", buffer.arrays())
        return arrays

    def restart(self) -> None:
        """Every env is at the start of an episode, whose players the next order seats."""
        self._assigned[:], self._lost[:] = False, 0
        self._busy[:] = self._numbers < (self._spec.episodes or self._spec.num_envs)

    def abandon(self, envs: list[int]) -> None:
        """Their episodes cannot go on, and are truncated when the next order begins."""
        self._lost[envs] = np.maximum(self._lost[envs], 1)

    def play(self, request: CollectRequest) -> float:
        """Takes the order's steps, a tick being one step of every env. Returns the seconds spent acting."""
        self._begin(request)
        buffers, width = list(self._buffers.values()), self._spec.num_envs
        numbers, steps, acting, returns = self._numbers, request.steps, 0.0, self._episodes.returns
        whole_ticks = range(-(-steps.start // width), steps.stop // width) if self._spec.episodes is None else ()
        everything, every_env = np.ones(len(numbers), bool), list(range(len(numbers)))
        rewards = [(view.time_step.reward, view.earned, returns[:, i]) for i, view in enumerate(self._agents.values())]
        for tick in range(steps.start // width, -(-steps.stop // width)):
            stepping, which = everything, every_env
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
                reward = reward if stepping is everything else np.where(stepping, reward, 0)
                earned += reward
                total += reward
            self._settle(tick, request)
        return acting

    def results(self) -> tuple[dict[str, Tree], list[Episode]]:
        """Of the order just played: the rows of each player that keeps any, and the episodes that ended."""
        rows: dict[str, list[Tree]] = {}
        for (_, name), buffer in self._buffers.items():
            rows.setdefault(name, []).extend(buffer.end_collection())
        return {name: concatenate(own) for name, own in rows.items() if own}, self._episodes.episodes

    def left_out(self) -> dict[str, str]:
        self._episodes.look_at_open_episode()
        return dict(self._episodes.left_out)

    def _begin(self, request: CollectRequest) -> None:
        self._episodes.episodes, envs = [], self._group.numbers
        for (_, name), buffer in self._buffers.items():
            for key, values in buffer.live.items():
                values[:] = request.live[name][key][envs.start : envs.stop]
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

    def _settle(self, tick: int, request: CollectRequest) -> None:
        """Deals with whatever the latest step has ended."""
        time_steps, limit = self._time_steps, self._spec.max_episode_steps
        if limit and np.count_nonzero(at_limit := self._group.length >= limit):
            late = (at_limit & self._busy & self._anyone_due()).nonzero()[0]
            self._group.envs.observe(late.tolist())
            self._truncate(late)
        if len(time_steps) == 1 and not np.count_nonzero(time_steps[0].end):
            return
        over = (self._busy & ~self._anyone_due()).nonzero()[0]
        if len(time_steps) > 1:
            self._episodes.took_part |= np.array([time_step.due for time_step in time_steps]).T
            for time_step in time_steps:  # an env may drop an agent without a word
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
