"""What several commands share: arguments, and a clean standard output."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from steadyrl.runs.listing import Entry

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL.", show_default=False)]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[a.b=value ...]", help="Settings, such as algorithm.lr=1e-4.")
]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="Number of env worker processes. Does not affect results.")
]
Backend = Annotated[str | None, typer.Option(metavar="process|ray", help="Run workers as local processes or on Ray.")]
Checkpoint = Annotated[str, typer.Option(metavar="last|best|STEP", help="The checkpoint to load.")]
Against = Annotated[
    str | None,
    typer.Option(
        metavar="WHO", help="The opponent: random, a policy's name, last, best, a step, RUN or RUN@CHECKPOINT."
    ),
]
Sample = Annotated[bool, typer.Option("--sample", help="Sample actions instead of acting deterministically.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Allow running the code stored in someone else's run or policy.")
]


def parsed(overrides: list[str] | None) -> dict[str, Any]:
    from steadyrl.core.documents import parse_overrides

    return parse_overrides(overrides or [])


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keeps what an env prints, from C too, out of the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def seeds_in(folder: str) -> "list[Entry]":
    """The seeds that have begun, if it is a folder of seeds."""
    from steadyrl.runs.listing import find
    from steadyrl.runs.seeds import SeedsFolder

    return find(folder, named=True)[0].runs if SeedsFolder.holds_seeds(Path(folder).expanduser()) else []
