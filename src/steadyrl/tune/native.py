"""Tunes a steadyrl config: each trial is an ordinary run, and each row of its metrics is a report."""

import functools
import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.config.config import Config, ConfigSource, document_of
from steadyrl.config.mutability import mutability
from steadyrl.core.documents import Document, to_yaml
from steadyrl.core.errors import InputError, RunError, SettingError
from steadyrl.core.settings import Mutability
from steadyrl.core.streams import stream
from steadyrl.core.validation import located, validate
from steadyrl.core.values import to_stored
from steadyrl.envs.wrappers import with_paths_from
from steadyrl.hooks.limits import is_metric, metric_hint, why_never_reported
from steadyrl.runs.files import explaining_disk_errors, write_atomically
from steadyrl.runs.folder import RunFolder
from steadyrl.trainer import Trainer
from steadyrl.tune import session
from steadyrl.tune.domains import read_forms
from steadyrl.tune.plan import Plan, TuneSettings, find_function
from steadyrl.tune.runner import run_study
from steadyrl.tune.study import Study
from steadyrl.tune.trial import Task
from steadyrl.tune.values import as_json, copy_of, lookup, rebuilt

_EXAMPLES_CHECKED = 20


def run(
    source: ConfigSource,
    overrides: Mapping[str, Any],
    keywords: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    verbose: bool,
) -> Study:
    changes = {**overrides, **{f"tune.{name}": value for name, value in keywords.items()}}
    document = document_of(source).overridden(changes, "the arguments")
    with located(document):
        space = read_forms(document.data, lambda key, name: find_function(key, name, document.folder))
        section = space.pop("tune", None) or {}
        section = {"metric": "return_mean"} | section if isinstance(section, dict) else section
        settings = validate(TuneSettings, section, "tune")
        trainable = functools.partial(train, replace(document, data={}), max(1, int(settings.resources.cpus)))
        task = Task(trainable, [__name__], "steps", saves_itself=True, accepts=functools.partial(_accepts, document))
        plan = Plan(task, space, settings, document.folder)
        _check_early(plan, document)
    study = run_study(plan, out or default_out(source), verbose)
    if study.ranking:
        text = to_yaml(_as_data(plan.sampled_again(study.best), study.path, document.folder))
        with explaining_disk_errors(study.path / "best.yaml"):
            write_atomically(study.path / "best.yaml", text)
    return study


def default_out(source: ConfigSource) -> Path:
    """Named after the file, so that the same command goes on with the same study."""
    is_file = isinstance(source, str | os.PathLike)
    return Path("runs", f"tune-{Path(str(source)).stem if is_file else time.strftime('%Y%m%d-%H%M%S')}")


def train(origin: Document, threads: int, config: dict[str, Any]) -> dict[str, Any]:
    """A trial's function. `origin` has the folder and the line numbers of the user's file."""
    try:
        return _train(origin, threads, config)
    except SystemExit as error:  # even with status 0, the run has not come to its end
        raise RunError(f"The run was cut short by sys.exit:\n{session.describe(error)}") from None


def _train(origin: Document, threads: int, config: dict[str, Any]) -> dict[str, Any]:
    assignment = session.assignment()
    folder = Path(assignment.folder)
    if not (folder.parents[1] / "study.json").exists():
        raise InputError(f"This node cannot see {folder.parents[1]}. Put the study on a shared disk.")
    document = replace(origin, data=config)
    if not isinstance(lookup(config, "numerics.threads"), int):  # left to itself, each trial would take every CPU
        document = document.overridden({"numerics.threads": threads})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is nothing left to do")  # it had ended, but that was not recorded
        trainer = Trainer(document, out=folder, resume=True)
    with trainer:
        if live := {key: lookup(config, key) for key in assignment.mutated if not key.startswith("env_config.")}:
            trainer.set(live)
        rows = RunFolder.open(folder).metrics.read()
        row = rows.pop() if trainer.done else None
        for missed in rows:
            if missed["steps"] > assignment.last_report.get("steps", -1):
                session.report(missed)
        while row is None:
            latest = trainer.train()
            if trainer.done:
                row = latest
            else:
                session.report(latest)
    return row


def _accepts(document: Document, config: dict[str, Any]) -> bool:
    """Its env's arguments may wait for before_trial, so only a trial can check those."""
    try:
        Config(replace(document, data=copy_of(config) | {"env": lambda **arguments: None}))
    except InputError:
        return False
    return True


def _check_early(plan: Plan, document: Document) -> None:
    """A mistake that all of some sampled configs have is one in the file, and nothing should start."""
    mistakes = []
    is_env_open = plan.before_trial or any(key.startswith("env") for key in plan.space.computed)
    for number in range(_EXAMPLES_CHECKED):
        example = plan.space.example(stream(plan.settings.seed, "example", number))
        if is_env_open:  # its arguments are not all known yet, so only a trial can check them
            example["env"] = lambda **arguments: None
        try:
            config = Config(replace(document, data=example))
        except InputError as error:
            mistakes.append(error)
        else:
            _check_tune_section(plan, config)
            return
    raise mistakes[0]


def _check_tune_section(plan: Plan, config: Config) -> None:
    if not is_metric(metric := str(plan.goal.metric)):
        raise SettingError("tune.metric", f"is {metric}, which is not a metric.{metric_hint(metric)}")
    if why := why_never_reported(metric, config._policies, evaluates=config.evaluation.every is not None):
        raise SettingError("tune.metric", f"is {metric}, which can never be reported, since {why}")
    for key in plan.mutable:
        if mutability(key, config._policies) is not Mutability.LIVE and not key.startswith("env_config."):
            problem = f"would change {key}, which cannot change mid-run. List only such settings as algorithm.lr there."
            raise SettingError("tune.scheduler.hyperparam_mutations", problem)


def _as_data(config: dict[str, Any], place: Path, folder: Path) -> dict[str, Any]:
    """For a file in `place`. The arguments of the env and its wrappers keep their types, as in a run's own config."""

    def typed(arguments: Mapping[str, Any]) -> dict[str, Any]:
        is_schedule = {key: isinstance(it, dict) and list(it) == ["schedule"] for key, it in arguments.items()}
        return {key: as_json(it) if is_schedule[key] else to_stored(it) for key, it in arguments.items()}

    data = _seen_from(place, folder, as_json(config))
    if config.get("env_config"):
        data["env_config"] = typed(config["env_config"])
    if config.get("wrappers"):
        entries = with_paths_from(folder, config["wrappers"])
        data["wrappers"] = [[as_json(it[0]), typed(it[1])] if type(it) is list else as_json(it) for it in entries]
    return data


def _seen_from(place: Path, folder: Path, node: Any) -> Any:
    """A config names its code's files from its own folder, and best.yaml lies in another."""
    if isinstance(node, str):
        file, colon, name = node.rpartition(":") if ".py:" in node else (node, "", "")
        if file.endswith((".py", ".jl")) and (folder / file).is_file():
            return f"{Path(os.path.relpath((folder / file).resolve(), place.resolve())).as_posix()}{colon}{name}"
    return rebuilt(node, lambda key, child: child if key == "env_config" else _seen_from(place, folder, child))
