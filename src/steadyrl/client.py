"""A client of `steadyrl serve` and of training with `listen`. It needs only the standard library."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import time
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

__all__ = ["Client", "ClientError", "Episode", "EpisodeLost", "Unavailable"]

PORT, TOKEN_VARIABLE = 8470, "STEADYRL_HTTP_TOKEN"
_TRY_AGAIN = (408, 429, 502, 503, 504)
_LOST = ("unknown_episode", "wrong_step")


class ClientError(Exception):
    """The server refused a request, with this HTTP `status` and this `code`."""

    status: int | None
    code: str | None

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class EpisodeLost(ClientError):
    """The server has dropped the episode, or has resumed from before this step. Start a new one."""


class Unavailable(ClientError):
    """No answer came within `timeout`. The run may have ended."""


class Client:
    """One connection, for one thread. A request is repeated until it is answered, or `timeout` seconds are over.

    `token` is by default the variable STEADYRL_HTTP_TOKEN.
    """

    def __init__(
        self, url: str = f"http://127.0.0.1:{PORT}", *, token: str | None = None, timeout: float = 600
    ) -> None:
        parts = urlsplit(url if "//" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"The URL must be like http://127.0.0.1:{PORT}.")
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection, self._prefix = kind(parts.hostname, parts.port, timeout=timeout), parts.path.rstrip("/")
        self._timeout, self._headers = timeout, {"Content-Type": "application/json"}
        if token := (token or os.environ.get(TOKEN_VARIABLE, "")).strip():
            if not (token.isascii() and token.isprintable()):
                raise ValueError("The token must be one line of ASCII.")
            self._headers["Authorization"] = f"Bearer {token}"

    def start(self, *, agent: str | None = None, policy: str | None = None) -> Episode:
        """Opens an episode. Name the `agent`, or in serving the `policy`, if there are several."""
        episode = Episode(self, uuid.uuid4().hex)
        self._call("/start", episode=episode.name, agent=agent, policy=policy)
        return episode

    def act(self, obs: Any, *, mask: Any = None, agent: str | None = None, policy: str | None = None) -> Any:
        """An action outside any episode, from a served policy without memory."""
        return self._call("/act", obs=obs, mask=mask, agent=agent, policy=policy)["action"]

    def health(self) -> dict[str, Any]:
        """The server's status, and its counts of episodes and actions."""
        return self._send("GET", "/health", None, self._timeout)

    def spaces(self) -> dict[str, Any]:
        """The server's `policies` with their spaces, its `agents` and its `limits`."""
        return self._send("GET", "/spaces", None, self._timeout)

    def close(self) -> None:
        """Closes the connection, as leaving a `with` does."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _call(self, path: str, seconds: float | None = None, **fields: Any) -> dict[str, Any]:
        body = json.dumps({key: _plain(it) for key, it in fields.items() if it is not None}, separators=(",", ":"))
        return self._send("POST", path, body.encode(), self._timeout if seconds is None else seconds)

    def _send(self, method: str, path: str, body: bytes | None, seconds: float) -> dict[str, Any]:
        deadline, pause = time.monotonic() + seconds, 0.01
        while True:
            try:
                status, content = self._exchange(method, path, body, max(deadline - time.monotonic(), 1.0))
                if status not in _TRY_AGAIN:
                    break
                problem = _refusal(status, content)
            except (OSError, http.client.HTTPException) as error:
                problem = ClientError(f"{type(error).__name__}: {error}")
            if time.monotonic() + pause > deadline:
                where = f"{self._connection.host}:{self._connection.port}"
                message = f"{where} has not taken {path} within {seconds:g} seconds. {problem}"
                raise Unavailable(message, problem.status, problem.code)
            time.sleep(pause)
            pause = min(2 * pause, 1.0)
        if status != 200:
            raise _refusal(status, content)
        return json.loads(content)

    def _exchange(self, method: str, path: str, body: bytes | None, seconds: float) -> tuple[int, bytes]:
        connection = self._connection
        connection.timeout = seconds
        try:
            if connection.sock:
                connection.sock.settimeout(seconds)
            connection.request(method, self._prefix + path, body, self._headers)
            response = connection.getresponse()
            return response.status, response.read()
        except BaseException:
            connection.close()  # or the answer could be taken for that of the next request
            raise


class Episode:
    """Made by `Client.start`. Leaving a `with` cancels it, if it has not ended."""

    name: str
    step: int

    def __init__(self, client: Client, name: str) -> None:
        self._client, self.name, self.step, self._is_open = client, name, 0, True

    def act(self, obs: Any, reward: float | None = None, *, mask: Any = None) -> Any:
        """`reward` is all that was earned since the latest action. Training needs it from the second call on."""
        fields = {"episode": self.name, "step": self.step, "obs": obs, "reward": _number(reward), "mask": mask}
        action = self._client._call("/act", None, **fields)["action"]
        self.step += 1
        return action

    def end(
        self,
        obs: Any = None,
        reward: float | None = None,
        terminated: bool = False,
        truncated: bool = False,
        *,
        mask: Any = None,
        success: bool | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> None:
        """Training needs what the last action led to, as a Gymnasium env's `step` gives it. Serving needs nothing."""
        fields = {"episode": self.name, "step": self.step, "obs": obs, "reward": _number(reward), "mask": mask}
        fields |= {"terminated": bool(terminated), "truncated": bool(truncated)}
        fields |= {"success": None if success is None else bool(success)}
        fields |= {"metrics": {name: _number(it) for name, it in (metrics or {}).items()}}
        self._client._call("/end", None, **fields)
        self._is_open = False

    def __enter__(self) -> Episode:
        return self

    def __exit__(self, *details: object) -> None:
        if self._is_open:
            with contextlib.suppress(ClientError):  # then it times out
                self._client._call("/cancel", 0, episode=self.name)


def _number(value: Any) -> float | None:
    return None if value is None else float(value.item() if hasattr(value, "item") else value)


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists, and a Graph as an object."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        return {key: _plain(it) for key, it in (value if isinstance(value, Mapping) else value._asdict()).items()}
    return list(map(_plain, value)) if isinstance(value, (list, tuple)) else value


def _refusal(status: int, content: bytes) -> ClientError:
    try:
        answer = json.loads(content)
        message, code = answer["error"], answer["code"]
    except (ValueError, LookupError, TypeError):  # not from steadyrl
        message, code = f"HTTP {status}: {content[:200].decode(errors='replace')}", None
    return (EpisodeLost if code in _LOST else ClientError)(message, status, code)
