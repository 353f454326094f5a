"""Takes the changes that `steadyrl set` asks for."""

import time

from steadyrl.core.errors import InputError, NeedsResume
from steadyrl.core.experience import CollectResult
from steadyrl.hooks.callbacks import Setter
from steadyrl.loop import Hook, Run
from steadyrl.runs.files import strict_json, write_atomically
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.requests import take_requests

_SECONDS_BETWEEN_LOOKS = 0.1


class RemoteControl(Hook):
    def __init__(self, folder: RunFolder, setter: Setter) -> None:
        self._folder, self._setter, self._looked_at = folder, setter, 0.0

    def on_iteration(self, run: Run, collection: CollectResult) -> None:
        if time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return
        self._looked_at = time.monotonic()
        for request, answer_path in take_requests(self._folder):
            try:
                changes = self._setter(request["set"], request["policy"])
                answer = {"steps": run.steps, "changes": [change.model_dump() for change in changes]}
            except NeedsResume as error:
                answer = {"needs_resume": [error.key, error.override]}
            except InputError as error:
                answer = {"error": str(error)}
            write_atomically(answer_path, strict_json(answer))
