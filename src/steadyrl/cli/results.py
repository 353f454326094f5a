"""The commands that write results to a file: `export`, `report` and `download`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import steadyrl
from steadyrl.cli.common import Checkpoint, RunPath, TrustCode
from steadyrl.core.errors import InputError

if TYPE_CHECKING:
    pass


def export(
    run: RunPath,
    onnx: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write an ONNX model from raw observations to env actions.")
    ] = None,
    state_dict: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the weights: FILE.safetensors, or FILE.pt for torch.load.")
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Which policy, if there are several.")] = None,
    checkpoint: Checkpoint = "last",
    trust_code: TrustCode = False,
) -> None:
    """Export a policy for use without steadyrl."""
    if onnx is None and state_dict is None:
        raise InputError("Say what to write: --onnx FILE.onnx, --state-dict FILE.safetensors, or both.")
    loaded = steadyrl.load_policy(run, policy, checkpoint, trust_code=trust_code)
    for path, write in ((state_dict, loaded.export_state_dict), (onnx, loaded.export_onnx)):
        if path is not None:
            write(path)
            print(f"Wrote {path}")
    if onnx is not None:
        from steadyrl.nets.onnx_export import signature
        from steadyrl.runs.storage import local_path
        from steadyrl.runs.tables import aligned

        print(aligned(signature(local_path(onnx))))


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN ...", help="Runs, folders of runs, or a study.")],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.html", help="Output file. Default: report.html, in the given folder if there is one."
        ),
    ] = None,
) -> None:
    """Write curves, warnings, videos and config differences to one HTML file."""
    from steadyrl.core.urls import is_url

    out = out or str(Path(runs[0] if len(runs) == 1 and not is_url(runs[0]) else "", "report.html"))
    steadyrl.make_report(*runs).save(out)
    print(f"Wrote {out}")


def download(
    url: Annotated[str, typer.Argument(metavar="URL", help="The URL of a run, a study, or a folder within one.")],
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The destination, which must be a new folder.")],
) -> None:
    """Copy a run or a study from an object store into an ordinary folder."""
    from steadyrl.runs import storage

    storage.download(url, folder)
    print(f"Wrote {folder}")
