"""One HTML file about runs or a study, which needs no network. Python works out what is shown, and page.js draws it."""

import base64
import gzip
import html
import os
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from steadyrl.core.errors import InputError, import_extra
from steadyrl.report.runs import describe_runs
from steadyrl.runs.files import strict_json
from steadyrl.runs.folder import RunFolder, write_output
from steadyrl.runs.storage import local_path, places_in

_MOST_RUNS = 200


@dataclass(frozen=True)
class Report:
    """Shows itself in a notebook."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        return write_output(path, self.html)

    def _repr_html_(self) -> str:
        attributes = 'sandbox="allow-scripts allow-downloads" style="width:100%;height:800px;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def make_report(*folders: str | os.PathLike[str]) -> Report:
    """Each folder, or URL, is a run or a folder of runs. One may be a study."""
    plotly = import_extra("plotly", "report", "A report")
    local = (local_path(it, checkpoints=False) for folder in folders for it in places_in(folder))
    paths = list({it.resolve(): it for it in local}.values())
    studies = [path for path in paths if (path / "study.json").is_file()]
    if not paths or len(studies) > 1:
        raise InputError("A report is about runs, and at most one study. Name their folders.")
    data: dict[str, Any] = {"title": ", ".join(path.resolve().name for path in paths)[:200], "study": None}
    runs = [run for path in paths if path not in studies for run in _runs_in(path)]
    if len(runs) > _MOST_RUNS:
        raise InputError(f"These are {len(runs)} runs, and a report shows up to {_MOST_RUNS}. Name fewer.")
    if studies:
        from steadyrl.report.studies import describe_study

        data["study"], best = describe_study(studies[0])
        runs += best
    data |= describe_runs(list({run.resolve(): run for run in runs}.values()))
    own = resources.files(__package__)
    return Report(
        Template((own / "page.html").read_text("utf-8")).substitute(
            style=(own / "page.css").read_text("utf-8"),
            script=(own / "page.js").read_text("utf-8"),
            plotly=_packed((resources.files(plotly) / "package_data" / "plotly.min.js").read_bytes()),
            data=_packed(strict_json(data).encode()),
        )
    )


def _runs_in(path: Path) -> list[Path]:
    inner = [] if RunFolder.holds_run(path) else sorted(it for it in path.glob("*") if RunFolder.holds_run(it))
    return inner or [path]


def _packed(content: bytes) -> str:
    """Small, and no text of the user's can end the element that holds it."""
    return base64.b64encode(gzip.compress(content, 5, mtime=0)).decode()
