"""Runs in a logger's process: hands its destination whatever the run's files hold that it has not yet had."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from steadyrl.core.documents import Document
from steadyrl.core.tree import dotted
from steadyrl.runs.files import refuse_newer, strict_json, write_atomically
from steadyrl.runs.folder import RunFolder

FORMAT_VERSION = 1
_BYTES_AT_ONCE = 1 << 20
_UNTOLD = ("evaluation",)  # kinds of event that the rows already show
_PLACE = {"folder", "project", "entity", "tracking_uri"}  # another one gets the whole history

Record = dict[str, Any]


class Destination:
    """`run_id` is that of the earlier stretches of the run, if there were any."""

    keeps_what_is_flushed = True  # or else only what it had when it last finished is sure to survive a kill

    def __init__(self, settings: Any, folder: RunFolder, run_id: str | None) -> None:
        self.settings, self.folder, self.run_id = settings, folder, run_id

    def open(self, sent: int, resumed_at: int) -> int:
        """It has been sent rows up to step `sent`. Returns the step up to which it keeps them."""
        raise NotImplementedError

    def shared_events(self) -> list[Record]:
        return list(map(self.folder.secrets().hidden_in_event, self.folder.events.read()))

    def write_rows(self, rows: list[Record]) -> None:
        """Each is numbers by dotted path, `steps` among them."""
        raise NotImplementedError

    def write_config(self, config: Record) -> None: ...

    def write_event(self, event: Record) -> None: ...

    def write_video(self, path: Path, steps: int) -> None: ...

    def flush(self) -> None: ...

    def finish(self, status: str) -> None: ...


class Follower:
    """If a call raises, a new follower takes over where the note in the run's folder says."""

    def __init__(self, kind: Callable[..., Destination], name: str, settings: Any, run: Path, resumed_at: int) -> None:
        self._folder = folder = RunFolder(run)
        self._note_path = folder.path / "loggers" / f"{name}.json"
        place = settings.model_dump(include=_PLACE)
        self._place = hashlib.sha256(strict_json(place).encode()).hexdigest()[:16]
        note = self._read_note()
        del sys.argv[1:]  # a tracker records the command line, on which an override may hold a secret
        self._destination = kind(settings, folder, note["run_id"])
        self._sent = self._destination.open(note["steps"], resumed_at)
        rewound = self._sent < note["steps"]
        self._told = {digest: steps for digest, steps in note["events"].items() if not rewound or steps <= self._sent}
        self._rows, self._events = _Tail(folder.metrics.path), _Tail(folder.events.path)
        self._config: bytes | None = None
        self._evaluated: int | None = None
        self._write_note()

    def catch_up(self) -> None:
        # Read first, so that all rows from before an event are sent before it.
        new_events = list(self._events.batches())
        secrets = self._folder.secrets()
        if (config := self._folder.config_path.read_bytes()) != self._config:
            self._destination.write_config(secrets.hidden(Document.read(self._folder.config_path).data))
            self._config = config
        for rows in self._rows.batches():
            if new := [row for row in map(self._numbers, rows) if row["steps"] > self._sent]:
                self._destination.write_rows(new)
                self._sent = new[-1]["steps"]
                self._settle()
        for events in new_events:
            for event in events:
                self._tell(event)
            self._settle()

    def finish(self, status: str) -> None:
        self.catch_up()
        self._destination.finish(status)
        self._write_note()

    def _numbers(self, row: Record) -> Record:
        """Every row repeats the latest evaluation, which would draw as steps and not as a curve."""
        earlier, self._evaluated = self._evaluated, (row.get("evaluation") or {}).get("steps")
        fresh = row if self._evaluated != earlier else row | {"evaluation": None}
        return {path: value for path, value in dotted(fresh).items() if isinstance(value, int | float)}

    def _tell(self, event: Record) -> None:
        digest = hashlib.sha256(strict_json(event).encode()).hexdigest()[:16]
        if event["kind"] in _UNTOLD or digest in self._told:
            return
        if event["kind"] != "video":
            self._destination.write_event(self._folder.secrets().hidden_in_event(event))
        elif (video := self._folder.path / "videos" / Path(event["file"]).name).is_file():
            self._destination.write_video(video, event["steps"])
        self._told[digest] = event["steps"]

    def _settle(self) -> None:
        self._destination.flush()
        if self._destination.keeps_what_is_flushed:
            self._write_note()

    def _read_note(self) -> Record:
        blank: Record = {"run_id": None, "steps": -1, "events": {}}
        if not self._note_path.exists():
            return blank
        note = json.loads(self._note_path.read_bytes())
        refuse_newer(self._note_path, note["format_version"], FORMAT_VERSION)
        return note if note.get("place", self._place) == self._place else blank

    def _write_note(self) -> None:
        note = {"run_id": self._destination.run_id, "steps": self._sent, "events": self._told, "place": self._place}
        self._note_path.parent.mkdir(exist_ok=True)
        write_atomically(self._note_path, strict_json({"format_version": FORMAT_VERSION, **note}))


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def batches(self) -> Iterator[list[Record]]:
        """The whole lines that have been added since the last call."""
        while self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                lines = [line for line in file.readlines(_BYTES_AT_ONCE) if line.endswith(b"\n")]
            if not lines:
                return
            self._offset += sum(map(len, lines))
            yield [json.loads(line) for line in lines if line.strip()]
