"""`steadyrl doctor` and `steadyrl check-env`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from steadyrl.cli.common import Json, Overrides, RunPath, TrustCode, output_to_stderr, parsed
from steadyrl.core.errors import InputError


def doctor(
    run: RunPath,
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="A second run, to see where the two part.")
    ] = None,
    check: Annotated[list[str] | None, typer.Option(metavar="file.py:function", help="A check of your own.")] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Say what went wrong in a run, the likeliest cause first, with remedies."""
    from steadyrl.config.stored_code import check_code
    from steadyrl.core.documents import Document
    from steadyrl.doctor.diagnosis import compare, diagnose
    from steadyrl.runs.folder import RunFolder

    folders = [RunFolder.open(path) for path in (run, other) if path]
    if other and check:
        raise InputError("--check is for one run. Give it with each run alone.")
    checks = [str(Path(it).expanduser().absolute()) if ".py:" in it else it for it in check or ()]
    for folder in folders:
        stored = Document.read(folder.config_path).trusting(trust_code)
        check_code(replace(stored, data={"doctor": stored.data.get("doctor")}))
    with output_to_stderr():
        findings = compare(*folders) if other else diagnose(folders[0], checks)
    for folder in folders:
        findings = list(map(folder.secrets().hidden_in_event, findings))
    _show(findings, as_json, f"Nothing was found in {len(folders[0].metrics.read()):,} reports.")


def check_env(
    config: Annotated[str, typer.Argument(metavar="CONFIG|ENV", help="A YAML or JSON file, or an env's name.")],
    overrides: Overrides = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Try an env and its model before training: API, spaces, seeds, speed and gradients."""
    from steadyrl import Config
    from steadyrl.core.sources import read_source
    from steadyrl.driver import dry_run

    document = read_source(config).trusting(trust_code).overridden(parsed(overrides))
    with output_to_stderr():
        findings = dry_run.check_env(Config(document))
    _show(findings, as_json, "")
    if not as_json and all(finding["severity"] == "note" for finding in findings):
        print("\nNo fault was found.")
    if any(finding["code"] == "env_error" and finding["severity"] == "error" for finding in findings):
        raise typer.Exit(1)


def _show(findings: list[dict[str, Any]], as_json: bool, otherwise: str) -> None:
    from steadyrl.doctor.findings import as_text

    print(json.dumps(findings, indent=2) if as_json else as_text(findings) or otherwise)
