"""All of a worker's envs in a simulator's process, a batch a message, and the connection to it."""

import contextlib
import logging
import math
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from steadyrl.core.envs import METRICS, SUCCESS, Agent, EnvError
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.spaces import SpaceSettings
from steadyrl.core.tree import Tree
from steadyrl.envs.batch import BatchEnvs
from steadyrl.envs.env_list import AGENT
from steadyrl.envs.foreign.launch import Launch
from steadyrl.envs.foreign.serve import ProtocolError, frame, read_message
from steadyrl.envs.old_gym import space_from
from steadyrl.workers import system
from steadyrl.workers.output import Output

_LOOK_SECONDS = 0.2  # between looks at whether the process lives
_CLOSE_SECONDS = 2.0
_log = logging.getLogger("steadyrl")
T = TypeVar("T")


class ServedEnvs(BatchEnvs):
    def __init__(
        self, launch: Launch, numbers: range, seeds: Sequence[int], spaces: SpaceSettings, close_timeout: float
    ) -> None:
        super().__init__(len(numbers), spaces)
        config = dict(launch.config)
        request = {"call": "make", "numbers": np.array(numbers), "seeds": np.array(seeds), "config": config}
        try:
            frame(request)
        except ProtocolError as error:
            raise SettingError("env_config", f"cannot be sent to the simulator: {error}. Use plain data.") from None
        self._close_timeout = close_timeout
        self._first, self._connection = numbers.start, _Connection(launch)
        try:
            self._ask("its constructor", request, np.arange(len(numbers)), self._made)
        except BaseException:
            self._connection.close()
            raise

    def reset(self, which: Sequence[int], seeds: Sequence[int]) -> None:
        if len(rows := np.array(which, np.int64)):
            self._ask("reset", {"call": "reset", "envs": rows, "seeds": np.array(seeds, np.int64)}, rows, self._began)

    def step(self, which: Sequence[int], actions: Mapping[Agent, Tree]) -> None:
        if len(rows := np.array(which, np.int64)):
            own = self.time_steps[AGENT].spaces.action.nest({key: it[rows] for key, it in actions[AGENT].items()})
            self._ask("step", {"call": "step", "envs": rows, "actions": own}, rows, self._stepped)

    def can_replay(self, env: int) -> bool:
        return self._replayable

    def close(self) -> None:
        self._connection.close(self._close_timeout)

    def _ask(self, doing: str, request: dict[str, Any], rows: np.ndarray, read: Callable[..., None]) -> None:
        number = self._first + rows.item(0)
        try:
            reply = self._connection.ask(request)
            if "error" in reply:
                raise EnvError(self._first + int(reply.get("env", rows[0])), doing, str(reply["error"]).rstrip())
            read(rows, reply)
        except InputError:
            raise
        except _ConnectionLost as loss:
            raise EnvError(number, doing, str(loss)) from None
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise EnvError(number, doing, f"Its reply does not follow the protocol: {problem}.") from None

    def _made(self, rows: np.ndarray, reply: dict[str, Any]) -> None:
        self._spaces = space_from(reply["observation_space"]), space_from(reply["action_space"])
        self._replayable = bool(reply.get("replayable", True))

    def _began(self, rows: np.ndarray, reply: dict[str, Any]) -> None:
        if not self.time_steps:
            self._add_agent(*self._spaces, has_masks="masks" in reply)
        self._begin(rows)
        self._show(rows, reply["observations"], reply.get("masks"))

    def _stepped(self, rows: np.ndarray, reply: dict[str, Any]) -> None:
        ended = self._score(rows, reply["rewards"], reply["terminated"], reply["truncated"])
        self._show(rows, reply["observations"], reply.get("masks"))
        for row in ended.tolist():
            metrics, success = (reply[key][row] if key in reply else None for key in ("metrics", "successes"))
            success = metrics.get(SUCCESS) if success is None and isinstance(metrics, Mapping) else success
            info = {METRICS: metrics} if success is None else {METRICS: metrics, SUCCESS: success}
            self.time_steps[AGENT].info[rows[row]] = info


class _ConnectionLost(Exception):
    """The process is gone, or must go. The message says how, with its last output."""


class _Connection:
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
                unsent = unsent[self._while_alive(self._socket.send, unsent) :]
            reply, self._deadline = read_message(self._receive), math.inf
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
                    remedy = "Raise resources.close_timeout."
                    _log.warning(f"{self._name} was ended after {seconds:g} s of closing. {remedy}")
                system.kill_tree(self._process.pid)
            system.kill_group(self._process.pid)
            self._process.wait()

    def _accept(self) -> None:
        with self._socket as listener:
            listener.settimeout(_LOOK_SECONDS)
            self._socket, _ = self._while_alive(listener.accept)
        self._socket.settimeout(_LOOK_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not secrets.compare_digest(str(read_message(self._receive).get("token")).encode(), self._token.encode()):
            raise ProtocolError("its first message must have the token that is in STEADYRL_TOKEN")
        self._is_connected = True

    def _receive(self, size: int) -> bytes:
        """It reads ahead, so that a small message takes one system call."""
        self._unread = self._unread or self._while_alive(self._socket.recv, max(size, 2**16))
        received, self._unread = self._unread[:size], self._unread[size:]
        return received

    def _while_alive(self, wait: Callable[..., T], *arguments: Any) -> T:
        while True:
            try:
                return wait(*arguments)
            except TimeoutError:
                if self._process.poll() is not None:
                    raise EOFError from None
            if time.monotonic() > self._deadline:
                raise self._lost(f"was not ready within env.startup_timeout, {self._startup_timeout:g} s")

    def _lost(self, how: str) -> _ConnectionLost:
        if (status := self._exit_status(_LOOK_SECONDS)) is not None:
            how += f", and {system.describe_exit(status)}"
        self.close()
        output = self._output.last().rstrip()
        return _ConnectionLost(f"{self._name} {how}." + (f" Its last output:\n{output}" if output else ""))

    def _exit_status(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None
