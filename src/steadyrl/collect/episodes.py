"""The returns of the episodes under way, and the record of those that have ended."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from steadyrl.collect.episode_callbacks import EpisodeCallbacks
from steadyrl.core.envs import METRICS, SUCCESS, TRUNCATED, Agent, as_number, described, numbers_in
from steadyrl.core.experience import Episode

if TYPE_CHECKING:  # the loop imports this file, and must not import torch
    from steadyrl.collect.env_group import EnvGroup

_INFO = f"info[{METRICS!r}]"


class EpisodeTracker:
    def __init__(self, group: "EnvGroup") -> None:
        self._group, self._callbacks = group, EpisodeCallbacks(group.spec.callbacks, on_worker=group.spec.on_workers)
        self.returns = np.zeros((len(group.numbers), len(group.time_steps)))  # [env, agent]
        self.took_part = np.zeros(self.returns.shape, bool)
        self.episodes: list[Episode] = []
        self.left_out: dict[str, str] = {}  # by name: why it is in no report
        self._seen_on_the_way: set[str] = set()  # the metrics of env 0's open episode

    def open(self, envs: np.ndarray) -> None:
        """New episodes have begun in these envs."""
        time_steps = self._group.time_steps.values()
        self.returns[envs] = 0
        for index, time_step in enumerate(time_steps):
            self.took_part[envs, index] = time_step.due[envs] if len(time_steps) > 1 else True

    def close(self, env: int, tick: int, players: dict[Agent, str]) -> None:
        group, number = self._group, self._group.numbers[env]
        returns, infos = {}, {}
        for agent, total, took_part in zip(group.time_steps, self.returns[env].tolist(), self.took_part[env].tolist()):
            if took_part or total:
                returns[agent], infos[agent] = total, group.time_steps[agent].info[env]
        step, length = tick * group.spec.num_envs + number, group.length.item(env)
        self.add(Episode(step, number, group.episode.item(env), length, returns, players, {}, [], {}), infos)

    def add(self, episode: Episode, infos: Mapping[Agent, Mapping[str, Any]]) -> None:
        """Completes its record with what the last infos and the callbacks have to say."""
        env, metrics = episode.env - self._group.numbers.start, episode.metrics
        for agent, info in infos.items():
            if (found := info.get(METRICS)) is not None:
                metrics[agent] = self._numbers(found, _INFO)
            if (success := info.get(SUCCESS)) is not None:
                episode.successes[agent] = self._success(success)
        if self._callbacks and infos:
            added = self._callbacks(self._group.envs.unwrap(env), episode, next(iter(infos.values())))
            added = self._numbers(added, "on_episode_end's result")
            metrics |= {agent: metrics.get(agent, {}) | added for agent in infos}
        if env == 0 and self._seen_on_the_way:
            self._miss(metrics)
        self.episodes.append(episode)

    def look_at_open_episode(self) -> None:
        """Only between collections, and in one env, so that steps pay nothing for it."""
        if self._group.length[0]:
            for time_step in self._group.time_steps.values():
                if (metrics := time_step.info[0].get(METRICS)) is not None:
                    self._seen_on_the_way |= numbers_in(metrics).keys()

    def look_for_early_truncation(self, ended: np.ndarray) -> None:
        """A limit in the env's own code cannot be seen until it is reached."""
        limit = self._group.spec.max_episode_steps or 0
        for env in ended.tolist():
            is_truncated = any(time_step.end[env] == TRUNCATED for time_step in self._group.time_steps.values())
            if is_truncated and (length := self._group.length.item(env)) < limit:
                problem = f"max_episode_steps is {limit}, but the env itself truncated an episode after {length} steps."
                self.left_out.setdefault("max_episode_steps", f"{problem} For longer ones, raise its own limit too.")

    def _miss(self, metrics: dict[Agent, dict[str, float]]) -> None:
        for name in self._seen_on_the_way.difference(*metrics.values()):
            problem = "is given on the way but not on an episode's last step, which alone is reported."
            self.left_out[name] = f"{_INFO}[{name!r}] {problem} Give it there, summed up as you want it."
        self._seen_on_the_way.clear()

    def _numbers(self, metrics: Any, source: str) -> dict[str, float]:
        others: dict[str, str] = {}
        if not isinstance(metrics, Mapping):
            self.left_out[source] = f"{source} is {described(metrics)}, so it is in no report. Give a dict of numbers."
        found = numbers_in(metrics, others)
        others |= {name: f"{value} at times" for name, value in found.items() if not math.isfinite(value)}
        for name, what in others.items():
            self.left_out[name] = f"{source}[{name!r}] is {what}, which no report can hold. Give one finite number."
        return found

    def _success(self, value: Any) -> float:
        if (number := as_number(value)) is None or not 0 <= number <= 1:
            what = described(value) if number is None else number
            self.left_out[SUCCESS] = f"info[{SUCCESS!r}] is {what}, so it is not in success_rate. Give true or false."
            return math.nan
        return number
