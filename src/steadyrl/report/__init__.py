"""One page about runs and studies: a file that needs no network, or live from `server.py`.

Python works out what is shown, and page.js draws it.
"""

import base64
import gzip
import html
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from steadyrl.core.errors import InputError, import_extra
from steadyrl.report.charts import curves
from steadyrl.report.contents import MOST_RUNS, Contents
from steadyrl.report.runs import AXES, ShownRun
from steadyrl.runs.files import strict_json
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.listing import find
from steadyrl.runs.outputs import write_output

_POINTS_IN_ALL, _FEWEST_POINTS, _MOST_POINTS = 150_000, 50, 2000
_VIDEO_BYTES = 3_500_000


@dataclass(frozen=True)
class Report:
    """An offline HTML page of curves and findings, whose text is `html`. It shows itself in a notebook."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the page as one file."""
        return write_output(path, self.html)

    def _repr_html_(self) -> str:
        attributes = 'sandbox="allow-scripts allow-downloads" style="width:100%;height:800px;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def make_report(*folders: str | os.PathLike[str]) -> Report:
    """Makes the page of `steadyrl report`. Each folder or URL is a run or a study, or holds some."""
    if not folders:
        raise InputError("A report is about runs or studies. Name their folders.")
    entries = []
    for folder in folders:
        if not (found := find(folder)):
            RunFolder.open(folder)  # says what it is instead
        entries += found
    if (count := sum(len(entry.runs) for entry in entries if entry.kind != "study")) > MOST_RUNS:
        raise InputError(f"These are {count} runs, and a report shows up to {MOST_RUNS}. Name fewer.")
    contents = Contents(title_of(folders))
    contents.update(entries)
    overview = contents.overview()
    for problem in (*overview["problems"], *(it for run in overview["runs"] for it in run["problems"])):
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    points = points_for(_POINTS_IN_ALL, sum(len(chart["runs"]) for chart in overview["charts"]))
    keys = (chart["key"] for chart in overview["charts"])
    charts = {key: {axis: curves(contents.groups, key, axis, points) for axis in AXES} for key in keys}
    videos = _videos(contents.runs)
    for run in overview["runs"]:
        run["videos_left_out"] = len(run["videos"]) - len(videos[run["name"]])
        run["videos"] = list(videos[run["name"]])
    return Report(page({"overview": overview, "charts": charts, "videos": videos}))


def page(data: dict[str, Any] | None) -> str:
    """Without data, it asks the server that it came from."""
    own, plotly = resources.files(__package__), resources.files(import_extra("plotly", "report", "A report"))
    return Template((own / "page.html").read_text("utf-8")).substitute(
        style=(own / "page.css").read_text("utf-8"),
        script=(own / "page.js").read_text("utf-8"),
        plotly=_packed((plotly / "package_data" / "plotly.min.js").read_bytes()),
        data=_packed(strict_json(data).encode()) if data else "",
        origin="data:" if data else "'self'",
    )


def title_of(folders: Sequence[str | os.PathLike[str]]) -> str:
    return ", ".join(Path(folder).expanduser().resolve().name for folder in folders)


def points_for(total: int, curves: int) -> int:
    return min(max(total // max(1, curves), _FEWEST_POINTS), _MOST_POINTS)


def _videos(runs: list[ShownRun]) -> dict[str, dict[str, str]]:
    """Each run's latest first, for as long as there is room."""
    videos: dict[str, dict[str, str]] = {run.entry.name: {} for run in runs}
    room = _VIDEO_BYTES
    for _, name, path in sorted((age, run.entry.name, it) for run in runs for age, it in enumerate(run.videos)):
        if (size := path.stat().st_size) <= room:
            room -= size
            videos[name][path.name] = base64.b64encode(path.read_bytes()).decode()
    return videos


def _packed(content: bytes) -> str:
    """Small, and no text of the user's can end the element that holds it."""
    return base64.b64encode(gzip.compress(content, 5, mtime=0)).decode()
