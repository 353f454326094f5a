"""The command that describes stored episodes."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steadyrl.cli.common import Json, Overrides, TrustCode, output_to_stderr, parsed

if TYPE_CHECKING:
    from steadyrl.core.documents import Document
    from steadyrl.core.spaces import Spaces

_OF_ENV = ("env", "env_config", "wrappers", "spaces")


def check_data(
    source: Annotated[
        str, typer.Argument(metavar="PATH|CONFIG", help="An offline dataset, or a YAML file with a data section.")
    ],
    overrides: Overrides = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Show the episodes, returns, ranges and problems of stored data, and whether it fits an env."""
    from steadyrl.config.data import read_data
    from steadyrl.core.documents import Document
    from steadyrl.core.errors import InputError
    from steadyrl.core.validation import located
    from steadyrl.data.dataset import open_dataset
    from steadyrl.data.stored import StoredData
    from steadyrl.data.summary import as_text, summary_of

    is_config = Path(source).suffix.lower() in (".yaml", ".yml")
    document = Document.read(source) if is_config else Document.of({"data": source}, "command line")
    for key in (asked := parsed(overrides)):
        if key.partition(".")[0] not in ("data", *_OF_ENV):
            raise InputError(f"{key} has no effect on how data is read. Give data.KEY=VALUE, or env=ID.")
    document = document.trusting(trust_code).overridden(asked)
    with output_to_stderr(), located(document):
        settings = read_data(document)
        spaces = None if document.data.get("env") is None else _spaces_of_env(document)
        summary = summary_of(StoredData(open_dataset(settings), settings, spaces))
    print(json.dumps(summary, indent=2) if as_json else as_text(summary))


def _spaces_of_env(document: "Document") -> "Spaces":
    """Whatever the config trains."""
    from steadyrl import Config
    from steadyrl.driver.assembly import start_source

    of_env = {key: it for key, it in document.data.items() if key in _OF_ENV}
    with ExitStack() as cleanup:
        resolved, _ = start_source(Config(replace(document, data=of_env)), cleanup)
    return next(iter(resolved.env_info.agents.values()))
