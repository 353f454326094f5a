"""What passes between the loop and the rollout workers: requests one way, rollouts and episodes the other."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from steadyrl.core.envs import Agent
from steadyrl.core.tree import State, Tree

Batch: TypeAlias = dict[str, Any]  # by path: an array, or the `Rows` of a column (nets/columns.py)
LiveValues: TypeAlias = Mapping[str, Any]  # a policy's changeable settings at one step: numbers, or None for "off"


@dataclass
class CollectRequest:
    """All that a collection depends on, besides the envs' snapshot."""

    steps: range  # step n falls to env n % num_envs
    weights: dict[str, Tree]  # by player, with the normalisers. They may change once the request is answered
    live: dict[str, Tree]  # by player: its acting settings, [env]
    assignments: list[dict[Agent, str]]  # who plays each agent. Every new episode draws one
    env_settings: dict[str, Any]  # the `env_config` values that have changed since the envs were made
    noise_exponents: dict[str, float] = field(default_factory=dict)  # by player; any other has white noise

    def state(self) -> State:
        steps = [self.steps.start, self.steps.stop]
        acting = {"weights": self.weights, "live": self.live, "noise_exponents": self.noise_exponents}
        return {"steps": steps, **acting, "lineups": self.assignments, "env_settings": self.env_settings}

    @classmethod
    def from_state(cls, state: State) -> "CollectRequest":
        steps, exponents = range(*state["steps"]), state.get("noise_exponents", {})
        return cls(steps, state["weights"], state["live"], state["lineups"], state["env_settings"], exponents)


@dataclass
class Rollout:
    """One policy's turns, slot by slot and in time order within a slot. A slot is one agent in one env.

    Row i is a transition where `acted[i]`, and then its successor is always row i + 1. The other rows only close a
    transition: they hold an episode's last observation, or the turn with which the slot's next rollout begins.
    """

    slot: np.ndarray  # env * number of agents + agent
    acted: np.ndarray
    end: np.ndarray  # TERMINATED or TRUNCATED if the row holds an episode's last observation, else ONGOING
    obs: Tree  # raw single frames, with the action mask if there is one
    memory: Tree  # what the actor remembered before the row
    action: Tree  # in the policy's own terms. It, `extras` and `reward` mean nothing where not `acted`
    extras: Tree  # what the algorithm noted while acting
    reward: np.ndarray  # all that the agent earned between this turn and its next


class Episode(NamedTuple):
    step: int  # the step that ended it
    env: int
    number: int  # of this env's episodes
    length: int
    returns: dict[Agent, float]
    players: dict[Agent, str]
    metrics: dict[Agent, dict[str, float]]
    requests: list[tuple[str, Any, str | None]]  # of its callbacks: "set" or "stop", the argument, the policy
    successes: dict[Agent, float]  # of the agents whose last info had is_success


@dataclass
class CollectResult:
    """The answer to a request, merged so that it does not show how the envs were shared out."""

    steps: range
    rollouts: dict[str, Rollout]  # by policy; one that had no turn has none
    episodes: list[Episode]
    seconds: dict[str, float]  # spent on "envs" and on "acting", by the slowest worker
    events: list[dict[str, Any]] = field(default_factory=list)  # for events.jsonl; `exact: False` marks lost state
    habits: dict[str, str] = field(default_factory=dict)  # what env 0 was seen to do wrong, by a finding's code


class Feed(Protocol):
    """Turns rollouts into batches: the whole difference between on-policy and off-policy learning."""

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        """The batches now owed, with their noise. Those that need no feedback between them are stacked, [update, ...].

        Each has a `weight`, and may have a `target_mix`: how far targets move after it.
        """

    def feedback(self, outputs: Tree) -> bool:
        """Takes the latest updates' `halted`, `finite` and any `priority`. Returns whether to go on with the stack."""

    def skip(self) -> None:
        """Rollouts have gone by unseen, so the next one does not continue the last."""

    def statistics(self) -> dict[str, float]:
        """Figures about the latest iteration, for the report."""

    def state(self) -> State: ...

    def restore(self, state: State) -> list[str]:
        """Returns what could not be restored, in words."""
