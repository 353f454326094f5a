"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.", show_default=False)]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[a.b=value ...]", help="Settings, such as algorithm.lr=1e-4.")
]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Processes that step the envs. Never changes a result.")]
Backend = Annotated[str | None, typer.Option(metavar="process|ray", help="What the workers run on.")]
Checkpoint = Annotated[str, typer.Option(metavar="last|best|STEP", help="Which weights to take.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the code in a run or policy from someone else.")]
