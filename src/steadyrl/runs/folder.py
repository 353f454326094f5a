"""The run folder: what lies where, and who may write to it. It stores no path, so it can be moved."""

import itertools
import json
import math
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadyrl.core.documents import Document, to_yaml
from steadyrl.core.errors import Damaged, InputError, suggestion
from steadyrl.core.secrets import Secrets
from steadyrl.core.urls import checked_url, is_url
from steadyrl.runs import lock, storage
from steadyrl.runs.checkpoints import Checkpoints
from steadyrl.runs.files import Log, explaining_disk_errors, refuse_newer, strict_json, write_atomically
from steadyrl.runs.migrations import FORMAT_VERSION, config_overrides, later_settings, upgraded_policies
from steadyrl.runs.seeds import SeedsFolder
from steadyrl.runs.state import load_state

INITIAL_WEIGHTS = "initial-weights"  # a copy, so that the run is reproducible without their source
_MARKER = "run.json"


class RunFolder:
    """Made by `create` or `open`, from a path or a URL. Its `path` is always on this machine."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        local = storage.working_path(path) if is_url(path) else Path(path)
        self.path = local.expanduser().absolute()  # an env may change the working directory
        self.shown_path = checked_url(path) if is_url(path) else local
        self.config_path = self.path / "config.yaml"
        self.summary_path = self.path / "summary.json"
        self.policy_path = self.path / "policy"
        self.best_policy_path = self.path / "policy-best"
        self.code_path = self.path / "code"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = Log(self.path / "metrics.jsonl")
        self.events = Log(self.path / "events.jsonl")
        self.format_version = FORMAT_VERSION
        self._lock: lock.WriterLock | None = None
        self._secrets: tuple[bytes, Secrets] | None = None

    @staticmethod
    def holds_run(path: str | os.PathLike[str]) -> bool:
        if is_url(path):
            return _MARKER in storage.stored_files(checked_url(path))
        return (Path(path).expanduser() / _MARKER).is_file()

    @classmethod
    def owns(cls, file: Path) -> bool:
        """Whether a file is, or would be, one of a run's own or part of a saved policy."""
        file = file.resolve()
        for run in (cls(parent) for parent in file.parents if cls.holds_run(parent)):
            places = (*run._contents(), run.path / _MARKER)
            if file in places or (file.exists() and any(map(file.is_relative_to, places))):
                return True
        is_saved = any(file.parent.glob("arrays-*.safetensors")) and file.with_name("state.json").is_file()
        return is_saved and (file.name in ("state.json", _MARKER) or file.match("arrays-*.safetensors"))

    @classmethod
    def check_free(cls, path: str | os.PathLike[str]) -> None:
        """Refuses a place that `create` would, without making anything."""
        run = cls(path)
        if is_url(path):
            if _MARKER in (names := storage.stored_files(checked_url(path))):
                raise _taken(run.shown_path)
            if "study.json" in names or "state.json" in names:
                raise InputError(f"{run.shown_path} holds a study or a saved policy. Use another --out.")
            return
        if run.path.exists() and not run.path.is_dir():
            raise InputError(f"{path} is a file, but a run needs a folder. Use another --out.")
        if cls.holds_run(path):
            lock.acquire(run.path).release()  # names the process that is writing it, if one is
            raise _taken(path)
        if cls.owns(run.path / _MARKER):
            raise InputError(f"{path} holds a saved policy, or is a part of a run. Use another --out.")
        if (run.path / "study.json").exists():
            raise InputError(f"{path} holds a study. Use another --out.")
        if SeedsFolder.holds_seeds(run.path):
            raise InputError(f"{path} holds seeds. Continue them with --seeds and --resume, or use another --out.")
        if taken := [own.name for own in run._contents() if own.exists()]:
            raise InputError(f"{path} has {', '.join(taken)}, which a run would overwrite. Use another --out.")

    @classmethod
    def create(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """A new run, locked for writing."""
        run = cls(path := storage.url_of(path) or path)
        try:
            cls.check_free(path)
            run._lock = storage.writer_lock(path)
            if cls.holds_run(run.path):
                raise _taken(path)
            write_atomically(run.path / _MARKER, strict_json({"format_version": FORMAT_VERSION}))
        except OSError as error:
            run.close()
            raise InputError(f"{path} cannot be written: {error.strerror}. Use another --out.") from None
        except InputError:
            run.close()
            raise
        return run

    @classmethod
    def open(cls, path: str | os.PathLike[str], write: bool = False) -> "RunFolder":
        if not write:
            run = cls(storage.local_path(path))
            run.shown_path = cls(path).shown_path
            run._read_version()
            return run
        run = cls(path := storage.url_of(path) or path)
        if not cls.holds_run(path):
            cls.open(path)  # says why not, unless it lies within a stored study
            raise InputError(f"{path} is a part of a study. Go on with the study, or `steadyrl download` the run.")
        try:
            run._lock = storage.writer_lock(path)
            run._read_version()
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}. Copy the run elsewhere.") from None
        except InputError:
            run.close()
            raise
        return run

    def _read_version(self) -> None:
        path = self.shown_path
        if not self.holds_run(self.path):
            raise InputError(storage.with_urls(f"{path} {_why_no_run(self.path)}", self.path))
        try:
            self.format_version = int(_read_json(self.path / _MARKER)["format_version"])
        except (Damaged, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is not a run: its {_MARKER} is damaged or belongs to another program.") from None
        refuse_newer(path, self.format_version, FORMAT_VERSION)

    def write_config(self, data: Mapping[str, Any]) -> None:
        text = to_yaml(data)
        with explaining_disk_errors(self.config_path):
            write_atomically(self.config_path, text)
        self._secrets = text.encode(), Secrets(data)
        if self.format_version < FORMAT_VERSION:
            self.write_given_keys(self.read_given_keys())

    def read_config(self) -> Document:
        """With what an earlier release left unsaid."""
        document = Document.read(self.config_path)
        unsaid = later_settings(document.data)
        if self.format_version < FORMAT_VERSION and (policies := self._saved_policies()):
            unsaid |= config_overrides(document.data, policies)
        return document.overridden(unsaid, f"{document.origins['']}:1") if unsaid else document

    def write_given_keys(self, keys: list[str]) -> None:
        """Those that the user's config had, so that a repeated command can tell which have been deleted since."""
        with explaining_disk_errors(self.path / _MARKER):
            write_atomically(self.path / _MARKER, strict_json({"format_version": FORMAT_VERSION, "given": keys}))
        self.format_version = FORMAT_VERSION

    def read_given_keys(self) -> list[str]:
        return _read_json(self.path / _MARKER).get("given", [])

    def write_summary(self, data: Mapping[str, Any]) -> None:
        with explaining_disk_errors(self.summary_path):
            write_atomically(self.summary_path, strict_json(data, indent=2) + "\n")

    def read_summary(self) -> dict[str, Any]:
        """Empty until one is written."""
        return _read_json(self.summary_path) if self.summary_path.exists() else {}

    def is_being_written(self) -> bool:
        return lock.is_held(self.path)

    def set_aside(self, policy: Path, steps: int) -> Path:
        """Copies a saved policy that is about to be replaced by no better one."""
        names = (policy.with_name(f"{policy.name}-step-{steps}{f'-{n}' * (n > 1)}") for n in itertools.count(1))
        with explaining_disk_errors(policy):
            return shutil.copytree(policy, next(name for name in names if not name.exists()))

    def secrets(self) -> Secrets:
        """Those in the config, as it is on disk now."""
        text = self.config_path.read_bytes() if self.config_path.exists() else b""
        if self._secrets is None or self._secrets[0] != text:
            self._secrets = text, Secrets(Document.read(self.config_path).data if text else {})
        return self._secrets[1]

    @property
    def is_locked(self) -> bool:
        return self._lock is not None and self._lock.is_held

    @property
    def upload_seconds(self) -> float:
        return self._lock.upload_seconds if self._lock else math.inf

    def upload(self) -> str | None:
        """Starts to send the run to its store, if it has one. Returns news of an outage."""
        return self._lock.upload() if self._lock else None

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def relock(self) -> bool:
        """False if another writer has had the run since `unlock`."""
        return self._lock is not None and self._lock.reclaim()

    def close(self) -> None:
        self.unlock()
        self._lock = None

    def _saved_policies(self) -> dict[str, Any] | None:
        with suppress(Damaged):
            return upgraded_policies(load_state(self.policy_path))
        with suppress(InputError):
            return self.checkpoints.latest()[1]["policy"]
        return None

    def _contents(self) -> list[Path]:
        files = [self.config_path, self.summary_path, self.metrics.path, self.events.path, self.path / INITIAL_WEIGHTS]
        return [*files, self.policy_path, self.best_policy_path, self.code_path, self.checkpoints.folder]


def fresh_path(title: str) -> Path:
    """A new folder in runs/, named for the end of `title` and the time."""
    name = re.sub(r"[^\w.-]+", "", re.split("[:/]", title)[-1]) + time.strftime("-%Y%m%d-%H%M%S")
    paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _taken(path: str | os.PathLike[str]) -> InputError:
    remedy = "Continue it with --resume (in Python, resume=True), or use another --out."
    return InputError(f"{path} already holds a run. {remedy}")


def _why_no_run(path: Path) -> str:
    if not path.exists():
        if RunFolder.holds_run(usual := Path("runs", path.name)):
            return f"does not exist. Did you mean {usual}?"
        zips = [it.name for it in path.parent.glob("*.zip")]  # Stable-Baselines3 adds that ending unasked
        return f"does not exist.{suggestion(path.name, [*_runs_in(path.parent), *zips])}"
    if outer := next((parent for parent in path.parents if RunFolder.holds_run(parent)), None):
        return f"is a part of a run. Give the run's folder: {outer}"
    if any(path.glob("manifests/*.json")) and (path / "objects").is_dir():
        return f"is in the format of an object store. Give it as file://{path}"
    if SeedsFolder.holds_seeds(path) and (inner := _runs_in(path)):
        return f"is a folder of seeds, and this takes one run. Give one of them, such as {path / inner[0]}"
    if inner := _runs_in(path):
        return f"is not a run, but it holds some. Give one of them, such as {path / inner[-1]}"
    return f"is not a run: it has no {_MARKER}. Give the folder that `steadyrl train` wrote."


def _runs_in(folder: Path) -> list[str]:
    return sorted(marker.parent.name for marker in folder.glob(f"*/{_MARKER}"))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise Damaged(f"{path} is damaged: it is not JSON.") from None
