"""The commands that look at many runs: `ls` and `compare`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import steadyrl
from steadyrl.cli.common import Json
from steadyrl.core.errors import InputError

if TYPE_CHECKING:
    from steadyrl.runs.listing import Entry

_MOST_SETTINGS = 8


def ls(
    folders: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DIR ...]", help="Folders or URLs. Default: runs/, or else the current folder."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List runs, seeds and studies, with their status, score and the settings in which they differ."""
    from pathlib import Path

    from steadyrl.runs import listing, tables
    from steadyrl.runs.files import strict_json

    folders = folders or ["runs" if Path("runs").is_dir() else "."]
    entries = list({it.path.resolve(): it for folder in folders for it in listing.find(folder, named=True)}.values())
    if not as_json and len(entries) == 1 and entries[0].members:  # what it holds is then what was asked for
        entries += entries[0].members
    for study in (entry for entry in entries if entry.kind == "study" and entry.status != "damaged"):
        _add_best(study)
    differing = listing.differences(entries)
    if as_json:
        print(strict_json([_described(*it) for it in zip(entries, differing)], indent=2))
        return
    if not entries:
        print(f"There are no runs in {tables.printable(', '.join(folders))}. Start one: steadyrl train CartPole-v1")
        return
    rows = [["", "kind", "status", "steps", "score", ""]]
    for entry, settings in zip(entries, differing):
        kind = f"{len(entry.members)} seed{'s' * (len(entry.members) != 1)}" if entry.kind == "seeds" else entry.kind
        is_said = entry.kind == "seeds" and entry.note == f"{len(entry.members)} {entry.status}"
        note = f"({entry.note[:200]})" if entry.note and not is_said else ""
        more = f"and {len(settings) - _MOST_SETTINGS} more" * (len(settings) > _MOST_SETTINGS)
        told = tables.assignments(dict(list(settings.items())[:_MOST_SETTINGS]))
        rows.append([entry.name, kind, *tables.cells(entry), " ".join(filter(None, (told, more, note)))])
    print(tables.aligned(rows, right=(3, 4)))


def _add_best(entry: "Entry") -> None:
    from steadyrl.runs.listing import UNREADABLE, explained
    from steadyrl.tune.study import load

    try:
        study = load(entry.path)
    except UNREADABLE as error:
        entry.status, entry.note = "damaged", explained(error)
        return
    if ranking := study.ranking:
        entry.score = ranking[0].mean
        entry.note += f"; the best {study._goal.metric} is trial {ranking[0].trials[0].id}'s"


def _described(entry: "Entry", differing: dict[str, Any]) -> dict[str, Any]:
    from steadyrl.runs.listing import differences

    own = {key: getattr(entry, key) for key in ("name", "kind", "status", "steps", "score", "note")}
    members = [_described(*it) for it in zip(entry.members, differences(entry.members))]
    return own | {"path": str(entry.path), "settings": differing, "runs": members}


def compare(
    folders: Annotated[list[str], typer.Argument(metavar="A B ...", help="Folders of seeds, or runs.")],
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The metric to compare. Default: evaluation.return_mean, or else return_mean."
        ),
    ] = None,
    mode: Annotated[
        str | None, typer.Option(metavar="max|min", help="Whether to maximise or minimise the metric.")
    ] = None,
    step: Annotated[
        str | None,
        typer.Option(metavar="N|last", help="The step to compare at. Default: the last that all runs reached."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Test whether one config outperforms another across seeds."""
    from steadyrl.core.yaml_text import read_number
    from steadyrl.runs.files import strict_json

    for setting in (it for it in folders if it.partition("=")[0] in ("metric", "mode", "step") and "=" in it):
        raise InputError(f"{setting} is no folder. Write it as --{setting}")
    options: dict[str, Any] = {
        "metric": metric,
        "mode": mode,
        "step": read_number((step or "").replace(",", "")) or step,
    }
    comparison = steadyrl.compare(*folders, **options)
    print(strict_json(comparison.to_dict(), indent=2) if as_json else comparison)
