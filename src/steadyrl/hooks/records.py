"""Writes metrics.jsonl and events.jsonl."""

from steadyrl.core.tree import State
from steadyrl.loop import Event, Hook, Row, Run
from steadyrl.runs.folder import RunFolder


class Records(Hook):
    """A resume cuts both back to their lengths at the checkpoint, so that no row comes twice."""

    key = "Records"

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._logs = {"metrics": folder.metrics, "events": folder.events}

    def on_report(self, run: Run, row: Row) -> None:
        self._logs["metrics"].append(row)

    def on_event(self, run: Run, event: Event) -> None:
        self._logs["events"].append(self._folder.secrets().hidden_in_event(event))

    def state(self) -> State:
        for log in self._logs.values():
            log.sync()
        return {name: log.size for name, log in self._logs.items()}

    def restore(self, state: State) -> None:
        for name, log in self._logs.items():
            log.truncate(state[name])
