"""Reports the scripted players beside the policies."""

from collections.abc import Iterable

from steadyrl.loop import Hook, Row, Run


class ScriptedScores(Hook):
    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)

    def on_measure(self, run: Run, row: Row) -> None:
        """Limits read these too, so they wait for a full window."""
        row["scripted"] = {name: run.episode_stats.measure(name, full_only=True) for name in self._names}
