"""The returns of the episodes under way, the record of those that have ended, and the user's `on_episode_end`."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from steadyrl.core.envs import METRICS, SUCCESS, TRUNCATED, Agent, as_number, described, numbers_in
from steadyrl.core.errors import RunError, SettingError
from steadyrl.core.experience import Episode
from steadyrl.core.references import Reference, user_traceback
from steadyrl.core.tree import State
from steadyrl.core.values import attributes_digest

if TYPE_CHECKING:  # the loop imports this file, and must not import torch
    from steadyrl.collect.env_group import EnvGroup

_CHECKED_EPISODES = 100  # of each worker
_INFO = f"info[{METRICS!r}]"
_EVERYONE = ""
_REPORTS_SUCCESS = "is_success"
OUTCOMES = "win", "draw", "loss"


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


class EpisodeView:
    """The `episode` that `on_episode_end` gets. Its requests take effect at the end of the iteration, in order.

    Attributes:
        steps (int): The run's env steps when it ended.
        env_index (int): Which env played it.
        number (int): Its number among that env's episodes.
        length (int): Its number of steps.
        returns (dict): Each agent's return.
        total_reward (float): The mean of those.
        info (Mapping): The `info` of its last step.
    """

    def __init__(self, episode: Episode, info: Mapping[str, Any]) -> None:
        self._episode, self.info = episode, info
        self.steps, self.env_index, self.number, self.length = episode.step + 1, *episode[1:4]
        self.returns = dict(episode.returns)
        self.total_reward = sum(self.returns.values()) / max(1, len(self.returns))

    def set(self, changes: Mapping[str, Any] | None = None, /, *, policy: str | None = None, **by_name: Any) -> None:
        """Changes settings, as `Trainer.set` does."""
        self._episode.requests.append(("set", {**(changes or {}), **by_name}, policy))

    def stop(self, reason: str = "no reason given") -> None:
        """Ends the run. The summary has `reason`."""
        self._episode.requests.append(("stop", reason, None))

    def send(self, message: Any) -> None:
        """To the callbacks' `on_message`, in the trainer. It is made of numbers, text, arrays, lists and dicts."""
        self._episode.requests.append(("send", message, None))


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


class EpisodeStats:
    """Each figure has a window of its own, so a metric that only some episodes report is still a mean of `window`."""

    def __init__(self, window: int, scored_envs: Mapping[str, range] | None = None) -> None:
        self._window, self._scored = window, scored_envs or {}
        self._values: dict[str, dict[str, deque[float]]] = {}  # by player, then by figure
        self.episodes = 0
        self.return_sum: float | None = 0.0  # unknown in a run that was stored without it

    def add(self, episodes: Iterable[Episode]) -> None:
        episodes = list(episodes)
        self.episodes += len(episodes)
        if self.return_sum is not None:
            returns = (sum(it.returns.values()) / len(it.returns) for it in episodes if it.returns)
            for each in filter(math.isfinite, returns):  # one by one, so that the iterations' borders change no bit
                self.return_sum += each
        for episode in self._that_can_stay(episodes) if len(episodes) > self._window else episodes:
            agents: dict[str, list[Agent]] = {}
            for agent in episode.returns:
                agents.setdefault(episode.players[agent], []).append(agent)
            scored = [player for player in agents if episode.env in self._scored.get(player, (episode.env,))]
            results = outcomes(episode) if len(agents) > 1 else {}
            for player in scored:
                self._note(player, episode, agents[player], results.get(player))
            if agents and len(scored) == len(agents):
                self._note(_EVERYONE, episode, list(episode.returns))

    def measure(self, player: str = _EVERYONE, *, full_only: bool = False) -> dict[str, Any]:
        least = self._window if full_only else 1
        values = {name: own for name, own in self._values.get(player, {}).items() if len(own) >= least}
        means = {name: sum(own) / len(own) for name, own in values.items()}
        returns, mean = values.get("return", ()), means.get("return", 0.0)
        spread = math.sqrt(sum((x - mean) * (x - mean) for x in returns) / len(returns)) if returns else None
        return {
            "return_mean": means.get("return"),
            "return_std": spread,
            "return_min": min(returns, default=None),
            "return_max": max(returns, default=None),
            "length_mean": means.get("length"),
            **{f"{it}_rate": means.get(it) for it in OUTCOMES if it in self._values.get(player, ())},
            **({"success_rate": means.get("success")} if _REPORTS_SUCCESS in self._values.get(player, ()) else {}),
            "custom": {name[1:]: means[name] for name in sorted(means) if name.startswith(".")},
        }

    def state(self) -> State:
        values = {player: {name: list(own) for name, own in it.items()} for player, it in self._values.items()}
        return {"episodes": self.episodes, "return_sum": self.return_sum, "values": values}

    def restore(self, state: State) -> None:
        self.episodes, self.return_sum = state["episodes"], state.get("return_sum")
        for player, figures in state["values"].items():
            self._values[player] = {name: deque(own, self._window) for name, own in figures.items()}

    def _that_can_stay(self, episodes: list[Episode]) -> list[Episode]:
        """Thousands may end in an iteration. Those that later ones would push out of every window are left out."""
        last, seen, kept = episodes[-1], 0, []
        for episode in reversed(episodes):
            is_alike = episode.players == last.players and episode.returns.keys() == last.returns.keys()
            if seen < self._window or not is_alike or episode.metrics or episode.successes:
                kept.append(episode)
                is_scored = all(episode.env in envs for envs in self._scored.values())
                seen += (
                    is_alike and is_scored and not episode.successes and math.isfinite(sum(episode.returns.values()))
                )
        return kept[::-1]

    def _note(self, player: str, episode: Episode, agents: list[Agent], outcome: str | None = None) -> None:
        found = {"return": [episode.returns[agent] for agent in agents], "length": [float(episode.length)]}
        if not math.isfinite(sum(found["return"])):  # the doctor names the reward, which would blank a whole window
            del found["return"]
        if outcome:
            found |= {it: [float(it == outcome)] for it in OUTCOMES}
        # Some envs speak only of their successes, so an episode without a word has failed.
        found["success"] = told = [episode.successes[agent] for agent in agents if agent in episode.successes] or [0.0]
        if math.isnan(sum(told)):
            del found["success"]
        elif not episode.successes.keys().isdisjoint(agents):
            found[_REPORTS_SUCCESS] = told
        for agent in agents:
            for name, value in episode.metrics.get(agent, {}).items():
                if math.isfinite(value):
                    found.setdefault(f".{name}", []).append(value)
        windows = self._values.setdefault(player, {})
        for name, each in found.items():
            if name not in windows:
                windows[name] = deque(maxlen=self._window)
            windows[name].append(sum(each) / len(each))


def outcomes(episode: Episode) -> dict[str, str]:
    """By player, if there were several. The one whose agents have the highest mean return wins; a shared top draws."""
    returns: dict[str, list[float]] = {}
    for agent, earned in episode.returns.items():
        returns.setdefault(episode.players[agent], []).append(earned)
    if len(returns) < 2:
        return {}
    means = {player: sum(own) / len(own) for player, own in returns.items()}
    top = [player for player, mean in means.items() if math.isclose(mean, max(means.values()), abs_tol=1e-12)]
    return {player: "loss" if player not in top else "win" if len(top) == 1 else "draw" for player in means}
