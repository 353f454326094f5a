"""Updates and target syncs are owed by the count of steps, never by who is ready."""

from itertools import pairwise

from steadyrl.core.experience import LiveValues
from steadyrl.core.tree import State

_ROUNDING = 1e-9  # so that ten steps at 0.1 owe an update


class UpdateCounter:
    """Reads the live `updates_per_step`, `target_sync_every` and `tau`."""

    def __init__(self) -> None:
        self._owed = 0.0
        self._synced: int | None = None  # the step up to which syncs are done

    def due(self, steps: range, live: LiveValues) -> list[float]:
        """For each update that these steps owe, its `target_mix`: how far the targets move after it."""
        self._owed += live["updates_per_step"] * len(steps)
        count = int(self._owed + _ROUNDING)
        self._owed -= count
        # Updates stand at even steps through the iteration, so that its length does not move the syncs.
        at = [steps.start if self._synced is None else self._synced]
        at += [steps.start + len(steps) * update // count for update in range(1, count + 1)]
        self._synced, every = at[-1], round(live["target_sync_every"])
        syncs = [now // every - before // every for before, now in pairwise(at)] if every else [1] * count
        return [1 - (1 - live["tau"]) ** due for due in syncs]

    def skip(self) -> None:
        """The steps since the last call of `due` owe no syncs."""
        self._synced = None

    def state(self) -> State:
        return {"owed": self._owed, "synced": self._synced}

    def restore(self, state: State) -> None:
        self._owed, self._synced = state["owed"], state["synced"]
