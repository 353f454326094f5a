"""Drives the collectors. Resuming, reviving and changing the worker count are one operation here: bring the envs to
their bookmarks, then send the pending orders again.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from steadyrl.collect.bookmarks import Bookmarks, Ledger
from steadyrl.collect.collector import EnvFacts, Share
from steadyrl.collect.faults import FaultLog, GaveUp
from steadyrl.collect.merge import as_rollouts
from steadyrl.collect.pieces import Collected, PieceSizer
from steadyrl.collect.players import Role
from steadyrl.collect.shard import Shard
from steadyrl.collect.stage import StageSpec
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import CollectRequest, CollectResult
from steadyrl.core.tree import State
from steadyrl.workers import NoRoom, Pool
from steadyrl.workers.base import CLOSE_SECONDS

PRELOAD = ("steadyrl.collect.collector",)
T = TypeVar("T")


class Backend:
    def __init__(self, pool: Pool, spec: StageSpec, workers: int) -> None:
        """Starts making the envs, without waiting for them."""
        self._pool, self.spec = pool, spec
        self._log = FaultLog(spec.max_faults, training=spec.episodes is None)
        self._shards = self._share_out(max(1, min(workers, spec.num_envs)), None)
        self._roles: Mapping[str, Role] = {}
        self._requests: deque[CollectRequest] = deque()
        self._sent: deque[CollectRequest] = deque()  # one for each of the oldest orders: all of it, or its next piece
        self._collected, self._sizer = Collected(), PieceSizer()
        self._earlier_events: list[dict[str, Any]] = []  # of finished pieces, which nothing undoes
        self.on_progress: Callable[[], None] = lambda: None  # called between pieces, when `state` is whole
        self._in_step = True  # false after a call was abandoned half way
        self.why_eager: str | None = None
        self.statistics: State = {}  # of the first env's normalising wrappers, after the latest collection
        self._named: set[str] = set()  # what has been said to be left out of the reports

    def facts(self) -> EnvFacts:
        first, *others = self._call_all("facts")
        if any(other.agents != first.agents for other in others):
            raise SettingError("env", "makes envs whose agents or spaces differ. Give every env the same ones.")
        if first.vector_size:  # the first worker's vector is all the envs there are
            for shard in self._shards[1:]:
                shard.worker.close()
            self.spec = replace(self.spec, num_envs=first.vector_size, lockstep=True)
            del self._shards[1:]
            self._shards[0].take_all(self.spec)
        return first

    def cast(self, roles: Mapping[str, Role]) -> None:
        self._call_all("cast", roles)
        self._roles = roles
        for shard in self._shards:
            shard.roles = roles

    def restart(self, episode: int, env_settings: dict[str, Any] | None = None) -> None:
        """Starts this episode in every env. Pending orders are forgotten."""
        self._requests.clear()
        self._sent.clear()
        self._collected = Collected()
        self._log.forget_streaks()
        for shard in self._shards:
            shard.ledger = Ledger(len(shard.envs))
        answers = self._going_on(lambda: self._call_all("restart", episode, env_settings or {}))
        for shard, progress in zip(self._shards, answers):
            shard.ledger.record(progress)

    def use_statistics(self, statistics: State) -> None:
        """For an evaluation's normalising wrappers, from the next `restart` on."""
        self.spec = replace(self.spec, statistics=statistics)
        for shard in self._shards:
            shard.spec = replace(shard.spec, statistics=statistics)
        self._going_on(lambda: self._call_all("use_statistics", statistics))

    @property
    def pending(self) -> int:
        return len(self._requests)

    @property
    def idle(self) -> bool:
        """Whether every env has played its last episode."""
        return not any((own := shard.ledger.bookmarks()) is None or own.arrays["busy"].any() for shard in self._shards)

    def submit(self, request: CollectRequest) -> None:
        self._requests.append(request)
        self._send_ahead()

    def take(self) -> CollectResult:
        """The answer to the oldest order. If this raises, the order is still pending, with its finished pieces."""
        steps = self._requests[0].steps
        self._take_piece()
        while self._collected.steps < len(steps):
            self.on_progress()
            self._take_piece()
        done, self._collected = self._collected, Collected()
        self._requests.popleft()
        self._send_ahead()
        rollouts = as_rollouts(done.all_rows())
        return CollectResult(steps, rollouts, done.episodes, done.seconds, self.take_events(), done.habits)

    def take_events(self) -> list[dict[str, Any]]:
        earlier, self._earlier_events = self._earlier_events, []
        return earlier + self._log.take()

    def state(self) -> State:
        bookmarks = self._bookmarks()
        state = {
            "bookmarks": bookmarks and bookmarks.state(),
            "orders": [request.state() for request in self._requests],
        }
        if self._collected.steps:
            state |= {"collected": self._collected.state(), "events": self._earlier_events}
        return state | {"statistics": self.statistics, "named": sorted(self._named)}

    def restore(self, state: State) -> None:
        """For a back end that has been cast and has had no order."""
        self.statistics, self._named = state.get("statistics", {}), set(state.get("named", ()))
        if self.statistics and self.spec.lockstep:  # a vector has no bookmarks that hold them
            self._call_all("use_statistics", self.statistics)
        if state["bookmarks"]:
            bookmarks = Bookmarks.from_state(state["bookmarks"])
            for shard in self._shards:
                shard.ledger = Ledger(len(shard.envs), bookmarks.select(shard.envs))
        if "collected" in state:
            self._collected, self._earlier_events = Collected.from_state(state["collected"]), list(state["events"])
        self._requests.extend(map(CollectRequest.from_state, state["orders"]))
        self._catch_up()

    def _take_piece(self) -> None:
        shares = self._going_on(self._await_shares)
        self._in_step = False
        steps = self._sent.popleft().steps
        self._sizer.measure(len(steps), self._collected.add(steps, shares)["envs"])
        self.why_eager, self.statistics = shares[0].why_eager, shares[0].statistics
        for shard, share in zip(self._shards, shares):
            shard.accept(share)
            self._log.events += share.events
            if share.left_out and self.spec.episodes is None:
                self._name(share.left_out)
        self._earlier_events += self._log.take()
        self._in_step = True

    def _await_shares(self) -> list[Share]:
        self._send_ahead()
        return [shard.share(self._sent) for shard in self._shards]

    def _name(self, left_out: Mapping[str, str]) -> None:
        for name in sorted(left_out.keys() - self._named):
            self._named.add(name)
            self._log.events.append({"kind": "left_out", "name": name, "message": left_out[name], "warning": True})

    def _going_on(self, work: Callable[[], T]) -> T:
        """With fewer workers, if a lost one cannot be replaced."""
        count = len(self._shards)
        while True:
            try:
                if not self._in_step:
                    self._start_afresh(count)
                self._in_step = False
                result, self._in_step = work(), True
                return result
            except NoRoom as error:
                if count == 1:
                    raise
                count = max(1, min(count - 1, self._pool.capacity() or count))
                message = f"Going on with {count} of {len(self._shards)} workers, which changes no result. {error}"
                self._log.events.append({"kind": "fewer_workers", "message": message, "warning": True})
            except KeyboardInterrupt:
                for shard in self._shards:  # the user will not wait for this work, so closing does not either
                    shard.worker.finish_seconds = CLOSE_SECONDS
                raise
            except GaveUp as error:
                # The abandoned collection is undone, and with it whatever it lost.
                self._log.events = [event | {"exact": True} for event in self._log.take() + error.events]
                raise

    def _start_afresh(self, workers: int) -> None:
        bookmarks = self._bookmarks()
        for shard in self._shards:
            shard.worker.kill()
        self._shards = self._share_out(workers, bookmarks)
        self.cast(self._roles)
        self._catch_up()

    def _catch_up(self) -> None:
        marked = [(shard, bookmarks) for shard in self._shards if (bookmarks := shard.ledger.bookmarks())]
        for shard, bookmarks in marked:
            shard.worker.submit("restore", bookmarks)
        for shard, bookmarks in marked:
            shard.await_restoring(bookmarks)
        self._sent.clear()
        self._send_ahead(workers_are_new=True)

    def _send_ahead(self, *, workers_are_new: bool = False) -> None:
        """Whole orders queue up in the workers. A piece goes alone, since its time decides the next one's size."""
        while (index := len(self._sent)) < len(self._requests):
            request, done = self._requests[index], 0 if index else self._collected.steps
            steps = request.steps[done:]
            if self.spec.episodes is None:
                whole_ticks = self.spec.lockstep or len(self._shards) > 1
                steps = self._sizer.first_of(steps, self.spec.num_envs, whole_ticks=whole_ticks)
            if index and (steps != request.steps or self._sent[-1].steps.stop != self._requests[index - 1].steps.stop):
                return
            self._sent.append(piece := request if steps == request.steps else replace(request, steps=steps))
            self._send(replace(piece, weights={}) if done and not workers_are_new else piece)

    def _send(self, request: CollectRequest) -> None:
        shared = self._pool.share(request)
        for shard in self._shards:
            shard.worker.submit("collect", shared)

    def _share_out(self, workers: int, bookmarks: Bookmarks | None) -> list[Shard]:
        borders = [self.spec.num_envs * index // workers for index in range(workers + 1)]
        ranges = itertools.starmap(range, itertools.pairwise(borders))
        return [Shard(self._pool, self.spec, envs, self._log, bookmarks and bookmarks.select(envs)) for envs in ranges]

    def _bookmarks(self) -> Bookmarks | None:
        parts = [part for shard in self._shards if (part := shard.ledger.bookmarks())]
        return Bookmarks.join(parts) if parts else None

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        for shard in self._shards:
            shard.worker.submit(method, *arguments)
        return [shard.answer(method, *arguments) for shard in self._shards]
