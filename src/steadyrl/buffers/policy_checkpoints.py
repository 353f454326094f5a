"""Policy checkpoints (Fujimoto et al., 2023): keep the policy whose worst training episode was the best so far.

A candidate, a copy of the policy that learns, acts unchanged until it has been assessed. One episode below the record
fails it. If it gets through all of its episodes, it becomes the checkpoint. Either way, a new copy takes its place.
"""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from steadyrl.core.experience import Batch, Feed, LiveValues, Rollout
from steadyrl.core.tree import State, Tree

CANDIDATE = "candidate"  # an extra: the number of the candidate that acted, which may lag behind the learner's
_OWN_SHARE = 0.9  # of an episode's turns. Candidates change between iterations, and so within episodes
_RELAXATION = 0.1  # of the record, when it has to be met in more episodes than it was set in


class Candidates(Protocol):
    def candidate_number(self) -> int: ...

    def next_candidate(self, *, passed: bool) -> None: ...


class PolicyCheckpoints:
    """A feed that also assesses candidates. It reads the live `assessment_episodes` and `assessment_steps`."""

    def __init__(self, feed: Feed, candidates: Candidates, slots: int, reward_scale: float) -> None:
        self._feed, self._candidates, self._reward_scale = feed, candidates, reward_scale
        self._open = np.zeros((slots, 3))  # each slot's episode so far: its return, its turns, and the candidate's
        self._returns: list[float] = []  # of the candidate's episodes
        self._steps = 0  # for which it has acted
        self._record: float | None = None
        self._record_episodes = 0  # how many were asked for when that was set or relaxed

    def batches(self, rollout: Rollout | None, steps: range, live: LiveValues) -> Iterator[Batch]:
        yield from self._feed.batches(rollout, steps, live)
        if rollout is not None and len(rollout.slot):
            self._add(rollout)
        self._steps += len(steps)
        self._assess(round(live["assessment_episodes"]), is_overdue=self._steps >= live["assessment_steps"])

    def feedback(self, outputs: Tree) -> bool:
        return self._feed.feedback(outputs)

    def skip(self) -> None:
        self._open[:, 1] = math.inf  # these returns will have a gap
        self._feed.skip()

    def statistics(self) -> dict[str, float]:
        own = {} if self._record is None else {"checkpoint_return": self._record / self._reward_scale}
        return self._feed.statistics() | own

    def state(self) -> State:
        own = {"open": self._open.copy(), "returns": np.array(self._returns), "steps": self._steps}
        own |= {"record": self._record, "record_episodes": self._record_episodes}
        return self._feed.state() | {"assessment": own}

    def restore(self, state: State) -> list[str]:
        own = state["assessment"]
        self._open[:] = own["open"] if len(own["open"]) == len(self._open) else 0
        self._returns, self._steps = own["returns"].tolist(), own["steps"]
        self._record, self._record_episodes = own["record"], own["record_episodes"]
        return self._feed.restore(state)

    def _add(self, rollout: Rollout) -> None:
        acted, is_own = rollout.acted, rollout.extras[CANDIDATE] == self._candidates.candidate_number()
        turns = np.stack([np.where(acted, rollout.reward, 0), acted, acted & is_own], 1, dtype=np.float64)
        lasts = (~acted).nonzero()[0]  # each closes an episode, or its part in this rollout
        for last, part in zip(lasts, np.add.reduceat(turns, np.append(0, lasts[:-1] + 1))):
            episode = self._open[rollout.slot[last]]
            episode += part
            if rollout.end[last]:
                if episode[2] >= _OWN_SHARE * episode[1] > 0:
                    self._returns.append(float(episode[0]))
                episode[:] = 0

    def _assess(self, episodes: int, *, is_overdue: bool) -> None:
        if self._record is not None and episodes > self._record_episodes:
            self._record, self._record_episodes = self._record - _RELAXATION * abs(self._record), episodes
        failed = self._record is not None and min(self._returns, default=math.inf) < self._record
        if not (failed or is_overdue or len(self._returns) >= episodes):
            return
        if self._returns and not failed:
            self._record, self._record_episodes = min(self._returns), episodes
        self._candidates.next_candidate(passed=not failed)
        self._returns, self._steps, self._open[:, 2] = [], 0, 0
