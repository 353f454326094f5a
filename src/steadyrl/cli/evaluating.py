"""The command that scores a policy: `eval`."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import steadyrl
from steadyrl.cli.common import (
    Against,
    Checkpoint,
    Json,
    Overrides,
    RunPath,
    Sample,
    TrustCode,
    Workers,
    output_to_stderr,
    parsed,
    seeds_in,
)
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
    sample: Sample = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE.mp4", help="Also record a video of the first episode.")
    ] = None,
    against: Against = None,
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
    seeds = seeds_in(run) if data is None and video is None else []  # these take one run, and refuse a folder of seeds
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
