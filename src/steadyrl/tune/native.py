"""Tunes a steadyrl config: each trial is an ordinary run, and each row of its metrics is a report."""

import functools
import os
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadyrl.config.config import Config, ConfigSource, document_of
from steadyrl.config.data import check_offline_metric, read_data
from steadyrl.config.mutability import mutability
from steadyrl.config.schema import RunSettings
from steadyrl.core.documents import Document, to_yaml
from steadyrl.core.errors import InputError, RunError, SettingError
from steadyrl.core.settings import Mutability
from steadyrl.core.streams import stream
from steadyrl.core.validation import located, validate
from steadyrl.core.values import to_stored
from steadyrl.data.settings import is_offline
from steadyrl.envs.wrappers import with_paths_from
from steadyrl.hooks.limits import is_metric, metric_hint, why_never_reported
from steadyrl.runs.files import explaining_disk_errors, write_atomically
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.storage import url_of, writer_lock
from steadyrl.trainer import Trainer
from steadyrl.tune import session
from steadyrl.tune.analysis import ExperimentAnalysis
from steadyrl.tune.configs import CheckpointConfig
from steadyrl.tune.domains import read_forms
from steadyrl.tune.experiment import Experiment
from steadyrl.tune.plan import Plan, TuneSettings, find_function
from steadyrl.tune.runner import run_study
from steadyrl.tune.trial import Task
from steadyrl.tune.values import MISSING, as_json, copy_of, lookup, rebuilt, with_values

_EXAMPLES_CHECKED = 20


@dataclass(frozen=True)
class Dialect:
    """The terms of another library, in which a study's space is written and its results are read."""

    convert: Callable[[dict[str, Any], int], dict[str, Any]] | None = None
    """Our config for one of its configs, given the number of the point in the space."""
    own_metric: Callable[[str], str] = str
    """Our name for one of its metrics."""
    further: Callable[[dict[str, Any], int], dict[str, Any]] | None = None
    """Its own metrics to add to a report, by dotted key, given the row and the number of agents."""


def run(
    source: ConfigSource,
    overrides: Mapping[str, Any],
    keywords: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    verbose: bool,
    experiment: Experiment | None = None,
    dialect: Dialect | None = None,
) -> ExperimentAnalysis:
    changes = {**overrides, **{f"tune.{name}": value for name, value in keywords.items()}}
    document = document_of(source).overridden(changes, "the arguments")
    experiment, dialect = experiment or Experiment(), dialect or Dialect()
    with located(document):
        space = read_forms(document.data, lambda key, name: find_function(key, name, document.folder))
        section = space.pop("tune", None) or {}
        section = {"metric": "return_mean"} | section if isinstance(section, dict) else section
        settings = validate(TuneSettings, section, "tune")
        threads = max(1, int(settings.resources.cpus))
        trainable = functools.partial(train, replace(document, data={}), threads, replace(dialect, convert=None))
        prepare = functools.partial(_prepared, dialect, experiment.run_config.checkpoint_config)
        accepts = functools.partial(_accepts, document, prepare)
        task = Task(trainable, [__name__], "steps", saves_itself=True, accepts=accepts, prepare=prepare)
        plan = Plan(task, space, settings, document.folder, experiment)
        _check_early(plan, document, dialect)
    study = run_study(plan, out or default_out(source), verbose)
    if study.ranking:
        best = prepare(plan.sampled_again(study.best), study.best._origin)
        text = to_yaml(_as_data(best, study.path, document))
        lock = writer_lock(study.path)  # through which it reaches a store
        try:
            with explaining_disk_errors(study.path / "best.yaml"):
                write_atomically(study.path / "best.yaml", text)
        finally:
            lock.release()
    return study


def default_out(source: ConfigSource) -> Path:
    """Named after the file, so that the same command goes on with the same study."""
    is_file = isinstance(source, str | os.PathLike)
    return Path("runs", f"tune-{Path(str(source)).stem if is_file else time.strftime('%Y%m%d-%H%M%S')}")


def train(origin: Document, threads: int, dialect: Dialect, config: dict[str, Any]) -> dict[str, Any]:
    """A trial's function. `origin` has the folder and the line numbers of the user's file."""
    try:
        return _train(origin, threads, dialect, config)
    except SystemExit as error:  # even with status 0, the run has not come to its end
        raise RunError(f"The run was cut short by sys.exit:\n{session.describe(error)}") from None


def _train(origin: Document, threads: int, dialect: Dialect, config: dict[str, Any]) -> dict[str, Any]:
    assignment, folder = session.assignment(), session.shared_folder()
    document = replace(origin, data=config)
    if not isinstance(lookup(config, "numerics.threads"), int):  # left to itself, each trial would take every CPU
        document = document.overridden({"numerics.threads": threads})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is nothing left to do")  # it had ended, but that was not recorded
        trainer = Trainer(document, out=folder, resume=True)
    agents = len(trainer._session.resolved.assignment)

    def as_report(row: dict[str, Any]) -> dict[str, Any]:
        return with_values(row, dialect.further(row, agents) if dialect.further else {})

    with trainer:
        mutated = {key: lookup(config, key) for key in assignment.mutated if not key.startswith("env_config.")}
        if live := {key: value for key, value in mutated.items() if value is not MISSING}:
            trainer.set(live)
        rows = RunFolder.open(folder).metrics.read()
        row = rows.pop() if trainer.done else None
        for missed in rows:
            if missed["steps"] > assignment.last_report.get("steps", -1):
                session.report(as_report(missed))
        while row is None:
            latest = trainer.train()
            if trainer.done:
                row = latest
            else:
                session.report(as_report(latest))
    return as_report(row)


def _prepared(dialect: Dialect, saving: CheckpointConfig, config: dict[str, Any], point: int) -> dict[str, Any]:
    """The trainer's config for a point of the space."""
    config = dialect.convert(config, point) if dialect.convert else config
    if saving.checkpoint_score_attribute:
        remedy = "A run keeps its latest checkpoints, and its best policy by evaluation.best_by. Leave it out."
        raise InputError(f"checkpoint_score_attribute is not supported for steadyrl's trainer. {remedy}")
    iteration = config.get("report_every") or RunSettings.model_fields["report_every"].default
    own = {"checkpoint.keep": saving.num_to_keep, "checkpoint.every": saving.checkpoint_frequency * iteration}
    return with_values(config, {key: value for key, value in own.items() if value})


def _accepts(document: Document, prepare: Callable[..., dict[str, Any]], config: dict[str, Any]) -> bool:
    """Whether a config is valid, apart from its env, whose arguments before_trial may yet change."""
    try:
        Config(replace(document, data=prepare(copy_of(config), 0) | {"env": lambda **arguments: None}))
    except InputError:
        return False
    return True


def _check_early(plan: Plan, document: Document, dialect: Dialect) -> None:
    """A mistake that all of some sampled configs have is one in the file, and nothing should start."""
    mistakes = []
    is_env_open = plan.before_trial or any(key.startswith("env") for key in plan.space.computed)
    for number in range(_EXAMPLES_CHECKED):
        example = plan.space.example(stream(plan.settings.seed, "example", number))
        try:
            example = plan.task.prepare(example, 0)
            if is_env_open:  # its arguments are not all known yet, so only a trial can check them
                example["env"] = lambda **arguments: None
            config = Config(replace(document, data=example))
        except InputError as error:
            mistakes.append(error)
        else:
            _check_tune_section(plan, config, dialect)
            return
    raise mistakes[0]


def _check_tune_section(plan: Plan, config: Config, dialect: Dialect) -> None:
    if not is_metric(metric := dialect.own_metric(str(plan.goal.metric))):
        raise SettingError("tune.metric", f"is {metric}, which is not a metric.{metric_hint(metric)}")
    if why := why_never_reported(metric, config._policies, evaluates=config.evaluation.every is not None):
        raise SettingError("tune.metric", f"is {metric}, which can never be reported, since {why}")
    if is_offline(config.data):
        check_offline_metric("tune.metric", metric)
    if dialect.convert:  # a converted config's settings change as they would on a resume
        return
    for key in plan.mutable:
        if mutability(key, config._policies) is not Mutability.LIVE and not key.startswith("env_config."):
            problem = f"would change {key}, which cannot change mid-run. List only such settings as algorithm.lr there."
            raise SettingError("tune.scheduler.hyperparam_mutations", problem)


def _as_data(config: dict[str, Any], place: Path, document: Document) -> dict[str, Any]:
    """For a file in `place`. The arguments of the env and its wrappers keep their types, as in a run's own config."""

    def typed(arguments: Mapping[str, Any]) -> dict[str, Any]:
        is_schedule = {key: isinstance(it, dict) and list(it) == ["schedule"] for key, it in arguments.items()}
        return {key: as_json(it) if is_schedule[key] else to_stored(it) for key, it in arguments.items()}

    data = _seen_from(place, folder := document.folder, as_json(config))
    if config.get("data"):
        data = Document.of(data).overridden({"data.path": read_data(replace(document, data=config)).path}).data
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
            path = (folder / file).resolve()
            seen = path if url_of(place) else Path(os.path.relpath(path, place.resolve()))
            return f"{seen.as_posix()}{colon}{name}"
    return rebuilt(node, lambda key, child: child if key == "env_config" else _seen_from(place, folder, child))
