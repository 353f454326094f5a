"""The commands that write or describe configs: `new`, `schema`, `import-rllib` and `import-zoo`."""

import json
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steadyrl.core.errors import InputError

if TYPE_CHECKING:
    from steadyrl.config.conversion import Conversion
    from steadyrl.core.documents import Document

_Converted = Annotated[
    Path | None,
    typer.Option(metavar="FILE.yaml", help="Output file; several configs get a suffix each. Default: print it."),
]


def new(
    folder: Annotated[
        Path, typer.Argument(metavar="[NAME]", help="The project folder. Default: the current one.")
    ] = Path(),
) -> None:
    """Create a starter project: an env, a config with editor completion, and a test."""
    from steadyrl.runs.outputs import write_output

    starter = resources.files("steadyrl.manual") / "starter"
    files = {name: (starter / name).read_text("utf-8") for name in ("config.yaml", "env.py", "test_env.py")}
    if taken := [str(folder / name) for name in files if (folder / name).expanduser().exists()]:
        raise InputError(f"This would overwrite {' and '.join(taken)}. Name a new folder: steadyrl new NAME")
    for name, text in (files | {"steadyrl.schema.json": _schema_text()}).items():
        print(f"Wrote {write_output(folder / name, text)}")
    print(f"Next: pytest {shlex.quote(str(folder))} && steadyrl train {shlex.quote(str(folder / 'config.yaml'))}")


def schema(markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown instead.")] = False) -> None:
    """Print every setting, as a JSON Schema for editors."""
    from steadyrl.manual.settings_page import settings_page

    typer.echo((settings_page() if markdown else _schema_text()).encode(), nl=False)


def _schema_text() -> str:
    from steadyrl.manual.json_schema import config_schema

    return json.dumps(config_schema(), indent=1) + "\n"


def import_rllib(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="RLlib experiments, or one config, as YAML or JSON.")],
    out: _Converted = None,
    algorithm: Annotated[
        str | None, typer.Option(metavar="NAME", help="The algorithm, overriding the file's `run`.")
    ] = None,
) -> None:
    """Convert an RLlib file, and report how each key was handled."""
    from steadyrl.core.documents import Document
    from steadyrl.rllib import convert, experiments_in

    _write_converted(experiments_in(Document.read(file), algorithm), convert, out)


def import_zoo(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="RL Zoo's hyperparameters, such as ppo.yml.")],
    out: _Converted = None,
    algorithm: Annotated[
        str | None, typer.Option(metavar="NAME", help="The algorithm. Default: the file's name.")
    ] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help="The env to convert. Default: all in the file.")] = None,
) -> None:
    """Convert an RL Zoo file for Stable-Baselines3, and report how each key was handled."""
    from steadyrl.core.documents import Document
    from steadyrl.zoo import convert, entries_in

    _write_converted(entries_in(Document.read(file), env), lambda name, entry: [convert(name, entry, algorithm)], out)


def _write_converted(
    sources: Mapping[str, "Document"], convert: Callable[[str, "Document"], list["Conversion"]], out: Path | None
) -> None:
    from steadyrl.core.documents import to_yaml
    from steadyrl.runs.outputs import write_output

    conversions, refusals = [], []
    for name, source in sources.items():
        try:
            conversions += convert(name, source)
        except InputError as error:
            refusals.append(str(error))
    texts = [_heading(conversion) + to_yaml(conversion.config) for conversion in conversions]
    if out is None:
        print("\n\n".join(map(str, conversions)), end="\n\n" * bool(conversions), file=sys.stderr)
        print("---\n".join(texts), end="")
    else:
        paths = _paths(out.expanduser(), conversions)
        for path, text in zip(paths, texts):
            if path.is_file() and path.read_bytes() != text.encode():
                raise InputError(f"{path} exists, and differs. Delete it, or use another --out.")
        for conversion, path, text in zip(conversions, paths, texts):
            write_output(path, text)
            command = "tune" if "tune" in conversion.config else "train"
            print(f"{conversion}\n\nWrote {path}. Next: steadyrl {command} {shlex.quote(str(path))}\n")
    if refusals:
        raise InputError("\n".join(dict.fromkeys(refusals)))


def read_config(source: str) -> "Document":
    """As `read_source`, but a file of RLlib's or RL Zoo's is converted, and what became of its keys is printed."""
    from steadyrl.runs.storage import read_source

    document = read_source(source)
    if "env" in document.data and "run" not in document.data:
        return document  # surely ours, so there is no need to import the rest

    from steadyrl import rllib, zoo

    if rllib.is_rllib(document.data):
        command, experiments = "import-rllib", rllib.experiments_in(document).items()
        conversions = [it for name, experiment in experiments for it in rllib.convert(name, experiment)]
    elif zoo.is_zoo(document.data):
        command, conversions = "import-zoo", [zoo.convert(*entry) for entry in zoo.entries_in(document).items()]
    else:
        return document
    remedy = f"steadyrl {command} {shlex.quote(source)} --out converted.yaml"
    if len(conversions) > 1:
        raise InputError(f"{source} makes {len(conversions)} configs. Write them out, and run each: {remedy}")
    print(f"{conversions[0]}\n", file=sys.stderr)
    if keys := [entry.key for entry in conversions[0].unsupported]:
        raise InputError(f"{source} has unsupported keys: {', '.join(keys)}. To go on without them: {remedy}")
    return conversions[0]._document


def _heading(conversion: "Conversion") -> str:
    left_out = [f"LEFT OUT: {entry.key}: {entry.detail}" for entry in conversion.unsupported]
    paragraphs = [f"Converted from {conversion.name}, for {conversion._library}.", *left_out, *conversion.notes]
    printable = (re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", paragraph) for paragraph in paragraphs)
    return "".join(f"# {line}\n" for paragraph in printable for line in textwrap.wrap(paragraph, 110))


def _paths(out: Path, conversions: list["Conversion"]) -> list[Path]:
    if len(conversions) == 1:
        return [out]
    names = [re.sub(r"[^\w=-]+", "_", conversion.name)[:100] for conversion in conversions]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return [out.with_name(f"{out.stem}-{name}{out.suffix}") for name in names]
