"""The HTTP side of the protocol, on aiohttp, in a thread of its own."""

import asyncio
import hmac
import logging
import socket
import threading
from typing import TYPE_CHECKING, Any, Self

from steadyrl.core.errors import import_extra
from steadyrl.serving.messages import MESSAGES, Refusal, read_message
from steadyrl.serving.service import NotYet, Service
from steadyrl.serving.settings import ServerSettings
from steadyrl.serving.sockets import listen, names_loopback

if TYPE_CHECKING:
    from aiohttp.web import BaseRequest, StreamResponse

_METHODS = {"/health": "GET", "/spaces": "GET"} | dict.fromkeys(MESSAGES, "POST")
_BODY_SECONDS = 60
_BACKLOG = 1024
_CLOSING_SECONDS = 1.0
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)  # aiohttp would quote a malformed header, token and all


class Server:
    """It listens at `url` from when it is made until `close`, or the end of a `with`."""

    url: str

    def __init__(self, service: Service, settings: ServerSettings) -> None:
        self._web = import_extra("aiohttp.web", "serve", "Listening on a port")
        self._service, self._settings, self._token = service, settings, settings.token()
        listener = listen(settings.host, settings.port, "Choose another port or host.")
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._loop, self._woken, self._closing = asyncio.new_event_loop(), asyncio.Event(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[listener], name="steadyrl-server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Requests that wait are answered with 503."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _wake(self) -> None:
        """Has the requests that met `NotYet` tried again. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._woken.set)

    def _run(self, listener: socket.socket) -> None:
        with listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        options = {"handler_cancellation": True, "auto_decompress": False, "logger": _SILENT, "access_log": None}
        runner = self._web.ServerRunner(self._web.Server(self._handle, **options), shutdown_timeout=_CLOSING_SECONDS)
        await runner.setup()
        await self._web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await self._closing.wait()
        self._woken.set()
        await runner.cleanup()

    async def _handle(self, request: "BaseRequest") -> "StreamResponse":
        try:
            return self._web.json_response(await self._answer(request))
        except Refusal as refusal:
            status, code, message = refusal.status, refusal.code, str(refusal)
        except Exception as error:
            self._service.on_failure(error)
            status, code, message = 500, "server_error", "The policy failed. The server's output has the cause."
        headers = {401: {"WWW-Authenticate": "Bearer"}, 405: {"Allow": _METHODS.get(request.path)}}.get(status)
        return self._web.json_response({"error": message, "code": code}, status=status, headers=headers)

    async def _answer(self, request: "BaseRequest") -> dict[str, Any]:
        path, is_authorized = request.path, self._is_authorized(request)
        if path == "/health" and request.method in ("GET", "HEAD"):
            return {"status": "ok"} | (self._service.health() if is_authorized else {})
        if not is_authorized:
            raise Refusal(401, "unauthorized", "The token is missing or wrong. Send: Authorization: Bearer TOKEN")
        if path not in _METHODS:
            raise Refusal(404, "unknown_path", f"There is no such path. There are: {', '.join(_METHODS)}.")
        if request.method != _METHODS[path]:
            raise Refusal(405, "wrong_method", f"{path} takes {_METHODS[path]}.")
        if path == "/spaces":
            return self._service.describe()
        message = read_message(path, await self._body(request))
        while not self._closing.is_set():
            try:
                return self._service.answer(message)
            except NotYet:
                self._woken.clear()
                await self._woken.wait()
        raise Refusal(503, "closing", "The server is closing, and has not counted this request.")

    def _is_authorized(self, request: "BaseRequest") -> bool:
        """A page's requests to loopback carry Origin, or the page's own host name if its DNS points here."""
        headers = request.headers
        if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none":
            raise Refusal(403, "from_web_page", "Requests from web pages are refused.")
        if self._token:
            scheme, _, token = headers.get("Authorization", "").partition(" ")
            given = token.strip().encode(errors="replace")
            return scheme.lower() == "bearer" and hmac.compare_digest(given, self._token.encode())
        if not names_loopback(headers.get("Host", "localhost")):
            raise Refusal(403, "wrong_host", "Without a token, the Host header must be localhost or its address.")
        return True

    async def _body(self, request: "BaseRequest") -> bytes:
        limit, body = self._settings.max_body_bytes, bytearray()
        if request.content_type != "application/json" or "Content-Encoding" in request.headers:
            raise Refusal(415, "not_json", "Send plain JSON, with the header Content-Type: application/json")
        try:
            if (request.content_length or 0) <= limit:
                if request.headers.get("Expect", "").lower() == "100-continue":  # as curl does for a large body
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                async with asyncio.timeout(_BODY_SECONDS):
                    while len(body) <= limit and (chunk := await request.content.readany()):
                        body += chunk
        except TimeoutError:
            raise Refusal(408, "too_slow", f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
        except Exception:  # whatever aiohttp makes of a broken one
            raise Refusal(400, "bad_request", "The body is cut off or malformed.") from None
        if max(len(body), request.content_length or 0) > limit:
            raise Refusal(413, "too_large", f"A body has at most {limit:,} bytes, which is max_body_bytes.")
        return bytes(body)
