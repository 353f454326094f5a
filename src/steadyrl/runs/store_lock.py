"""The one writer of a run in an object store: takes the lease, fetches the working copy, and keeps it uploaded."""

import math
import os
import shutil
import socket
import time
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from steadyrl.core.errors import InputError, RunError, SteadyError
from steadyrl.core.signals import JOB_SIGNALS, handled_by
from steadyrl.runs import lock
from steadyrl.runs.copies import ALL_SENT, REPLACED, WRITING, copy_of, download_files, is_source, make_copy
from steadyrl.runs.locating import locate, manifest_or_plain, places_in
from steadyrl.runs.store import RELEASED, Manifest, Store, Unreachable, Writer, travels
from steadyrl.runs.uploader import BEATS_A_LEASE, COPY_ID, Lost, Uploader, note_manifest
from steadyrl.workers import Worker, WorkerDied, WorkerError, open_pool

_LEASE, _USUAL_LEASE_SECONDS = "STEADYRL_LEASE_SECONDS", 30.0
_LEASES_TO_START = 4  # how long a job that has not begun waits out an outage
_T = TypeVar("_T")


class StoreLock(lock.WriterLock):
    """Also holds a lease on the store. The working copy starts as the store has it, and is all there by `release`."""

    def __init__(self, url: str) -> None:
        self._store, self._lease_seconds = Store(url), _lease_seconds()
        make_copy(folder := copy_of(url, WRITING), url)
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
                (self._folder / ALL_SENT).touch()
        finally:
            self._end()

    def reclaim(self) -> bool:
        if self.is_held:
            return True
        if not (self._folder / ALL_SENT).exists() or not super().reclaim():
            return False
        with suppress(Unreachable), self._store.explaining():  # or else the uploader finds out
            if self._store.manifest().writer != self._writer:
                self._end()
                return False
        (self._folder / ALL_SENT).unlink()
        self._call("status", 0)
        return True

    def _take_over(self) -> None:
        new_id, all_sent = uuid.uuid4().hex, (self._folder / ALL_SENT).exists()
        manifest = with_retries(self._store, partial(self._claim, new_id))
        assert manifest.writer is not None
        self._writer = manifest.writer
        self._call("status", 0)  # the heartbeat must not wait for a long download
        (self._folder / ALL_SENT).unlink(missing_ok=True)
        if self._writer.copy_id == new_id:
            if (self._folder / COPY_ID).exists() and not (all_sent and manifest.files):
                self._set_aside()
            (self._folder / COPY_ID).unlink(missing_ok=True)
            with_retries(self._store, lambda: download_files(self._store.url, manifest.files, self._folder))
            note_manifest(self._folder, self._writer, manifest.number)

    def _claim(self, new_id: str) -> Manifest:
        """If this copy was the last to be uploaded, the local lock proves that its writer is gone."""
        newest = manifest_or_plain(self._store)
        if "" in newest.files:
            raise InputError(f"{self._store.url} is a file, but a run needs a folder. Use another --out.")
        if not newest.files and (outer := locate(self._store.url, anything=True)[0]) != self._store.url:
            raise InputError(f"{self._store.url} is a part of {outer}. Use another --out, or `steadyrl download` it.")
        if not newest.files and (inner := places_in(self._store.url)) != [self._store.url]:
            raise InputError(f"{self._store.url} holds runs, such as {inner[-1]}. Name a new folder beside that one.")
        while True:
            own = newest.writer if is_source(self._folder, newest) else None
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
            shutil.rmtree(aside := self._folder / REPLACED, ignore_errors=True)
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


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt


def with_retries(store: Store, attempt: Callable[[], _T]) -> _T:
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


def _lease_seconds() -> float:
    text = os.environ.get(_LEASE, "").strip()
    with suppress(ValueError):
        if 0 < (seconds := float(text or _USUAL_LEASE_SECONDS)) <= 3600:
            return seconds
    raise InputError(f"{_LEASE} is {text!r}. Set it to a number of seconds up to 3600, or leave it unset.")


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
