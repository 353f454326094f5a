"""Turns what the learners and the env pool have noticed into events, once each."""

import warnings

from steadyrl.core.experience import CollectResult
from steadyrl.loop import Event, Hook, Run


class Notices(Hook):
    key = "Notices"

    def __init__(self) -> None:
        self._said: set[str] = set()

    def on_iteration(self, run: Run, result: CollectResult) -> None:
        for name, learner in run.learners.items():
            if learner.why_eager:
                self._say(run, "eager", f"The update of {name} runs eagerly, which is slower: {learner.why_eager}")
            for kind, message in learner.warnings.items():
                self._say(run, kind, f"{name}: {message}", warning=True)
            for note in learner.storage.notes:
                self._say(run, "storage", note)
        if run.env_pool.why_eager:
            self._say(run, "eager", f"Acting runs eagerly, which is slower: {run.env_pool.why_eager}")

    def state(self) -> list[str]:
        return sorted(self._said)

    def restore(self, state: list[str]) -> None:
        self._said = set(state)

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
