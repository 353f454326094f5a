"""Every call that differs between Linux, macOS and Windows."""

import contextlib
import ctypes
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Container, Iterable, Iterator, Sequence
from multiprocessing import connection, reduction
from pathlib import Path
from typing import Any

import psutil

from steadyrl.core.errors import InputError
from steadyrl.core.signals import JOB_SIGNALS

if sys.platform == "win32":
    import msvcrt
else:
    import resource

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl: Any = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def usable_cpus() -> int:
    """The CPUs that this process may use, given its affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min(allowed, cpu_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))))


def cpu_quota(membership: Path, root: Path) -> float:
    """The least quota, in CPUs, of this process's control groups (version 1 or 2) and their ancestors."""
    quotas = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((root / controllers / folder / name).read_text() for name in files).split()
                quotas.append(int(quota) / int(period) if int(quota) > 0 else math.inf)
    return min(quotas)


def start_method() -> str:
    method = os.environ.get("STEADYRL_START_METHOD", "").strip().lower() or "fork"
    if method not in ("fork", "spawn"):
        raise InputError(f"STEADYRL_START_METHOD is {method!r}. Set it to spawn, or leave it unset.")
    return method if sys.platform == "linux" else "spawn"


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (" (by a person, or by the system for lack of memory)" * (name == "SIGKILL"))


def anonymous_file() -> int:
    """Memory to share that has no name to leak: the system frees it with its last user."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("steadyrl")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def allow_many_files() -> None:
    """A worker takes seven of the driver's descriptors, and the usual limit is 256 or 1,024."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 10_240)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def start_python(function: str, pipe: Any, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """Runs `module:function` in a new interpreter, away from the terminal's signals, with one end of a pipe."""
    module, name = function.split(":")
    code = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import {name}; {name}(int(sys.argv.pop(1)))"
    command = [sys.executable, "-c", code, str(pipe.fileno()), *map(str, sys.path)]
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "env": environment}
    if sys.platform == "win32":
        os.set_handle_inheritable(pipe.fileno(), True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [pipe.fileno()]})
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        return subprocess.Popen(command, startupinfo=inherited, creationflags=flags, **options)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # held back until the child can ignore them
    try:
        return subprocess.Popen(command, pass_fds=[pipe.fileno()], start_new_session=True, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def open_pipe(handle: int) -> Any:
    if sys.platform == "win32":
        return connection.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return connection.Connection(handle)


def send_files(through: Any, pid: int, pipe: Any, files: Sequence[int]) -> None:
    """Gives process `pid` its own copies of a pipe's end and of some descriptors."""
    if sys.platform == "win32":
        for handle in (pipe.fileno(), *map(msvcrt.get_osfhandle, files)):
            reduction.send_handle(through, handle, pid)
    else:
        with socket.socket(fileno=os.dup(through.fileno())) as carrier:
            carrier.setblocking(True)
            socket.send_fds(carrier, [b"."], [pipe.fileno(), *files])


def receive_files(through: Any, count: int) -> tuple[Any, list[int]]:
    if sys.platform == "win32":
        handle, *others = (reduction.recv_handle(through) for _ in range(1 + count))
        files = [msvcrt.open_osfhandle(other, os.O_NOINHERIT) for other in others]
    else:
        with socket.socket(fileno=os.dup(through.fileno())) as carrier:
            handle, *files = socket.recv_fds(carrier, 1, 1 + count)[1]
        for file in files:
            os.set_inheritable(file, False)
    return open_pipe(handle), files


def readable(pipes: Iterable[Any], seconds: float | None) -> list[Any]:
    """`connection.wait`, which builds a selector for each call, at a fraction of the cost."""
    if sys.platform != "linux":
        return connection.wait(pipes, seconds)
    watcher, by_number = select.poll(), {pipe.fileno(): pipe for pipe in pipes}
    for number in by_number:
        watcher.register(number, select.POLLIN)
    return [by_number[number] for number, _ in watcher.poll(seconds and min(1000 * seconds, 2**31 - 1))]


def ignore_job_signals() -> None:
    """With a handler, since programs that a simulator starts would inherit SIG_IGN and be deaf to terminate()."""
    for number in JOB_SIGNALS:
        signal.signal(number, lambda *_: None)
    if sys.platform != "win32":
        for number in JOB_SIGNALS:
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


def become_worker() -> None:
    """Ties this process to its parent, and all that it starts to itself."""
    ignore_job_signals()
    adopt_orphans()
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        if os.getpgrp() != os.getpid():
            os.setsid()
    die_with_parent()


def die_with_parent() -> None:
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def detach() -> None:
    """Leaves a parent behind that only waits, and whose death changes nothing."""
    if sys.platform != "win32" and (pid := os.fork()):
        os.closerange(3, 256)
        os.waitpid(pid, 0)
        os._exit(0)


def adopt_orphans() -> None:
    """On Linux, descendants whose parents die become this process's children, where they can still be found."""
    if sys.platform == "linux":
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@contextlib.contextmanager
def child_exits() -> Iterator[socket.socket]:
    """A socket that becomes readable when a child ends. On Windows it never does, so wait with a timeout."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        if sys.platform != "win32":
            signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)
            if sys.platform != "win32":
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def kill_group(leader: int) -> None:
    """Reaches what a process started even after that process is gone, unless it left the group."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_children(spared: Container[int] = ()) -> bool:
    """Also those that their deaths hand to this process. False if one is stuck in the kernel."""
    while children := [process for process in psutil.Process().children() if process.pid not in spared]:
        for child in children:
            kill_tree(child.pid)
        if psutil.wait_procs(children, timeout=5)[1]:
            return False
    return True


class Fork:
    """A forked child, with Popen's `pid`, `poll` and `wait`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def _reap(self, options: int) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, options)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status
