"""A trial as its worker sees it. The function runs on a thread, and each of its reports answers one call."""

import math
import queue
import random
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from steadyrl.core.errors import InputError, SteadyError
from steadyrl.core.references import user_traceback
from steadyrl.runs import codec
from steadyrl.tune.checkpoints import from_tree, to_tree
from steadyrl.tune.values import MISSING, as_json, is_number, lookup


@dataclass
class Assignment:
    config: dict[str, Any]
    seed: int  # of the global generators
    folder: Path
    checkpoint: Any
    last_report: dict[str, Any]
    mutated: list[str]  # the keys that population-based training has changed


@dataclass
class Message:
    kind: Literal["report", "return", "error"]
    report: dict[str, Any] | None = None
    checkpoint: Any = None
    is_nan: bool = False
    error: str | None = None


class _Stopped(BaseException):
    """Unwinds a function that the tuner has stopped. `except Exception` lets it pass."""


class Session:
    """A worker's object. It runs one trial after another."""

    def __init__(self, function: Callable[[dict[str, Any]], Any], metric: str | None) -> None:
        self._function, self._metric = function, metric
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._permissions: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_stopped = False

    def ready(self) -> None:
        """Answers once the function has been loaded, which no trial's timeout should count."""

    def begin(self, assignment: Assignment) -> Message:
        global _current
        _current, self.assignment, self._is_stopped = self, assignment, False
        threading.Thread(target=self._run, name="trial", daemon=True).start()
        return self._messages.get()

    def answer(self, may_go_on: bool) -> Message:
        self._permissions.put(may_go_on)
        return self._messages.get()

    def report(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        if not self._is_stopped:
            message = self._message("report", metrics)
            message.checkpoint = to_tree(checkpoint)
            codec.encode(message.checkpoint, None)  # so that what cannot be saved fails on the user's own line
            self._messages.put(message)
            self._is_stopped = not self._permissions.get()
        if self._is_stopped:
            raise _Stopped

    def _run(self) -> None:
        seed = self.assignment.seed  # or a result would depend on the trials that this process ran before
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)
        try:
            returned = self._function(self.assignment.config)
            message = Message("return") if returned is None or self._is_stopped else self._message("return", returned)
        except _Stopped:
            message = Message("return")
        except BaseException as error:
            message = Message("error", error=describe(error))
        self._messages.put(message)

    def _message(self, kind: Literal["report", "return"], metrics: Any) -> Message:
        if not isinstance(metrics, Mapping):
            if not is_number(_scalar(metrics)):
                raise InputError(f"A trial must {kind} a number or a dict of metrics, not {type(metrics).__name__}.")
            metrics = {self._metric or "score": metrics}
        score = _scalar(lookup(metrics, self._metric)) if self._metric else MISSING
        if not (score is MISSING or score is None or isinstance(score, int | float)):
            raise InputError(f"The metric {self._metric!r} must be a number, but it is {as_json(score)!r}.")
        return Message(kind, as_json(metrics), is_nan=isinstance(score, float) and not math.isfinite(score))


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
