"""The means over recent episodes that a report gives, and who won each."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from steadyrl.core.envs import Agent
from steadyrl.core.experience import Episode
from steadyrl.core.tree import State

if TYPE_CHECKING:  # the loop imports this file, and must not import torch
    pass

_EVERYONE = ""
_REPORTS_SUCCESS = "is_success"
OUTCOMES = "win", "draw", "loss"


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
