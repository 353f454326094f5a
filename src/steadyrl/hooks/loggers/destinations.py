"""Runs in a logger's process: sends each destination the rows, config, events and videos that it has not yet had."""

import csv
import hashlib
import html
import io
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from steadyrl.core.documents import Document, to_yaml
from steadyrl.core.errors import InputError
from steadyrl.core.tree import dotted
from steadyrl.runs.files import refuse_newer, strict_json, write_atomically
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.videos import as_gif

FORMAT_VERSION = 1
_BYTES_AT_ONCE = 1 << 20
_NOT_SENT = ("evaluation",)  # kinds of event that the rows already show
_PLACE = {"folder", "project", "entity", "tracking_uri"}  # another one gets the whole history

Record = dict[str, Any]
_EVENT_COLUMNS = ("steps", "kind", "code", "severity", "message")
_UNFINISHED = "unfinished"
_MLFLOW_METRICS, _MLFLOW_PARAMS, _MLFLOW_KEY, _MLFLOW_VALUE = 1000, 100, 250, 6000  # its limits


class Destination:
    """`run_id` is that of the earlier invocations of the run, if there were any."""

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


class Forwarder:
    """If a call raises, a new forwarder takes over where the progress in the run's folder says."""

    def __init__(self, kind: Callable[..., Destination], name: str, settings: Any, run: Path, resumed_at: int) -> None:
        self._folder = folder = RunFolder(run)
        self._progress_path = folder.path / "loggers" / f"{name}.json"
        place = settings.model_dump(include=_PLACE)
        self._place = hashlib.sha256(strict_json(place).encode()).hexdigest()[:16]
        progress = self._read_progress()
        del sys.argv[1:]  # a tracker records the command line, on which an override may hold a secret
        self._destination = kind(settings, folder, progress["run_id"])
        self._sent = self._destination.open(progress["steps"], resumed_at)
        rewound = self._sent < progress["steps"]
        self._sent_events = {key: at for key, at in progress["events"].items() if not rewound or at <= self._sent}
        self._rows, self._events = _Tail(folder.metrics.path), _Tail(folder.events.path)
        self._config: bytes | None = None
        self._evaluated: int | None = None
        self._write_progress()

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
                self._flush()
        for events in new_events:
            for event in events:
                self._send_event(event)
            self._flush()

    def finish(self, status: str) -> None:
        self.catch_up()
        self._destination.finish(status)
        self._write_progress()

    def _numbers(self, row: Record) -> Record:
        """Every row repeats the latest evaluation, which would draw as steps and not as a curve."""
        earlier, self._evaluated = self._evaluated, (row.get("evaluation") or {}).get("steps")
        fresh = row if self._evaluated != earlier else row | {"evaluation": None}
        return {path: value for path, value in dotted(fresh).items() if isinstance(value, int | float)}

    def _send_event(self, event: Record) -> None:
        digest = hashlib.sha256(strict_json(event).encode()).hexdigest()[:16]
        if event["kind"] in _NOT_SENT or digest in self._sent_events:
            return
        if event["kind"] != "video":
            self._destination.write_event(self._folder.secrets().hidden_in_event(event))
        elif (video := self._folder.path / "videos" / Path(event["file"]).name).is_file():
            self._destination.write_video(video, event["steps"])
        self._sent_events[digest] = event["steps"]

    def _flush(self) -> None:
        self._destination.flush()
        if self._destination.keeps_what_is_flushed:
            self._write_progress()

    def _read_progress(self) -> Record:
        blank: Record = {"run_id": None, "steps": -1, "events": {}}
        if not self._progress_path.exists():
            return blank
        progress = json.loads(self._progress_path.read_bytes())
        refuse_newer(self._progress_path, progress["format_version"], FORMAT_VERSION)
        return progress if progress.get("place", self._place) == self._place else blank

    def _write_progress(self) -> None:
        progress = {"run_id": self._destination.run_id, "steps": self._sent, "events": self._sent_events}
        progress["place"] = self._place
        self._progress_path.parent.mkdir(exist_ok=True)
        write_atomically(self._progress_path, strict_json({"format_version": FORMAT_VERSION, **progress}))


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


class Csv(Destination):
    """A header starts with one of our own words, so no cell can be taken for a formula."""

    def open(self, sent: int, resumed_at: int) -> int:
        self._path = self.folder.path / "metrics.csv"
        self._columns: list[str] = []
        return -1  # it is written afresh

    def write_rows(self, rows: list[Record]) -> None:
        columns = list(dict.fromkeys([*self._columns, *(key for row in rows for key in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, columns)
        if columns == self._columns:
            writer.writerows(rows)
            with self._path.open("ab") as file:
                file.write(text.getvalue().encode())
            return
        writer.writeheader()
        if self._columns:
            with self._path.open(encoding="utf-8", newline="") as earlier:
                writer.writerows(csv.DictReader(earlier))
        writer.writerows(rows)
        write_atomically(self._path, text.getvalue())
        self._columns = columns


class TensorBoard(Destination):
    """It writes without `SummaryWriter`, whose `flush` leaves behind what is still in its queue."""

    def open(self, sent: int, resumed_at: int) -> int:
        from tensorboardX import event_file_writer, summary
        from tensorboardX.proto import event_pb2

        kept, folder = min(sent, resumed_at), self.folder.path / Path(self.settings.folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        # Files are named by the second and read in the order of their names.
        self._writer = event_file_writer.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self._summary, self._event, self._steps = summary, event_pb2.Event, max(kept, 0)
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(kept + 1, session_log=start)  # readers drop what earlier files have from this step on
        return kept

    def write_rows(self, rows: list[Record]) -> None:
        for row in rows:
            self._steps = row["steps"]
            for key, value in _charts(row).items():
                self._write(self._steps, summary=self._summary.scalar(key, value))

    def write_config(self, config: Record) -> None:
        self._write_text("config", to_yaml(config), self._steps)

    def write_event(self, event: Record) -> None:
        self._write_text("findings" if event["kind"] == "finding" else "events", _line(event), event["steps"])

    def write_video(self, path: Path, steps: int) -> None:
        """TensorBoard plays no video, but it does animate a GIF."""
        from tensorboardX.proto.summary_pb2 import Summary

        image = Summary.Image(encoded_image_string=as_gif(path), colorspace=3)
        self._write(steps, summary=Summary(value=[Summary.Value(tag="video", image=image)]))

    def flush(self) -> None:
        self._writer.flush()

    def finish(self, status: str) -> None:
        self._writer.close()

    def _write_text(self, tag: str, text: str, steps: int) -> None:
        self._write(steps, summary=self._summary.text(tag, f"<pre>{html.escape(text)}</pre>"))

    def _write(self, steps: int, **content: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=steps, **content))


class Wandb(Destination):
    """W&B's own step may never go back, so `steps` is a metric, and the x axis of the others."""

    keeps_what_is_flushed = False

    def open(self, sent: int, resumed_at: int) -> int:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._wandb, settings = wandb, self.settings
        # A log that a kill cut off lacks rows. All of its rows are sent again, so `wandb sync` must pass it over.
        for mark in self.folder.path.glob(f"wandb/offline-run-*/{_UNFINISHED}"):
            mark.parent.rename(mark.parent.with_name(f"killed-{mark.parent.name}"))
        self.run_id = self.run_id or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            id=self.run_id,
            resume="allow",
            dir=self.folder.path,
            name=settings.name or self.folder.path.name,
            **settings.model_dump(include={"project", "entity", "group", "tags", "mode"}),
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("steps")
        self._run.define_metric("*", step_metric="steps")
        self._unfinished = Path(self._run.dir).with_name(_UNFINISHED)
        self._unfinished.touch()
        on_server = self._run.summary.get("steps") if self._run.resumed and not self._run.offline else None
        return sent if on_server is None else max(sent, on_server - 1)

    def write_rows(self, rows: list[Record]) -> None:
        for row in rows:
            self._run.log({"steps": row["steps"], **_charts(row)})

    def write_config(self, config: Record) -> None:
        self._run.config.update(config, allow_val_change=True)

    def write_event(self, event: Record) -> None:
        """The table is sent whole, since the latest one is the one that is shown."""
        is_finding = event["kind"] == "finding"
        events = [it for it in self.shared_events() if (it["kind"] == "finding") == is_finding]
        cells = [[it.get(key) for key in _EVENT_COLUMNS] for it in events if it["kind"] not in ("evaluation", "video")]
        page = "".join(f"<tr>{''.join(f'<td>{_cell(it)}</td>' for it in row)}</tr>" for row in cells)
        table = self._wandb.Html(f"<table>{page}</table>", data_is_not_path=True)
        self._run.log({"steps": event["steps"], "findings" if is_finding else "events": table})

    def write_video(self, path: Path, steps: int) -> None:
        self._run.log({"steps": steps, "video": self._wandb.Video(str(path), format="mp4")})

    def finish(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))
        self._unfinished.unlink(missing_ok=True)


class Mlflow(Destination):
    _client: Any

    def open(self, sent: int, resumed_at: int) -> int:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # the hook tries again, and can say so
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        import mlflow

        self._entities, settings, beside = mlflow.entities, self.settings, self.folder.path.parent
        uri = settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._client = client = mlflow.MlflowClient(uri or f"sqlite:///{beside / 'mlflow.db'}")
        known = client.get_experiment_by_name(settings.project)
        if known and known.lifecycle_stage == "deleted":
            raise InputError(
                f"The experiment {settings.project} has been deleted. Name another as loggers.mlflow.project, or "
                f"restore it: mlflow experiments restore --experiment-id {known.experiment_id}"
            )
        if self.run_id is not None and self._has_run(self.run_id):
            client.update_run(self.run_id, status="RUNNING")
            return sent
        artifacts = None if uri else (beside / "mlflow-artifacts").as_uri()
        experiment = known.experiment_id if known else client.create_experiment(settings.project, artifacts)
        tags = settings.tags if isinstance(settings.tags, dict) else dict.fromkeys(settings.tags, "")
        run = client.create_run(experiment, tags=tags, run_name=settings.name or self.folder.path.name)
        self.run_id = run.info.run_id
        return -1

    def _has_run(self, run_id: str) -> bool:
        """If it has been deleted, or this is another store, a new run gets the whole history."""
        from mlflow import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage != "deleted"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def write_rows(self, rows: list[Record]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            self._entities.Metric(_mlflow_key(key), float(value), now, row["steps"])
            for row in rows
            for key, value in _charts(row).items()
        ]
        for start in range(0, len(metrics), _MLFLOW_METRICS):
            self._client.log_batch(self.run_id, metrics=metrics[start : start + _MLFLOW_METRICS])

    def write_config(self, config: Record) -> None:
        """A parameter can never change, so those are the first values, and config.yaml has the latest."""
        logged = self._client.get_run(self.run_id).data.params
        values = {_mlflow_key(key): str(value)[:_MLFLOW_VALUE] for key, value in dotted(config).items()}
        new = [self._entities.Param(key, value) for key, value in values.items() if key not in logged]
        for start in range(0, len(new), _MLFLOW_PARAMS):
            self._client.log_batch(self.run_id, params=new[start : start + _MLFLOW_PARAMS])
        self._client.log_text(self.run_id, to_yaml(config), self.folder.config_path.name)

    def write_event(self, event: Record) -> None:
        if event["kind"] == "finding":
            self._client.set_tag(self.run_id, _mlflow_key(f"finding.{event['code']}"), _line(event)[:_MLFLOW_VALUE])
        lines = "".join(f"{strict_json(it)}\n" for it in self.shared_events())
        self._client.log_text(self.run_id, lines, self.folder.events.path.name)

    def write_video(self, path: Path, steps: int) -> None:
        self._client.log_artifact(self.run_id, str(path), "videos")

    def finish(self, status: str) -> None:
        self._client.set_terminated(self.run_id, {"failed": "FAILED", "interrupted": "KILLED"}.get(status, "FINISHED"))


DESTINATIONS = {"csv": Csv, "tensorboard": TensorBoard, "wandb": Wandb, "mlflow": Mlflow}


def _charts(row: Record) -> Record:
    """All three group charts by what comes before a slash."""
    return {key.replace(".", "/"): value for key, value in row.items() if key not in ("steps", "evaluation.steps")}


def _line(event: Record) -> str:
    label = f"{event['severity']} {event['code']}" if event["kind"] == "finding" else event["kind"]
    return f"Step {event['steps']:,}, {label}: {event['message']}"


def _cell(value: Any) -> str:
    return "" if value is None else html.escape(str(value))


def _mlflow_key(key: str) -> str:
    return re.sub(r"[^\w ./-]|\.\.+|//+|^[./]|/$", "_", key)[:_MLFLOW_KEY]
