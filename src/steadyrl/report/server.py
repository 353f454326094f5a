"""`steadyrl watch`: the report's page on loopback. It asks for an overview, and for the charts that are in view."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from steadyrl.core.errors import InputError, import_extra
from steadyrl.core.urls import checked_url, is_url
from steadyrl.report import page, points_for, title_of
from steadyrl.report.charts import curves
from steadyrl.report.contents import Contents
from steadyrl.runs.files import strict_json
from steadyrl.runs.listing import find
from steadyrl.serving.sockets import listen, names_loopback

if TYPE_CHECKING:
    from aiohttp.web import Request, StreamResponse

_POINTS_A_CHART = 12_000
_READING_SECONDS = (0.5, 5)  # before the page is shown the runs read so far: the first time, and later
_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}


class _ChartRequest(BaseModel):
    key: str
    runs: set[Any]  # a folder's name need not be valid text
    axis: Literal["steps", "seconds"]
    range: tuple[float, float] | None


class Watcher:
    """It reads only when a page asks, and answers one request at a time."""

    def __init__(self, folders: Sequence[str], port: int) -> None:
        self._web = import_extra("aiohttp.web", "report", "Watching runs")
        for module in ("orjson", "scipy"):
            import_extra(module, "report", "Watching runs")
        for folder in folders:
            if is_url(folder):
                url = checked_url(folder)
                raise InputError(f"{url} is in a store, and only a folder can be watched. Use: steadyrl report {url}")
            if not Path(folder).expanduser().is_dir():
                find(folder)  # says what it is instead
        self._folders = [Path(folder).expanduser().absolute() for folder in folders]
        self._contents, self._page = Contents(title_of(folders)), page(None)
        self._listener = listen("127.0.0.1", port, "Choose another with --port.")
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def run(self) -> None:
        """Until it is interrupted."""
        web = self._web

        @web.middleware
        async def guarded(request: "Request", handler: Callable[..., Awaitable["StreamResponse"]]) -> "StreamResponse":
            if not names_loopback(request.headers.get("Host", "")):  # another site's name may be made to point here
                raise web.HTTPForbidden(text=f"Open {self.url}, or the same at localhost.")
            if request.path != "/" and request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
                raise web.HTTPForbidden(text="Requests from other web pages are refused.")
            response = await handler(request)
            response.headers.update(_HEADERS)
            return response

        app = web.Application(middlewares=[guarded])
        app.add_routes([web.get("/", self._index), web.get("/overview", self._overview)])
        app.add_routes([web.post("/chart", self._chart), web.get("/video", self._video)])
        web.run_app(app, sock=self._listener, print=None, access_log=None, shutdown_timeout=1)

    async def _index(self, request: "Request") -> "StreamResponse":
        return self._web.Response(text=self._page, content_type="text/html")

    async def _overview(self, request: "Request") -> "StreamResponse":
        entries = [entry for folder in self._folders if folder.is_dir() for entry in find(folder)]
        self._contents.update(entries, _READING_SECONDS[bool(self._contents.runs)])
        return self._web.json_response(self._contents.overview(), dumps=strict_json)

    async def _chart(self, request: "Request") -> "StreamResponse":
        try:
            asked = _ChartRequest.model_validate(await request.json())
        except ValueError:
            raise self._web.HTTPBadRequest(text="This is not what the page asks for.") from None
        groups = [group for group in self._contents.groups if any(run.entry.name in asked.runs for run in group)]
        points = points_for(_POINTS_A_CHART, sum(map(len, groups)))
        return self._web.json_response(curves(groups, asked.key, asked.axis, points, asked.range), dumps=strict_json)

    async def _video(self, request: "Request") -> "StreamResponse":
        """No path is made from the request: it chooses among the videos that were found."""
        videos = {(run.entry.name, path.name): path for run in self._contents.runs for path in run.videos}
        if (path := videos.get((request.query.get("run", ""), request.query.get("file", "")))) is None:
            raise self._web.HTTPNotFound
        return self._web.FileResponse(path)
