"""`Trainer`: training from Python."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from steadyrl.config.config import Config, ConfigSource, document_of, resource_overrides
from steadyrl.config.storing import stored_name
from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError
from steadyrl.core.schedules import FROZEN
from steadyrl.driver.initial_weights import load_weights
from steadyrl.driver.session import Session
from steadyrl.driver.start import Start
from steadyrl.learning.learner import Learner


class Trainer:
    """Trains the policies of one config, and keeps the run in the folder `out`.

    `config` is a file, a recipe's or an env's name, a dict or a `Config`. With `resume`, a run that `out` already
    holds goes on. Nothing is printed unless `verbose`. `trust_code` lets the code run that someone else's run or
    opponent holds.
    """

    def __init__(
        self,
        config: ConfigSource,
        *,
        workers: int | None = None,
        backend: str | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        trust_code: bool = False,
        verbose: bool = False,
    ) -> None:
        document = document_of(config).trusting(trust_code)
        checked = Config(document.overridden(resource_overrides(workers, backend), "the arguments"))
        if resume and out is None:
            raise InputError("To resume a run or else start it, its folder must be known. Give --out.")
        if resume and out is not None:
            Session.make_way(out)
        self._begin(Start.repeated(checked, out) if resume and out is not None else Start.new(checked, out), verbose)

    @classmethod
    def resume(
        cls,
        run: str | os.PathLike[str],
        overrides: Mapping[str, Any] | None = None,
        *,
        workers: int | None = None,
        backend: str | None = None,
        env: Callable[..., Any] | None = None,
        model: Callable[..., Any] | None = None,
        code: Mapping[str, Callable[..., Any]] | None = None,
        trust_code: bool = False,
        verbose: bool = False,
    ) -> Self:
        """Goes on from the last whole checkpoint. `overrides` are by dotted path, such as `{"stop.steps": 1e6}`.

        Code that cannot be imported is given again: as `env`, as `model` for `model.custom`, or by its key in `code`.
        """
        given = {key: it for key, it in {"env": env, "model.custom": model, **(code or {})}.items() if it is not None}
        trainer = cls.__new__(cls)
        asked = {**(overrides or {}), **given, **resource_overrides(workers, backend)}
        Session.make_way(run)
        trainer._begin(Start.resumed(run, asked, trust_code), verbose)
        return trainer

    @property
    def done(self) -> bool:
        """Whether a limit under `stop` has been reached. The run has then been saved and closed."""
        return self._session.run.stop_reason is not None

    @property
    def steps(self) -> int:
        return self._session.run.steps

    @property
    def out(self) -> Path:
        return self._session.folder.path

    @property
    def config(self) -> Config:
        """The resolved config, as in the run's config.yaml."""
        data, references = self._session.resolved.written
        objects = {stored_name(it): it.target for it in references}
        return Config(Document(_with_objects(data, objects), self.out, {"": "config"}))

    def train(self) -> dict[str, Any]:
        """Trains up to the next report, and returns that row of metrics.jsonl."""
        return self._session.train()

    def run(self) -> dict[str, Any]:
        """Trains until a limit is reached, and returns summary.json."""
        with self._session.interrupts.handling(), self._session.pausing_if_interrupted():
            while not self.done:
                self.train()
        return self._session.summary

    def set(self, changes: Mapping[str, Any] | None = None, /, *, policy: str | None = None, **by_name: Any) -> None:
        """Changes settings from the next iteration, for one policy or all: `set(lr=0)`, `set({"env_config.x": 2})`."""
        self._session.set({**(changes or {}), **by_name}, policy)

    def freeze(self, policy: str | None = None) -> None:
        """The policy goes on playing, but nothing of it changes and no time is spent on learning."""
        self.set({FROZEN: True}, policy=policy)

    def unfreeze(self, policy: str | None = None) -> None:
        self.set({FROZEN: False}, policy=policy)

    def weights(self, policy: str | None = None) -> dict[str, Tensor]:
        """A copy of the networks, as a plain `state_dict`, without targets, averages or normalisers."""
        return self._learner(policy).state_dict()

    def load_weights(self, state_dict: Mapping[str, Tensor], policy: str | None = None) -> None:
        """The inverse of `weights`. The run is saved at once, since its config alone no longer repeats it."""
        self._session.expect_open()
        load_weights(self._learner(policy), state_dict, "The state_dict")
        self._session.run.emit("weights_loaded", "Weights were loaded from a state_dict.", policy=policy)
        self.save()

    def save(self) -> None:
        """Writes a checkpoint now."""
        self._session.save()

    def close(self) -> None:
        """Saves the run and ends its workers."""
        self._session.close()

    def __enter__(self) -> Self:
        self._signals.enter_context(self._session.interrupts.handling())
        self._session.is_entered = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._signals:
            self._session.close("interrupted" if kind in (KeyboardInterrupt, SystemExit) else "stopped")

    def _begin(self, start: Start, verbose: bool) -> None:
        self._session = session = Session(start, verbose=verbose)
        self._signals = ExitStack()
        weakref.finalize(self, session.close)  # a trainer that is dropped, or left open at exit, is still saved
        if not session.had_work and not verbose:
            message = f"There is nothing left to do: the run has reached {session.run.stop_reason}. Raise that limit."
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _learner(self, policy: str | None) -> Learner:
        learners = self._session.run.learners
        if policy in learners or (policy is None and len(learners) == 1):
            return learners[policy or next(iter(learners))]
        problem = "There are several policies" if policy is None else f"There is no policy {policy!r}"
        raise InputError(f"{problem}. Name one of: {', '.join(learners)}.")


def _with_objects(data: Any, objects: Mapping[str, Any]) -> Any:
    if isinstance(data, dict):
        return {key: _with_objects(value, objects) for key, value in data.items()}
    if isinstance(data, list):
        return [_with_objects(value, objects) for value in data]
    return objects.get(data, data) if isinstance(data, str) else data
