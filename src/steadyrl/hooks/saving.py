"""Writes checkpoints, the policy and the summary."""

from collections.abc import Callable
from typing import Any

from pydantic import Field

from steadyrl.core.settings import Settings
from steadyrl.core.tree import State
from steadyrl.doctor.findings import recorded
from steadyrl.loop import Hook, Run
from steadyrl.nets.weights import sha256
from steadyrl.runs.codec import encode
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.state import save_state


class CheckpointSettings(Settings):
    """When the run is saved. There is always a checkpoint at the end."""

    every: int | None = Field(100_000, gt=0, description="Steps between checkpoints; null is only at the end.")
    keep: int = Field(3, ge=1, description="How many of the latest are kept.")


class Saving(Hook):
    def __init__(
        self, folder: RunFolder, settings: CheckpointSettings, setup: State, policies: Callable[[Run], State]
    ) -> None:
        """`setup` is what a resume must compare with its own; `policies` gives what inference needs."""
        self._folder, self._settings, self._setup, self._policies = folder, settings, setup, policies
        self._saved_steps: int | None = None
        self._rehearsed = False

    def on_start(self, run: Run) -> None:
        self.write_summary(run, "running")

    def on_settled(self, run: Run) -> None:
        if not self._rehearsed:  # a state of the user's that cannot be saved must not wait for the first checkpoint
            self._rehearsed = True
            states = {"envs": run.backend.state(), **{type(hook).__name__: hook.state() for hook in run.hooks}}
            encode(states, store=lambda segment: segment.name)
        if run.reached(self._settings.every):
            self.save(run)
            self.write_summary(run, "running")

    def save(self, run: Run, *, again: bool = False) -> None:
        if again or run.steps != self._saved_steps:
            policies = self._policies(run)
            state = {"run": run.state(), "setup": self._setup, "policy": policies}
            self._folder.checkpoints.save(run.steps, state, self._settings.keep)
            save_state(self._folder.policy_path, policies)
            self._saved_steps = run.steps
            run.notify("on_checkpoint")

    def write_summary(self, run: Run, status: str, reason: str | None = None) -> dict[str, Any]:
        policies = {
            name: {"updates": learner.updates, "weights_sha256": sha256(learner.policy_arrays())}
            for name, learner in run.learners.items()
        }
        summary: dict[str, Any] = {
            "status": status,
            "reason": reason,
            "steps": run.steps,
            "episodes": run.tally.episodes,
        }
        summary |= {"return_mean": run.tally.measure()["return_mean"], "exact": run.exact}
        summary |= {"seconds": round(run.clock.seconds, 3), "policies": policies}
        if status != "running":
            summary["findings"] = recorded(self._folder.events.read())
        self._folder.write_summary(summary)
        return summary
