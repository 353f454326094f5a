"""`steadyrl init` and `steadyrl schema`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from steadyrl.core.errors import InputError


def init(folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Default: this one.")] = Path()) -> None:
    """Write a commented config and an env to start from."""
    from importlib import resources

    from steadyrl.runs.outputs import write_output

    starter = resources.files("steadyrl.manual") / "starter"
    files = {name: (starter / name).read_text("utf-8") for name in ("config.yaml", "env.py")}
    if taken := [str(folder / name) for name in files if (folder / name).expanduser().exists()]:
        raise InputError(f"This would overwrite {' and '.join(taken)}. Name a new folder: steadyrl init FOLDER")
    for name, text in (files | {"steadyrl.schema.json": _schema_text()}).items():
        print(f"Wrote {write_output(folder / name, text)}")
    print(f"Next: steadyrl train {shlex.quote(str(folder / 'config.yaml'))}")


def schema(markdown: Annotated[bool, typer.Option("--markdown", help="As a page for people.")] = False) -> None:
    """Print every setting, as a JSON Schema for editors."""
    from steadyrl.manual.reference import settings_page

    typer.echo((settings_page() if markdown else _schema_text()).encode(), nl=False)


def _schema_text() -> str:
    from steadyrl.manual.json_schema import config_schema

    return json.dumps(config_schema(), indent=1) + "\n"
