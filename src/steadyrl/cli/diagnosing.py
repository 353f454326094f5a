"""The commands that look for faults: `doctor` and `check-env`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steadyrl.cli.common import (
    Json,
    Overrides,
    RunPath,
    TrustCode,
    output_to_stderr,
    parsed,
    seeds_in,
)
from steadyrl.core.errors import InputError

if TYPE_CHECKING:
    pass


def doctor(
    run: RunPath,
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="A second run, to find where the two diverge.")
    ] = None,
    check: Annotated[list[str] | None, typer.Option(metavar="file.py:function", help="A custom check.")] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Diagnose a run, listing the likeliest problems first, with fixes."""
    from steadyrl.config.stored_code import check_doctors_code
    from steadyrl.doctor.diagnosis import compare, diagnose
    from steadyrl.doctor.task_checks import PATIENCE
    from steadyrl.runs.folder import RunFolder

    seeds = [] if other else [it.name for it in seeds_in(run) if (it.path / "config.yaml").exists()]
    folders = [RunFolder.open(path) for path in seeds or (run, other) if path]
    if other and check:
        raise InputError("--check is for one run. Give it with each run alone.")
    checks = [str(Path(it).expanduser().absolute()) if ".py:" in it else it for it in check or ()]
    for folder in folders:
        check_doctors_code(folder, trust_code)
    with output_to_stderr():
        found = [compare(*folders)] if other else [diagnose(folder, checks) for folder in folders]
    for folder in folders:
        found = [list(map(folder.secrets().hidden_in_event, findings)) for findings in found]
    if seeds and as_json:
        print(json.dumps({folder.path.name: findings for folder, findings in zip(folders, found)}, indent=2))
        return
    for folder, findings in zip(folders, found):
        print(f"\n{folder.path.name}\n" * bool(seeds), end="")
        rows = folder.metrics.read()
        short = f" The run is short: some checks of its learning need {PATIENCE:,} steps or more."
        is_short = not rows or rows[-1]["steps"] < PATIENCE
        _show(findings, as_json, f"Nothing was found in {len(rows):,} reports.{short * is_short}")


def check_env(
    config: Annotated[str, typer.Argument(metavar="CONFIG|ENV", help="A YAML or JSON file, or an env's name.")],
    overrides: Overrides = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Check an env and its model before training: API, spaces, seeds, speed and gradients."""
    from steadyrl import Config
    from steadyrl.runs.storage import read_source

    document = read_source(config).trusting(trust_code).overridden(parsed(overrides))
    with output_to_stderr():
        checked = Config(document)
        from steadyrl.driver import env_check

        findings = env_check.check_env(checked)
    _show(findings, as_json, "")
    if not as_json and all(finding["severity"] == "note" for finding in findings):
        print("\nNo fault was found.")
    if any(finding["code"] == "env_error" and finding["severity"] == "error" for finding in findings):
        raise typer.Exit(1)


def _show(findings: list[dict[str, Any]], as_json: bool, otherwise: str) -> None:
    from steadyrl.doctor.findings import as_text

    print(json.dumps(findings, indent=2) if as_json else as_text(findings) or otherwise)
