"""A simulator's process, and the connection to it."""

import contextlib
import logging
import math
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from steadyrl.core.errors import SettingError
from steadyrl.envs.foreign.launch import Launch
from steadyrl.envs.foreign.serve import ProtocolError, frame, read_message
from steadyrl.workers import system
from steadyrl.workers.output import Output

_LOOK_SECONDS = 0.2  # between looks at whether the process lives
_CLOSE_SECONDS = 2.0
_log = logging.getLogger("steadyrl")
T = TypeVar("T")


class LinkLost(Exception):
    """The process is gone, or must go. The message says how, with its last output."""


class Link:
    def __init__(self, launch: Launch) -> None:
        command, self._token = launch.command(), secrets.token_hex(16)
        self._name, self._startup_timeout = Path(command[0]).name, launch.settings.startup_timeout
        self._deadline = time.monotonic() + self._startup_timeout
        self._socket = socket.create_server(("127.0.0.1", 0))
        variables = {"STEADYRL_ADDRESS": f"127.0.0.1:{self._socket.getsockname()[1]}", "STEADYRL_TOKEN": self._token}
        # All that it prints goes to standard error, since our standard output may be promised to JSON.
        (nothing, unused), (printed, theirs) = os.pipe(), os.pipe()
        self._output = Output(nothing, printed)
        try:
            self._process = subprocess.Popen(
                command,
                cwd=launch.folder,
                env=os.environ | variables | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=theirs,
                stderr=theirs,
                start_new_session=True,  # away from Ctrl-C, after which the run still needs it
            )
        except OSError as error:
            self._socket.close()
            raise SettingError("env", f"needs {command[0]}, which cannot be started: {error}.") from None
        finally:
            os.close(unused)
            os.close(theirs)
        self._is_connected = self._is_closed = False
        self._unread = b""

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """The first answer must come within the start-up timeout."""
        try:
            if not self._is_connected:
                self._accept()
            unsent = memoryview(frame(request))
            while unsent:
                unsent = unsent[self._patiently(self._socket.send, unsent) :]
            reply, self._deadline = self._read(), math.inf
            return reply
        except ProtocolError as error:
            raise self._lost(f"broke the protocol: {error}") from None
        except (EOFError, OSError):
            raise self._lost("closed its connection") from None

    def close(self, seconds: float = _CLOSE_SECONDS) -> None:
        """The end of the connection tells it to close its envs and exit."""
        self._socket.close()
        if not self._is_closed:
            self._is_closed = True
            self._exit_status(seconds if self._is_connected else 0)
            if self._process.poll() is None:
                if seconds > _CLOSE_SECONDS:
                    _log.warning(
                        f"{self._name} was ended after {seconds:g} s of closing. Raise resources.close_timeout."
                    )
                system.kill_tree(self._process.pid)
            system.kill_group(self._process.pid)
            self._process.wait()

    def _accept(self) -> None:
        with self._socket as listener:
            listener.settimeout(_LOOK_SECONDS)
            self._socket, _ = self._patiently(listener.accept)
        self._socket.settimeout(_LOOK_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not secrets.compare_digest(str(self._read().get("token")).encode(), self._token.encode()):
            raise ProtocolError("its first message must have the token that is in STEADYRL_TOKEN")
        self._is_connected = True

    def _read(self) -> dict[str, Any]:
        return read_message(self._receive)

    def _receive(self, size: int) -> bytes:
        """It reads ahead, so that a small message takes one system call."""
        self._unread = self._unread or self._patiently(self._socket.recv, max(size, 2**16))
        received, self._unread = self._unread[:size], self._unread[size:]
        return received

    def _patiently(self, wait: Callable[..., T], *arguments: Any) -> T:
        while True:
            try:
                return wait(*arguments)
            except TimeoutError:
                if self._process.poll() is not None:
                    raise EOFError from None
            if time.monotonic() > self._deadline:
                raise self._lost(f"was not ready within env.startup_timeout, {self._startup_timeout:g} s")

    def _lost(self, how: str) -> LinkLost:
        if (status := self._exit_status(_LOOK_SECONDS)) is not None:
            how += f", and {system.describe_exit(status)}"
        self.close()
        output = self._output.last().rstrip()
        return LinkLost(f"{self._name} {how}." + (f" Its last output:\n{output}" if output else ""))

    def _exit_status(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None
