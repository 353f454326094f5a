"""What RLlib's callbacks are given in the place of its algorithm, env runner, logger and old-stack episode."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np


class StandIn:
    """Takes the place of one of RLlib's objects, with the attributes that its class declares."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        problem = f"RLlib's {type(self).__name__} has no {name} here"
        raise AttributeError(f"{problem}, only {', '.join(self.offered()) or 'nothing'}.")

    @classmethod
    def offered(cls) -> list[str]:
        return [name for name in {**cls.__annotations__, **vars(cls)} if not name.startswith("_")]


class Algorithm(StandIn):
    config: Any
    metrics: Any
    iteration: int
    training_iteration: int


class EnvRunner(StandIn):
    config: Any
    metrics: Any
    env: Any
    worker_index: int


class RLModule(StandIn):
    """Workers hold only compiled copies of the networks, so it offers nothing."""


class BaseEnv(StandIn):
    envs: list[Any]

    def get_sub_environments(self) -> list[Any]:
        return self.envs

    get_unwrapped = get_sub_environments


class EpisodeV2(StandIn):
    """The old API stack's view of an episode, over the new one's record."""

    custom_metrics: dict[str, Any]
    user_data: dict[str, Any]
    episode_id: int

    @property
    def length(self) -> int:
        return len(self._record)

    total_env_steps = length

    @property
    def total_reward(self) -> float:
        return self._record.get_return()

    def get_agents(self) -> list[Any]:
        return list(self._agents())

    def last_info_for(self, agent_id: Any = "agent0") -> Any:
        return self._last(agent_id, "infos")

    def last_observation_for(self, agent_id: Any = "agent0") -> Any:
        return self._last(agent_id, "observations")

    last_raw_obs_for = last_observation_for

    def last_action_for(self, agent_id: Any = "agent0") -> Any:
        return self._last(agent_id, "actions")

    def last_reward_for(self, agent_id: Any = "agent0") -> Any:
        return self._last(agent_id, "rewards") or 0.0

    def _agents(self) -> dict[Any, Any]:
        return getattr(self._record, "agent_episodes", {"agent0": self._record})

    def _last(self, agent: Any, column: str) -> Any:
        own = self._agents().get(agent)
        return getattr(own, f"get_{column}")(-1) if own is not None and len(getattr(own, column)) else None


class MetricsLogger(StandIn):
    """Notes each call, to be made again in the trainer."""

    calls: list[dict[str, Any]]

    def log_value(self, key: Any, value: Any, **options: Any) -> None:
        value = value.tolist() if np.ndim(value) == 0 and hasattr(value, "tolist") else value
        path = [key] if isinstance(key, str) else list(map(str, key))  # RLlib's logger can save no other keys
        self.calls.append({"key": path, "value": value, "options": options})

    def log_dict(self, value_dict: Mapping[str, Any], *, key: Any = (), reduce: str = "mean", **options: Any) -> None:
        for name, value in value_dict.items():
            path = (*([key] if isinstance(key, str) else key or ()), name)
            if isinstance(value, Mapping):
                self.log_dict(value, key=path, reduce=reduce, **options)
            else:
                self.log_value(path, value, reduce=reduce, **options)

    @contextmanager
    def log_time(self, key: Any, **options: Any) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.log_value(key, time.perf_counter() - start, **options)


class Config(dict[str, Any]):
    """Read by key or by attribute, as an AlgorithmConfig is."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The config has no {name} here.")
        return self[name]
