"""The folder that records a study: its header, the journal of its trials, and their checkpoints."""

import json
import logging
import os
import shutil
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import Damaged, InputError
from steadyrl.core.urls import is_url
from steadyrl.runs.files import Log, explaining_disk_errors, refuse_newer, strict_json, write_atomically
from steadyrl.runs.lock import WriterLock
from steadyrl.runs.state import load_state, save_state
from steadyrl.runs.storage import local_path, with_urls, working_path, writer_lock
from steadyrl.tune.checkpoint import STAGED, Checkpoint
from steadyrl.tune.trial import SUCCESSES, Trial
from steadyrl.tune.values import as_json, flattened, locked

FORMAT_VERSION = 1


class StudyFolder:
    """`study.json` says what is searched, and `trials.jsonl` is every change to a trial, in order."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = working_path(path) if is_url(path) else Path(path).expanduser().absolute()
        self.place = path if is_url(path) else self.path
        self.header_path = self.path / "study.json"
        self.header: dict[str, Any] = {}
        self.trials: list[Trial] = []
        self._journal = Log(self.path / "trials.jsonl")
        self._unwritten: list[dict[str, Any]] = []
        self._lock: WriterLock | None = None
        self._uploaded_at = time.monotonic()

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "StudyFolder":
        """For reading. One in a store is downloaded."""
        folder = cls(local_path(path))
        folder.place = path if is_url(path) else folder.path
        folder._read()
        return folder

    def _read(self) -> None:
        if not self.header_path.is_file():
            problem = f"{self.path} is not a study: it has no study.json."
            raise InputError(f"{with_urls(problem, self.path)} Give the folder that was `out`.")
        try:
            self.header = json.loads(self.header_path.read_bytes())
            refuse_newer(self.path, int(self.header["format_version"]), FORMAT_VERSION)
            for row in self._journal.read():
                for change in row.get("together", [row]):
                    self._apply(change)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{self.path} is damaged ({error!r}). Restore it, or use another out.") from None

    def claim(self) -> WriterLock:
        """Locks the study for writing. One in a store is fetched first."""
        try:
            lock = writer_lock(self.place)
        except OSError as error:
            raise InputError(f"{self.path} cannot be written: {error.strerror}. Use another out.") from None
        if not self.header_path.exists() and (self._journal.path.exists() or (self.path / "trials").exists()):
            lock.release()
            raise InputError(f"{self.path} has trials but no study.json. Use another out.")
        self._lock = lock
        return lock

    def upload_if_due(self) -> None:
        """Between two changes to the study, which then goes to its store as a whole, if it has one."""
        if self._lock and time.monotonic() - self._uploaded_at >= self._lock.upload_seconds:
            if outage := self._lock.upload():
                warnings.warn(outage, RuntimeWarning, stacklevel=1)
            self._uploaded_at = time.monotonic()

    def begin(
        self, identity: Mapping[str, Any], details: Mapping[str, Any], fingerprints: Mapping[str, str], may_differ: bool
    ) -> bool:
        """Starts the study, or goes on with the one that is here, if it has the same `identity` and `fingerprints`.

        Returns whether it goes on with other code.
        """
        is_changed = False
        if self.header_path.exists():
            self._read()
        if self.trials:
            self._require_same(self.header["identity"], identity)
            is_changed = self._check_code(self.header.get("fingerprints", fingerprints), fingerprints, may_differ)
        self.header = {"format_version": FORMAT_VERSION, **details, "identity": identity, "fingerprints": fingerprints}
        with explaining_disk_errors(self.header_path):
            write_atomically(self.header_path, strict_json(as_json(self.header), indent=2) + "\n")
        return is_changed

    def record(self, trial: int, **fields: Any) -> Trial:
        """Sets fields of a trial, on disk first. `report` adds one report, and `keep` drops all but so many."""
        self.record_together([{"trial": trial, **fields}])
        return self.trials[trial]

    def record_with_next(self, trial: int, **fields: Any) -> Trial:
        """Saves a write, for a change that the study would make again if a kill lost it."""
        self._unwritten.append(change := {"trial": trial, **fields})
        return self._apply(change)

    def record_together(self, changes: list[dict[str, Any]]) -> None:
        """All or none of them survive a kill. `reports_of` replaces a trial's reports with another's."""
        rows = as_json(self._unwritten + changes)
        self._journal.append(rows[0] if len(rows) == 1 else {"together": rows})
        self._unwritten = []
        for change in changes:
            self._apply(change)

    def sync(self) -> None:
        self._journal.sync()

    def record_with_checkpoint(self, trial: Trial, fields: Mapping[str, Any], state: Any) -> None:
        """`fields` add a report. The earlier checkpoint stays until the journal names the new one."""
        earlier, count = self._checkpoint_path(trial, trial._checkpointed), len(trial.reports) + 1
        save_state(self._checkpoint_path(trial, count), state)
        self.record(trial.id, **fields, checkpointed=count)
        shutil.rmtree(earlier, ignore_errors=True)

    def record_with_folder(self, trial: Trial, fields: Mapping[str, Any]) -> None:
        """Keeps the folder that the trial has staged, as the checkpoint of its latest report."""
        count = len(trial.reports) + ("report" in fields)
        with explaining_disk_errors(trial.folder):
            (trial.folder / STAGED).rename(self._folder_path(trial, count))
        self.record(trial.id, **fields, checkpointed=count)

    def checkpoint(self, trial: Trial) -> Any:
        """A `Checkpoint`, a state as it is stored, or None."""
        if not trial._checkpointed:
            return None
        if (folder := self._folder_path(trial, trial._checkpointed)).is_dir():
            return Checkpoint(folder)
        return load_state(self._checkpoint_path(trial, trial._checkpointed))

    def checkpoints(self, trial: Trial) -> dict[int, Path]:
        """Its folder checkpoints, in order, by the number of their report."""
        paths = trial.folder.glob("checkpoint_" + "[0-9]" * 6)
        return {int(path.name.removeprefix("checkpoint_")) + 1: path for path in sorted(paths)}

    def drop_checkpoints(self, trial: Trial, is_dropped: Callable[[int], bool]) -> None:
        for number, path in self.checkpoints(trial).items():
            if is_dropped(number):
                shutil.rmtree(path, ignore_errors=True)

    def copy_files(self, donor: Trial, trial: Trial) -> None:
        with explaining_disk_errors(trial.folder):
            shutil.rmtree(trial.folder, ignore_errors=True)
            shutil.copytree(donor.folder, trial.folder)

    def _require_same(self, earlier: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        was, now = flattened(earlier), flattened(as_json(identity))
        if not any(trial.status in SUCCESSES for trial in self.trials):
            was.pop("metric", None), now.pop("metric", None)  # it may have been misspelt
        for key in sorted(was.keys() | now.keys()):
            if key not in was or key not in now or was[key] != now[key]:
                old, new = (json.dumps(side[key])[:200] if key in side else "absent" for side in (was, now))
                raise InputError(
                    f"{self.path} holds a different study: {key} was {old} and is now {new}. "
                    "Change it back to go on, or use another out."
                )

    def _check_code(self, was: Mapping[str, str], now: Mapping[str, str], is_allowed: bool) -> bool:
        changed = [part for part in {**now, **was} if was.get(part) != now.get(part)]
        if not changed:
            return False
        if not is_allowed and any(map(_has_work_to_keep, self.trials)):
            raise InputError(
                f"{self.path} holds a different study: {changed[0]} has changed since its trials ran. Use another out. "
                "If their scores still hold, as after a small fix, set allow_changed_code to go on."
            )
        if any(map(_has_work_to_keep, self.trials)):
            logging.getLogger("steadyrl").warning(f"{self.path} keeps its scores, although {changed[0]} has changed.")
        return True

    def _checkpoint_path(self, trial: Trial, reports: int) -> Path:
        return trial.folder / f"checkpoint-{reports}"

    def _folder_path(self, trial: Trial, reports: int) -> Path:
        return trial.folder / f"checkpoint_{reports - 1:06d}"  # as Ray Tune names them

    def _apply(self, change: Mapping[str, Any]) -> Trial:
        number = change["trial"]
        if number == len(self.trials):
            self.trials.append(Trial(number, self.path / "trials" / f"{number:05d}"))
        trial = self.trials[number]
        for name, value in change.items():
            if name == "report":
                trial.reports.append(value)
                trial._notes.append(change.get("note", {}))
            elif name == "keep":
                del trial.reports[value:], trial._notes[value:]
            elif name == "reports_of":
                trial.reports, trial._notes = list(self.trials[value].reports), list(self.trials[value]._notes)
            elif name == "dirname":
                trial.folder = self.path / "trials" / Path(value).name.replace("..", "__")
            elif name == "config":
                trial._config = locked(value)
            elif name == "sampled":
                trial.sampled = trial._config = locked(value)
            elif name not in ("trial", "note"):
                setattr(trial, name if hasattr(trial, name) else f"_{name}", value)
        return trial


def _has_work_to_keep(trial: Trial) -> bool:
    return trial.status in SUCCESSES or bool(trial.reports and trial.folder.exists())  # a score, or a checkpoint
