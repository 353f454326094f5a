"""The user's `on_episode_end`, which runs beside the env."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from steadyrl.core.errors import RunError, SettingError
from steadyrl.core.experience import Episode
from steadyrl.core.references import Reference, user_traceback
from steadyrl.core.values import attributes_digest

if TYPE_CHECKING:  # the loop imports this file, and must not import torch
    pass


_CHECKED_EPISODES = 100  # of each worker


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
