"""The commands that put a trained policy to use: `record`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import steadyrl
from steadyrl.cli.common import Checkpoint, Overrides, RunPath, TrustCode, Workers, parsed


def record(
    run: RunPath,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the data set.", show_default=False)],
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="Default: evaluation.episodes.")] = None,
    checkpoint: Checkpoint = "last",
    sample: Annotated[bool, typer.Option("--sample", help="Sample actions instead of taking the best.")] = False,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Which policy, if there are several.")] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to the data set that is in --out.")] = False,
    workers: Workers = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a policy's episodes as a Minari data set."""
    changes = parsed(overrides) | ({"evaluation.sample": True} if sample else {})
    changes |= {} if workers is None else {"resources.workers": workers}
    options: dict[str, Any] = {"episodes": episodes, "checkpoint": checkpoint, "policy": policy, "append": append}
    done = steadyrl.record(run, out, changes, trust_code=trust_code, **options)
    print(f"Wrote {done['episodes']:,} episodes to {out}: {done['steps']:,} steps, return {done['return_mean']:.5g}")
