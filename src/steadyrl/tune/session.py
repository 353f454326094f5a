"""A trial as its own process sees it: the function, and the reports that it sends to the driver.

A fork pays for each page of memory that it touches, so messages are plain tuples, and pickled only where they must be.
"""

import marshal
import math
import random
import sys
import threading
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal, NamedTuple, NoReturn

from steadyrl.core.errors import InputError, SteadyError
from steadyrl.core.provenance import find_spec
from steadyrl.core.references import user_traceback
from steadyrl.tune.values import MISSING, as_json, from_tree, is_number, lookup, to_tree
from steadyrl.workers.calls import Parts, copied, pack, unpack
from steadyrl.workers.forking import exit_normally

_SEEDING_FUNCTIONS = {"numpy.random": "seed", "torch": "manual_seed"}


class Assignment(NamedTuple):
    config: dict[str, Any]
    seed: int  # of the global generators
    folder: str
    checkpoint: Any
    last_report: dict[str, Any]
    mutated: list[str]  # the keys that population-based training has changed


class Message(NamedTuple):
    """A trial's last is `return` or `error`. Its process is announced by `loaded`, and its end by `gone`."""

    kind: Literal["loaded", "report", "return", "error", "gone"]
    report: dict[str, Any] | None = None
    is_nan: bool = False
    checkpoint: Parts | None = None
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
            returned = function(self.assignment.config)
            last = Message("return") if returned is None or self._is_stopped else self._message("return", returned)
        except BaseException as error:
            is_success = isinstance(error, _Stopped) or (isinstance(error, SystemExit) and error.code in (None, 0))
            last = Message("return") if is_success else Message("error", error=describe(error))
        with self._lock:
            self._is_stopped = True
            last.send(self._pipe)

    def report(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        with self._lock:
            if not self._is_stopped:
                message = self._message("report", metrics)
                if checkpoint is not None:
                    from steadyrl.runs import codec  # with NumPy

                    tree = to_tree(checkpoint)
                    codec.encode(tree, None)  # so that what cannot be saved fails on the user's own line
                    message = message._replace(checkpoint=pack(tree))
                message.send(self._pipe)
                self._is_stopped = not marshal.loads(self._pipe.recv_bytes())
        if self._is_stopped:
            raise _Stopped

    def _message(self, kind: Literal["report", "return"], metrics: Any) -> Message:
        if not isinstance(metrics, (dict, Mapping)):
            if not is_number(_scalar(metrics)):
                raise InputError(f"A trial must {kind} a number or a dict of metrics, not {type(metrics).__name__}.")
            metrics = {self._metric or "score": metrics}
        score = _scalar(lookup(metrics, self._metric)) if self._metric else MISSING
        if not (score is MISSING or score is None or isinstance(score, (int, float))):
            raise InputError(f"The metric {self._metric!r} must be a number, but it is {as_json(score)!r}.")
        return Message(kind, as_json(metrics), isinstance(score, float) and not math.isfinite(score))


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


def report(metrics: Mapping[str, Any] | None = None, /, *, checkpoint: Any = None, **more: Any) -> None:
    """Records a trial's metrics, and with them the state to restart from. A scheduler may end the trial here.

    Outside a trial it does nothing, so that the function can be called on its own.
    """
    if _current:
        _current.report({**(metrics or {}), **more} if more or metrics is None else metrics, checkpoint)


def get_checkpoint() -> Any:
    """The state that this trial restarts from, or None on a fresh start."""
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
