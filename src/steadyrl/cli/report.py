"""`steadyrl report`."""

from pathlib import Path
from typing import Annotated

import typer

import steadyrl


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN ...", help="Runs, folders of runs, or a study.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Default: report.html, in the folder if there is one.")
    ] = None,
) -> None:
    """Write curves, findings, videos and config differences to one HTML file."""
    out = out or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    print(f"Wrote {steadyrl.make_report(*runs).save(out)}")
