"""What a process needs in order to give each piece of work a fork of its own, and to clean up after it."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import psutil

from steadyrl.workers import system

_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_libc = None if sys.platform == "win32" else ctypes.CDLL(None)
_fflush: Any = getattr(_libc, "fflush", None)


def fork() -> int:
    """As `os.fork`, on Linux. Like a worker, the child outlasts a job's signals but not its parent."""
    handler = signal.getsignal(signal.SIGTERM)  # a worker's forks lose it
    if not (pid := os.fork()):
        signal.signal(signal.SIGTERM, handler)
        system.die_with_parent()
    return pid


def uncopied_resources() -> set[str]:
    """What a fork would share with this process or lack, in words. A GPU in use shows as both files and threads."""
    if not (pid := os.fork()):  # OpenBLAS stops its threads before a fork, and starts them again when it needs them
        os._exit(0)
    os.waitpid(pid, 0)
    here = psutil.Process()
    found = {f"a thread ({thread.id})" for thread in here.threads() if thread.id != here.pid}
    found |= {f"a process ({child.pid})" for child in here.children()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # that of the listing itself
            if (name := str(descriptor.readlink())) not in ("/dev/null", "/dev/urandom"):
                found.add(f"an open file ({name})")
    regions = (line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines())
    return found | {f"shared memory ({region[0]})" for region in regions if region[1] == "rw-s"}


def prepare_to_fork() -> None:
    """Leaves forks nothing of this process's to finish, and no reason to touch its memory."""
    _flush_files()
    atexit._clear()
    gc.freeze()


def exit_normally() -> NoReturn:
    """A fork must not return into its parent's code, so it takes the interpreter's last steps itself."""
    try:
        threads: Any = threading
        threads._shutdown()  # waits for those that are not daemons
        atexit._run_exitfuncs()
        _flush_files()
    finally:
        os._exit(0)


def die_of(status: int) -> NoReturn:
    """Ends this process in the way that a child ended."""
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def kill_adopted() -> None:
    """Ends what a child that is gone had started. Linux hands those to this process, a generation at a time."""
    with contextlib.suppress(ChildProcessError):
        while sys.platform == "linux":
            if not os.waitpid(-1, os.WNOHANG)[0] and not system.kill_children():
                return


def _flush_files() -> None:
    """The collector lists only what was made since `gc.freeze`."""
    for file in (*(each for each in gc.get_objects() if type(each) in _BUFFERED_FILES), sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # it may be closed
            file.flush()
    if _fflush:
        _fflush(None)
