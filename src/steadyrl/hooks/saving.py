"""Writes checkpoints, the policy and the summary, and has them sent to the run's store if it has one."""

import math
import time
from collections.abc import Callable
from typing import Any

from steadyrl.core.tree import State
from steadyrl.doctor.findings import recorded
from steadyrl.hooks.settings import CheckpointSettings
from steadyrl.loop import Hook, Run
from steadyrl.nets.weights import sha256
from steadyrl.runs.codec import encode
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.state import save_state


class Saving(Hook):
    def __init__(
        self, folder: RunFolder, settings: CheckpointSettings, setup: State, policies: Callable[[Run], State]
    ) -> None:
        """`setup` is what a resume must compare with its own; `policies` gives what inference needs."""
        self._folder, self._settings, self._setup, self._policies = folder, settings, setup, policies
        self._saved: tuple[int, bool] | None = None
        self._state_checked = self._warned = False
        self._saved_at = 0.0  # in seconds of training
        self._looked_at = self._longest = 0.0  # by `time.perf_counter`; the longest wait for a chance to save
        self._most_seconds = 60 * (settings.minutes or math.inf)

    def on_start(self, run: Run) -> None:
        self._saved_at = run.clock.seconds
        self.write_summary(run, "running")

    def on_settled(self, run: Run) -> None:
        if not self._state_checked:  # a state of the user's that cannot be saved must not wait for the first checkpoint
            self._state_checked = True
            states = {"envs": run.source.state(), **run.hooks_state()}
            encode(states, store=lambda segment: segment.name)
        by_steps, by_time = run.reached(self._settings.every), self._is_time(run)
        if by_steps or by_time:
            self.save(run, timed=not by_steps)
            self.write_summary(run, "running")
        else:
            self._upload(run)  # the latest rows
        self.due_steps = run.next_multiple(self._settings.every)
        self.due_time = time.perf_counter() + min(self._seconds_left(run), self._folder.upload_seconds)

    def on_progress(self, run: Run) -> None:
        """Part of a slow collection is done. No hook hears of this save, since they act only between iterations."""
        self._saved = None
        if self._is_time(run):
            self._write(run, timed=True)
            self.write_summary(run, "running")

    def save(self, run: Run, *, again: bool = False, timed: bool = False) -> None:
        if again or (run.steps, timed) != self._saved:
            self._write(run, timed=timed)
            self._saved = run.steps, timed
            run.notify("on_checkpoint")
        if again:  # no summary follows
            self._upload(run)

    def catch_up(self, run: Run) -> None:
        """For whoever reads the latest policy. No hook hears of it, and it displaces no checkpoint that is kept."""
        if run.whole and (self._saved is None or self._saved[0] != run.steps):
            self._write(run, timed=True)
            self._saved = run.steps, True

    def _upload(self, run: Run) -> None:
        if outage := self._folder.upload():
            run.emit("upload_failed", outage, warning=True)

    def _write(self, run: Run, *, timed: bool) -> None:
        policies = self._policies(run)
        state = {"run": run.state(), "setup": self._setup, "policy": policies}
        self._folder.checkpoints.save(run.steps, state, self._settings.keep, timed=timed)
        save_state(self._folder.policy_path, policies)
        self._saved_at, self._looked_at = run.clock.seconds, time.perf_counter()

    def _is_time(self, run: Run) -> bool:
        now = time.perf_counter()
        self._longest, self._looked_at = max(self._longest, now - max(self._looked_at, run.iteration_started)), now
        if self._longest > self._most_seconds and not self._warned:
            self._warned = True
            problem = f"An env step, an iteration or an evaluation took {self._longest / 60:.3g} minutes."
            remedy = "A run cannot be saved within one. Shorten it, or raise checkpoint.minutes."
            run.emit("slow_iteration", f"{problem} {remedy}", warning=True)
        return self._seconds_left(run) < 0

    def _seconds_left(self, run: Run) -> float:
        """Early enough for the next chance to be half the limit away, or as far as the farthest so far."""
        limit = self._most_seconds
        interval = max(min(limit / 2, limit - self._longest), limit / 20)  # so one long wait cannot make all save
        return self._saved_at + interval - run.clock.seconds

    def write_summary(self, run: Run, status: str, reason: str | None = None) -> dict[str, Any]:
        policies = {
            name: {"updates": learner.updates, "weights_sha256": sha256(learner.policy_arrays())}
            for name, learner in run.learners.items()
        }
        summary: dict[str, Any] = {"status": status, "reason": reason and self._folder.secrets().scrubbed(reason)}
        summary |= {"steps": run.steps, "episodes": run.episode_stats.episodes}
        measured = run.episode_stats.measure()
        summary |= {key: measured[key] for key in ("return_mean", "success_rate") if key in measured}
        summary |= {"exact": run.exact, "seconds": round(run.clock.seconds, 3), "policies": policies}
        if status != "running":
            summary["findings"] = recorded(self._folder.events.read())
        self._folder.write_summary(summary)
        if status == "running":  # any other is sent as the folder is unlocked
            self._upload(run)
        return summary
