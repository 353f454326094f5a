"""`steadyrl recipes` and `steadyrl verify`."""

import json
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steadyrl.cli.common import Backend, Json, Workers, output_to_stderr
from steadyrl.core.errors import InputError

if TYPE_CHECKING:
    from steadyrl.recipes.recipe import Recipe


def recipes(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE ...]", help="Recipe names or files. Default: all built-in recipes."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Also train each briefly, and exit 1 if its recorded result is out of date.")
    ] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, with published scores.")] = False,
    as_json: Json = False,
) -> None:
    """List the tuned configs and their expected scores."""
    from steadyrl.core.documents import shipped_recipes
    from steadyrl.recipes import tables
    from steadyrl.recipes.recipe import Recipe

    if markdown and (check or as_json):
        raise InputError("--markdown prints the page from the files alone. Use it without --check and --json.")
    found = [Recipe.find(name) for name in names or shipped_recipes()]
    if markdown:
        typer.echo(tables.page(found).encode(), nl=False)
        return
    with output_to_stderr():
        statuses = [_checked_status(recipe) if check else recipe.status() for recipe in found]
    if as_json:
        print(json.dumps([_described(recipe) | {"status": status} for recipe, status in zip(found, statuses)]))
    else:
        print(tables.listing(found, statuses))
        print("\nTrain one: steadyrl train RECIPE    Check its claim: steadyrl verify RECIPE")
    if check and any(status.startswith("stale") for status in statuses):
        raise typer.Exit(1)


def verify(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A recipe name, or a config with a claim file beside it.")
    ],
    more_seeds: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,  # of `--seeds 1 2 3`
    seeds: Annotated[str | None, typer.Option(metavar="N,N,N-N", help="Seeds to train. Default: the claim's.")] = None,
    workers: Workers = None,
    backend: Backend = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Output folder; existing runs are resumed. Default: under runs/.")
    ] = None,
    record: Annotated[bool, typer.Option("--record", help="Write the results beside the recipe.")] = False,
    as_json: Json = False,
) -> None:
    """Train a recipe, and compare the result with its claim. Exit 1 if the claim fails."""
    from steadyrl.recipes import tables
    from steadyrl.recipes.recipe import Recipe

    found = Recipe.find(recipe)
    chosen = _seeds(seeds, more_seeds or []) or list(dict.fromkeys(found.claim.seeds))
    claimed, described, outcomes = found.measured(), _described(found), []
    out = out or Path("runs", f"verify-{found.name}-{time.strftime('%Y%m%d-%H%M%S')}")

    from steadyrl.recipes.verification import Verification

    with output_to_stderr():
        verification = Verification(found, out, workers=workers, backend=backend)
        try:
            for seed in chosen:
                outcomes.append(verification.run(seed))
                if record:
                    verification.record(outcomes[-1])
        except KeyboardInterrupt:
            print(f"To go on verifying, repeat the command with --out {shlex.quote(str(out))}", file=sys.stderr)
            raise typer.Exit(130) from None
    holds, stale = found.claim.is_met_by(outcomes), claimed and verification.why_stale(claimed)
    if as_json:
        measured = [outcome.model_dump() for outcome in outcomes]
        print(json.dumps(described | {"measured": measured, "stale": stale, "holds": holds, "out": str(out)}))
    else:
        print(f"\n{found.name} claims {tables.claim_in_words(found.claim)}.\n")
        print(tables.comparison(claimed.latest if claimed else [], outcomes))
        if stale:
            print(f"The claimed runs are stale: {stale}.")
        if record:
            print(f"Recorded in {found.measured_path}.")
        print(f"The claim {'holds' if holds else 'FAILS'}. The runs are in {out}.")
    if not holds:
        raise typer.Exit(1)


def _checked_status(recipe: "Recipe") -> str:
    from steadyrl.recipes.first_updates import unmeasured, why_stale

    if (measured := recipe.measured()) is None:
        return recipe.status()
    if not recipe.can_run:
        return f"{recipe.status()}; not trained, for want of steadyrl[{recipe.claim.extra}]"
    why = why_stale(measured, unmeasured(recipe))
    return f"stale: {why}" if why else recipe.status()


def _described(recipe: "Recipe") -> dict[str, Any]:
    measured = recipe.measured()
    claimed = [run.model_dump() for run in measured.latest] if measured else []
    return {"recipe": recipe.name, "config": str(recipe.path), "claim": recipe.claim.model_dump(), "claimed": claimed}


def _seeds(first: str | None, more: list[str]) -> list[int]:
    from steadyrl.runs.seeds import read_seeds

    if more and (first is None or any("=" in word for word in more)):
        remedy = "Choose seeds with --seeds, or change settings with `steadyrl train`."
        raise InputError(f"A claim is about one recipe as it is, so verify cannot take {' '.join(more)}. {remedy}")
    return [] if first is None else read_seeds(" ".join([first, *more]))
