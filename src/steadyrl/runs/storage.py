"""Turns a URL into a local folder: a downloaded copy to read, or a working copy that is uploaded as it is written.

Whatever takes a run or a study calls `local_path` to read it, or `working_path` and `writer_lock` to write it.
All three take a path too.
"""

import math
import os
import re
import shutil
import socket
import time
import uuid
import warnings
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from filelock import FileLock

from steadyrl.core import documents
from steadyrl.core.errors import Damaged, InputError, RunError, SteadyError, suggestion
from steadyrl.core.signals import JOB_SIGNALS, handled_by
from steadyrl.core.urls import checked_url, copies_root, is_url
from steadyrl.runs import lock
from steadyrl.runs.files import explaining_disk_errors, write_atomically
from steadyrl.runs.store import RELEASED, Files, Manifest, Store, Unreachable, Writer, sha256, travels
from steadyrl.runs.uploader import BEATS_A_LEASE, COPY_ID, Lost, Uploader, note_manifest
from steadyrl.workers import Worker, WorkerDied, WorkerError, open_pool

Place = str | os.PathLike[str]

_LEASE, _USUAL_LEASE_SECONDS = "STEADYRL_LEASE_SECONDS", 30.0
_LEASES_TO_START = 4  # how long a job that has not begun waits out an outage
_DOWNLOAD_ATTEMPTS = 5
_WRITING, _READING = "writing", "reading"
# In a copy: what it is a copy of, whether the store has all of it, and what gave way to the store's files.
_URL, _ALL_SENT, _REPLACED = ".url", ".all-sent", ".replaced"
_OWN_FILE = re.compile(r"(run|study|state|summary)\.json|config\.yaml|(metrics|events|trials)\.jsonl|arrays-.*")
_LONGEST_NAME = 200  # in bytes, which leaves room for that of a lock beside it
_T = TypeVar("_T")


def local_path(place: Place, *, checkpoints: bool = True) -> Path:
    """A URL is downloaded, without replay buffers. It may lead to a part of a run or study, such as a trial."""
    if not is_url(place):
        return Path(place).expanduser()
    url = checked_url(place)
    if _is_written_here(url):
        return _copy_of(url, _WRITING)
    root, inner, files = _locate(url)
    if not files:
        raise InputError(f"{url} {_why_nothing(url)}")
    if _is_written_here(root):
        return _copy_of(root, _WRITING) / inner
    # A config needs the code beside it.
    top, is_file = inner.rpartition("/")[0] if inner in files else inner, inner in files
    unwanted = re.compile("(^|/)checkpoints/" + ("segments/" if checkpoints and not is_file else ""))
    folder = _copy_of(root, _READING)
    with explaining_disk_errors(folder):
        _make(folder, None if "" in files else root)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            _download(root, files, folder, lambda name: _is_under(name, top) and not unwanted.search(name))
    return folder / inner


def read_source(source: Place) -> documents.Document:
    """A config by its URL, such as a stored study's best.yaml; or by whatever else names one."""
    return documents.read_source(local_path(source) if is_url(source) else source)


def places_in(place: Place) -> list[Place]:
    """The runs and studies directly under a URL that is none itself. Anything else stays as it is."""
    if not is_url(place) or _locate(url := checked_url(place))[2]:
        return [place]
    store = Store(url)
    with store.explaining():
        inner = [f"{url}/{name}" for name in store.names()]
        held = store.each(lambda it: not {"run.json", "study.json"}.isdisjoint(_files_at(Store(it))), inner)
    return [it for it, holds in zip(inner, held) if holds] or [place]


def download(place: Place, folder: Place) -> None:
    """All of it, as an ordinary folder."""
    target = Path(folder).expanduser()
    if not is_url(place) or is_url(folder):
        raise InputError("Give a URL and then a folder, as in: steadyrl download s3://bucket/runs/first runs/first")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{folder} is not empty. Name a new folder.")
    root, inner, files = _locate(url := checked_url(place))
    if not files or inner in files:
        raise InputError(f"{url} {'is a file. Give its folder.' if files else _why_nothing(url)}")
    partial_folder = target.absolute().with_name(f".{target.absolute().name}.partial")
    try:
        partial_folder.mkdir(parents=True, exist_ok=True)
        _download(root, files, partial_folder, lambda name: _is_under(name, inner))
        (partial_folder / inner).replace(target)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None
    shutil.rmtree(partial_folder, ignore_errors=True)


def write_file(place: Place, content: bytes, keep: Callable[[bytes], Iterable[str]]) -> None:
    """Never over a folder, or a run's own file. What was there is kept under the first free name that `keep` gives."""
    store = Store(url := checked_url(place))
    parent, _, name = url.rpartition("/")
    with store.explaining():
        if store.names():
            raise InputError(f"{url} is a folder. Name a file to write.")
        _, inner, files = _locate(url)
        if inner or (_OWN_FILE.fullmatch(name) and _files_at(Store(parent))):
            raise InputError(f"{url} is among the files that a run or a saved policy consists of. Name another place.")
        if files and (earlier := store.get("")) != content:
            folder = Store(parent)
            taken = folder.names()
            if kept := next((it for it in keep(earlier) if it not in taken), None):
                folder.put(kept, earlier)
                _warn(f"{url} held something else, which is kept as {kept}.")
        store.put("", content)


def url_of(place: Place) -> str | None:
    """Also that of a local copy, so that whoever is handed one cannot write to it behind the store's back."""
    if is_url(place):
        return checked_url(place)
    url, path = _read(Path(place).expanduser() / _URL), Path(place).expanduser()
    return url if url and path.resolve() in (_copy_of(url, _WRITING), _copy_of(url, _READING)) else None


def with_urls(message: str, path: Path) -> str:
    """Names `path`, and the folders around it, as the user knows them."""
    folder = next((it for it in (path, *path.parents) if url_of(it)), None)
    return message.replace(str(folder), str(url_of(folder))) if folder else message


def working_path(place: Place) -> Path:
    """Where it is written. For a URL, nothing there can be relied on until `writer_lock` has returned."""
    url = url_of(place)
    return _copy_of(url, _WRITING) if url else Path(place).expanduser().absolute()


def stored_files(url: str) -> Container[str]:
    """Those that a writer would start with."""
    manifest = _patiently(store := Store(url), lambda: _manifest_or_plain(store))
    folder = _copy_of(url, _WRITING)
    return {path.name for path in folder.iterdir()} if _is_source(folder, manifest) else manifest.files


def writer_lock(place: Place) -> lock.WriterLock:
    """Makes the folder too."""
    if url := url_of(place):
        return StoreLock(url)
    (folder := working_path(place)).mkdir(parents=True, exist_ok=True)
    return lock.WriterLock(folder)


class StoreLock(lock.WriterLock):
    """Also holds a lease on the store. The working copy starts as the store has it, and is all there by `release`."""

    def __init__(self, url: str) -> None:
        self._store, self._lease_seconds = Store(url), _lease_seconds()
        _make(folder := _copy_of(url, _WRITING), url)
        super().__init__(folder)
        self.upload_seconds = self._lease_seconds / 2
        self._pool = open_pool("inline" if "memory" in self._store.fs.protocol else "process")
        self._uploader: Worker | None = None
        self._is_failing = self._is_lost = self._is_ending = False
        try:
            self._take_over()
        except BaseException:
            self._end()
            raise

    def upload(self) -> str | None:
        problem = self._call("offer", False)[1] if self.is_held and not self._is_lost else None
        was_failing, self._is_failing = self._is_failing, problem is not None
        if problem and not was_failing:
            return f"{problem} Training goes on in {self._folder}, which is uploaded once that works again."
        return None

    def release(self) -> None:
        """Waits as long as an outage lasts, since the disk may be gone once the job has ended."""
        if not self.is_held:
            return
        try:
            if not self._is_lost:
                self._send_the_rest()
                (self._folder / _ALL_SENT).touch()
        finally:
            self._end()

    def reclaim(self) -> bool:
        if self.is_held:
            return True
        if not (self._folder / _ALL_SENT).exists() or not super().reclaim():
            return False
        with suppress(Unreachable), self._store.explaining():  # or else the uploader finds out
            if self._store.manifest().writer != self._writer:
                self._end()
                return False
        (self._folder / _ALL_SENT).unlink()
        self._call("status", 0)
        return True

    def _take_over(self) -> None:
        new_id, all_sent = uuid.uuid4().hex, (self._folder / _ALL_SENT).exists()
        manifest = _patiently(self._store, partial(self._claim, new_id))
        assert manifest.writer is not None
        self._writer = manifest.writer
        self._call("status", 0)  # the heartbeat must not wait for a long download
        (self._folder / _ALL_SENT).unlink(missing_ok=True)
        if self._writer.copy_id == new_id:
            if (self._folder / COPY_ID).exists() and not (all_sent and manifest.files):
                self._set_aside()
            (self._folder / COPY_ID).unlink(missing_ok=True)
            _patiently(self._store, lambda: _download(self._store.url, manifest.files, self._folder, lambda _: True))
            note_manifest(self._folder, self._writer, manifest.number)

    def _claim(self, new_id: str) -> Manifest:
        """If this copy was the last to be uploaded, the local lock proves that its writer is gone."""
        newest = _manifest_or_plain(self._store)
        if "" in newest.files:
            raise InputError(f"{self._store.url} is a file, but a run needs a folder. Use another --out.")
        if not newest.files and (outer := _locate(self._store.url, anything=True)[0]) != self._store.url:
            raise InputError(f"{self._store.url} is a part of {outer}. Use another --out, or `steadyrl download` it.")
        if not newest.files and (inner := places_in(self._store.url)) != [self._store.url]:
            raise InputError(f"{self._store.url} holds runs, such as {inner[-1]}. Name a new folder beside that one.")
        while True:
            own = newest.writer if _is_source(self._folder, newest) else None
            if newest.writer and not own and newest.writer.copy_id != new_id:
                newest = self._wait_for_lease(newest)
            writer = Writer(
                copy_id=own.copy_id if own else new_id,
                epoch=newest.number + 1,
                name=f"process {os.getpid()} on {socket.gethostname()}",
                lease_seconds=self._lease_seconds,
            )
            if own:
                note_manifest(self._folder, writer, writer.epoch)
            if (newest := self._store.commit(newest, writer, newest.files)).writer == writer:
                return newest

    def _wait_for_lease(self, newest: Manifest) -> Manifest:
        """By this machine's clock alone, so that clocks need not agree."""
        other = newest.writer
        assert other is not None
        first, deadline = self._store.heartbeat(other), time.monotonic() + other.lease_seconds
        if first != RELEASED:
            message = f"{self._store.url} was last written by {other.name}, which may still be running."
            _warn(f"{message} Waiting up to {other.lease_seconds:g} s for a sign of life.")
        while (beat := self._store.heartbeat(other)) == first != RELEASED and time.monotonic() < deadline:
            time.sleep(other.lease_seconds / BEATS_A_LEASE / 4)
        now = self._store.manifest(newest)
        if now.writer != other or (beat != RELEASED and (beat != first or now.number != newest.number)):
            name = (now.writer or other).name
            raise InputError(f"{self._store.url} is being written by {name}. Stop that one, or use another --out.")
        return now

    def _set_aside(self) -> None:
        if own := [path for path in self._folder.iterdir() if travels(path.name)]:
            shutil.rmtree(aside := self._folder / _REPLACED, ignore_errors=True)
            aside.mkdir()
            for path in own:
                path.rename(aside / path.name)
            _warn(f"{self._store.url} is not as this machine last had it. What this machine had is in {aside}.")

    def _send_the_rest(self) -> None:
        self._is_ending = True
        is_done, problem = self._call("offer", True)
        while not is_done and problem is None:
            is_done, problem = self._call("status", 0.5)
        if is_done:
            return
        remedy = f"All of it is in {self._folder}. To upload it later, resume it on this machine."
        _warn(f"{problem} Waiting for it, until Ctrl-C. {remedy}")
        deadline = time.monotonic() + self._lease_seconds  # for a refusal, which may be an earlier attempt's
        with handled_by(_interrupt, JOB_SIGNALS):
            while not is_done:
                if problem and not isinstance(problem, Unreachable) and time.monotonic() > deadline:
                    raise RunError(f"{problem} {remedy}")
                is_done, problem = self._call("status", 0.5)

    def _call(self, method: str, argument: Any, *, restarts: int = 2) -> tuple[bool, SteadyError | None]:
        """An uploader that has died is replaced, and its snapshot with it."""
        if self._uploader is None:
            uploader = partial(Uploader, self._store, self._folder, self._writer)
            self._uploader = self._pool.start(uploader, name="The uploader")
        try:
            self._uploader.submit(method, argument)
            while self._uploader.pending:  # more than one after an interrupt
                is_done, problem = self._uploader.result()
        except WorkerDied:
            self._uploader.kill()
            self._uploader = None
            if not restarts:
                raise
            method, argument = ("offer", True) if self._is_ending else (method, argument)
            return self._call(method, argument, restarts=restarts - 1)
        except WorkerError as error:
            raise RunError(f"{self._folder} cannot be uploaded: {error.summary}") from None
        if isinstance(problem, Lost):
            self._is_lost = True
            raise Lost(f"{problem} This job has overwritten nothing, and stops. Its work is in {self._folder}.")
        return is_done, problem

    def _end(self) -> None:
        if self._uploader:
            self._uploader.kill()
        self._uploader, self._is_ending = None, False
        super().release()


def _locate(url: str, *, anything: bool = False) -> tuple[str, str, Files]:
    """The URL of the stored folder that `url` lies in, the path from there, and that folder's files."""
    store = Store(url)
    with store.explaining():
        if files := _files_at(store):
            return url, "", files
        root = url
        while "//" in (root := root.rpartition("/")[0]) and not root.endswith("/"):
            with suppress(PermissionError):  # credentials may be good for one prefix only
                files, inner = Store(root).manifest().files, url[len(root) + 1 :]
                if any(anything or _is_under(name, inner) for name in files):
                    return root, inner, files
    return url, "", {}


def _manifest_or_plain(store: Store) -> Manifest:
    manifest = store.manifest()
    return manifest if manifest.writer else manifest.model_copy(update={"files": store.plain_files()})


def _files_at(store: Store) -> Files:
    return _manifest_or_plain(store).files


def _why_nothing(url: str) -> str:
    if (inner := places_in(url)) != [url]:
        return f"is not a run, but it holds some. Give one of them, such as {inner[-1]}"
    parent, _, name = url.rpartition("/")
    with suppress(Exception):
        return f"holds no run.{suggestion(name, set(Store(parent).names()) - {name}) or ' Check the URL.'}"
    return "holds no run. Check the URL."


def _download(url: str, files: Files, folder: Path, is_wanted: Callable[[str], bool]) -> None:
    """Afterwards `folder` has the wanted files, and none that the store has not."""
    store = Store(url)
    for attempts_left in reversed(range(_DOWNLOAD_ATTEMPTS)):
        with store.explaining():
            try:
                store.download({name: parts for name, parts in files.items() if is_wanted(name)}, folder)
                break
            except Damaged:  # unless its writer has moved on, and has pruned them
                earlier, files = files, _files_at(store)
                if not attempts_left or files == earlier:
                    raise
    for path in sorted(folder.rglob("*"), reverse=True):
        if travels(name := path.relative_to(folder).as_posix()) and name not in files:
            if not path.is_dir() or path.is_symlink():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()


def _patiently(store: Store, attempt: Callable[[], _T]) -> _T:
    lease, deadline = _lease_seconds(), math.inf
    while True:
        try:
            with store.explaining():
                return attempt()
        except Unreachable as error:
            if deadline == math.inf:
                deadline = time.monotonic() + _LEASES_TO_START * lease
                _warn(f"{error} Trying again for {_LEASES_TO_START * lease:g} s.")
            if time.monotonic() > deadline:
                raise Unreachable(f"{error} Check the endpoint and the network, and start again.") from None
            time.sleep(lease / BEATS_A_LEASE)


def _copy_of(url: str, purpose: str) -> Path:
    """It has the URL's own name, which loggers and reports show."""
    parent, _, name = url.rpartition("/")
    words = re.sub(r"\W+", "-", parent, flags=re.ASCII)[-60:].strip("-")
    name = re.sub(r"[^\w .=,+@~-]", lambda match: quote(match[0]), name)
    if len(name.encode()) > _LONGEST_NAME:
        name = f"{name[:40]}-{sha256(name.encode())[:16]}"
    return copies_root() / purpose / f"{words}-{sha256(parent.encode())[:8]}" / name


def _make(folder: Path, url: str | None) -> None:
    """Only for this user's eyes, whoever may read the bucket. Without a `url` it is to be a file."""
    copies_root().mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder if url else folder.parent).mkdir(parents=True, exist_ok=True)
    if url and _read(folder / _URL) != url:
        write_atomically(folder / _URL, url)


def _is_source(folder: Path, manifest: Manifest) -> bool:
    """Whether the manifest was made of this copy, which has lost nothing since, and so may be ahead of it.

    A job that was killed may have pruned checkpoints that the store still has, but nothing at the top of its folder.
    """
    copy_id, _, number = _read(folder / COPY_ID).partition(" ")
    if not (manifest.writer and manifest.writer.copy_id == copy_id and number.isdecimal()):
        return False
    names = manifest.files if (folder / _ALL_SENT).exists() else {name.partition("/")[0] for name in manifest.files}
    return int(number) >= manifest.number and all((folder / name).exists() for name in names)


def _is_written_here(url: str) -> bool:
    return (_copy_of(url, _WRITING) / COPY_ID).exists() and lock.is_held(_copy_of(url, _WRITING))


def _is_under(name: str, folder: str) -> bool:
    return not folder or f"{name}/".startswith(f"{folder}/")


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, ValueError):
        return ""


def _lease_seconds() -> float:
    text = os.environ.get(_LEASE, "").strip()
    with suppress(ValueError):
        if 0 < (seconds := float(text or _USUAL_LEASE_SECONDS)) <= 3600:
            return seconds
    raise InputError(f"{_LEASE} is {text!r}. Set it to a number of seconds up to 3600, or leave it unset.")


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt
