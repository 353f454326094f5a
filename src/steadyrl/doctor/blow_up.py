"""Keeps what it takes to study a run's first blow-up: the last healthy policies, and the worst batch."""

from collections.abc import Callable

import numpy as np
import safetensors.numpy

from steadyrl.core.tree import State, Tree
from steadyrl.loop import Run
from steadyrl.runs.files import explaining_disk_errors, write_atomically
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.state import save_state

_BLOW_UP_FOLDER, _FORMAT_VERSION = "blow-up", 1


class BlowUp:
    def __init__(self, folder: RunFolder, policies: Callable[[Run], State]) -> None:
        self._path, self._policies = folder.path / _BLOW_UP_FOLDER, policies
        self._steps = 0
        self._tensors: dict[str, Tree] = {}
        self.is_kept = False

    def mark_healthy(self, run: Run) -> None:
        self._steps = run.steps
        for name, learner in run.learners.items():
            self._tensors[name] = {} if self.is_kept else learner.policy_arrays()
            learner.incidents.forget_batch()

    def keep(self, run: Run, policy: str) -> str:
        """Returns a sentence that says where, or nothing after the first time."""
        if self.is_kept:
            return ""
        self.is_kept, state = True, self._policies(run)
        for name, tensors in self._tensors.items():
            state["policies"][name]["tensors"] = tensors
        save_state(self._path / "policy", state | {"steps": self._steps})
        batch = {path: np.array(array, order="C") for path, array in run.learners[policy].incidents.batch.items()}
        content = safetensors.numpy.save(batch, {"format_version": str(_FORMAT_VERSION), "policy": policy})
        with explaining_disk_errors(self._path):
            write_atomically(self._path / "batch.safetensors", content)
        healthy = f"the last healthy policy, of step {self._steps:,}"
        return f"The run's folder {_BLOW_UP_FOLDER}/ holds {healthy}, and the worst batch."
