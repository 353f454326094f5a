"""Drives the collectors. Resuming, reviving and changing the worker count are one operation here: bring the envs to
their bookmarks, then send the pending orders again.
"""

import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from steadyrl.collect.bookmarks import Bookmarks, Ledger
from steadyrl.collect.collector import Collector, EnvFacts, Share
from steadyrl.collect.merge import merge_rollouts
from steadyrl.collect.players import Role
from steadyrl.collect.stage import StageSpec
from steadyrl.core.envs import SharedRandomness
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Collection, Order
from steadyrl.core.tree import State
from steadyrl.workers import Pool, Worker

PRELOAD = ("steadyrl.collect.collector",)


@dataclass
class _Shard:
    """Consecutive envs, and the worker that has them for now."""

    envs: range
    ledger: Ledger
    worker: Worker


class Backend:
    def __init__(self, pool: Pool, spec: StageSpec, workers: int) -> None:
        """Starts making the envs, without waiting for them."""
        self._pool, self._spec = pool, spec
        count = max(1, min(workers, spec.num_envs))
        borders = [spec.num_envs * index // count for index in range(count + 1)]
        ranges = [range(start, stop) for start, stop in itertools.pairwise(borders)]
        self._shards = [_Shard(envs, Ledger(len(envs)), self._start_worker(envs)) for envs in ranges]
        self._roles: Mapping[str, Role] = {}
        self._orders: deque[Order] = deque()
        self._events: list[dict[str, Any]] = []
        self._in_step = True  # false after a collection was abandoned half way
        self.why_eager: str | None = None

    def facts(self) -> EnvFacts:
        first, *others = self._call_all("facts")
        if any(other.agents != first.agents for other in others):
            raise SettingError("env", "makes envs whose agents or spaces differ. Give every env the same ones.")
        return first

    def cast(self, roles: Mapping[str, Role]) -> None:
        self._roles = roles
        self._call_all("cast", roles)

    def restart(self, episode: int) -> None:
        """Starts this episode in every env. Nothing may be pending."""
        for shard, progress in zip(self._shards, self._call_all("restart", episode)):
            shard.ledger = Ledger(len(shard.envs))
            shard.ledger.record(progress)

    @property
    def pending(self) -> int:
        return len(self._orders)

    def submit(self, order: Order) -> None:
        self._orders.append(order)
        shared = self._pool.share(order)
        for shard in self._shards:
            shard.worker.submit("collect", shared)

    def take(self) -> Collection:
        """The answer to the oldest order. If this raises, the order is still pending and no bookmark has moved."""
        if not self._in_step:
            for shard in self._shards:
                self._revive(shard)
        self._in_step = False
        shares = [self._share_of(shard) for shard in self._shards]
        rollouts = merge_rollouts([share.rows for share in shares])
        episodes = sorted((episode for share in shares for episode in share.episodes), key=lambda e: e.step)
        seconds = max((share.seconds for share in shares), key=lambda spent: sum(spent.values()))
        self.why_eager = shares[0].why_eager
        for shard, share in zip(self._shards, shares):
            shard.ledger.record(share.progress)
        self._in_step = True
        return Collection(self._orders.popleft().steps, rollouts, episodes, seconds, self.take_events())

    def take_events(self) -> list[dict[str, Any]]:
        events, self._events = self._events, []
        return events

    def state(self) -> State:
        parts = [part for shard in self._shards if (part := shard.ledger.bookmarks())]
        bookmarks = Bookmarks.join(parts).state() if parts else None
        return {"bookmarks": bookmarks, "orders": [order.state() for order in self._orders]}

    def restore(self, state: State) -> None:
        """For a back end that has been cast and has had no order."""
        if state["bookmarks"]:
            bookmarks = Bookmarks(**state["bookmarks"])
            for shard in self._shards:
                shard.ledger = Ledger(len(shard.envs), bookmarks.select(shard.envs))
                shard.worker.submit("restore", shard.ledger.bookmarks())
            for shard in self._shards:
                self._note_lost(shard.worker.result())
        for order in state["orders"]:
            self.submit(Order.from_state(order))

    def _share_of(self, shard: _Shard) -> Share:
        try:
            return shard.worker.result()
        except SharedRandomness:
            self._spec = replace(self._spec, isolate_all=True)
            self._revive(shard)
            return shard.worker.result()

    def _revive(self, shard: _Shard) -> None:
        shard.worker.kill()
        shard.worker = worker = self._start_worker(shard.envs)
        worker.submit("cast", self._roles)
        worker.result()
        if bookmarks := shard.ledger.bookmarks():
            worker.submit("restore", bookmarks)
            self._note_lost(worker.result())
        for order in self._orders:
            worker.submit("collect", order)

    def _note_lost(self, lost: Mapping[int, str]) -> None:
        for env, reason in lost.items():
            number = self._spec.first_number + env
            message = f"Env {number} cannot be brought back: {reason}. Its episode is cut short as a truncation."
            self._events.append({"kind": "episode_cut", "env": number, "exact": False, "message": message})

    def _start_worker(self, envs: range) -> Worker:
        first, last = (self._spec.first_number + env for env in (envs[0], envs[-1]))
        name = f"The worker of env {first}" if first == last else f"The worker of envs {first} to {last}"
        return self._pool.start(partial(Collector, self._spec, envs), name=name)

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        for shard in self._shards:
            shard.worker.submit(method, *arguments)
        return [shard.worker.result() for shard in self._shards]
