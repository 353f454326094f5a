"""`steadyrl export`."""

from pathlib import Path
from typing import Annotated

import typer

import steadyrl
from steadyrl.cli.options import Checkpoint, RunPath, TrustCode
from steadyrl.core.errors import InputError


def export(
    run: RunPath,
    onnx: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From raw observations to the env's action.")
    ] = None,
    state_dict: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The tensors: FILE.safetensors, or FILE.pt for torch.load.")
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Which policy, if there are several.")] = None,
    checkpoint: Checkpoint = "last",
    trust_code: TrustCode = False,
) -> None:
    """Write a policy to a file that needs no steadyrl."""
    if onnx is None and state_dict is None:
        raise InputError("Say what to write: --onnx FILE.onnx, --state-dict FILE.safetensors, or both.")
    loaded = steadyrl.load_policy(run, policy, checkpoint, trust_code=trust_code)
    for path, write in ((state_dict, loaded.export_state_dict), (onnx, loaded.export_onnx)):
        if path is not None:
            write(path)
            print(f"Wrote {path}")
