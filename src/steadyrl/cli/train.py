"""`steadyrl train` and `steadyrl resume`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import steadyrl
from steadyrl.cli.import_rllib import read_config
from steadyrl.cli.options import Backend, Overrides, RunPath, TrustCode, Workers
from steadyrl.core.errors import InputError

if TYPE_CHECKING:
    from steadyrl import Trainer


def train(
    config: Annotated[str, typer.Argument(metavar="CONFIG|RECIPE|ENV", help="A YAML or JSON file, or a name.")],
    overrides: Overrides = None,
    workers: Workers = None,
    backend: Backend = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: a new one in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the config, updates and memory.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Train on an env, or from a recipe or a config file."""
    from steadyrl.core.documents import parse_overrides

    document = read_config(config).trusting(trust_code).overridden(parse_overrides(overrides or []))
    if "tune" in document.data:
        raise InputError(f"{config} is a search over several runs. Use: steadyrl tune {shlex.quote(config)}")
    if dry_run:
        from steadyrl.config.config import resource_overrides
        from steadyrl.driver.dry_run import describe

        print(describe(steadyrl.Config(document, resource_overrides(workers, backend))), end="")
        return
    _run(steadyrl.Trainer(document, workers=workers, backend=backend, out=out, resume=resume, verbose=True))


def resume(
    run: RunPath,
    overrides: Overrides = None,
    workers: Workers = None,
    backend: Backend = None,
    trust_code: TrustCode = False,
) -> None:
    """Go on with a run as if it had never stopped."""
    from steadyrl.core.documents import parse_overrides

    changes = parse_overrides(overrides or [])
    _run(steadyrl.Trainer.resume(run, changes, workers=workers, backend=backend, trust_code=trust_code, verbose=True))


def _run(trainer: "Trainer") -> None:
    session = trainer._session
    folder = shlex.quote(str(session.folder.shown_path))
    try:
        with trainer:
            summary = trainer.run()
    except (KeyboardInterrupt, SystemExit):
        saved = session.folder.checkpoints.steps()
        where = f"The run is saved at step {saved[-1]:,}." if saved else "Nothing had been saved yet."
        print(f"\nInterrupted. {where} Go on with: steadyrl resume {folder}", file=sys.stderr)
        raise typer.Exit(130) from None
    limit = summary["reason"].partition(" ")[0]
    if not session.had_work:
        print(f"Nothing is left to do: the run has reached {summary['reason']}.")
        print(f"To go on, raise that limit: steadyrl resume {folder} {limit}=...")
        return
    score = "no finished episode" if summary["return_mean"] is None else f"a return of {summary['return_mean']:.5g}"
    print(
        f"\nReached {summary['reason']} after {summary['steps']:,} steps and {summary['seconds']:.1f} s, with {score}."
    )
    if not summary["exact"]:
        print("Some state was lost on the way, so this run does not repeat bit for bit: events.jsonl says where.")
    lifted = f" {limit}=null" if limit.startswith("stop.") and limit != "stop.steps" else ""
    print("Next:")
    print(f"  score it        steadyrl eval {folder} --episodes 100")
    print(f"  train on        steadyrl resume {folder}{lifted} stop.steps={2 * summary['steps']}")
    print(f"  use it          steadyrl.load_policy({str(session.folder.shown_path)!r}).act(observation)")
