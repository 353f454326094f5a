"""The commands that score, examine and export: `eval`, `export`, `report`, `download`, `doctor` and `check-env`."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import steadyrl
from steadyrl.cli.common import Checkpoint, Json, Overrides, RunPath, TrustCode, Workers, output_to_stderr, parsed
from steadyrl.core.errors import InputError

if TYPE_CHECKING:
    from steadyrl.runs.listing import Entry


def evaluate(
    run: RunPath,
    overrides: Overrides = None,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Number of episodes. Default: evaluation.episodes.")
    ] = None,
    checkpoint: Checkpoint = "last",
    sample: Annotated[
        bool, typer.Option("--sample", help="Sample actions instead of acting deterministically.")
    ] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE.mp4", help="Also record a video of the first episode.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="WHO", help="The opponent: random, a policy's name, last, best, a step, RUN or RUN@CHECKPOINT."
        ),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --against or --data: score only this one.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Estimate the return from an offline dataset instead of running the env."),
    ] = None,
    workers: Workers = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Evaluate a run's policy on seeded episodes, or on an offline dataset."""
    _refuse_missing(run)
    changes = parsed(overrides) | ({"evaluation.sample": True} if sample else {})
    seeds = _seeds_in(run) if data is None and video is None else []  # these take one run, and refuse a folder of seeds
    if data is not None:
        for_envs = {"episodes": episodes, "video": video, "against": against, "workers": workers}
        for flag, value in for_envs.items():
            if value is not None:
                raise InputError(f"--{flag} has no effect with --data, which plays no episodes. Leave it out.")
        with output_to_stderr():
            estimate = steadyrl.evaluate_on_data(
                run, data, changes, checkpoint=checkpoint, policy=policy, trust_code=trust_code
            )
        print(json.dumps(estimate) if as_json else _estimate_text(estimate))
        return
    changes |= {} if workers is None else {"resources.workers": workers}
    options: dict[str, Any] = {"episodes": episodes, "against": against, "policy": policy, "video": video}
    options |= {"checkpoint": checkpoint, "trust_code": trust_code}
    if seeds:
        _evaluate_seeds(seeds, changes, options, as_json)
        return
    with output_to_stderr() if as_json else contextlib.nullcontext():
        result = steadyrl.evaluate(run, changes, **options)
    if as_json:
        print(json.dumps(result))
        return
    print(f"{result['episodes']:,} episodes with the weights of step {result['steps']:,}")
    _print_scores(result)
    players = result["policies"] | result.get("scripted", {})
    if len(players) > 1:
        for name, scores in players.items():
            print(name)
            _print_scores(scores)


def _refuse_missing(run: str) -> None:
    """Before torch is imported."""
    from steadyrl.core.urls import is_url
    from steadyrl.runs.folder import RunFolder

    if not is_url(run) and not Path(run).expanduser().exists():
        RunFolder.open(run)


def _seeds_in(folder: str) -> "list[Entry]":
    """Those that have begun, if it is a folder of seeds."""
    from steadyrl.runs.listing import find
    from steadyrl.runs.seeds import SeedsFolder

    return find(folder, named=True)[0].runs if SeedsFolder.holds_seeds(Path(folder).expanduser()) else []


def _evaluate_seeds(seeds: "list[Entry]", changes: dict[str, Any], options: dict[str, Any], as_json: bool) -> None:
    from steadyrl.runs.tables import aligned, figure

    with output_to_stderr():
        saved = [it for it in seeds if (it.path / "policy").exists()] or seeds
        results = {it.path.name: steadyrl.evaluate(it.path, changes, **options) for it in saved}
    if as_json:
        print(json.dumps({it.path.name: results.get(it.path.name) for it in seeds}))
        return
    rows = [["", "status", "steps", "episodes", "return", "std", "length"]]
    for seed in seeds:
        own = results.get(seed.path.name, {})
        figures = (figure(own.get(key)) for key in ("steps", "episodes", "return_mean", "return_std", "length_mean"))
        rows.append([seed.path.name, seed.status, *figures])
    print(aligned(rows, right=range(2, 7)))


def _estimate_text(found: dict[str, Any]) -> str:
    (low, high), data = found["interval"], f"{found['episodes']:,} episodes, {found['transitions']:,} transitions"
    lines = [
        f"Fitted Q evaluation of the weights of step {found['steps']:,}, on {data}",
        f"  discounted return  {found['discounted_return']:.4g}, with a 95% interval from {low:.4g} to {high:.4g}",
        f"  the data's own     {found['data_discounted_return']:.4g}",
        f"  discount factor    {found['gamma']:g}, over {found['horizon']:,} steps",
    ]
    return "\n".join([*lines, found["coverage"], *found["notes"]])


def _print_scores(scores: dict[str, Any]) -> None:
    mean, std, low, high, length = (
        "-" if scores[key] is None else f"{scores[key]:.5g}"
        for key in ("return_mean", "return_std", "return_min", "return_max", "length_mean")
    )
    print(f"  return  {mean} ± {std}, from {low} to {high}")
    print(f"  length  {length}")
    if scores.get("success_rate") is not None:
        print(f"  success {scores['success_rate']:.1%}")
    if scores.get("win_rate") is not None:
        print(f"  won {scores['win_rate']:.1%}, drew {scores['draw_rate']:.1%}, lost {scores['loss_rate']:.1%}")
    for name, value in scores["custom"].items():
        print(f"  {name}  {value:.5g}")


def export(
    run: RunPath,
    onnx: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write an ONNX model from raw observations to env actions.")
    ] = None,
    state_dict: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the weights: FILE.safetensors, or FILE.pt for torch.load.")
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Which policy, if there are several.")] = None,
    checkpoint: Checkpoint = "last",
    trust_code: TrustCode = False,
) -> None:
    """Export a policy for use without steadyrl."""
    if onnx is None and state_dict is None:
        raise InputError("Say what to write: --onnx FILE.onnx, --state-dict FILE.safetensors, or both.")
    loaded = steadyrl.load_policy(run, policy, checkpoint, trust_code=trust_code)
    for path, write in ((state_dict, loaded.export_state_dict), (onnx, loaded.export_onnx)):
        if path is not None:
            write(path)
            print(f"Wrote {path}")


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN ...", help="Runs, folders of runs, or a study.")],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.html", help="Output file. Default: report.html, in the given folder if there is one."
        ),
    ] = None,
) -> None:
    """Write curves, warnings, videos and config differences to one HTML file."""
    from steadyrl.core.urls import is_url

    out = out or str(Path(runs[0] if len(runs) == 1 and not is_url(runs[0]) else "", "report.html"))
    steadyrl.make_report(*runs).save(out)
    print(f"Wrote {out}")


def download(
    url: Annotated[str, typer.Argument(metavar="URL", help="The URL of a run, a study, or a folder within one.")],
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The destination, which must be a new folder.")],
) -> None:
    """Copy a run or a study from an object store into an ordinary folder."""
    from steadyrl.runs import storage

    storage.download(url, folder)
    print(f"Wrote {folder}")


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

    seeds = [] if other else [it.name for it in _seeds_in(run) if (it.path / "config.yaml").exists()]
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
