"""The source of an offline run, in which a step is an update and nothing is collected."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from steadyrl.buffers.stored import StoredBuffer
from steadyrl.collect.actors import ActorSpec, NetworkActorSpec
from steadyrl.collect.env_group import EnvInfo
from steadyrl.collect.source import Source
from steadyrl.core.envs import Agent
from steadyrl.core.experience import CollectRequest, CollectResult
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State
from steadyrl.data.stored import StoredData


class DatasetSource(Source):
    """Its rollouts go round the stored rows, one for each step, so that the doctor sees the data.

    The feed draws from the whole set instead. The step is the cursor, so there is no other state.
    """

    def __init__(self, data: StoredData, agents: dict[Agent, Spaces]) -> None:
        """`agents` are those of the env that evaluations use."""
        super().__init__()
        self.title, self._data, self._agents = data.dataset.title, data, agents
        self._requests: deque[range] = deque()

    def env_info(self) -> EnvInfo:
        first = {key: column[0] for key, column in self._data.obs.items()}
        alike = (agent for agent, spaces in self._agents.items() if spaces == self._data.spaces)
        return EnvInfo(self._agents, first_observations=dict.fromkeys(alike, first))

    def describe(self) -> str:
        return self._data.describe()

    def set_actors(self, actor_specs: Mapping[str, ActorSpec]) -> None:
        policies = {name: it.policy_spec for name, it in actor_specs.items() if isinstance(it, NetworkActorSpec)}
        self._buffers = {name: StoredBuffer(self._data, spec) for name, spec in policies.items()}

    @property
    def pending(self) -> int:
        return len(self._requests)

    def submit(self, request: CollectRequest) -> None:
        self._requests.append(request.steps)

    def take(self) -> CollectResult:
        steps = self._requests[0]
        rollouts = {name: it.rollout(steps.start, len(steps)) for name, it in self._buffers.items()}
        return CollectResult(self._requests.popleft(), rollouts, [], {})

    def state(self) -> State:
        return {"pending": [[steps.start, steps.stop] for steps in self._requests]}

    def restore(self, state: State) -> None:
        self._requests = deque(range(*steps) for steps in state["pending"])

    def restart(self, episode: int, env_settings: dict[str, Any] | None = None) -> None:
        self._requests.clear()
