"""The run's record: its rows and events, and the small hooks that add to them."""

import math
import warnings
from collections.abc import Iterable

from steadyrl.core.tree import State
from steadyrl.loop import Event, Hook, Row, Run
from steadyrl.runs.folder import RunFolder

_FIRST_UPDATES = 16


class Records(Hook):
    """Writes metrics.jsonl and events.jsonl. A resume cuts both back to the checkpoint, so no row comes twice."""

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


class ScriptedScores(Hook):
    """Reports the scripted players beside the policies."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)

    def on_measure(self, run: Run, row: Row) -> None:
        """Limits read these too, so they wait for a full window."""
        row["scripted"] = {name: run.episode_stats.measure(name, full_only=True) for name in self._names}


class Notices(Hook):
    """Turns what the learners and the source have noticed into events, once each.

    Nearly all of it shows in this process's first updates. From then on it is looked for with each report.
    """

    key = "Notices"

    def __init__(self) -> None:
        self._said: set[str] = set()

    def on_start(self, run: Run) -> None:
        self._watched_until = {name: learner.updates + _FIRST_UPDATES for name, learner in run.learners.items()}

    def on_iteration(self, run: Run) -> None:
        self._look(run)
        if all(run.learners[name].updates >= until for name, until in self._watched_until.items()):
            self.due_steps = math.inf

    def on_report(self, run: Run, row: Row) -> None:
        self._look(run)

    def on_pause(self, run: Run) -> None:
        self._look(run)

    def state(self) -> list[str]:
        return sorted(self._said)

    def restore(self, state: list[str]) -> None:
        self._said = set(state)

    def _look(self, run: Run) -> None:
        for name, learner in run.learners.items():
            if learner.why_eager:
                self._say(run, "eager", f"The update of {name} runs eagerly, which is slower: {learner.why_eager}")
            for kind, message in learner.warnings.items():
                self._say(run, kind, f"{name}: {message}", warning=True)
            for note in learner.storage.notes:
                self._say(run, "storage", note)
        if run.source.why_eager:
            self._say(run, "eager", f"Acting runs eagerly, which is slower: {run.source.why_eager}")

    def _say(self, run: Run, kind: str, message: str, **details: bool) -> None:
        if message not in self._said:
            self._said.add(message)
            run.emit(kind, message, **details)


class Warnings(Hook):
    """Stands in for the terminal in a silent run, so that what the user must know is still not lost."""

    def on_event(self, run: Run, event: Event) -> None:
        if is_warning(event):
            warnings.warn(event["message"], RuntimeWarning, stacklevel=1)


def is_warning(event: Event) -> bool:
    return event.get("warning", False) or not event.get("exact", True)
