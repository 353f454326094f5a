"""Sends snapshots of a local folder to its store, and keeps the writer's lease alive.

It runs in a process of its own: a thread would take the interpreter from training, and botocore draws from the global
random generator, as some envs do.
"""

import copy
import os
import shutil
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from steadyrl.core.errors import InputError, RunError, SteadyError
from steadyrl.runs.files import write_atomically
from steadyrl.runs.store import MARKERS, RELEASED, Manifest, Part, Store, Writer, read_parts, sha256, travels

BEATS_A_LEASE = 6
COPY_ID = ".copy-id"  # under which the folder is uploaded, and the number of the last manifest that it may have sent
_STAGING = ".uploading"
_Signature = tuple[int, int, int]  # a file's inode, modification time and size


class Lost(RunError):
    """This job may write the store no more: another does, or the local folder has been deleted."""


@dataclass(frozen=True)
class _Snapshot:
    """Hard links: they cost no copy, and outlast the pruning of a checkpoint that is still on its way."""

    folder: Path
    files: dict[str, tuple[Path, _Signature]]
    is_last: bool


class Uploader:
    """A snapshot that has not been sent yet gives way to a newer one, so an outage piles nothing up."""

    def __init__(self, store: Store, folder: Path, writer: Writer) -> None:
        self._store, self._folder, self._writer = store, folder, writer
        self._manifest: Manifest | None = None
        self._keys: dict[str | None, str] = {}  # of the parts that the store has, by checksum
        self._sent: dict[str, tuple[_Signature, list[Part]]] = {}
        self._used: set[str] = set()  # by any manifest since the last pruning: a reader may still be fetching them
        self._pruned_at = time.monotonic()
        self._problem: SteadyError | None = None
        self._waiting: _Snapshot | None = None
        self._change = threading.Condition()
        self._ending, self._done = threading.Event(), threading.Event()
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self._heart.start()
        threading.Thread(target=self._keep_sending, daemon=True).start()

    def offer(self, is_last: bool) -> tuple[bool, SteadyError | None]:
        """Takes a snapshot, during which the caller must not write. It does not wait for the store."""
        (staging := self._folder / _STAGING / uuid.uuid4().hex).mkdir(parents=True)
        snapshot = _Snapshot(staging, _linked(self._folder, "", staging), is_last)
        with self._change:
            dropped, self._waiting = self._waiting, snapshot
            self._change.notify()
        _discard(dropped)
        return self.status(0)

    def status(self, seconds: float) -> tuple[bool, SteadyError | None]:
        """Whether the last snapshot is in the store, and why the latest attempt failed, if it did."""
        return self._done.wait(seconds), self._problem

    def close(self) -> None:
        self._ending.set()
        with self._change:
            self._change.notify()

    def _keep_beating(self) -> None:
        store = None
        while not self._ending.is_set():
            try:
                with self._store.explaining():
                    store = store or copy.deepcopy(self._store)  # a connection that is not thread-safe is made anew
                    store.beat(self._writer)
                    self._expect_ours(store.manifest(self._manifest))
            except Lost as error:
                self._give_up(error)
            except SteadyError:
                pass  # only an upload that fails is worth telling
            self._ending.wait(self._writer.lease_seconds / BEATS_A_LEASE)

    def _keep_sending(self) -> None:
        snapshot: _Snapshot | None = None
        while not self._ending.is_set():
            if snapshot:  # it has just failed
                self._ending.wait(self._writer.lease_seconds / BEATS_A_LEASE)
            with self._change:
                while not (snapshot or self._waiting or self._ending.is_set()):
                    self._change.wait()
                dropped, snapshot, self._waiting = self._waiting and snapshot, self._waiting or snapshot, None
            _discard(dropped)
            if snapshot is None or self._ending.is_set():
                return
            try:
                with self._store.explaining():
                    self._send(snapshot)
            except Lost as error:
                self._give_up(error)
            except SteadyError as error:
                self._problem = self._problem if self._ending.is_set() else error
            else:
                self._problem = self._problem if self._ending.is_set() else None
                self._tidy(snapshot)
                snapshot = None

    def _send(self, snapshot: _Snapshot) -> None:
        newest = self._expect_ours(self._store.manifest(self._manifest))
        if not MARKERS.isdisjoint(newest.files.keys() - snapshot.files.keys()):
            raise Lost(f"The working copy of {self._store.url} was deleted. Resume from the store.")
        self._keys |= _keys_of(newest)
        self._used |= {part.key for parts in newest.files.values() for part in parts}

        def send(name: str) -> tuple[_Signature, list[Part]]:
            link, signature = snapshot.files[name]
            if name in self._sent and self._sent[name][0] == signature:
                return self._sent[name]
            return signature, [self._part(content) for content in read_parts(link, signature[-1])]

        sent = dict(zip(snapshot.files, self._store.each(send, snapshot.files)))
        files = {name: parts for name, (_, parts) in sent.items()}
        while files != newest.files:  # twice if an earlier attempt's manifest has landed late
            note_manifest(self._folder, self._writer, newest.number + 1)
            newest = self._expect_ours(self._store.commit(newest, self._writer, files))
        self._manifest, self._sent, self._keys = newest, sent, _keys_of(newest)

    def _part(self, content: bytes) -> Part:
        if (digest := sha256(content)) not in self._keys:
            self._keys[digest] = self._store.put_part(self._writer, content)
        return Part(self._keys[digest], digest)

    def _tidy(self, snapshot: _Snapshot) -> None:
        """A store that lets nothing be deleted still holds the run."""
        assert self._manifest is not None
        _discard(snapshot)
        if snapshot.is_last or time.monotonic() - self._pruned_at > self._writer.lease_seconds:
            used = {part.key for parts in self._manifest.files.values() for part in parts}
            with suppress(Exception):
                self._store.prune(self._manifest, used if snapshot.is_last else used | self._used)
            self._used, self._pruned_at = set(), time.monotonic()
        if snapshot.is_last:
            self._ending.set()
            self._heart.join()
            with suppress(Exception):  # the lease then runs out instead
                self._store.beat(self._writer, RELEASED)
            self._done.set()

    def _expect_ours(self, newest: Manifest) -> Manifest:
        if newest.writer is None:
            raise InputError(f"{self._store.url} has been deleted.")
        if newest.writer != self._writer:
            raise Lost(f"{self._store.url} has been taken over by {newest.writer.name}.")
        return newest

    def _give_up(self, error: Lost) -> None:
        self.close()
        self._problem = error


def note_manifest(folder: Path, writer: Writer, number: int) -> None:
    """Before it is written. An old image of the disk then shows itself by a lower number than the store's."""
    with suppress(OSError):  # a full disk must not hold up the upload
        write_atomically(folder / COPY_ID, f"{writer.copy_id} {number}")


def _keys_of(manifest: Manifest) -> dict[str | None, str]:
    return {part.sha256: part.key for parts in manifest.files.values() for part in parts}


def _discard(snapshot: _Snapshot | None) -> None:
    if snapshot:
        shutil.rmtree(snapshot.folder, ignore_errors=True)


def _linked(root: Path, prefix: str, staging: Path) -> dict[str, tuple[Path, _Signature]]:
    """A study's runs write on meanwhile, so each is linked until it is the same before and after.

    It is then as a kill could have left it. Sizes are taken last, since a checkpoint counts on the rows before it.
    """
    while True:
        names, runs = before = _scan(root, prefix)
        links = {name: staging / uuid.uuid4().hex for name in names}
        for name in names:
            try:
                os.link(root / name, links[name])
            except FileNotFoundError:
                del links[name]
        if not prefix or _scan(root, prefix) == before:
            break
    stats = {name: link.stat() for name, link in links.items()}
    files = {name: (links[name], (it.st_ino, it.st_mtime_ns, it.st_size)) for name, it in stats.items()}
    return files | {name: file for run in runs for name, file in _linked(root, run, staging).items()}


def _scan(root: Path, prefix: str) -> tuple[dict[str, int], list[str]]:
    """The inode of each file under `prefix`, and the runs within it, whose files are left out."""
    files: dict[str, int] = {}
    runs, waiting = [], [prefix]
    while waiting:
        folder = waiting.pop()
        with suppress(FileNotFoundError):
            entries = {folder + it.name: it for it in os.scandir(root / folder) if travels(folder + it.name)}
            if folder != prefix and f"{folder}run.json" in entries:
                runs.append(folder)
                continue
            files |= {name: it.inode() for name, it in entries.items() if it.is_file(follow_symlinks=False)}
            waiting += [f"{name}/" for name, it in entries.items() if it.is_dir(follow_symlinks=False)]
    return files, runs
