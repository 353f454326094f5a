"""`steadyrl eval`."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import steadyrl
from steadyrl.cli.options import Checkpoint, Json, Overrides, RunPath, Workers


def evaluate(
    run: RunPath,
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="Default: evaluation.episodes.")] = None,
    checkpoint: Checkpoint = "last",
    sample: Annotated[bool, typer.Option("--sample", help="Sample actions instead of taking the best.")] = False,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Score a run's policy on episodes with fixed seeds."""
    from steadyrl.core.documents import parse_overrides

    changes = parse_overrides(overrides or []) | ({"evaluation.sample": True} if sample else {})
    changes |= {} if workers is None else {"resources.workers": workers}
    with output_to_stderr() if as_json else contextlib.nullcontext():
        result = steadyrl.evaluate(run, changes, episodes=episodes, checkpoint=checkpoint)
    if as_json:
        print(json.dumps(result))
        return
    print(f"{result['episodes']:,} episodes with the weights of step {result['steps']:,}")
    _print_scores(result)
    for name, scores in result["policies"].items() if len(result["policies"]) > 1 else ():
        print(name)
        _print_scores(scores)


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keeps what an env prints, from C too, out of the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _print_scores(scores: dict[str, Any]) -> None:
    mean, std, low, high, length = (
        "-" if scores[key] is None else f"{scores[key]:.5g}"
        for key in ("return_mean", "return_std", "return_min", "return_max", "length_mean")
    )
    print(f"  return  {mean} ± {std}, from {low} to {high}")
    print(f"  length  {length}")
    for name, value in scores["custom"].items():
        print(f"  {name}  {value:.5g}")
