"""One writer to a run. The operating system holds the lock, so it ends with its process, however that dies.

A forked child neither keeps the lock alive nor releases it: filelock sees to that. Where the file system has no locks,
a file stands for one, and only the host of a dead writer can tell that it is stale.
"""

import errno
import math
import os
import socket
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from steadyrl.core.errors import InputError

_PATIENCE_SECONDS = 0.5  # a reader's look takes the lock for an instant
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_HOLDER, _SOFT_LOCK = ".holder", ".soft.lock"


class WriterLock:
    upload_seconds = math.inf  # how often `upload` should be called

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, acquire(folder)
        self._holder = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}"
        (folder / _HOLDER).write_text(self._holder)

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    def upload(self) -> str | None:
        """Says that the folder is whole now, for one that is kept in a store. Returns news of an outage."""
        return None

    def release(self) -> None:
        self._lock.release()

    def reclaim(self) -> bool:
        """Takes the lock again after `release`, unless another writer has had it since."""
        if not self.is_held:
            with suppress(Timeout, OSError):
                self._lock.acquire(timeout=_PATIENCE_SECONDS)
            if _holder_of(self._folder) != self._holder:
                self.release()
        return self.is_held


def is_held(folder: Path) -> bool:
    try:
        _acquired(folder, 0).release()
    except Timeout:
        return True
    except OSError:  # a folder that we may only read
        pass
    return False


def acquire(folder: Path) -> BaseFileLock:
    try:
        return _acquired(folder, _PATIENCE_SECONDS)
    except Timeout as error:
        name = _holder_of(folder).partition("\n")[0] or "another process"
        if Path(error.lock_file).name == _SOFT_LOCK:
            raise InputError(
                f"{folder} was being written by {name}, and its file system has no locks to tell whether it still is. "
                f"If that process has ended, delete {folder / _SOFT_LOCK}. Or else use another --out."
            ) from None
        is_ours = name == f"process {os.getpid()} on {socket.gethostname()}"
        remedy = "That is this one: close() what has it open" if is_ours else "Stop that one"
        raise InputError(f"{folder} is being written by {name}. {remedy}, or use another --out.") from None


def _acquired(folder: Path, seconds: float) -> BaseFileLock:
    lock: BaseFileLock = FileLock(folder / ".lock", thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lock = SoftFileLock(folder / _SOFT_LOCK, thread_local=False)
        lock.acquire(timeout=seconds)
    return lock


def _holder_of(folder: Path) -> str:
    try:
        return (folder / _HOLDER).read_text()
    except (OSError, ValueError):
        return ""
