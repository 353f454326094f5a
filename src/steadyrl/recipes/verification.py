"""Checks a recipe: trains it with the command that a user would type, and times and scores each seed."""

import platform
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from steadyrl.config.config import Config, resource_overrides
from steadyrl.config.numerics import machine
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, RunError, suggestion
from steadyrl.core.signals import INTERRUPTED
from steadyrl.core.tree import dotted
from steadyrl.core.urls import refuse_url
from steadyrl.evaluating import evaluate
from steadyrl.nets.numerics import Numerics
from steadyrl.recipes.first_updates import unmeasured, why_stale
from steadyrl.recipes.recipe import (
    PACKAGE_OF_EXTRA,
    Measured,
    Outcome,
    Recipe,
    read_measured,
    write_measured,
)
from steadyrl.recipes.timing import Timing, read_timings, time_process, write_timings
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.seeds import SeedsFolder
from steadyrl.workers.system import describe_exit, usable_cpus

_BAD_INPUT = 2


class Verification:
    """Keeps its runs in `out`, a folder of seeds, and goes on with those that are there.

    They train one at a time, since a claim gives the time that a seed takes with the machine to itself.
    """

    def __init__(self, recipe: Recipe, out: Path, *, workers: int | None = None, backend: str | None = None) -> None:
        refuse_url(out, "A verification")
        self._resources = resource_overrides(workers, backend)
        self._recipe, self._out = recipe, out.expanduser()
        self._config = Config(recipe.config.overridden(self._resources))
        self._check_scoring()
        self._subject = unmeasured(recipe)
        marker = self._out / "verify.json"
        if (earlier := read_measured(marker)) is None:
            if self._out.is_dir() and (taken := next(self._out.glob("seed-*"), None)):
                raise InputError(f"{taken} was not written by `steadyrl verify`. Use another --out.")
            write_measured(marker, self._subject)
        elif why := why_stale(earlier, self._subject):
            raise InputError(f"The runs in {out} are not of this recipe as it is now: {why}. Use another --out.")

    def why_stale(self, measured: Measured) -> str | None:
        return why_stale(measured, self._subject)

    def run(self, seed: int) -> Outcome:
        """Raises KeyboardInterrupt if it was told to stop, once the run is saved."""
        path = SeedsFolder(self._out).path_of(seed)
        last, timings = self._train(seed, path)
        folder = RunFolder(path)
        resolved = Document.read(folder.config_path).data if folder.config_path.exists() else {}
        numerics = Numerics(**resolved.get("numerics", {"device": "cpu", "compile": False}))
        score, failure = (None, f"The run {describe_exit(last.status)}.") if last.status else self._score(folder)
        known = [timing for timing in timings if timing is not None]
        is_timed = len(known) == len(timings)
        return Outcome(
            seed=seed,
            score=score,
            steps=folder.read_summary().get("steps", 0),
            failure=failure,
            seconds=round(sum(timing.seconds for timing in known), 1) if is_timed else None,
            cpu_seconds=round(sum(timing.cpu_seconds for timing in known), 1) if is_timed else None,
            shared_cores=any(timing.shared_cores for timing in known),
            empty_compile_cache=known[0].empty_compile_cache,
            workers=resolved.get("resources", {}).get("workers", self._config.resources.workers),
            precision=numerics.precision if resolved else None,
            date=last.date,
            **self._machine(numerics),
        )

    def record(self, outcome: Outcome) -> None:
        """Beside the runs that are there, unless those are stale."""
        measured = self._recipe.measured()
        if measured is None or self.why_stale(measured):
            measured = self._subject
        if outcome not in measured.runs:
            write_measured(self._recipe.measured_path, measured.model_copy(update={"runs": [*measured.runs, outcome]}))

    def _check_scoring(self) -> None:
        claim, config, name = self._recipe.claim, self._config, self._recipe.name
        if not config.stop.get("steps"):
            raise InputError(f"{name} claims {claim.steps:,} steps, but has no limit on them. Set stop.steps.")
        if claim.scored_by == "own_evaluation":
            if config.evaluation.every is None:
                raise InputError(f"{name} is scored by its own evaluation, but makes none. Set evaluation.every.")
            if config.evaluation.episodes != claim.episodes:
                problem = f"claims a score over {claim.episodes} episodes, but evaluates {config.evaluation.episodes}"
                raise InputError(f"{name} {problem}. Make its claim's episodes and evaluation.episodes the same.")

    def _train(self, seed: int, path: Path) -> tuple[Timing, list[Timing | None]]:
        """The timing of the last process, and of all that worked on this seed. None is one that nobody saw end."""
        log = path.with_name(f"{path.name}.json")
        timings = read_timings(log)
        if timings and timings[-1] and timings[-1].status == 0 and RunFolder.holds_run(path):
            return timings[-1], timings
        timings = timings if RunFolder.holds_run(path) else []
        write_timings(log, [*timings, None])
        settings = [f"{key}={value}" for key, value in {"seed": seed, **self._resources}.items()]
        arguments = [str(self._recipe.path), *settings, "--out", str(path), "--resume"]
        timing, told_to_stop = time_process([sys.executable, "-m", "steadyrl", "train", *arguments])
        write_timings(log, timings := [*timings, timing])
        if told_to_stop or timing.status == INTERRUPTED:
            raise KeyboardInterrupt
        if timing.status == _BAD_INPUT:
            raise InputError(f"{self._recipe.name} could not start, for the reason above.")
        return timing, timings

    def _score(self, folder: RunFolder) -> tuple[float | None, str | None]:
        claim = self._recipe.claim
        if claim.from_step:
            return _training_score(folder.metrics.read(), claim.from_step)
        if claim.scored_by == "own_evaluation":
            scores = folder.metrics.read()[-1]["evaluation"]
            if scores is None:
                gate = self._config.evaluation.from_return
                waiting = "" if gate is None else f", which waits for a training return of {gate:g}"
                return None, f"The run ended before its first evaluation{waiting}."
        else:
            fresh = {"evaluation.seed": self._config.evaluation.seed + 1}  # a limit may have chosen by the run's own
            try:
                scores = evaluate(folder.path, fresh, episodes=claim.episodes)
            except RunError as error:
                print(f"Error: {error}", file=sys.stderr)
                return None, "Its weights could not be scored."
        metrics = dotted(scores)
        if claim.metric not in metrics:
            hint = suggestion(claim.metric, metrics) or f" It reports: {', '.join(metrics)}."
            raise InputError(f"{self._recipe.name} claims {claim.metric}, which its evaluation does not report.{hint}")
        score = metrics[claim.metric]
        return score, None if score is not None else f"{claim.metric} is not a finite number."

    def _machine(self, numerics: Numerics) -> dict[str, Any]:
        facts, extra = machine(numerics), self._recipe.claim.extra if self._recipe.can_run else None
        packages = ["steadyrl", "torch", "numpy", "gymnasium", *([PACKAGE_OF_EXTRA[extra]] if extra else [])]
        versions = {"python": platform.python_version(), **{package: version(package) for package in packages}}
        parts = (facts["CPU"], f"{usable_cpus()} cores", facts["GPU"], facts["system"])
        return {"hardware": ", ".join(part.strip() for part in parts if part), "versions": versions}


def _training_score(rows: Sequence[dict[str, Any]], from_step: int) -> tuple[float | None, str | None]:
    last = rows[-1]
    first = next((row for row in rows if row["steps"] >= from_step), last)
    if not (episodes := last["episodes"] - first["episodes"]):
        return None, f"No episode ended after the report at step {first['steps']:,}. Lower from_step."
    return (last["return_sum"] - first["return_sum"]) / episodes, None
