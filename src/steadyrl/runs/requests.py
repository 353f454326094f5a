"""How another process asks a running trainer for something: by a file in the run's folder, answered by another."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError, RunError
from steadyrl.runs.files import explaining_disk_errors, write_atomically
from steadyrl.runs.folder import RunFolder

_POLL_SECONDS = 0.02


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


def take_requests(run: RunFolder) -> Iterator[tuple[dict[str, Any], Path]]:
    """Each with the place for its answer, oldest first. One is removed before it is handed out, so it counts once."""
    for path in sorted(run.path.glob("request-*.json")):
        try:
            request = json.loads(path.read_bytes())
            path.unlink()
        except (OSError, ValueError):
            continue  # withdrawn meanwhile
        yield request, _answer_path(path)


def _answer_path(request: Path) -> Path:
    return request.with_name(request.name.replace("request", "answer"))
