"""Drives the rollout workers. Resuming, reviving and changing the worker count are one operation here: restore the
envs from their snapshots, then send the pending requests again.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, TypeVar

from steadyrl.collect.actors import ActorSpec
from steadyrl.collect.env_group import EnvGroupSpec, EnvInfo
from steadyrl.collect.recovery import FaultLog, TooManyFaults
from steadyrl.collect.rollout_buffer import as_rollouts, join_rows, splice_rows
from steadyrl.collect.snapshots import EnvSnapshot, SnapshotStore
from steadyrl.collect.source import Source
from steadyrl.collect.worker import WorkerResult
from steadyrl.collect.worker_handle import WorkerHandle
from steadyrl.core.errors import SettingError
from steadyrl.core.experience import CollectRequest, CollectResult, Episode
from steadyrl.core.tree import State, Tree
from steadyrl.core.values import from_stored, to_stored
from steadyrl.workers import NoRoom, Pool
from steadyrl.workers.base import CLOSE_SECONDS

PRELOAD = ("steadyrl.collect.worker",)
T = TypeVar("T")
PIECE_SECONDS = 60.0
_GROWTH = 16  # from one piece to the next, since a few steps may not show how slow the env is
_PIECES_HELD = 64
_STEP = attrgetter("step")
_EPISODE_KEYS = ("step", "env", "number", "length", "returns", "players", "metrics", "requests", "successes")


class EnvPool(Source):
    def __init__(self, pool: Pool, spec: EnvGroupSpec, workers: int) -> None:
        """Starts making the envs, without waiting for them."""
        super().__init__()
        self._pool, self.spec, self.title, self._has_workers = pool, spec, spec.source.title, workers > 0
        self._log = FaultLog(spec.max_faults, training=spec.episodes is None)
        self._handles = self._share_out(max(1, min(workers, spec.num_envs)), None)
        self._actor_specs: Mapping[str, ActorSpec] = {}
        self._requests: deque[CollectRequest] = deque()
        self._sent: deque[CollectRequest] = deque()  # one for each of the oldest requests: all of it, or its next piece
        self._collected, self._sizer = Collected(), PieceSizer()
        self._earlier_events: list[dict[str, Any]] = []  # of finished pieces, which nothing undoes
        self._in_sync = True  # false after a call was abandoned half way
        self._named: set[str] = set()  # what has been said to be left out of the reports

    def env_info(self) -> EnvInfo:
        first, *others = self._call_all("env_info")
        if any(other.agents != first.agents for other in others):
            raise SettingError("env", "makes envs whose agents or spaces differ. Give every env the same ones.")
        if first.vector_size:  # the first worker's vector is all the envs there are
            for handle in self._handles[1:]:
                handle.worker.close()
            self.spec = replace(self.spec, num_envs=first.vector_size, lockstep=True)
            del self._handles[1:]
            self._handles[0].take_all(self.spec)
        return first

    def describe(self) -> str:
        workers = len(self._handles)
        where = f"on {workers} worker{'s' * (workers > 1)}" if self._has_workers else "in this process"
        return f"{self.spec.num_envs} envs {where}"

    def set_actors(self, actor_specs: Mapping[str, ActorSpec]) -> None:
        self._call_all("set_actors", actor_specs)
        self._actor_specs = actor_specs
        for handle in self._handles:
            handle.actor_specs = actor_specs

    def restart(self, episode: int, env_settings: dict[str, Any] | None = None) -> None:
        """Starts this episode in every env. Pending requests are forgotten."""
        self._requests.clear()
        self._sent.clear()
        self._collected = Collected()
        self._log.forget_streaks()
        for handle in self._handles:
            handle.store = SnapshotStore(len(handle.envs))
        answers = self._retrying(lambda: self._call_all("restart", episode, env_settings or {}))
        for handle, snapshot_update in zip(self._handles, answers):
            handle.store.record(snapshot_update)

    def use_statistics(self, statistics: State) -> None:
        """For an evaluation's normalising wrappers, from the next `restart` on."""
        self.spec = replace(self.spec, statistics=statistics)
        for handle in self._handles:
            handle.spec = replace(handle.spec, statistics=statistics)
        self._retrying(lambda: self._call_all("use_statistics", statistics))

    @property
    def pending(self) -> int:
        return len(self._requests)

    @property
    def idle(self) -> bool:
        """Whether every env has played its last episode."""
        return not any((own := handle.store.snapshot()) is None or own.arrays["busy"].any() for handle in self._handles)

    def submit(self, request: CollectRequest) -> None:
        self._requests.append(request)
        self._send_ahead()

    def take(self) -> CollectResult:
        """The answer to the oldest request. If this raises, the request is still pending, with its finished pieces."""
        steps, weights = self._requests[0].steps, self._requests[0].weights
        try:
            self._take_piece()
            while self._collected.steps < len(steps):
                self.on_progress()
                self._take_piece()
        except BaseException:
            weights.update(deepcopy(weights))  # they may be the learner's own, which the script is now free to change
            raise
        done, self._collected = self._collected, Collected()
        self._requests.popleft()
        self._send_ahead()
        rollouts = as_rollouts(done.all_rows())
        return CollectResult(steps, rollouts, done.episodes, done.seconds, self.take_events(), done.habits)

    def take_events(self) -> list[dict[str, Any]]:
        earlier, self._earlier_events = self._earlier_events, []
        return earlier + self._log.take()

    def state(self) -> State:
        snapshot = self._snapshot()
        state = {
            "bookmarks": snapshot and snapshot.state(),
            "orders": [request.state() for request in self._requests],
        }
        if self._collected.steps:
            state |= {"collected": self._collected.state(), "events": self._earlier_events}
        return state | {"statistics": self.statistics, "named": sorted(self._named)}

    def restore(self, state: State) -> None:
        """Call it after `set_actors`, and before the first request."""
        self.statistics, self._named = state.get("statistics", {}), set(state.get("named", ()))
        if self.statistics and self.spec.lockstep:  # a vector has no snapshot that holds them
            self._call_all("use_statistics", self.statistics)
        if state["bookmarks"]:
            snapshot = EnvSnapshot.from_state(state["bookmarks"])
            for handle in self._handles:
                handle.store = SnapshotStore(len(handle.envs), snapshot.select(handle.envs))
        if "collected" in state:
            self._collected, self._earlier_events = Collected.from_state(state["collected"]), list(state["events"])
        self._requests.extend(map(CollectRequest.from_state, state["orders"]))
        self._restore_and_resend()

    def _take_piece(self) -> None:
        results = self._retrying(self._await_results)
        self._in_sync = False
        steps = self._sent.popleft().steps
        self._sizer.measure(len(steps), self._collected.add(steps, results)["envs"])
        self.why_eager, self.statistics = results[0].why_eager, results[0].statistics
        for handle, result in zip(self._handles, results):
            handle.accept(result)
            self._log.events += result.events
            if result.left_out and self.spec.episodes is None:
                self._report_left_out(result.left_out)
        self._earlier_events += self._log.take()
        self._in_sync = True

    def _await_results(self) -> list[WorkerResult]:
        self._send_ahead()
        return [handle.result(self._sent) for handle in self._handles]

    def _report_left_out(self, left_out: Mapping[str, str]) -> None:
        for name in sorted(left_out.keys() - self._named):
            self._named.add(name)
            self._log.events.append({"kind": "left_out", "name": name, "message": left_out[name], "warning": True})

    def _retrying(self, work: Callable[[], T]) -> T:
        """Does the work, and again with fewer workers if a lost one cannot be replaced."""
        count = len(self._handles)
        while True:
            try:
                if not self._in_sync:
                    self._replace_workers(count)
                self._in_sync = False
                result, self._in_sync = work(), True
                return result
            except NoRoom as error:
                if count == 1:
                    raise
                count = max(1, min(count - 1, self._pool.capacity() or count))
                message = f"Going on with {count} of {len(self._handles)} workers, which changes no result. {error}"
                self._log.events.append({"kind": "fewer_workers", "message": message, "warning": True})
            except KeyboardInterrupt:
                for handle in self._handles:  # the user will not wait for this work, so closing does not either
                    handle.worker.finish_seconds = CLOSE_SECONDS
                raise
            except TooManyFaults as error:
                # The abandoned collection is undone, and with it whatever it lost.
                self._log.events = [event | {"exact": True} for event in self._log.take() + error.events]
                raise

    def _replace_workers(self, workers: int) -> None:
        snapshot = self._snapshot()
        for handle in self._handles:
            handle.worker.kill()
        self._handles = self._share_out(workers, snapshot)
        self.set_actors(self._actor_specs)
        self._restore_and_resend()

    def _restore_and_resend(self) -> None:
        saved = [(handle, snapshot) for handle in self._handles if (snapshot := handle.store.snapshot())]
        for handle, snapshot in saved:
            handle.worker.submit("restore", snapshot)
        for handle, snapshot in saved:
            handle.await_restoring(snapshot)
        self._sent.clear()
        self._send_ahead(workers_are_new=True)

    def _send_ahead(self, *, workers_are_new: bool = False) -> None:
        """Whole requests queue up in the workers. A piece goes alone, since its time decides the next one's size."""
        while (index := len(self._sent)) < len(self._requests):
            request, done = self._requests[index], 0 if index else self._collected.steps
            steps = request.steps[done:]
            if self.spec.episodes is None:
                whole_ticks = self.spec.lockstep or len(self._handles) > 1
                steps = self._sizer.first_of(steps, self.spec.num_envs, whole_ticks=whole_ticks)
            if index and (steps != request.steps or self._sent[-1].steps.stop != self._requests[index - 1].steps.stop):
                return
            self._sent.append(piece := request if steps == request.steps else replace(request, steps=steps))
            self._send(replace(piece, weights={}) if done and not workers_are_new else piece)

    def _send(self, request: CollectRequest) -> None:
        self._pool.broadcast([handle.worker for handle in self._handles], "collect", request)

    def _share_out(self, workers: int, snapshot: EnvSnapshot | None) -> list[WorkerHandle]:
        borders = [self.spec.num_envs * index // workers for index in range(workers + 1)]
        ranges = itertools.starmap(range, itertools.pairwise(borders))
        return [
            WorkerHandle(self._pool, self.spec, envs, self._log, snapshot and snapshot.select(envs)) for envs in ranges
        ]

    def _snapshot(self) -> EnvSnapshot | None:
        parts = [part for handle in self._handles if (part := handle.store.snapshot())]
        return EnvSnapshot.join(parts) if parts else None

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        self._pool.broadcast([handle.worker for handle in self._handles], method, *arguments)
        return [handle.answer(method, *arguments) for handle in self._handles]


class PieceSizer:
    """Cuts a slow request into pieces of about `PIECE_SECONDS`, by how long the latest piece took."""

    def __init__(self) -> None:
        self._most_steps = 0

    def measure(self, steps: int, seconds: float) -> None:
        self._most_steps = max(
            1, int(min(_GROWTH * max(steps, self._most_steps), steps * PIECE_SECONDS / (seconds or 1e-9)))
        )

    def first_of(self, steps: range, num_envs: int, *, whole_ticks: bool) -> range:
        most = self._most_steps or num_envs
        if len(steps) <= most:
            return steps
        stop = steps.start + most
        if whole_ticks or most >= num_envs:
            stop = max(stop // num_envs, steps.start // num_envs + 1) * num_envs
        return range(steps.start, min(stop, steps.stop))


@dataclass
class Collected:
    """The finished pieces of the oldest request."""

    steps: int = 0
    rows: list[dict[str, Tree]] = field(default_factory=list)  # of each piece, by player
    episodes: list[Episode] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    habits: dict[str, str] = field(default_factory=dict)

    def add(self, steps: range, results: Sequence[WorkerResult]) -> dict[str, float]:
        """Returns the seconds that the slowest worker spent on it."""
        if len(self.rows) >= _PIECES_HELD:
            self.rows = [self.all_rows()]
        self.steps += len(steps)
        self.rows.append(join_rows([result.rows for result in results]))
        seconds, episodes = results[0].seconds, list(results[0].episodes)
        for result in results[1:]:
            episodes += result.episodes
            seconds = max(seconds, result.seconds, key=lambda spent: sum(spent.values()))
        self.episodes += sorted(episodes, key=_STEP)
        for key, spent in seconds.items():
            self.seconds[key] = spent + self.seconds.get(key, 0.0)
        self.habits |= results[0].habits
        return seconds

    def all_rows(self) -> dict[str, Tree]:
        return self.rows[0] if len(self.rows) == 1 else splice_rows(self.rows)

    def state(self) -> State:
        episodes = [dict(zip(_EPISODE_KEYS, it, strict=True)) for it in self.episodes]
        for episode in episodes:
            episode["requests"] = to_stored(episode["requests"], mid_run=True)
        done = {"steps": self.steps, "rows": [self.all_rows()], "episodes": episodes}
        return done | {"seconds": self.seconds, "habits": self.habits}

    @classmethod
    def from_state(cls, state: State) -> "Collected":
        episodes = [Episode(*(it[key] for key in _EPISODE_KEYS)) for it in state["episodes"]]
        episodes = [it._replace(requests=from_stored(it.requests)) for it in episodes]
        return cls(state["steps"], state["rows"], episodes, state["seconds"], state["habits"])
