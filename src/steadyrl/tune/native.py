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
from steadyrl.core.documents import Document, to_yaml
from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.streams import stream
from steadyrl.core.validation import located, validate
from steadyrl.hooks.limits import read_limits
from steadyrl.runs.files import explaining_disk_errors, write_atomically
from steadyrl.runs.folder import RunFolder
from steadyrl.trainer import Trainer
from steadyrl.tune import session
from steadyrl.tune.domains import read_forms
from steadyrl.tune.launch import carry_out
from steadyrl.tune.plan import Plan, Task, find_function
from steadyrl.tune.settings import TuneSettings
from steadyrl.tune.study import Study
from steadyrl.tune.values import as_json, lookup, rebuilt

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
        task = Task(trainable, preload=[__name__], time_attr="steps", saves_itself=True)
        plan = Plan(task, space, settings, document.folder)
        _check_early(plan, document)
    study = carry_out(plan, out or default_out(source), verbose)
    if study.ranking:
        best = _seen_from(study.path, document.folder, as_json(study.best.sampled))
        with explaining_disk_errors(study.path / "best.yaml"):
            write_atomically(study.path / "best.yaml", to_yaml(best))
    return study


def default_out(source: ConfigSource) -> Path:
    """Named after the file, so that the same command goes on with the same study."""
    is_file = isinstance(source, str | os.PathLike)
    return Path("runs", f"tune-{Path(str(source)).stem if is_file else time.strftime('%Y%m%d-%H%M%S')}")


def train(origin: Document, threads: int, config: dict[str, Any]) -> dict[str, Any]:
    """A trial's function. `origin` has the folder and the line numbers of the user's file."""
    assignment = session.assignment()
    if not (assignment.folder.parents[1] / "study.json").exists():
        raise InputError(f"This node cannot see {assignment.folder.parents[1]}. Put the study on a shared disk.")
    document = replace(origin, data=config)
    if not isinstance(lookup(config, "numerics.threads"), int):  # left to itself, each trial would take every CPU
        document = document.overridden({"numerics.threads": threads})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is nothing left to do")  # it had ended, but that was not recorded
        trainer = Trainer(document, out=assignment.folder, resume=True)
    with trainer:
        if live := {key: lookup(config, key) for key in assignment.mutated if not key.startswith("env_config.")}:
            trainer.set(live)
        rows = RunFolder.open(assignment.folder).metrics.read()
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
    try:
        read_limits({str(plan.goal.metric): 1}, config._policies, evaluates=config.evaluation.every is not None)
    except SettingError as error:
        problem = error.problem.replace("a limit or ", "").replace("reached", "reported")
        raise SettingError("tune.metric", f"is {plan.goal.metric}, which {problem}") from None
    sections = (policy.sections({})["algorithm"] for policy in config._policies.values())
    live = tuple(f"algorithm.{name}" for section in sections for name, _ in section.live_settings())
    for key in plan.mutable:
        if not (key.endswith(live) or key.startswith("env_config.")):
            problem = f"would change {key}, which cannot change mid-run. List only such settings as algorithm.lr there."
            raise SettingError("tune.scheduler.hyperparam_mutations", problem)


def _seen_from(place: Path, folder: Path, node: Any) -> Any:
    """A config names its code's files from its own folder, and best.yaml lies in another."""
    if isinstance(node, str):
        file, colon, name = node.rpartition(":") if ".py:" in node else (node, "", "")
        if file.endswith((".py", ".jl")) and (folder / file).is_file():
            return f"{Path(os.path.relpath((folder / file).resolve(), place.resolve())).as_posix()}{colon}{name}"
    return rebuilt(node, lambda key, child: child if key == "env_config" else _seen_from(place, folder, child))
