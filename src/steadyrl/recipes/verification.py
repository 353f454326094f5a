"""Checks a recipe: trains it with the command that a user would type, and times and scores each seed.

Its first updates tell in a moment whether the library still trains it as it did when it was measured.
"""

import contextlib
import datetime
import json
import math
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from steadyrl.config.config import Config, resource_overrides
from steadyrl.config.numerics import machine
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError, RunError, suggestion
from steadyrl.core.settings import Settings
from steadyrl.core.signals import INTERRUPTED, handled_by
from steadyrl.core.tree import dotted
from steadyrl.core.urls import refuse_url
from steadyrl.evaluating import evaluate
from steadyrl.nets.numerics import Numerics
from steadyrl.recipes.recipe import (
    FORMAT_VERSION,
    PACKAGE_OF_EXTRA,
    FirstUpdates,
    Measured,
    Outcome,
    Recipe,
    read_measured,
    write_measured,
)
from steadyrl.runs.files import strict_json
from steadyrl.runs.folder import RunFolder, write_output
from steadyrl.trainer import Trainer
from steadyrl.workers.system import describe_exit, usable_cpus

_CACHE = "STEADYRL_CACHE"
_STANDARD_ERROR = 2
_SHARED_FROM = 0.1  # of the cores' time, taken by others
_BAD_INPUT = 2
# Eager fp32 on one CPU thread is what every machine has, and its numbers differ between them by rounding alone.
_ANYWHERE = {
    "seed": 0,
    "numerics": {"compile": False, "precision": "fp32", "threads": 1, "device": "cpu"},
    "resources": {},
    "loggers": [],
    "doctor": {"enabled": False},
    "evaluation": {},
    "stop": {"steps": 1},
}
_LEARNED_BY = ("algorithm", "model", "observations", "actions", "policies", "self_play")
_PACED_BY = ("num_envs", "collect_steps", "policy_lag", "max_episode_steps")
# So few that rounding cannot grow, and none of them is acted on.
_EPOCHS, _REPLAYED_UPDATES = 2, 4
_LEAST_RANDOM_STEPS, _RANDOM_STEPS_AN_ENV = 256, 16
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2e-3, 1e-6


class Timing(Settings):
    status: int
    seconds: float
    cpu_seconds: float
    shared_cores: bool
    empty_compile_cache: bool
    date: str


def _time_process(command: Sequence[str]) -> tuple[Timing, bool]:
    """Times it from its start to its exit, and says whether a signal asked for a stop meanwhile.

    All that it prints goes to standard error. It compiles from nothing, unless STEADYRL_CACHE names a cache.
    """
    is_cold = not os.environ.get(_CACHE)
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | ({_CACHE: empty} if is_cold else {})
        busy, own, started = _busy_seconds(), _childrens_seconds(), time.monotonic()
        process = subprocess.Popen(command, env=environment, stdout=_STANDARD_ERROR)
        with _outlasting_signals(process) as received:
            status = process.wait()
        seconds, own = time.monotonic() - started, _childrens_seconds() - own
        others = sum(_busy_seconds()) - sum(busy) - own
    timing = Timing(
        status=status,
        seconds=seconds,
        cpu_seconds=own,
        shared_cores=others > _SHARED_FROM * seconds * len(busy),
        empty_compile_cache=is_cold,
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
    )
    return timing, bool(received)


@contextlib.contextmanager
def _outlasting_signals(process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """The process saves itself first. A terminal sends it Ctrl-C too, and a second signal would stop its saving."""
    received: list[int] = []

    def receive(number: int, frame: Any) -> None:
        received.append(number)
        if number != signal.SIGINT:
            process.send_signal(number)

    with handled_by(receive, (signal.SIGINT, signal.SIGTERM)):
        yield received


def _childrens_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _busy_seconds() -> list[float]:
    """Of each core that this process may use."""
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    kinds = ("user", "nice", "system", "steal")
    return [sum(getattr(core, kind, 0) for kind in kinds) for number, core in enumerate(cores) if number in allowed]


class Verification:
    """Keeps its runs in `out`, and goes on with those that are there."""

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
        path = self._out / f"seed-{seed}"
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
        timings = _read_timings(log)
        if timings and timings[-1] and timings[-1].status == 0 and RunFolder.holds_run(path):
            return timings[-1], timings
        timings = timings if RunFolder.holds_run(path) else []
        _write_timings(log, [*timings, None])
        settings = [f"{key}={value}" for key, value in {"seed": seed, **self._resources}.items()]
        arguments = [str(self._recipe.path), *settings, "--out", str(path), "--resume"]
        timing, told_to_stop = _time_process([sys.executable, "-m", "steadyrl", "train", *arguments])
        _write_timings(log, timings := [*timings, timing])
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


def _read_timings(path: Path) -> list[Timing | None]:
    if not path.exists():
        return []
    try:
        return [timing and Timing(**timing) for timing in json.loads(path.read_bytes())["processes"]]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged. Use another --out.") from None


def _write_timings(path: Path, timings: list[Timing | None]) -> None:
    processes = [timing and timing.model_dump() for timing in timings]
    write_output(path, strict_json({"format_version": FORMAT_VERSION, "processes": processes}))


def first_updates(recipe: Recipe) -> FirstUpdates:
    config = Config(recipe.config.overridden(_ANYWHERE, "the check of the first updates"))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        with Trainer(config, out=Path(folder, "resolved")) as trainer:
            resolved = dotted(Document.read(trainer.out / "config.yaml").data)
        with Trainer(Config(config, _shortened(resolved)), out=Path(folder, "trained")) as trainer:
            numbers = _train(trainer)
    stated = dotted(recipe.config.data)
    defaults = {
        key: value
        for key, value in resolved.items()
        if key.partition(".")[0] in (*_LEARNED_BY, *_PACED_BY) and key not in stated
    }
    return FirstUpdates(defaults=defaults, numbers=numbers)


def why_stale(then: Measured, now: Measured) -> str | None:
    """A setting or a statistic that only one of them knows is no change: the library may gain and lose some."""
    if then.config_sha256 != now.config_sha256:
        return "its config, or how it is scored, has changed"
    before, after = then.first_updates, now.first_updates
    for key, value in before.defaults.items():
        if after.defaults.get(key, value) != value:
            return f"the default of {key} was {value}, and is {after.defaults[key]}"
    for name, number in before.numbers.items():
        new = after.numbers.get(name, number)
        if not math.isclose(number, new, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE):
            return f"its first updates gave {name} {number:.5g}, and give {new:.5g}"
    return None


def unmeasured(recipe: Recipe) -> Measured:
    """What a measurement that starts now is of."""
    return Measured(config_sha256=recipe.config_sha256, first_updates=first_updates(recipe))


def _shortened(resolved: dict[str, Any]) -> dict[str, Any]:
    """One iteration of learning, as early as it can be."""
    iteration, start = resolved["collect_steps"], 0
    changes: dict[str, Any] = {}
    for key in resolved:
        section, _, name = key.rpartition(".")
        if section.endswith("algorithm") and name == "epochs":
            changes[key] = _EPOCHS
        if section.endswith("algorithm") and name == "learning_starts":
            least = max(_LEAST_RANDOM_STEPS, _RANDOM_STEPS_AN_ENV * resolved["num_envs"])
            start = 0 if resolved.get("data.share") == 1 else iteration * math.ceil(least / iteration)
            changes |= {key: start, f"{section}.updates_per_step": _REPLAYED_UPDATES / iteration}
    return changes | {"stop.steps": start + iteration, "report_every": start + iteration}


def _train(trainer: Trainer) -> dict[str, float]:
    """Only smooth statistics: a count, such as the share of clipped ratios, can jump with rounding."""
    before = {name: trainer.weights(name) for name in trainer._session.run.learners}
    row = trainer.train()
    numbers: dict[str, float] = {}
    for policy, weights in before.items():
        own = {
            name: value
            for name, value in row["policies"][policy].items()
            if (name in ("loss", "grad_norm", "entropy") or name.endswith("_loss")) and value is not None
        }
        after = trainer.weights(policy)
        own["weights_moved"] = math.hypot(*(float((after[key].double() - it).norm()) for key, it in weights.items()))
        numbers |= {f"{policy}.{name}": float(f"{value:.7g}") for name, value in own.items()}
    return numbers
