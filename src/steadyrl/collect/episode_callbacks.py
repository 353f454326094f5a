"""Calls the user's `on_episode_end` beside the env. What it asks for goes back to the driver as data."""

from collections.abc import Mapping, Sequence
from typing import Any

from steadyrl.core.errors import RunError
from steadyrl.core.experience import Episode
from steadyrl.core.references import Reference, user_traceback


class EpisodeView:
    """An episode that has just ended. Requests take effect at the end of the phase, in the order of the episodes."""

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
    def __init__(self, references: Sequence[Reference]) -> None:
        self._callbacks = [reference.instance() for reference in references]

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
        return added
