"""`steadyrl eval`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import steadyrl
from steadyrl.cli.options import Checkpoint, Json, Overrides, RunPath, TrustCode, Workers
from steadyrl.cli.output import output_to_stderr


def evaluate(
    run: RunPath,
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="Default: evaluation.episodes.")] = None,
    checkpoint: Checkpoint = "last",
    sample: Annotated[bool, typer.Option("--sample", help="Sample actions instead of taking the best.")] = False,
    video: Annotated[Path | None, typer.Option(metavar="FILE.mp4", help="Also film the first episode.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="WHO", help="random, a player, last, best, a step, RUN or RUN@CHECKPOINT.")
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="With --against: score only this one.")] = None,
    workers: Workers = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Score a run's policy on episodes with fixed seeds."""
    from steadyrl.core.documents import parse_overrides

    changes = parse_overrides(overrides or []) | ({"evaluation.sample": True} if sample else {})
    changes |= {} if workers is None else {"resources.workers": workers}
    with output_to_stderr() if as_json else contextlib.nullcontext():
        result = steadyrl.evaluate(
            run,
            changes,
            episodes=episodes,
            checkpoint=checkpoint,
            against=against,
            policy=policy,
            video=video,
            trust_code=trust_code,
        )
    if as_json:
        print(json.dumps(result))
        return
    print(f"{result['episodes']:,} episodes with the weights of step {result['steps']:,}")
    _print_scores(result)
    players = result["policies"] | result.get("scripted", {})
    for name, scores in players.items() if len(players) > 1 else ():
        print(name)
        _print_scores(scores)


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
