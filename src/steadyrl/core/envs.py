"""What the rollout worker asks of a worker's envs. A single-agent env is a multi-agent one with one agent."""

import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

from steadyrl.core.errors import RunError
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State, Tree

Agent: TypeAlias = str

ONGOING, TERMINATED, TRUNCATED = 0, 1, 2
METRICS, SUCCESS = "metrics", "is_success"  # the keys of `info` that are reported


@dataclass
class TimeStep:
    """Where one agent stands after the latest reset or step. Each field is [env, ...], and is rewritten in place."""

    spaces: Spaces
    obs: Tree  # current wherever the agent is due or has just ended
    due: np.ndarray  # the agent acts in the next step. An episode is over when no agent is due
    reward: np.ndarray  # of the latest step alone, whoever moved in it
    end: np.ndarray  # TERMINATED or TRUNCATED on the step that ends the agent's episode, else ONGOING
    info: list[Mapping[str, Any]]
    given: dict[int, Any] = field(default_factory=dict)  # by env: the very object that `obs` was copied from

    @classmethod
    def blank(cls, spaces: Spaces, envs: int) -> "TimeStep":
        obs = spaces.blank_observations(envs)
        return cls(spaces, obs, np.zeros(envs, bool), np.zeros(envs), np.zeros(envs, np.int8), [{}] * envs)


class Envs:
    """All of a worker's envs, so that a foreign or vectorised simulator takes one call. They never reset themselves.

    `which` counts from the worker's first env. A call leaves the time steps of the other envs as they are.
    The defaults are those of envs that can only be reset, stepped and closed.
    """

    time_steps: dict[Agent, TimeStep]  # made by the first reset, which shows whether there are masks
    count: int
    state: Tree  # [env, ...], if the envs keep only arrays. Then a snapshot holds them, and none is re-simulated
    functions: Any = None  # if they are pure functions of that state, which can be compiled with the policy
    configurable = False  # whether `configure` can work
    settable: list[str] | None = None  # the settings that it takes; None if they are not known
    wrappers: tuple[str, ...] = ()  # the names of their classes, and of those that they derive from
    device = "cpu"  # where the observations are made, and so where the policy acts
    rebuildable = False  # envs are called in order, a failure leaves the others whole, and `rebuild` loses nothing
    lockstep = False  # every step is one of all the envs. One that is not due after a reset sits the next step out
    resets_singly = True  # an episode can be cut short in one env alone

    def reset(self, which: Sequence[int], seeds: Sequence[int]) -> None:
        raise NotImplementedError

    def step(self, which: Sequence[int], actions: Mapping[Agent, Tree]) -> None:
        """`actions` has a row for every env; those of agents that are not due mean nothing."""
        raise NotImplementedError

    def observe(self, which: Sequence[int]) -> None:
        """Brings up to date the observations of agents that wait for their turn, before an episode is cut short."""

    def configure(self, env: int, settings: Mapping[str, Any]) -> None:
        """Hands `env_config` values to an env that is about to be reset, if they differ from those it has."""

    def get_state(self, env: int) -> Any:
        """Arrays, bytes and JSON from which `set_state` can go on; None if the env offers no such thing."""

    def set_state(self, env: int, state: Any) -> None: ...

    def attributes(self, env: int) -> Any:
        """What the env kept from earlier episodes when it was last reset, with a `state()`; or None."""

    def set_attributes(self, env: int, saved: State) -> None:
        """Puts back what `attributes` gave, for that reset to be made again."""

    def differences(self, env: int, saved: State) -> dict[str, bool]:
        """Just after that reset: the attributes that are not as they were, and whether each surely matters."""
        return {}

    def start_over(self, env: int, seed: int) -> None:
        """Just after the first reset has been repeated: forgets all that earlier episodes have left."""

    def statistics(self) -> State:
        """The running statistics of the first env's normalising wrappers."""
        return {}

    def use_statistics(self, statistics: State, *, frozen: bool) -> None: ...

    def rebuild(self, env: int) -> None:
        """Closes an env that has failed, and makes it anew."""

    def can_replay(self, env: int) -> bool:
        """False for hardware, and whatever else must not be stepped again."""
        raise NotImplementedError

    def unwrap(self, env: int) -> Any:
        """The user's own object, for episode callbacks."""

    def goal_layers(self, env: int) -> list[Any]:
        """Its wrappers, from the outside in, and then the object that has `compute_reward`. Empty if none has."""
        return []

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds each run of calls, so that process-wide state can be set aside once for all of them."""
        return nullcontext()

    def close(self) -> None: ...


def numbers_in(metrics: Any, left_out: dict[str, str] | None = None, prefix: str = "") -> dict[str, float]:
    """The numbers in `info["metrics"]`, by dotted path. `left_out` is told what each other value is."""
    found: dict[str, float] = {}
    for key, value in metrics.items() if isinstance(metrics, Mapping) else ():
        if isinstance(value, Mapping):
            found |= numbers_in(value, left_out, f"{prefix}{key}.")
        elif (number := as_number(value)) is not None:
            found[f"{prefix}{key}"] = number
        elif value is not None and left_out is not None:
            left_out[f"{prefix}{key}"] = described(value)
    return found


def as_number(value: Any) -> float | None:
    if not isinstance(value, numbers.Real) and (shape := getattr(value, "shape", None)) is not None:
        value = value.item() if math.prod(shape) == 1 else None
    return float(value) if isinstance(value, numbers.Real | Decimal) else None


def described(value: Any) -> str:
    if shape := getattr(value, "shape", None):
        return f"an array of shape {tuple(shape)}"
    return "text" if isinstance(value, str) else f"of type {type(value).__name__}"


class EnvError(RunError):
    """An exception in the user's env, with their own traceback."""

    def __init__(self, env: int, doing: str, traceback: str) -> None:
        super().__init__(env, doing, traceback)
        self.env, self.doing, self.traceback = env, doing, traceback

    def __str__(self) -> str:
        return f"Env {self.env} failed in {self.doing}:\n{self.traceback}"


class SharedRandomness(RunError):
    """The envs began to draw from a global generator that was thought unused. The collection must be made again."""
