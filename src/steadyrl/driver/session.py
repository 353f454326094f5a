"""One stretch of a run in one process: from opening its folder and starting its workers to saving and letting go."""

import contextlib
import json
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.config.changes import read_changes
from steadyrl.config.config import Config
from steadyrl.config.plan import Plan
from steadyrl.config.resolved import resolved_config
from steadyrl.config.storing import keep_copy
from steadyrl.core.errors import InputError, RunError
from steadyrl.core.timeline import Change
from steadyrl.core.validation import located
from steadyrl.driver import restoring
from steadyrl.driver.assembly import build_evaluator, build_hooks, build_run, start_envs
from steadyrl.driver.initial_weights import keep_initial_weights, load_initial_weights
from steadyrl.driver.interrupts import Interrupts
from steadyrl.driver.saved_policies import policies_state
from steadyrl.hooks.saving import Saving
from steadyrl.hooks.time_limit import TimeLimit
from steadyrl.loop import Row
from steadyrl.runs.files import strict_json
from steadyrl.runs.folder import RunFolder


class Session:
    def __init__(
        self,
        config: Config,
        out: RunFolder | Path | None,
        live_overrides: Mapping[str, Any],
        *,
        verbose: bool,
        edited: bool = False,
    ) -> None:
        """`out` is an open run to go on with, or the place for a new one. `edited` marks `live_overrides`."""
        self.interrupts, self.closed = Interrupts(), False
        self.summary: dict[str, Any] = {}
        self._finishing = False
        self._reported_steps, started = 0, time.monotonic()
        with contextlib.ExitStack() as cleanup, located(config._document):
            if isinstance(out, RunFolder):
                cleanup.callback(out.close)
            plan, backend = start_envs(config, cleanup)
            self.plan = _with_changes(plan, _planned_changes(plan))
            self.run = run = build_run(self.plan, backend)
            if config.initial_weights:
                load_initial_weights(config._document.folder / Path(config.initial_weights).expanduser(), run.learners)
            evaluator = build_evaluator(self.plan, run, cleanup)
            if live_overrides:
                read_changes(self.plan, live_overrides, None, 0)

            # Only now is the input known to be good, so only now is anything written.
            self.folder = out if isinstance(out, RunFolder) else RunFolder.create(out or self._fresh_path())
            cleanup.callback(self.folder.close)
            if config.initial_weights and not self.folder.config_path.exists():
                keep_initial_weights(self.folder, run.learners)
            self._saving = Saving(
                self.folder, self.plan.settings.checkpoint, restoring.setup_of(self.plan), policies_state
            )
            run.hooks = [
                *build_hooks(self.plan, run, self.folder, evaluator, self._change, verbose=verbose),
                self._saving,
            ]
            if minutes := self.plan.settings.resources.time_limit_minutes:
                run.hooks = [*run.hooks, TimeLimit(minutes, started, self.interrupts.request)]
            for hook in run.hooks:
                cleanup.callback(hook.close)
            if isinstance(out, RunFolder):
                restoring.restore(run, self.plan, self.folder, live_overrides)
            self._write_config()
            self._announce()
            run.apply_changes()
            if live_overrides:
                self._change(live_overrides, None, edited)
            run.notify("on_start")
            self._cleanup = cleanup.pop_all()
        self.had_work = run.stop_reason is None
        if not self.had_work:
            self._finish()

    def train(self) -> Row:
        """Up to the next report. Whatever ends it early, the run is saved if it can be."""
        self.expect_open()
        with self.interrupts.deferring():
            try:
                with self.run.clock.running():
                    return self._until_report()
            except (KeyboardInterrupt, SystemExit):
                if not self.closed:
                    self._pause("interrupted")
                raise
            except Exception as error:
                with contextlib.suppress(RunError):  # a full disk must not hide the first error
                    self._pause("failed", str(error))
                self._release()
                raise

    def set(self, asked: Mapping[str, Any], policy: str | None) -> list[Change]:
        self.expect_open()
        return self._change(asked, policy)

    def save(self) -> None:
        self.expect_open()
        self._saving.save(self.run, again=True)

    def close(self, status: str = "stopped") -> None:
        if not self.closed:
            try:
                with self.interrupts.deferring():
                    self._pause(status)
            finally:
                self._release()

    def _change(self, asked: Mapping[str, Any], policy: str | None, edited: bool = False) -> list[Change]:
        changes = read_changes(self.plan, asked, policy, self.run.steps, edited=edited)
        if self._finishing:  # a run that went on would not have made the closing report, nor this change
            return []
        timeline = self.run.timeline
        self._write_config(timeline.with_changes(changes))  # on disk before it applies
        timeline.changes = list(self.plan.settings.changes)
        self.run.apply_changes()
        return changes

    def _until_report(self) -> Row:
        row = None
        while row is None and self.run.stop_reason is None:
            self.interrupts.raise_if_received()
            row = self.run.phase()
            if self.run.failure:
                raise RunError(self.run.failure)
        self._reported_steps = row["steps"] if row else self._reported_steps
        if self.run.stop_reason is not None:
            row = self._finish() or row
        else:
            self.interrupts.raise_if_received()
        return json.loads(strict_json(row))

    def _finish(self) -> Row | None:
        """A closing row comes after the checkpoint, so an extended run has the rows of one that never stopped."""
        run = self.run
        try:
            self._saving.save(run)
            self._finishing = True
            rows = [] if self.had_work else self.folder.metrics.read()
            reported = rows[-1]["steps"] if rows else self._reported_steps
            row = run.report() if reported != run.steps else None
            self._pause("finished", run.stop_reason)
            return row
        finally:
            self._release()

    def _pause(self, status: str, reason: str | None = None) -> None:
        for event in self.run.backend.take_events():
            self.run.emit(**event)
        if self.run.whole:
            self._saving.save(self.run)
        self.summary = json.loads(strict_json(self._saving.write_summary(self.run, status, reason)))
        self.run.notify("on_pause")
        if not self.run.whole:
            self._release()

    def _release(self) -> None:
        self.closed = True
        self._cleanup.close()

    def expect_open(self) -> None:
        if reason := self.run.stop_reason:
            raise InputError(f"The run has ended, at {reason}. To go on, raise that limit in Trainer.resume.")
        if self.closed:
            raise InputError(f"The trainer is closed. Go on with Trainer.resume({str(self.folder.shown_path)!r}).")

    def _write_config(self, changes: list[Change] | None = None) -> None:
        plan = self.plan if changes is None else _with_changes(self.plan, changes)
        data, references = resolved_config(plan)
        for reference in references:
            keep_copy(reference, self.folder.code_path)
        self.folder.write_config(data)
        self.plan = plan

    def _announce(self) -> None:
        for note in self.plan.notes:
            self.run.emit(**note)
        workers, envs = self.plan.settings.resources.workers, self.plan.pace.num_envs
        if not workers and self.plan.settings.resources.backend == "ray" and not self.run.steps:
            self.run.emit("no_workers", "Ray is not used, since there are no workers. Add --workers N.", warning=True)
        if workers > envs:
            message = f"{workers} workers were asked for, but num_envs is {envs}, so only {envs} are used."
            self.run.emit("fewer_workers", f"{message} Raise num_envs to use more.", warning=True)

    def _fresh_path(self) -> Path:
        env = re.sub(r"[^\w.-]+", "", re.split("[:/]", self.plan.stage.source.title)[-1])
        name = f"{env}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in range(1, 10_000))
        return next(path for path in paths if not path.exists())


def _planned_changes(plan: Plan) -> list[Change]:
    """Those in the config, in the form that the timeline reads: a person may have written them."""
    planned = plan.settings.changes
    return [read for it in planned for read in read_changes(plan, it.set, it.policy, it.steps, edited=it.edited)]


def _with_changes(plan: Plan, changes: list[Change]) -> Plan:
    return replace(plan, settings=plan.settings.model_copy(update={"changes": tuple(changes)}))
