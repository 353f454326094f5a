"""One writer to a run. The operating system holds the lock, so it ends with its process, however that dies.

A forked child neither keeps the lock alive nor releases it: filelock sees to that.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from steadyrl.core.errors import InputError

_PATIENCE_SECONDS = 0.5  # a reader's look takes the lock for an instant


class WriterLock:
    def __init__(self, folder: Path) -> None:
        self._lock = _file_lock(folder)
        holder = folder / ".writer"
        try:
            self._lock.acquire(timeout=_PATIENCE_SECONDS)
        except Timeout:
            name = "another process"
            with suppress(OSError):
                name = holder.read_text() or name
            raise InputError(f"{folder} is being written by {name}. Stop that one, or use another --out.") from None
        holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")

    def release(self) -> None:
        self._lock.release()


def is_held(folder: Path) -> bool:
    try:
        with _file_lock(folder).acquire(timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a folder that we may only read
        return False


def _file_lock(folder: Path) -> FileLock:
    return FileLock(folder / ".lock", thread_local=False)
