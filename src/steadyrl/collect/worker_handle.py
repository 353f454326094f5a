"""Consecutive envs, and the worker that has them for now. A worker that fails is replaced here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from steadyrl.collect.actors import ActorSpec
from steadyrl.collect.env_group import EnvGroupSpec
from steadyrl.collect.recovery import (
    FAULTS,
    REPLAY_TRIES,
    TRIES,
    Fault,
    FaultLog,
    TooManyFaults,
    Unrestored,
    report_unclosed,
)
from steadyrl.collect.rollout_buffer import splice_rows
from steadyrl.collect.snapshots import EnvSnapshot, SnapshotStore
from steadyrl.collect.worker import RolloutWorker, WorkerResult
from steadyrl.core.envs import SharedRandomness
from steadyrl.core.experience import CollectRequest
from steadyrl.workers import Pool, Worker

_PIECES_HELD = 64  # each has a closing row for every env, which splicing removes


class WorkerHandle:
    def __init__(self, pool: Pool, spec: EnvGroupSpec, envs: range, log: FaultLog, start: EnvSnapshot | None) -> None:
        self._pool, self.spec, self.envs, self._log = pool, spec, envs, log
        self.store = SnapshotStore(len(envs), start)
        self.actor_specs: Mapping[str, ActorSpec] = {}
        self._draft: SnapshotStore | None = None  # ahead of `store`, after a collection that was made step by step
        self._in_a_row = 0
        self.worker = self._start_worker()

    def take_all(self, spec: EnvGroupSpec) -> None:
        self.spec, self.envs, self.store = spec, range(spec.num_envs), SnapshotStore(spec.num_envs)

    def answer(self, method: str, *arguments: Any) -> Any:
        """The latest call's result, which needs no snapshot. At start-up, a fault that recurs is raised."""
        places: Counter[Any] = Counter()
        while True:
            try:
                if places:
                    self._replace_worker()
                    self.worker.submit(method, *arguments)
                result, self._in_a_row = self.worker.result(), 0
                return result
            except FAULTS as fault:
                places[place := getattr(fault, "env", None)] += 1
                if method == "env_info" and places[place] >= TRIES:
                    raise
                self._note(fault)

    def await_restoring(self, snapshot: EnvSnapshot) -> None:
        try:
            self._note_lost(self.worker.result(), snapshot)
        except FAULTS as fault:
            self._note(fault)
            self._revive(snapshot)
        self._in_a_row = 0

    def result(self, requests: Sequence[CollectRequest]) -> WorkerResult:
        """Its part of the oldest request. The rows are valid until the next call. Only `accept` moves the snapshot."""
        try:
            return self.worker.borrow()
        except SharedRandomness:
            self.spec = replace(self.spec, isolate_all=True)
        except FAULTS as fault:
            self._note(fault)
        result = self._step_by_step(requests[0])
        for request in list(requests)[1:]:
            self.worker.submit("collect", request)
        return result

    def accept(self, result: WorkerResult) -> None:
        if self._draft:
            self.store, self._draft = self._draft, None
        else:
            self.store.record(result.snapshot_update)

    def _step_by_step(self, request: CollectRequest) -> WorkerResult:
        """Collects again after a fault. A further one then costs one step, and one that recurs shows where it is."""
        draft = SnapshotStore(len(self.envs), self.store.snapshot())
        self._revive(draft.snapshot())
        done: list[WorkerResult] = []
        for steps in self._pieces(request.steps):
            piece, tries = replace(request, steps=steps), 0
            while True:
                try:
                    has_weights = done and not tries
                    result = self._call("collect", replace(piece, weights={}) if has_weights else piece)
                    break
                except SharedRandomness:
                    self.spec, tries = replace(self.spec, isolate_all=True), tries + 1
                except FAULTS as fault:
                    if (tries := tries + 1) % TRIES == 0:
                        draft = SnapshotStore(len(self.envs), self._dropped(fault, steps, draft.snapshot()))
                    elif tries % TRIES == TRIES - 1 and (snapshot := draft.snapshot()):
                        draft = SnapshotStore(len(self.envs), snapshot.with_new_env(self._env_of(steps)))
                    self._note(fault)
                self._revive(draft.snapshot())
            self._in_a_row = 0
            draft.record(result.snapshot_update)
            self._log.events += result.events
            done = [_joined(done), result] if len(done) >= _PIECES_HELD else [*done, result]
        self._draft = draft
        return _joined(done)

    def _pieces(self, steps: range) -> list[range]:
        width = self.spec.num_envs
        if self.spec.lockstep:
            return [range(start, start + width) for start in steps[::width]]
        return [range(step, step + 1) for step in steps if step % width in self.envs] or [steps]

    def _env_of(self, steps: range) -> int:
        return steps.start % self.spec.num_envs - self.envs.start

    def _dropped(self, fault: Fault, steps: range, snapshot: EnvSnapshot | None) -> EnvSnapshot:
        """The snapshot with the failing episode dropped. If that has not helped, the fault lies in the next reset."""
        env = self._env_of(steps)
        number = self.spec.first_number + self.envs[env]
        if snapshot is None:
            self._log.drop(fault, number, 0, 0)
            raise TooManyFaults(str(fault), self._log.take())
        episode, length, lost = (snapshot.arrays[path].copy() for path in ("episode", "length", "lost"))
        self._log.drop(fault, number, episode.item(env) + lost.item(env), 0 if lost[env] else length.item(env))
        lost[env] += 1
        return replace(snapshot, arrays=snapshot.arrays | {"lost": lost})

    def _revive(self, snapshot: EnvSnapshot | None) -> None:
        replays = 0
        while True:
            try:
                self._replace_worker()
            except FAULTS as fault:
                self._note(fault)
                continue
            try:
                if snapshot:
                    self._note_lost(self._call("restore", snapshot, replays < REPLAY_TRIES), snapshot)
                return
            except FAULTS as fault:
                replays += 1
                self._note(fault, counts=replays > REPLAY_TRIES)

    def _note(self, fault: Fault, *, counts: bool = True) -> None:
        self.worker.kill()
        self._in_a_row += counts
        self._log.restart(fault, self._in_a_row * counts)

    def _note_lost(self, lost: Mapping[int, Unrestored], snapshot: EnvSnapshot) -> None:
        by_reason: dict[Unrestored, dict[int, int]] = {}
        for env, reason in lost.items():
            if not snapshot.arrays["lost"][row := env - self.envs.start]:
                by_reason.setdefault(reason, {})[self.spec.first_number + env] = snapshot.arrays["episode"].item(row)
        for reason, episodes in by_reason.items():
            self._log.cut(reason, episodes)

    def _replace_worker(self) -> None:
        self.worker.kill()
        self.worker = self._start_worker()
        if self.actor_specs:
            self._call("set_actors", self.actor_specs)

    def _start_worker(self) -> Worker:
        first, last = (self.spec.first_number + env for env in (self.envs[0], self.envs[-1]))
        name = f"The worker of env {first}" if first == last else f"The worker of envs {first} to {last}"
        worker = self._pool.start(partial(RolloutWorker, self.spec, self.envs), name=name)
        worker.finish_seconds = worker.close_seconds = self.spec.close_timeout
        worker.on_unclosed = partial(report_unclosed, name)
        return worker

    def _call(self, method: str, *arguments: Any) -> Any:
        self.worker.submit(method, *arguments)
        return self.worker.result()


def _joined(pieces: list[WorkerResult]) -> WorkerResult:
    episodes = [episode for piece in pieces for episode in piece.episodes]
    seconds = {key: sum(piece.seconds[key] for piece in pieces) for key in pieces[0].seconds}
    rows = splice_rows([piece.rows for piece in pieces])
    return replace(pieces[-1], rows=rows, episodes=episodes, seconds=seconds, events=[])
