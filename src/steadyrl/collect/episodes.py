"""The returns of the episodes under way, the record of those that have ended, and the user's `on_episode_end`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from steadyrl.collect.env_group import EnvGroup
from steadyrl.core.envs import METRICS, SUCCESS, TRUNCATED, Agent, as_number, described, numbers_in
from steadyrl.core.errors import RunError, SettingError
from steadyrl.core.experience import Episode
from steadyrl.core.references import Reference, user_traceback
from steadyrl.core.values import attributes_digest

_CHECKED_EPISODES = 100  # of each worker
_INFO = f"info[{METRICS!r}]"


class EpisodeTracker:
    def __init__(self, group: EnvGroup) -> None:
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
        earned = zip(group.time_steps, self.returns[env].tolist(), self.took_part[env])
        returns = {agent: total for agent, total, took_part in earned if took_part or total}
        infos = {agent: group.time_steps[agent].info[env] for agent in returns}
        metrics = {
            agent: self._numbers(found, _INFO)
            for agent, info in infos.items()
            if (found := info.get(METRICS)) is not None
        }
        successes = {agent: self._success(it) for agent, info in infos.items() if (it := info.get(SUCCESS)) is not None}
        step, length = tick * group.spec.num_envs + number, group.length.item(env)
        episode = Episode(step, number, group.episode.item(env), length, returns, players, metrics, [], successes)
        if self._callbacks and returns:
            added = self._callbacks(group.envs.unwrap(env), episode, next(iter(infos.values())))
            added = self._numbers(added, "on_episode_end's result")
            metrics |= {agent: metrics.get(agent, {}) | added for agent in returns}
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


class EpisodeView:
    """An episode that has just ended. Its requests take effect at the end of the iteration, episode by episode."""

    def __init__(self, episode: Episode, info: Mapping[str, Any]) -> None:
        self._episode, self.info = episode, info
        self.steps, self.env_index, self.number, self.length = episode.step + 1, *episode[1:4]
        self.returns = dict(episode.returns)
        self.total_reward = sum(self.returns.values()) / max(1, len(self.returns))

    def set(self, changes: Mapping[str, Any] | None = None, /, *, policy: str | None = None, **by_name: Any) -> None:
        self._episode.requests.append(("set", {**(changes or {}), **by_name}, policy))

    def stop(self, reason: str = "no reason given") -> None:
        self._episode.requests.append(("stop", reason, None))


class EpisodeCallbacks:
    def __init__(self, references: Sequence[Reference], *, on_worker: bool) -> None:
        self._callbacks = [reference.instance() for reference in references]
        pairs = zip(references, self._callbacks)
        self._copies = [(it, attributes_digest(it)) for given, it in pairs if on_worker or it is not given.load()]
        self._checks_left = _CHECKED_EPISODES

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def __call__(self, env: Any, episode: Episode, info: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the metrics that they add."""
        view = EpisodeView(episode, info)
        added: dict[str, Any] = {}
        for callback in self._callbacks:
            try:
                added |= callback.on_episode_end(env, view) or {}
            except Exception as error:
                raise RunError(f"A callback failed in on_episode_end:\n{user_traceback(error)}") from None
        if self._checks_left:
            self._checks_left -= 1
            self._refuse_kept_state()
        return added

    def _refuse_kept_state(self) -> None:
        """What a copy keeps would depend on the workers, and reach neither its other methods nor a resume."""
        for callback, as_built in self._copies:
            if attributes_digest(callback) != as_built:
                problem = f"has {type(callback).__name__}, whose on_episode_end changes its attributes."
                remedy = "Return the numbers instead, which reach on_report under custom, or keep them on the env."
                raise SettingError("callbacks", f"{problem} It runs on a copy beside each env. {remedy}")
