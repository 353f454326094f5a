"""`steadyrl tune`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from steadyrl.cli.import_rllib import read_config
from steadyrl.cli.options import Overrides


def tune(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A config with values such as {loguniform: [1e-4, 1e-2]}.")
    ],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The study's folder. Default: runs/tune-NAME, after the config.")
    ] = None,
) -> None:
    """Search for the best settings. The same command again goes on with the study."""
    from steadyrl.core.documents import parse_overrides
    from steadyrl.tune import native

    document = read_config(config).overridden(parse_overrides(overrides or []))
    out = out or native.default_out(config)
    try:
        study = native.run(document, {}, {}, out, verbose=True)
    except KeyboardInterrupt:
        print(f"\nInterrupted. The study is saved in {out}: run the same command to go on.", file=sys.stderr)
        raise typer.Exit(130) from None
    best = study.best.folder.relative_to(study.path)
    print("Next:")
    print(f"  score it        steadyrl eval {shlex.quote(str(out / best))} --episodes 100")
    print(f"  train it again  steadyrl train {shlex.quote(str(out / 'best.yaml'))}")
