"""The commands that train: `train`, `resume`, `set` and `tune`."""

import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import steadyrl
from steadyrl.cli.common import Backend, Overrides, RunPath, TrustCode, Workers, output_to_stderr, parsed
from steadyrl.cli.configs import read_config
from steadyrl.core.errors import InputError, NeedsResume

if TYPE_CHECKING:
    from steadyrl import Trainer
_WORDS = {"freeze": "frozen=true", "unfreeze": "frozen=false"}
Seeds = Annotated[
    str | None,
    typer.Option(metavar="COUNT|N,N,N-N", help="Train several seeds in parallel, each in its own seed-N folder."),
]
Parallel = Annotated[
    int | None, typer.Option(metavar="N", help="Seeds to train concurrently. Default: as many as the cores allow.")
]


def train(
    config: Annotated[
        str,
        typer.Argument(metavar="CONFIG|RECIPE|ENV", help="A YAML or JSON file, a recipe or env name, or a.b=value."),
    ],
    overrides: Overrides = None,
    workers: Workers = None,
    backend: Backend = None,
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="The run's folder or URL. Default: a new one in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume the run in --out, if there is one.")] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the resolved config, update count and memory use, without training."),
    ] = False,
    seeds: Seeds = None,
    parallel: Parallel = None,
    trust_code: TrustCode = False,
) -> None:
    """Train on an env, or from a recipe or a config file."""
    from steadyrl.core.documents import Document

    chosen, overrides = _seeds(seeds, overrides or [])
    if re.match(r"[a-z_]+(\.\w+)*=", config) and not Path(config).exists():  # an offline run has no env to name first
        document = Document.of({}, "command line").overridden(parsed([config]))
    else:
        document = read_config(config)
    document = document.trusting(trust_code).overridden(parsed(overrides))
    if "tune" in document.data:
        raise InputError(f"{config} is a search over several runs. Use: steadyrl tune {shlex.quote(config)}")
    from steadyrl.config.config import resource_overrides

    # Checked first, since all that trains imports torch.
    checked = steadyrl.Config(document.overridden(resource_overrides(workers, backend), "the arguments"))
    if dry_run:
        from steadyrl.driver.dry_run import describe

        with output_to_stderr():
            described = describe(checked)
        print(described, end="")
    elif chosen is not None:
        if isinstance(chosen, list) and "seed" in parsed(overrides):
            raise InputError("--seeds lists the seeds, so seed= would have no effect. Leave one of them out.")
        options = {"out": out, "resume": resume, "parallel": parallel, "workers": workers, "backend": backend}
        _run_seeds(steadyrl.train_seeds, document, chosen, **options)
    else:
        _refuse_parallel(parallel)
        _run(steadyrl.Trainer(document, workers=workers, backend=backend, out=out, resume=resume, verbose=True))


def resume(
    run: RunPath,
    overrides: Overrides = None,
    workers: Workers = None,
    backend: Backend = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="COUNT|N,N,N-N", help="Add seeds: the new total, or a list.")
    ] = None,
    parallel: Parallel = None,
    trust_code: TrustCode = False,
) -> None:
    """Resume a run, or a folder of seeds, from the latest checkpoint."""
    from steadyrl.runs.folder import RunFolder
    from steadyrl.runs.seeds import SeedsFolder

    chosen, overrides = _seeds(seeds, overrides or [])
    changes = parsed(overrides)
    if chosen is not None or SeedsFolder.holds_seeds(Path(run).expanduser()):
        options = {"parallel": parallel, "workers": workers, "backend": backend, "trust_code": trust_code}
        _run_seeds(steadyrl.resume_seeds, run, changes, seeds=chosen, **options)
        return
    _refuse_parallel(parallel)
    if not RunFolder.holds_run(run):
        RunFolder.open(run)  # a wrong path is refused before torch is imported
    _run(steadyrl.Trainer.resume(run, changes, workers=workers, backend=backend, trust_code=trust_code, verbose=True))


def _seeds(text: str | None, overrides: list[str]) -> tuple[int | list[int] | None, list[str]]:
    """A count or a list, and the overrides without the rest of `--seeds 1 2 3`."""
    from steadyrl.runs.seeds import read_seeds

    if text is None:
        return None, overrides
    more = [word for word in overrides if re.fullmatch(r"[0-9][0-9,-]*", word)]
    seeds = read_seeds(text := " ".join([text, *more]))
    return seeds[0] if text.strip().isdecimal() else seeds, [word for word in overrides if word not in more]


def _refuse_parallel(parallel: int | None) -> None:
    if parallel is not None:
        raise InputError("--parallel is how many seeds train at once. Add --seeds, or use --workers for one run.")


def _run_seeds(function: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    from steadyrl.runs.listing import shortened

    try:
        seeds = function(*arguments, **options, verbose=True)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    folder = shlex.quote(shortened(seeds))
    print("\nEvery seed has reached its limit. Next:")
    print(f"  compare it      steadyrl compare {folder} OTHER")
    if len(seeds) < 4:
        print(f"  add seeds       steadyrl resume {folder} --seeds 5   # compare needs at least 4 to name a winner")
    print(f"  see the curves  steadyrl report {folder}")
    print(f"  train on        steadyrl resume {folder} stop.steps=...")


def _run(trainer: "Trainer") -> None:
    from steadyrl.data.settings import is_offline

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
    spent = f"{summary['steps']:,} steps and {summary['seconds']:.1f} s"
    outcome = "" if is_offline(trainer.config.data) else f", with {score}"  # an offline run plays no episodes
    print(f"\nReached {summary['reason']} after {spent}{outcome}.")
    if not summary["exact"]:
        print("Some state was lost on the way, so this run is not exactly reproducible: events.jsonl says where.")
    lifted = f" {limit}=null" if limit.startswith("stop.") and limit != "stop.steps" else ""
    print("Next:")
    scored_on = "--episodes 100" if trainer.config.env is not None else "--data PATH"
    print(f"  score it        steadyrl eval {folder} {scored_on}")
    print(f"  train on        steadyrl resume {folder}{lifted} stop.steps={2 * summary['steps']}")
    print(f"  use it          steadyrl.load_policy({str(session.folder.shown_path)!r}).act(observation)")


def set_settings(
    run: RunPath,
    settings: Annotated[
        list[str], typer.Argument(metavar="a.b=value ...", help="Such as lr=1e-4; or freeze, or unfreeze.")
    ],
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="The policy to change. Default: all.")] = None,
) -> None:
    """Change settings of a live run, and wait until they take effect."""
    from steadyrl.core.urls import is_url
    from steadyrl.core.values import to_stored
    from steadyrl.hooks.remote_control import ask
    from steadyrl.runs.folder import RunFolder

    settings = [_WORDS.get(setting, setting) for setting in settings]
    by_key, folder = parsed(settings), RunFolder.open(run)
    if not folder.is_being_written():
        overrides = [f"policies.{policy}.{setting}" if policy else setting for setting in settings]
        remedy = shlex.join(["steadyrl", "resume", str(run), *overrides])
        where = " on this machine, which is as far as `set` reaches" if is_url(run) else ""
        raise InputError(f"{run} is not training{where}. Go on with it under the new settings: {remedy}")
    stored = {key: to_stored(it, mid_run=True) if "env_config" in key else it for key, it in by_key.items()}
    answer = ask(folder, {"set": stored, "policy": policy})
    if "needs_resume" in answer:
        key, override = answer["needs_resume"]
        raise InputError(f"Nothing was changed: {NeedsResume(key, override, str(run))}")
    if "error" in answer:
        raise InputError(f"Nothing was changed: {answer['error']}")
    for change in answer["changes"]:
        whose = f" for {change['policy']}" if change["policy"] else ""
        for path, value in change["set"].items():
            print(f"{path} = {value}{whose}, from step {answer['steps']:,}")


def tune(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A config with values such as {loguniform: [1e-4, 1e-2]}.")
    ],
    overrides: Overrides = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder or URL. Default: runs/tune-NAME, after the config.")
    ] = None,
) -> None:
    """Search for the best settings. Run the command again to resume the study."""
    from steadyrl.tune import native

    document = read_config(config).overridden(parsed(overrides))
    out = out.rstrip("/") if out else str(native.default_out(config))
    try:
        study = native.run(document, {}, {}, out, verbose=True)
    except KeyboardInterrupt:
        print(f"\nInterrupted. The study is saved in {out}: run the same command to go on.", file=sys.stderr)
        raise typer.Exit(130) from None
    best = study.best.folder.relative_to(study.path)
    print("Next:")
    print(f"  score it        steadyrl eval {shlex.quote(f'{out}/{best}')} --episodes 100")
    print(f"  train it again  steadyrl train {shlex.quote(f'{out}/best.yaml')}")
