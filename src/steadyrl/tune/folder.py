"""The study folder: `study.json` says what is searched, and `trials.jsonl` is every change to a trial, in order."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import Damaged, InputError
from steadyrl.runs.files import explaining_disk_errors, refuse_newer, strict_json, write_atomically
from steadyrl.runs.lock import WriterLock
from steadyrl.runs.logs import Log
from steadyrl.runs.state import load_state, save_state
from steadyrl.tune.trial import SUCCESSES, Trial
from steadyrl.tune.values import as_json, flattened, locked

FORMAT_VERSION = 1


class StudyFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.header_path = self.path / "study.json"
        self.trials: list[Trial] = []
        self._journal = Log(self.path / "trials.jsonl")
        self._unwritten: list[dict[str, Any]] = []

    def read(self) -> dict[str, Any]:
        """Loads the trials, and returns the header."""
        if not self.header_path.is_file():
            raise InputError(f"{self.path} is not a study: it has no study.json. Give the folder that was `out`.")
        try:
            header = json.loads(self.header_path.read_bytes())
            refuse_newer(self.path, int(header["format_version"]), FORMAT_VERSION)
            for row in self._journal.read():
                for change in row.get("together", [row]):
                    self._apply(change)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{self.path} is damaged ({error!r}). Restore it, or use another out.") from None
        return header

    def claim(self) -> WriterLock:
        try:
            if not self.header_path.exists() and (self._journal.path.exists() or (self.path / "trials").exists()):
                raise InputError(f"{self.path} has trials but no study.json. Use another out.")
            self.path.mkdir(parents=True, exist_ok=True)
            return WriterLock(self.path)
        except OSError as error:
            raise InputError(f"{self.path} cannot be written: {error.strerror}. Use another out.") from None

    def begin(
        self, identity: Mapping[str, Any], details: Mapping[str, Any], fingerprints: Mapping[str, str], may_differ: bool
    ) -> None:
        """Starts the study, or goes on with the one that is here, if it has the same `identity` and `fingerprints`."""
        earlier = self.read() if self.header_path.exists() else {}
        if self.trials:
            self._require_same(earlier["identity"], identity)
            self._take_up_changed_code(earlier.get("fingerprints", fingerprints), fingerprints, may_differ)
        header = {"format_version": FORMAT_VERSION, **details, "identity": identity, "fingerprints": fingerprints}
        with explaining_disk_errors(self.header_path):
            write_atomically(self.header_path, strict_json(as_json(header), indent=2) + "\n")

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

    def record_with_checkpoint(self, trial: Trial, report: dict[str, Any], state: Any) -> None:
        """The earlier checkpoint stays until the journal names the new one."""
        earlier, count = self._checkpoint_path(trial, trial._checkpointed), len(trial.reports) + 1
        save_state(self._checkpoint_path(trial, count), state)
        self.record(trial.id, report=report, checkpointed=count)
        shutil.rmtree(earlier, ignore_errors=True)

    def checkpoint(self, trial: Trial) -> Any:
        return load_state(self._checkpoint_path(trial, trial._checkpointed)) if trial._checkpointed else None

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

    def _take_up_changed_code(self, was: Mapping[str, str], now: Mapping[str, str], is_allowed: bool) -> None:
        changed = [part for part in {**now, **was} if was.get(part) != now.get(part)]
        if not changed:
            return
        if not is_allowed and any(map(_has_work_to_keep, self.trials)):
            raise InputError(
                f"{self.path} holds a different study: {changed[0]} has changed since its trials ran. Use another out. "
                "If their scores still hold, as after a small fix, set allow_changed_code to go on."
            )
        for trial in self.trials:
            if trial._failures:  # they were the old code's
                self.record(trial.id, failures=0)

    def _checkpoint_path(self, trial: Trial, reports: int) -> Path:
        return trial.folder / f"checkpoint-{reports}"

    def _apply(self, change: Mapping[str, Any]) -> Trial:
        number = change["trial"]
        if number == len(self.trials):
            self.trials.append(Trial(number, self.path / "trials" / f"{number:05d}"))
        trial = self.trials[number]
        for name, value in change.items():
            if name == "report":
                trial.reports.append(value)
            elif name == "keep":
                del trial.reports[value:]
            elif name == "reports_of":
                trial.reports = list(self.trials[value].reports)
            elif name == "config":
                trial._config = locked(value)
            elif name == "sampled":
                trial.sampled = trial._config = locked(value)
            elif name != "trial":
                setattr(trial, name if hasattr(trial, name) else f"_{name}", value)
        return trial


def _has_work_to_keep(trial: Trial) -> bool:
    return trial.status in SUCCESSES or bool(trial.reports and trial.folder.exists())  # a score, or a checkpoint
