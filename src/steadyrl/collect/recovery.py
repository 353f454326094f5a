"""Restores envs by re-simulating their episodes, and decides how often to try again after a fault."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from steadyrl.collect.env_group import EnvGroup
from steadyrl.collect.snapshots import (
    FINGERPRINT,
    LOGGED,
    MAX_REPLAY,
    ActionLog,
    EnvSnapshot,
    Recorder,
    Records,
    SnapshotStore,
    SnapshotUpdate,
    attributes_in,
    read_action_log,
)
from steadyrl.core.envs import EnvError
from steadyrl.core.errors import RunError, SteadyError
from steadyrl.core.references import user_traceback
from steadyrl.core.tree import State, Tree, take
from steadyrl.workers import WorkerDied, WorkerError, WorkerTimeout, watchdog

Fault = EnvError | WorkerDied
FAULTS = (EnvError, WorkerDied)

TRIES = 3  # of one step or reset. After that its episode is dropped
REPLAY_TRIES = 20  # a replay is many steps, each of which may fail
_EARLY_STEPS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0  # seconds
_PROGRESS_SECONDS = 5.0
_log = logging.getLogger("steadyrl")


class Unrestored(NamedTuple):
    """Why an env could not be restored."""

    cause: Literal["vector", "forbidden", "too_long", "failing", "other_start", "other_path"]
    step: int = 0  # of its episode, at which it took the other path

    def __str__(self) -> str:
        return {
            "vector": "it is a vector env",
            "forbidden": "it forbids replay",
            "too_long": f"it has no get_state(), and its episode is over {MAX_REPLAY:,} steps, the most to replay",
            "failing": "it kept failing while it was replayed",
            "other_start": "with the same seed it began its episode differently",
            "other_path": f"with the same seed and actions it took another path, at step {self.step} of its episode",
        }[self.cause]


class TooManyFaults(RunError):
    """The envs fail too often. `events` are the faults that led here."""

    def __init__(self, message: str, events: list[dict[str, Any]]) -> None:
        super().__init__(message, events)
        self.message, self.events = message, events

    def __str__(self) -> str:
        return self.message


class FaultLog:
    """Turns faults into events, and keeps to the budget. Envs are known by their `env_index`."""

    def __init__(self, budget: int, *, training: bool) -> None:
        self._budget, self._training = budget, training
        self.events: list[dict[str, Any]] = []
        self._latest = ""
        self._streaks: dict[int, tuple[int, int]] = {}  # by env: its last lost episode, and how many in a row

    def take(self) -> list[dict[str, Any]]:
        events, self.events = self.events, []
        return events

    def restart(self, fault: Fault, in_a_row: int) -> None:
        """Records a fault, and waits: twice as long for each one since the last step that succeeded."""
        self._latest = _described(fault)
        if in_a_row > self._budget:
            raise self._over_budget(f"The env failed {in_a_row} times in a row")
        where = {"env": fault.env} if isinstance(fault, EnvError) else {}
        self.events.append(
            {"kind": "restart", "message": f"Starting again. {self._latest}", "fault": self._latest, **where}
        )
        watchdog.rest()
        if in_a_row > 1:
            time.sleep(min(_FIRST_PAUSE * 2 ** min(in_a_row - 2, 20), _LONGEST_PAUSE))

    def drop(self, fault: Fault, env: int, episode: int, length: int) -> None:
        """The fault has come back `TRIES` times, after `length` steps of the episode."""
        self._latest = _described(fault)
        if self._training and not episode and length < _EARLY_STEPS:
            remedy = "It does so every time, on one of its first steps. Correct the env; `steadyrl check-env` may help."
            raise TooManyFaults(f"{self._latest}\n{remedy}", self.take())
        message = f"Env {env} fails every time after {length} steps of episode {episode}, which is dropped."
        self._lose("episode_dropped", f"{message} {self._latest}", {env: episode})

    def cut(self, reason: Unrestored, episodes: Mapping[int, int]) -> None:
        """`episodes` are by env."""
        episodes = {env: it for env, it in episodes.items() if self._streaks.get(env, (None, 0))[0] != it}
        if episodes:
            others = f", like {len(episodes) - 1:,} more," if len(episodes) > 1 else ""
            message = f"Env {min(episodes)}{others} cannot be restored: {reason}."
            details = {"problem": message, "reproducible": reason.cause not in ("other_start", "other_path")}
            self._lose("episode_cut", f"{message} Its episode is cut short as a truncation.", episodes, **details)

    def lose_attributes(self, env: int, names: Sequence[str]) -> None:
        """The episode may go on, but later ones will not be those of an unbroken run."""
        if names and not any(event["kind"] == "state_lost" for event in self.events):
            problem = (
                f"Env {env} keeps {', '.join(names[:5])} from one episode to the next, which could not be restored."
            )
            remedy = "Keep such state in plain attributes, or give the env get_state() and set_state(state)."
            self.events.append({"kind": "state_lost", "env": env, "exact": False, "message": f"{problem} {remedy}"})

    def forget_streaks(self) -> None:
        self._streaks.clear()

    def _lose(self, kind: str, message: str, episodes: Mapping[int, int], **details: Any) -> None:
        self.events.append({"kind": kind, "env": min(episodes), "exact": False, "message": message, **details})
        for env, episode in episodes.items():
            last, count = self._streaks.get(env, (episode, 0))
            count = count + 1 if episode - last <= 2 else 1  # dropping a reset skips a number
            self._streaks[env] = episode, count
            if count > self._budget:
                raise self._over_budget(f"Env {env} lost {count} episodes, one close upon another")

    def _over_budget(self, what: str) -> TooManyFaults:
        remedy = "Fix the env, or raise that limit, and resume."
        message = f"{what}, and resources.max_faults is {self._budget}. {remedy} The last fault:\n{self._latest}"
        return TooManyFaults(message, self.take())


def report_unclosed(worker: str, error: BaseException) -> None:
    """The run is over and saved by now, so there is only the log to tell."""
    if isinstance(error, WorkerTimeout):
        problem = "was ended before its envs had closed. If they need longer, raise resources.close_timeout."
        _log.warning(f"{worker} {problem}")
    elif isinstance(error, WorkerError):
        _log.warning(f"An env failed in close:\n{error.traceback.rstrip()}")
    elif not isinstance(error, SteadyError):  # those have been reported, as the cause of the end
        _log.warning(f"An env failed in close:\n{user_traceback(error)}")


def _described(fault: Fault) -> str:
    if isinstance(fault, WorkerDied) and watchdog.has_ended(fault):
        fault = WorkerDied(fault.worker, "hung past resources.step_timeout or start_timeout", fault.output)
    return str(fault)


class EnvRecovery:
    """Steps and resets an env group. An env that raises is rebuilt right here, so that its neighbours do not feel it.

    Envs that are not `rebuildable` pass their faults on to the driver, which replaces the whole worker.
    """

    def __init__(self, group: EnvGroup) -> None:
        self._group, spec = group, group.spec
        self._first = spec.first_number + group.numbers.start
        self.log = FaultLog(spec.max_faults, training=spec.episodes is None)
        self.cut: list[int] = []  # envs whose latest step was never taken, and whose episodes cannot go on
        self._history = SnapshotStore(len(group.numbers))
        self._logged, self._unsent = Recorder({LOGGED: group.logged}), bytearray()
        self._in_a_row: Counter[int] = Counter()
        self._quiet_until = 0.0
        self._restored = False  # whether the latest rewind put attributes back
        self._lost_attributes: list[str] = []  # and those that it could not

    def step(self, which: list[int], stepping: np.ndarray | None) -> None:
        """`stepping` is `which` as a mask, or None for all envs."""
        group = self._group
        if group.spec.lockstep:  # an env that spends this step on its reset takes none
            due = next(iter(group.time_steps.values())).due
            stepping = due.copy() if stepping is None else stepping & due
        try:
            group.envs.step(which, group.actions)
        except EnvError as error:
            self._finish_step(error, which)
        group.log_step(which, stepping)

    def reset(self, envs: np.ndarray, settings: Mapping[str, Any]) -> None:
        try:
            self._group.begin(envs, settings)
        except EnvError as error:
            self._finish_reset(error, envs, settings)
        self._group.log_reset(envs)

    def take_action_log(self) -> Records:
        """The steps since the last call."""
        layout = self._keep_action_log().layout
        unsent, self._unsent = self._unsent, bytearray()
        return Records(layout, unsent)

    def restore(self, snapshot: EnvSnapshot, *, replay: bool) -> dict[int, Unrestored]:
        """Brings the envs to their snapshots. Returns those that could not be, with the reason."""
        group, lost = self._group, {}
        group.episode[:] = snapshot.arrays["episode"]
        self._quiet_until = time.monotonic() + _PROGRESS_SECONDS
        for env in () if group.envs.state else snapshot.arrays["busy"].nonzero()[0].tolist():
            reason = self._restore_env(env, snapshot.select(range(env, env + 1))) if replay else Unrestored("failing")
            if reason:
                lost[env] = reason
        group.notes, group.changed_notes = list(snapshot.notes), set()
        self._history = SnapshotStore(len(group.numbers), snapshot)
        return lost

    def _finish_step(self, error: EnvError, which: list[int]) -> None:
        """Takes the rest of a step that `error` broke off."""
        while True:
            self._step_again(env := self._failed_env(error), error)
            which = which[which.index(env) + 1 :]
            try:
                return self._group.envs.step(which, self._group.actions)
            except EnvError as later:
                error = later

    def _finish_reset(self, error: EnvError, envs: np.ndarray, settings: Mapping[str, Any]) -> None:
        while True:
            self._reset_again(env := self._failed_env(error), error, settings)
            envs = envs[envs > env] if error.doing == "reset" else envs[envs != env]
            try:
                return self._group.begin(envs, settings)
            except EnvError as later:
                error = later

    def _failed_env(self, error: EnvError) -> int:
        if not self._group.envs.rebuildable:
            raise error
        self._in_a_row[error.env - self._first] = 0
        return error.env - self._first

    def _step_again(self, env: int, error: EnvError) -> None:
        group = self._group
        self._keep_action_log()
        history = self._history.snapshot()
        assert history is not None
        action_log = history.select(range(env, env + 1)).action_log
        snapshot = EnvSnapshot(take(group.arrays(), np.array([env])), [group.notes[env]], action_log)
        number, episode, length = self._first + env, group.episode.item(env), group.length.item(env)
        for left in reversed(range(TRIES)):
            self._rebuild(env, error)
            self._quiet_until = time.monotonic() + _PROGRESS_SECONDS
            if reason := self._restore_env(env, snapshot if left else snapshot.with_new_env(0)):
                self.log.cut(reason, {number: episode})
                break
            try:
                group.envs.step([env], group.actions)
                return
            except EnvError as again:
                error = again
        else:
            self.log.drop(error, number, episode, length)
            self._rebuild(env, error)
        for path, array in group.arrays().items():
            array[env] = snapshot.arrays[path][0]
        self.cut.append(env)

    def _reset_again(self, env: int, error: EnvError, settings: Mapping[str, Any]) -> None:
        group = self._group
        earlier = group.envs.attributes(env) if error.doing == "reset" else None
        while True:
            for _ in range(TRIES):
                self._rebuild(env, error)
                try:
                    if earlier is not None:
                        group.envs.set_attributes(env, earlier.state())
                    return group.begin(np.array([env]), settings)
                except EnvError as again:
                    error = again
            self.log.drop(error, self._first + env, group.episode.item(env), 0)
            group.episode[env] += 1  # and so another seed
            earlier = None

    def _rebuild(self, env: int, error: EnvError, *, counts: bool = True) -> None:
        while True:
            self._in_a_row[env] += counts
            self.log.restart(error, self._in_a_row[env] * counts)
            try:
                return self._group.rebuild(env)
            except EnvError as again:
                error, counts = again, True

    def _restore_env(self, env: int, snapshot: EnvSnapshot) -> Unrestored | None:
        """Returns why it could not be done. `snapshot` is of this env alone."""
        group, (note,) = self._group, snapshot.notes
        reason = self._try_to_restore(env, snapshot)
        if reason and self._restored and group.envs.rebuildable:  # they may name things that went with the old env
            try:
                group.rebuild(env)
            except EnvError as error:
                self._rebuild(env, error)
            reason = self._try_to_restore(env, snapshot.with_new_env(0))
        if not reason:
            group.notes[env] = note
            self.log.lose_attributes(self._first + env, self._lost_attributes)
        group.length[env], group.logged[env] = snapshot.arrays["length"][0], snapshot.arrays[LOGGED][0]
        for time_step in group.time_steps.values():
            time_step.end[env] = 0
        return reason

    def _try_to_restore(self, env: int, snapshot: EnvSnapshot) -> Unrestored | None:
        for _ in range(REPLAY_TRIES):
            try:
                return self._rewind(env, snapshot) or self._replay(env, snapshot)
            except EnvError as error:
                if not self._group.envs.rebuildable:
                    raise
                self._rebuild(env, error, counts=False)
        return Unrestored("failing")

    def _rewind(self, env: int, snapshot: EnvSnapshot) -> Unrestored | None:
        """Brings an env to the start of its action log."""
        group, (note,), logged = self._group, snapshot.notes, snapshot.arrays[LOGGED][0]
        self._restored, self._lost_attributes = False, []
        if not group.envs.can_replay(env) and "state" not in note:
            return Unrestored("vector" if group.envs.lockstep else "forbidden")
        if logged > MAX_REPLAY:
            return Unrestored("too_long")
        group.begin(np.array([env]), note.get("settings", {}))
        if "state" in note:
            group.envs.set_state(env, note["state"])
            if wrappers := note["state"].get("wrappers"):
                self._lost_attributes = list(group.envs.differences(env, wrappers))
            for time_step, due in zip(group.time_steps.values(), note["due"]):
                time_step.due[env] = due
            return None if group.envs.can_replay(env) or not logged else Unrestored("forbidden")
        if saved_attributes := attributes_in(note):
            self._restore_attributes(env, saved_attributes, note.get("settings", {}))
        if snapshot.arrays["length"][0]:
            return None  # the snapshot's observation is a later one, so the replay will tell
        for index, time_step in enumerate(group.time_steps.values()):
            saved = (snapshot.arrays[f"turn/{index}/obs/{key}"][0] for key in time_step.obs)
            if time_step.due[env] and any(
                a[env].tobytes() != b.tobytes() for a, b in zip(time_step.obs.values(), saved)
            ):
                return Unrestored("other_start")
        return None

    def _restore_attributes(self, env: int, saved: State, settings: Mapping[str, Any]) -> None:
        """The env has just been reset. If that shows something to be missing, it is put back and the reset repeated."""
        envs = self._group.envs
        if (differences := envs.differences(env, saved)) and saved["before"]:
            self._restored = True
            envs.set_attributes(env, saved)
            self._group.begin(np.array([env]), settings)
            differences = {name: True for name, matters in envs.differences(env, saved).items() if matters}
        self._lost_attributes = list(differences)

    def _replay(self, env: int, snapshot: EnvSnapshot) -> Unrestored | None:
        group, steps, row = self._group, int(snapshot.arrays[LOGGED][0]), slice(env, env + 1)
        actions = {agent: {key: it.copy() for key, it in own.items()} for agent, own in group.actions.items()}
        time_steps = {
            agent: replace(it, obs=_rows(it.obs, row), due=it.due[row], reward=it.reward[row], end=it.end[row])
            for agent, it in group.time_steps.items()
        }
        action_log = ActionLog(time_steps, {agent: _rows(own, row) for agent, own in actions.items()})
        for step in range(steps):
            for path, array in action_log.actions.items():
                array[0] = snapshot.action_log[path][step]
            group.envs.step([env], actions)
            action_log.record()
            if read_action_log(action_log.take())[FINGERPRINT][0, 0] != snapshot.action_log[FINGERPRINT][step]:
                place = snapshot.arrays["length"][0] - steps + step + 1
                return Unrestored("other_path", int(place))
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + _PROGRESS_SECONDS
                _log.warning(f"Restoring env {self._first + env}: {step + 1:,} of {steps:,} steps replayed.")
        return None

    def _keep_action_log(self) -> Records:
        action_log = self._group.action_log.take()
        self._unsent += action_log.data
        if self._group.envs.rebuildable:
            self._history.record(SnapshotUpdate(self._logged.record(), {}, action_log))
        return action_log


def _rows(tree: Tree, rows: slice) -> Tree:
    return {path: array[rows] for path, array in tree.items()}
