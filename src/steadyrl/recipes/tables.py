"""Claims and measurements as text: for the terminal, and for the manual."""

import statistics
from collections.abc import Iterable, Sequence

from steadyrl.recipes.recipe import Claim, Outcome, Recipe

_SHARED = "* Other work shared the cores, so this time may be too long."


def listing(recipes: Sequence[Recipe], statuses: Sequence[str]) -> str:
    rows = [["recipe", "env", "claim", "steps", "measured", "time", "status"]]
    for recipe, status in zip(recipes, statuses):
        runs, claim = _runs(recipe), recipe.claim
        env, steps = str(recipe.config.data.get("env")), f"{claim.steps:,}"
        rows.append([recipe.name, env, claim.bar, steps, _scores(runs), _time(runs), status])
    return "\n".join([*_aligned(rows), *_footnote(run for recipe in recipes for run in _runs(recipe))])


def claim_in_words(claim: Claim) -> str:
    whose = "the run's last evaluation" if claim.scored_by == "own_evaluation" else "the last weights"
    scored = f"{whose} over {claim.episodes} episodes"
    if claim.from_step:
        scored = f"the training episodes that end after step {claim.from_step:,}"
    seeds = "every seed" if claim.holds_for == "every_seed" else "the mean of the seeds"
    return f"{claim.bar} within {claim.steps:,} steps, for {seeds}, from {scored}"


def comparison(claimed: Sequence[Outcome], measured: Sequence[Outcome]) -> str:
    sides = {"claimed": claimed, "measured": measured}
    rows = [["", "seed", "score", "steps", "time", "workers", ""]]
    for side, runs in sides.items():
        for run in runs:
            figures = [str(run.seed), _scores([run]), f"{run.steps:,}", _time([run]), str(run.workers)]
            rows.append([side, *figures, run.failure or ""])
    notes = [f"{side}: {_summary(runs)}" for side, runs in sides.items() if runs]
    return "\n".join([*_aligned(rows), "", *notes, *_footnote([*claimed, *measured])])


def page(recipes: Sequence[Recipe]) -> str:
    rows = [["recipe", "env", "claim", "seeds", "measured", "steps", "time", "status", "published"]]
    for recipe in recipes:
        runs, claim = _runs(recipe), recipe.claim
        steps = [f"{count:,}" for count in sorted({run.steps for run in runs})]
        names = f"`{recipe.name}`", f"`{recipe.config.data.get('env')}`"
        seeds, span = ", ".join(str(run.seed) for run in runs), " to ".join(dict.fromkeys(steps[:1] + steps[-1:]))
        measured = seeds or "-", _scores(runs), span or "-", _time(runs).replace("*", r"\*")
        published = "; ".join(f"{it.score} at {it.steps:,} steps ({it.source})" for it in claim.published)
        rows.append([*names, claim_in_words(claim), *measured, recipe.status(), published or "-"])
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    everything = [run for recipe in recipes for run in _runs(recipe)]
    versions = sorted({item for run in everything for item in run.versions.items()})
    paragraphs = [
        "# Recipes and their scores",
        "This page is generated from the [recipes](recipes.md): `steadyrl recipes --markdown > docs/scores.md`.\n"
        "`steadyrl verify RECIPE` reproduces a row. A time is the median over the seeds, of the whole process.",
        "\n".join([head, "|---" * len(rows[0]) + "|", *body]),
        *(f"\\{note}" for note in _footnote(everything)),
    ]
    if everything:
        used = ", ".join(f"{package} {number}" for package, number in versions)
        paragraphs += [f"Measured with {used}, on:", _machines(recipes)]
    return "\n\n".join(paragraphs) + "\n"


def _runs(recipe: Recipe) -> list[Outcome]:
    measured = recipe.measured()
    return measured.latest if measured else []


def _summary(runs: Sequence[Outcome]) -> str:
    scores = [run.score for run in runs if run.score is not None]
    mean = f"mean score {_number(statistics.fmean(scores))}, " if len(scores) == len(runs) else ""
    return f"{mean}median time {_time(runs)}, on {_hardware(runs)}"


def _hardware(runs: Sequence[Outcome]) -> str:
    return " and on ".join(sorted({f"{run.hardware}, in {run.precision}" for run in runs if run.precision})) or "-"


def _machines(recipes: Sequence[Recipe]) -> str:
    names: dict[str, list[str]] = {}
    for recipe in recipes:
        if runs := _runs(recipe):
            names.setdefault(_hardware(runs), []).append(f"`{recipe.name}`")
    return "\n".join(f"- {hardware}: {', '.join(own)}" for hardware, own in names.items())


def _scores(runs: Sequence[Outcome]) -> str:
    return " / ".join("failed" if run.score is None else _number(run.score) for run in runs) or "-"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _time(runs: Sequence[Outcome]) -> str:
    times = [run.seconds for run in runs if run.seconds is not None]
    if not times:
        return "-"
    minutes, seconds = divmod(round(statistics.median(times)), 60)
    return f"{minutes}:{seconds:02}" + "*" * any(run.shared_cores for run in runs)


def _footnote(runs: Iterable[Outcome]) -> list[str]:
    return [_SHARED] if any(run.shared_cores and run.seconds is not None for run in runs) else []


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
