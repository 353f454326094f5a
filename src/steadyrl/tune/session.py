"""A trial as its own process sees it: the function, and the reports that it sends to the driver.

A fork pays for each page of memory that it touches, so messages are plain tuples, and pickled only where they must be.
"""

import contextlib
import marshal
import math
import os
import random
import shutil
import sys
import threading
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import GeneratorType, ModuleType
from typing import Any, Literal, NamedTuple, NoReturn

from steadyrl.core.errors import InputError, SteadyError
from steadyrl.core.provenance import find_spec
from steadyrl.core.references import user_traceback
from steadyrl.tune.checkpoint import STAGED, Checkpoint, from_tree, to_tree
from steadyrl.tune.values import MISSING, as_json, is_number, lookup
from steadyrl.workers.calls import Parts, copied, pack, unpack
from steadyrl.workers.forking import exit_normally

_SEEDING_FUNCTIONS = {"numpy.random": "seed", "torch": "manual_seed"}


class TuneContext(NamedTuple):
    """Where a trial is. Outside one, each answer is None."""

    experiment_name: str | None = None
    trial_name: str | None = None
    trial_id: str | None = None
    trial_dir: str | None = None

    def get_experiment_name(self) -> str | None:
        return self.experiment_name

    def get_trial_name(self) -> str | None:
        return self.trial_name

    def get_trial_id(self) -> str | None:
        return self.trial_id

    def get_trial_dir(self) -> str | None:
        if self.trial_dir:
            Path(self.trial_dir).mkdir(parents=True, exist_ok=True)
        return self.trial_dir


class Assignment(NamedTuple):
    config: dict[str, Any]
    seed: int  # of the global generators
    folder: str
    checkpoint: Any
    last_report: dict[str, Any]
    mutated: list[str]  # the keys that population-based training has changed
    names: tuple[str, str, str]  # of the study and the trial, and the trial's id
    works_in_folder: bool
    log_files: tuple[str, ...]  # in its folder, for standard output and standard error


class Message(NamedTuple):
    """A trial's last is `return` or `error`. Its process is announced by `loaded`, and its end by `gone`."""

    kind: Literal["loaded", "report", "return", "error", "gone"]
    report: dict[str, Any] | None = None
    non_finite: dict[str, str] | None = None  # by key, as text, since the report has null there
    checkpoint: Parts | None = None
    has_folder: bool = False  # a folder checkpoint is staged
    can_save: bool = False  # it takes "save" for an answer
    error: str | None = None

    def encoded(self) -> bytes:
        fields: Any = tuple(self)
        return marshal.dumps(fields)

    def send(self, pipe: Any) -> None:
        pipe.send_bytes(self.encoded())


class _Stopped(BaseException):
    """Unwinds a function that the tuner has stopped. `except Exception` lets it pass."""


class Session:
    """The one trial of this process."""

    def __init__(self, pipe: Any, metric: str | None) -> None:
        self._pipe, self._metric = pipe, metric
        self._lock = threading.Lock()  # any of the trial's threads may report
        self._is_stopped = False

    def run(self, function: Callable[[dict[str, Any]], Any]) -> None:
        packed = marshal.loads(self._pipe.recv_bytes())
        try:
            self.assignment = Assignment(*unpack(copied(packed)))
            seed_globals(self.assignment.seed)
            self._enter_folder()
            returned = function(self.assignment.config)
            if isinstance(returned, GeneratorType):
                with contextlib.closing(returned):
                    for metrics in returned:
                        self.report(metrics, None)
                returned = None
            last = Message("return") if returned is None or self._is_stopped else self._message("return", returned)
        except BaseException as error:
            is_success = isinstance(error, _Stopped) or (isinstance(error, SystemExit) and error.code in (None, 0))
            last = Message("return") if is_success else Message("error", error=describe(error))
        with self._lock:
            self._is_stopped = True
            last.send(self._pipe)

    def report(self, metrics: Mapping[str, Any], checkpoint: Any, save: Callable[[Path], Any] | None = None) -> None:
        with self._lock:
            if not self._is_stopped:
                message = self._message("report", metrics)._replace(can_save=save is not None)
                if isinstance(checkpoint, Checkpoint):
                    checkpoint._stage(self._staging())
                    message = message._replace(has_folder=True)
                elif type(checkpoint).__module__.startswith("ray."):
                    raise InputError("This Checkpoint is Ray's. Import Checkpoint from steadyrl.tune instead.")
                elif checkpoint is not None:
                    from steadyrl.runs import codec  # with NumPy

                    tree = to_tree(checkpoint)
                    codec.encode(tree, None)  # so that what cannot be saved fails on the user's own line
                    message = message._replace(checkpoint=pack(tree))
                if (answer := self._ask(message)) == "save" and save:
                    save(self._staging())
                    answer = self._ask(Message("report", has_folder=True))
                self._is_stopped = not answer
        if self._is_stopped:
            raise _Stopped

    def _ask(self, message: Message) -> Any:
        message.send(self._pipe)
        return marshal.loads(self._pipe.recv_bytes())

    def _staging(self) -> Path:
        shutil.rmtree(staged := shared_folder() / STAGED, ignore_errors=True)
        return staged

    def _enter_folder(self) -> None:
        folder, files = self.assignment.folder, self.assignment.log_files
        if files or self.assignment.works_in_folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
        for name, file in zip(("stdout", "stderr"), files):
            setattr(sys, name, Path(folder, file).open("a", buffering=1, encoding="utf-8"))  # noqa: SIM115
        if self.assignment.works_in_folder:
            sys.path[:] = map(os.path.abspath, sys.path)
            os.environ["TUNE_ORIG_WORKING_DIR"] = str(Path.cwd())
            os.chdir(folder)

    def _message(self, kind: Literal["report", "return"], metrics: Any) -> Message:
        if not isinstance(metrics, (dict, Mapping)):
            if not is_number(_scalar(metrics)):
                raise InputError(f"A trial must {kind} a number or a dict of metrics, not {type(metrics).__name__}.")
            metrics = {self._metric or "score": metrics}
        score = _scalar(lookup(metrics, self._metric)) if self._metric else MISSING
        if not (score is MISSING or score is None or isinstance(score, (int, float))):
            raise InputError(f"The metric {self._metric!r} must be a number, but it is {as_json(score)!r}.")
        report = as_json(metrics)
        nulls = {str(key): _scalar(it) for key, it in metrics.items() if report[str(key)] is None}
        nulls |= {self._metric: score} if self._metric else {}
        non_finite = {key: str(it) for key, it in nulls.items() if isinstance(it, float) and not math.isfinite(it)}
        return Message(kind, report, non_finite)


def serve(pipe: Any, function: Callable[[dict[str, Any]], Any], metric: str | None) -> NoReturn:
    """Waits for a trial, runs it, and ends this process."""
    global _current
    _current = Session(pipe, metric)
    _current.run(function)
    exit_normally()


def _scalar(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, SteadyError) else user_traceback(error)


_current: Session | None = None


def assignment() -> Assignment:
    """That of the trial which is running here."""
    assert _current
    return _current.assignment


def shared_folder() -> Path:
    """The trial's folder, for files that the driver must see."""
    folder = Path(assignment().folder)
    if not (folder.parents[1] / "study.json").exists():
        raise InputError(f"This node cannot see {folder.parents[1]}. Put the study on a shared disk.")
    return folder


def get_context() -> TuneContext:
    """The names and the folder of the trial that is running here."""
    return TuneContext(*_current.assignment.names, _current.assignment.folder) if _current else TuneContext()


def report_and_offer(metrics: Mapping[str, Any], save: Callable[[Path], Any] | None) -> None:
    """`save` fills a folder, if the tuner then wants a checkpoint."""
    assert _current
    _current.report(metrics, None, save)


def report(metrics: Mapping[str, Any] | None = None, /, *, checkpoint: Any = None, **more: Any) -> None:
    """Records a trial's metrics, with a state or a `Checkpoint` to restart from. A scheduler may end the trial here.

    Outside a trial it does nothing, so that the function can be called on its own.
    """
    if metrics is None and isinstance(more.get("metrics"), Mapping):  # Ray's keyword, while metrics=3 is a metric
        metrics = more.pop("metrics")
    if _current:
        _current.report({**(metrics or {}), **more} if more or metrics is None else metrics, checkpoint)


def get_checkpoint() -> Any:
    """The state or the `Checkpoint` that this trial restarts from, or None on a fresh start."""
    return from_tree(_current.assignment.checkpoint) if _current else None


class SeedOnImport:
    """An import hook, for a library that is imported only later, as in a function's body."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = find_spec(name, path, target, after=self) if name in _SEEDING_FUNCTIONS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                vars(spec.loader).pop("exec_module", None)  # the loader may serve other modules too
                execute(module)
                getattr(module, _SEEDING_FUNCTIONS[name])(self._seed)

            spec.loader.exec_module = execute_and_seed
        return spec


def seed_globals(seed: int) -> None:
    """Python's, NumPy's and torch's generators. It imports neither library."""
    random.seed(seed)
    for name, function in _SEEDING_FUNCTIONS.items():
        if name in sys.modules:
            getattr(sys.modules[name], function)(seed)
    sys.meta_path.insert(0, SeedOnImport(seed))
