"""How `steadyrl set` reaches a running trainer: by a file in the run's folder, which another file answers."""

import json
import math
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError, NeedsResume, RunError
from steadyrl.hooks.callbacks import Setter
from steadyrl.loop import Hook, Run
from steadyrl.runs.files import explaining_disk_errors, strict_json, write_atomically
from steadyrl.runs.folder import RunFolder

_SECONDS_BETWEEN_LOOKS = 0.1
_POLL_SECONDS = 0.02


class RemoteControl(Hook):
    due_steps, due_time = math.inf, 0.0

    def __init__(self, folder: RunFolder, setter: Setter) -> None:
        self._folder, self._setter = folder, setter

    def on_waiting(self, run: Run) -> None:
        self.on_iteration(run)

    def on_iteration(self, run: Run) -> None:
        self.due_time = time.perf_counter() + _SECONDS_BETWEEN_LOOKS
        for path in sorted(self._folder.path.glob("request-*.json")):
            try:
                request = json.loads(path.read_bytes())
                path.unlink()  # before it is carried out, so that it counts once
            except (OSError, ValueError):
                continue  # withdrawn meanwhile
            try:
                changes = self._setter(request["set"], request["policy"])
                answer = {"steps": run.steps, "changes": [change.model_dump() for change in changes]}
            except NeedsResume as error:
                answer = {"needs_resume": [error.key, error.override]}
            except InputError as error:
                answer = {"error": str(error)}
            write_atomically(_answer_path(path), strict_json(answer))


def ask(run: RunFolder, request: Mapping[str, Any]) -> dict[str, Any]:
    """Waits for the answer. A request that is given up is withdrawn, so that it cannot surprise a later resume."""
    asking = run.path / f"request-{time.time_ns()}-{uuid.uuid4().hex[:6]}.json"
    answer = _answer_path(asking)
    try:
        content = json.dumps(request)
    except TypeError:
        raise InputError("A setting must be numbers, text, lists or dicts. Put quotes round anything else.") from None
    try:
        with explaining_disk_errors(asking):
            write_atomically(asking, content)
        while not answer.exists():
            if not run.is_being_written() and not answer.exists():
                raise RunError(f"{run.shown_path} stopped before it answered. Its events.jsonl has what it took.")
            time.sleep(_POLL_SECONDS)
        return json.loads(answer.read_bytes())
    finally:
        asking.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)


def _answer_path(request: Path) -> Path:
    return request.with_name(request.name.replace("request", "answer"))
