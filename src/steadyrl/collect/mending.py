"""Brings envs back by replay. One that raises is rebuilt right here, so that its neighbours do not feel it."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from steadyrl.collect.faults import REPLAY_TRIES, TRIES, FaultLog, Unrestored
from steadyrl.collect.snapshots import (
    FINGERPRINT,
    LOGGED,
    MAX_REPLAY,
    ActionLog,
    EnvSnapshot,
    SnapshotStore,
    SnapshotUpdate,
    attributes_in,
)
from steadyrl.core.envs import EnvError
from steadyrl.core.tree import State, Tree, concatenate, take

if TYPE_CHECKING:
    from steadyrl.collect.env_group import EnvGroup

_PROGRESS_SECONDS = 5.0
_log = logging.getLogger("steadyrl")


class Mender:
    """Envs that are not `rebuildable` pass their faults on to the driver, which replaces the whole worker."""

    def __init__(self, group: "EnvGroup") -> None:
        self._group, spec = group, group.spec
        self._first = spec.first_number + group.numbers.start
        self.log = FaultLog(spec.max_faults, training=spec.episodes is None)
        self.cut: list[int] = []  # envs whose latest step was never taken, and whose episodes cannot go on
        self._history = SnapshotStore(len(group.numbers))
        self._unsent: list[Tree] = []
        self._in_a_row: Counter[int] = Counter()
        self._quiet_until = 0.0
        self._restored = False  # whether the latest rewind put attributes back
        self._lost_attributes: list[str] = []  # and those that it could not

    def take_action_log(self) -> Tree:
        """The steps since the last call."""
        self._keep_action_log()
        action_logs, self._unsent = self._unsent, []
        return concatenate(action_logs)

    def restore(self, snapshot: EnvSnapshot, *, replay: bool) -> dict[int, Unrestored]:
        """Brings the envs to their bookmarks. Returns those that could not be, with the reason."""
        group, lost = self._group, {}
        group.episode[:] = snapshot.arrays["episode"]
        self._quiet_until = time.monotonic() + _PROGRESS_SECONDS
        for env in snapshot.arrays["busy"].nonzero()[0].tolist():
            reason = self._bring_back(env, snapshot.select(range(env, env + 1))) if replay else Unrestored("failing")
            if reason:
                lost[env] = reason
        group.notes, group.changed_notes = list(snapshot.notes), set()
        self._history = SnapshotStore(len(group.numbers), snapshot)
        return lost

    def finish_step(self, error: EnvError, which: list[int]) -> None:
        """Takes the rest of a step that `error` broke off."""
        while True:
            self._step_again(env := self._failed_env(error), error)
            which = which[which.index(env) + 1 :]
            try:
                return self._group.envs.step(which, self._group.actions)
            except EnvError as later:
                error = later

    def finish_reset(self, error: EnvError, envs: np.ndarray, settings: Mapping[str, Any]) -> None:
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
            if reason := self._bring_back(env, snapshot if left else snapshot.with_new_env(0)):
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

    def _bring_back(self, env: int, snapshot: EnvSnapshot) -> Unrestored | None:
        """Returns why it could not be done. `snapshot` is of this env alone."""
        group, (note,) = self._group, snapshot.notes
        reason = self._try_to_bring_back(env, snapshot)
        if reason and self._restored and group.envs.rebuildable:  # they may name things that went with the old env
            try:
                group.rebuild(env)
            except EnvError as error:
                self._rebuild(env, error)
            reason = self._try_to_bring_back(env, snapshot.with_new_env(0))
        if not reason:
            group.notes[env] = note
            self.log.lose_attributes(self._first + env, self._lost_attributes)
        group.length[env], group.logged[env] = snapshot.arrays["length"][0], snapshot.arrays[LOGGED][0]
        for time_step in group.time_steps.values():
            time_step.end[env] = 0
        return reason

    def _try_to_bring_back(self, env: int, snapshot: EnvSnapshot) -> Unrestored | None:
        for _ in range(REPLAY_TRIES):
            try:
                return self._rewind(env, snapshot) or self._replay(env, snapshot)
            except EnvError as error:
                if not self._group.envs.rebuildable:
                    raise
                self._rebuild(env, error, counts=False)
        return Unrestored("failing")

    def _rewind(self, env: int, snapshot: EnvSnapshot) -> Unrestored | None:
        """Brings an env to the start of its tape."""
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
            return None  # the bookmark's observation is a later one, so the replay will tell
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
        action_log, stepped = (
            ActionLog(time_steps, {agent: _rows(own, row) for agent, own in actions.items()}),
            np.ones(1, bool),
        )
        for step in range(steps):
            for path, array in action_log.actions.items():
                array[0] = snapshot.action_log[path][step]
            group.envs.step([env], actions)
            action_log.record(stepped)
            if action_log.take()[FINGERPRINT][0, 0] != snapshot.action_log[FINGERPRINT][step]:
                place = snapshot.arrays["length"][0] - steps + step + 1
                return Unrestored("other_path", int(place))
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + _PROGRESS_SECONDS
                _log.warning(f"Bringing env {self._first + env} back: {step + 1:,} of {steps:,} steps replayed.")
        return None

    def _keep_action_log(self) -> None:
        self._unsent.append(action_log := self._group.action_log.take())
        if self._group.envs.rebuildable:
            self._history.record(SnapshotUpdate({LOGGED: self._group.logged.copy()}, {}, action_log))


def _rows(tree: Tree, rows: slice) -> Tree:
    return {path: array[rows] for path, array in tree.items()}
