"""`Trainer`: training from Python. It is the user's handle on a `Session`, which is saved if the handle is dropped."""

import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

from torch import Tensor

from steadyrl.config.changes import read_changes, refuse_without_effect
from steadyrl.config.config import Config, ConfigSource, document_of, resource_overrides
from steadyrl.config.resolve import ResolvedConfig
from steadyrl.config.resuming import objects_in
from steadyrl.config.stored_code import code_in, with_names
from steadyrl.config.storing import keep_copy, stored_name
from steadyrl.core.documents import Document, to_yaml
from steadyrl.core.errors import InputError, RunError
from steadyrl.core.schedules import FROZEN, Change
from steadyrl.core.secrets import Secrets
from steadyrl.core.signals import Interrupts
from steadyrl.core.tree import State
from steadyrl.core.urls import Place
from steadyrl.core.validation import located
from steadyrl.core.yaml_text import MAX_SIZE, TOO_LARGE
from steadyrl.driver.assembly import build_evaluator, build_hooks, build_run, start_learners, start_source
from steadyrl.driver.initial_weights import initial_weights_path, keep_initial_weights, load_weights
from steadyrl.driver.saved_policies import policies_state
from steadyrl.driver.start import Start, restore, setup_of
from steadyrl.driver.transfer import start_from
from steadyrl.hooks.evaluation import Evaluator
from steadyrl.hooks.limits import TimeLimit
from steadyrl.hooks.notebook import LiveCurve, current_cell
from steadyrl.hooks.saving import Saving
from steadyrl.learning.learner import Learner
from steadyrl.loop import Row
from steadyrl.runs.files import json_copy
from steadyrl.runs.folder import RunFolder, fresh_path
from steadyrl.runs.storage import working_path
from steadyrl.runs.trust import StoredCode, remember
from steadyrl.saved_run import SavedRun

_SLOW_COLLECTION_SECONDS = 10
_OPEN: "WeakValueDictionary[Path, Session]" = WeakValueDictionary()


class _StoppedWhileWaiting(Exception):
    """Ends a `take` that still waits when a limit is reached."""


class Trainer(SavedRun):
    """Trains the policies of one config, and keeps the run in a folder.

    ```python
    with rl.Trainer("lander.yaml", out="runs/lander", workers=4) as trainer:
        while not trainer.done:
            print(trainer.train()["return_mean"])
    ```

    It is also a `SavedRun`, whose `evaluate`, `policy` and `video` take the weights as they are now.

    Args:
        config: A YAML or JSON file, a recipe's name, an env's id, a dict or a `Config`.
        workers: The number of processes that step the envs. It never changes a result.
        backend: What the workers run on: `"process"` or `"ray"`.
        out: The run's folder or URL. The default is a new folder in `runs/`.
        resume: Goes on with the run in `out`, if there is one.
        trust_code: Lets the code run that someone else's run or opponent holds.
        verbose: Whether to print progress. By default a notebook shows a live curve, and a script prints nothing.

    Raises:
        InputError: The config is wrong, or `out` holds another run.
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
        verbose: bool | None = None,
    ) -> None:
        document = document_of(config).trusting(trust_code)
        checked = Config(document.overridden(resource_overrides(workers, backend), "the arguments"))
        if not resume:
            Session.unlock_from_earlier_cell(out)  # so that the refusal says what to do
            self._begin(Start.new(checked, out), verbose)
        elif out is None:
            raise InputError("To resume a run or else start it, its folder must be known. Give --out.")
        else:
            Session.close_interrupted(out)
            self._begin(Start.repeated(checked, out), verbose)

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
        verbose: bool | None = None,
    ) -> Self:
        """Goes on from the last whole checkpoint. `overrides` are by dotted path, such as `{"stop.steps": 1e6}`.

        Code that cannot be imported is given again: as `env`, as `model` for `model.custom`, or by its key in `code`.
        """
        given = {key: it for key, it in {"env": env, "model.custom": model, **(code or {})}.items() if it is not None}
        trainer = cls.__new__(cls)
        asked = {**(overrides or {}), **given, **resource_overrides(workers, backend)}
        Session.close_interrupted(run)
        trainer._begin(Start.resumed(run, asked, trust_code), verbose)
        return trainer

    @property
    def done(self) -> bool:
        """Whether a limit under `stop` has been reached. The run has then been saved and closed."""
        return self._session.run.stop_reason is not None

    @property
    def steps(self) -> int:
        """The env steps so far, over all envs and across resumes."""
        return self._session.run.steps

    @property
    def config(self) -> Config:
        """The resolved config, as in the run's config.yaml."""
        data, references = self._session.resolved.written
        objects = {stored_name(it): it.target for it in references}
        return Config(Document(with_names(data, lambda name: objects.get(name, name)), self.out, {"": "config"}))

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
        self._session.expect_open()
        self._session.change({**(changes or {}), **by_name}, policy)

    def freeze(self, policy: str | None = None) -> None:
        """The policy goes on playing, but nothing of it changes and no time is spent on learning."""
        self.set({FROZEN: True}, policy=policy)

    def unfreeze(self, policy: str | None = None) -> None:
        """Lets a frozen policy learn again, from the next iteration."""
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
        self._session.expect_open()
        self._session.saving.save(self._session.run, again=True)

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

    def _begin(self, start: Start, verbose: bool | None) -> None:
        self._session = session = Session(start, verbose=verbose)
        self._signals = ExitStack()
        super().__init__(session.folder.shown_path, objects_in(start.config), start.config._document.trusted)
        weakref.finalize(self, session.close)  # a trainer that is dropped, or left open at exit, is still saved
        if not session.had_work and not verbose:
            message = f"There is nothing left to do: the run has reached {session.run.stop_reason}. Raise that limit."
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _folder(self) -> RunFolder:
        return self._session.folder

    def _saved(self) -> Path:
        session = self._session
        if not session.closed and session.folder.is_locked:
            with session.interrupts.deferring():
                session.saving.catch_up(session.run)
        return session.folder.path

    def _learner(self, policy: str | None) -> Learner:
        learners = self._session.run.learners
        if policy in learners or (policy is None and len(learners) == 1):
            return learners[policy or next(iter(learners))]
        problem = "There are several policies" if policy is None else f"There is no policy {policy!r}"
        raise InputError(f"{problem}. Name one of: {', '.join(learners)}.")


class Session:
    """One invocation of a run: from opening its folder and starting its workers to saving and releasing them."""

    def __init__(self, start: Start, *, verbose: bool | None) -> None:
        self.interrupts, self.closed = Interrupts(), False
        self.summary: dict[str, Any] = {}
        self.is_entered = self._finishing = False  # the first: by a `with` block
        self._owner = os.getpid(), threading.get_ident()
        self._locked_by: int | None = os.getpid()  # a fork does not inherit the folder's lock
        self._cell = current_cell()  # of the notebook, if it is in one
        self._reported_steps, self._started = 0, time.monotonic()
        with ExitStack() as cleanup, located(start.config._document):
            if isinstance(start.out, RunFolder):
                cleanup.callback(start.out.close)
            evaluator = self._build(start.config, cleanup)
            _check_early(self.resolved, start)
            if changes := start.live_changes(self.resolved):
                checked = read_changes(self.resolved, changes, None, sys.maxsize)
                refuse_without_effect(self.resolved, checked, sys.maxsize)
            # Only now is the input known to be good, so only now is anything written.
            self._open_folder(start.out, cleanup)
            setup = setup_of(self.resolved)
            self._add_hooks(evaluator, setup, verbose, cleanup)
            if isinstance(start.out, RunFolder):
                restore(self.run, self.resolved, self.folder, setup, changes, start.asked)
            self._begin(start, changes)
            self._cleanup = cleanup.pop_all()
        _OPEN[self.folder.path.resolve()] = self
        self.had_work = self.run.stop_reason is None
        if not self.had_work:
            self._finish()

    def train(self) -> Row:
        """Up to the next report. Whatever ends it early, the run is saved if it can be."""
        self.expect_open()
        with self.pausing_if_interrupted(), self.interrupts.deferring():
            try:
                with self.run.clock.running():
                    return self._until_report()
            except Exception as error:
                with suppress(RunError):  # a full disk must not hide the first error
                    self._pause("failed", str(error))
                self._release()
                raise

    @contextmanager
    def pausing_if_interrupted(self) -> Iterator[None]:
        """The run is saved and unlocked, so that this trainer or any other may go on with it."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self._unlock("interrupted")
            saved = f"The run is saved at step {self.run.steps:,}, and the trainer's run() goes on with it."
            lost = f"Trainer.resume({str(self.folder.shown_path)!r}) goes on from the last checkpoint."
            # IPython shows this in the place of a traceback through our own code.
            vars(interrupt)["_render_traceback_"] = partial(list, [f"Interrupted. {lost if self.closed else saved}"])
            raise

    def _unlock(self, status: str) -> None:
        if not self.closed and self.folder.is_locked:
            with self.interrupts.deferring():
                self._pause(status)
            self.folder.unlock()
            self._locked_by = None

    @staticmethod
    def _open_here(run: str | os.PathLike[str]) -> "Session | None":
        session = _OPEN.get(working_path(run).resolve())
        is_ours = session and not session.closed and session._owner == (os.getpid(), threading.get_ident())
        return session if is_ours else None

    @staticmethod
    def unlock_from_earlier_cell(run: str | os.PathLike[str] | None) -> None:
        """When a notebook's cell is run again, the trainer that it made before is still open."""
        session = Session._open_here(run) if run is not None and current_cell() is not None else None
        if session and session._cell != current_cell():
            session._unlock("stopped")

    @staticmethod
    def close_interrupted(run: str | os.PathLike[str]) -> None:
        """Closes this process's trainer of `run` if it was interrupted: in a notebook its variable lives on."""
        Session.unlock_from_earlier_cell(run)
        if (session := Session._open_here(run)) is None:
            return
        # An interrupt between two calls of `train` never reaches the trainer.
        latest = sys.exception() or getattr(sys, "last_value", None)
        is_abandoned = isinstance(latest, KeyboardInterrupt) and not session.is_entered and session.run.whole
        if is_abandoned or not session.folder.is_locked:
            session.close("interrupted")

    def close(self, status: str = "stopped") -> None:
        if not self.closed:
            try:
                with self.interrupts.deferring():
                    if self.folder.relock():
                        self._pause(status)
            finally:
                self._release()

    def _build(self, config: Config, cleanup: ExitStack) -> Evaluator | None:
        resolved, source = start_source(config, cleanup)
        self.resolved = resolved.with_changes(_planned_changes(resolved, is_new=not config._document.resolved))
        self.run = build_run(self.resolved, source)
        if path := initial_weights_path(config):
            start_from(path, self.run.learners)
        start_learners(self.resolved, self.run, cleanup)
        return build_evaluator(self.resolved, self.run, cleanup, config._document.trusted)

    def _open_folder(self, out: RunFolder | Place | None, cleanup: ExitStack) -> None:
        self.folder = out if isinstance(out, RunFolder) else RunFolder.create(out or self._fresh_path())
        cleanup.callback(self.folder.close)
        if self.resolved.settings.initial_weights and not self.folder.config_path.exists():
            keep_initial_weights(self.folder, self.run.learners)

    def _add_hooks(self, evaluator: Evaluator | None, setup: State, verbose: bool | None, cleanup: ExitStack) -> None:
        self.saving = Saving(self.folder, self.resolved.settings.checkpoint, setup, policies_state)
        hooks = build_hooks(self.resolved, self.run, self.folder, evaluator, self.change, verbose=bool(verbose))
        hooks += [LiveCurve(self.folder)] if verbose is not False and self._cell is not None else []
        minutes = self.resolved.settings.resources.time_limit_minutes
        self._time_limit = TimeLimit(minutes, self._started, self.interrupts.request) if minutes else None
        hooks += [self.saving, self._time_limit] if self._time_limit else [self.saving]
        for hook in hooks:
            cleanup.callback(hook.close)
        self.run.use_hooks(hooks)
        self.run.source.on_progress, self.run.source.on_waiting = self._on_progress, self._on_waiting

    def _on_progress(self) -> None:
        """Between the pieces of a collection, the run can be saved and stopped. A quick one is finished first."""
        self.saving.on_progress(self.run)
        if time.perf_counter() - self.run.iteration_started > _SLOW_COLLECTION_SECONDS:
            if self._time_limit:
                self._time_limit.on_settled(self.run)
            self.interrupts.raise_if_received()

    def _on_waiting(self) -> None:
        self.saving.on_progress(self.run)
        self.run.notify("on_waiting")
        self.interrupts.raise_if_received()
        if self.run.stop_reason is not None:
            raise _StoppedWhileWaiting

    def _begin(self, start: Start, changes: Mapping[str, Any]) -> None:
        self._record(self.resolved)
        self._announce()
        self.run.apply_changes()
        if changes:
            self.change(changes, None, edited=start.edits is not None)
        if start.given_keys is not None:
            self.folder.write_given_keys(start.given_keys)
        self.run.notify("on_start")

    def change(self, asked: Mapping[str, Any], policy: str | None, edited: bool = False) -> list[Change]:
        changes = read_changes(self.resolved, asked, policy, self.run.steps, edited=edited)
        refuse_without_effect(self.resolved, changes, self.run.steps)
        if self._finishing:  # a run that went on would not have made the closing report, nor this change
            return []
        schedules = self.run.schedules
        self._record(self.resolved.with_changes(schedules.with_changes(changes)))  # on disk before it applies
        schedules.changes = list(self.resolved.settings.changes)
        self.run.apply_changes()
        return changes

    def _until_report(self) -> Row:
        row, run, interrupts = None, self.run, self.interrupts
        with suppress(_StoppedWhileWaiting):
            while row is None and run.stop_reason is None and interrupts.received is None:
                row = run.iterate()
                if run.failure:
                    raise run.failure
        self._reported_steps = row["steps"] if row else self._reported_steps
        if run.stop_reason is not None:
            row = self._finish() or row or run.measure()
        else:
            interrupts.raise_if_received()
        return json_copy(row)

    def _finish(self) -> Row | None:
        """A closing row comes after the checkpoint, so an extended run has the rows of one that never stopped."""
        run = self.run
        try:
            run.source.pause()
            self.saving.save(run)
            self._finishing = True
            rows = [] if self.had_work else self.folder.metrics.read()
            reported = rows[-1]["steps"] if rows else self._reported_steps
            row = run.report() if reported != run.steps else None
            self._pause("finished", run.stop_reason)
            return row
        finally:
            self._release()

    def _pause(self, status: str, reason: str | None = None) -> None:
        self.run.source.pause()
        for event in self.run.source.take_events():
            self.run.emit(**event)
        if self.run.whole:
            self.saving.save(self.run)
        self.summary = json_copy(self.saving.write_summary(self.run, status, reason))
        self.run.notify("on_pause")
        if not self.run.whole:
            self._release()

    def _release(self) -> None:
        self.closed = True
        self._cleanup.close()

    def expect_open(self) -> None:
        if reason := self.run.stop_reason:
            raise InputError(f"The run has ended, at {reason}. To go on, raise that limit in Trainer.resume.")
        remedy = f"Go on with Trainer.resume({str(self.folder.shown_path)!r})."
        if self.closed:
            raise InputError(f"The trainer is closed. {remedy}")
        if self._locked_by != os.getpid():
            if not self.folder.relock():
                self._release()
                raise InputError(f"Another trainer has opened the run since this one was interrupted. {remedy}")
            self._locked_by = os.getpid()
            self.saving.write_summary(self.run, "running")

    def _record(self, resolved: ResolvedConfig) -> None:
        for reference in resolved.written.references:
            keep_copy(reference, self.folder.code_path)
        in_policies = [StoredCode.of(it) for it in resolved.written.references if it.files]
        remember([*code_in(resolved.written.data, self.folder.path), *in_policies], self.folder.path)
        self.folder.write_config(resolved.written.data)
        self.resolved = resolved

    def _announce(self) -> None:
        for note in (*self.resolved.notes, *self.run.source.take_events()):
            self.run.emit(**note)
        resources = self.resolved.settings.resources
        workers, envs = resources.workers, self.resolved.loop_settings.num_envs
        if not workers and resources.learners == 1 and resources.backend == "ray" and not self.run.steps:
            self.run.emit("no_workers", "Ray is not used, since there are no workers. Add --workers N.", warning=True)
        if workers > envs:
            message = f"{workers} workers were asked for, but num_envs is {envs}, so only {envs} are used."
            self.run.emit("fewer_workers", f"{message} Raise num_envs to use more.", warning=True)

    def _fresh_path(self) -> Path:
        """Loggers show its name, so it holds no secret."""
        return fresh_path(Secrets(self.resolved.written.data).scrubbed(self.run.source.title))


def _check_early(resolved: ResolvedConfig, start: Start) -> None:
    if not isinstance(start.out, RunFolder) or "evaluation.best_by" in start.asked:
        resolved.settings.evaluation.check_best_by()
    if len(to_yaml(resolved.written.data).encode()) > MAX_SIZE:
        raise InputError(f"Written out, the config could not be read again: it {TOO_LARGE}")


def _planned_changes(resolved: ResolvedConfig, *, is_new: bool) -> list[Change]:
    """Those in the config, in the form that the schedules read: a person may have written them."""
    planned: list[Change] = []
    for change in resolved.settings.changes:
        read = read_changes(resolved, change.set, change.policy, change.steps, edited=change.edited)
        if is_new:
            refuse_without_effect(resolved.with_changes(planned), read, change.steps)
        planned += read
    return planned
