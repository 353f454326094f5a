"""Where a run's experience comes from: all that the loop, the hooks and the trainer ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from steadyrl.collect.actors import ActorSpec
from steadyrl.collect.env_group import EnvInfo
from steadyrl.core.experience import CollectRequest, CollectResult
from steadyrl.core.tree import State


class Source(ABC):
    """It is asked for `env_info`, then given its actors, then perhaps restored, and only then sent requests."""

    title: str  # a short name, for people and for the run's folder
    why_eager: str | None = None  # why acting is not compiled, if that was asked for
    slots: int | None = None  # how many its rollouts may have, if not one for each agent of each env

    def __init__(self) -> None:
        # For a slow `take` to call whenever `state` is whole. It saves the run if that is due, and raises to stop it.
        self.on_progress: Callable[[], None] = lambda: None
        # For a `take` that may wait for ever to call meanwhile. It also attends to limits and `steadyrl set`.
        self.on_waiting: Callable[[], None] = lambda: None
        self.statistics: State = {}  # of the first env's normalising wrappers, after the latest collection

    @abstractmethod
    def env_info(self) -> EnvInfo:
        """The agents and their spaces, from which the config is resolved."""

    @abstractmethod
    def describe(self) -> str:
        """For the first line of a run, after the title."""

    @abstractmethod
    def set_actors(self, actor_specs: Mapping[str, ActorSpec]) -> None: ...

    @property
    @abstractmethod
    def pending(self) -> int:
        """The requests that were submitted and not yet taken."""

    @abstractmethod
    def submit(self, request: CollectRequest) -> None: ...

    @abstractmethod
    def take(self) -> CollectResult:
        """The answer to the oldest request. If this raises, the request is still pending."""

    def take_events(self) -> list[dict[str, Any]]:
        """The events that no result has carried yet."""
        return []

    def pause(self) -> None:  # noqa: B027
        """The run is about to be saved and left. Until the next `take`, nothing is to change `state`."""

    @abstractmethod
    def state(self) -> State:
        """It includes the pending requests, which the loop does not submit again."""

    @abstractmethod
    def restore(self, state: State) -> None: ...

    @abstractmethod
    def restart(self, episode: int, env_settings: dict[str, Any] | None = None) -> None:
        """In the place of `restore`, if a resume has changed the envs. Pending requests are forgotten."""
