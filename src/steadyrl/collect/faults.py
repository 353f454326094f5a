"""What is done about a simulator's faults: how often to try again, how long to wait, and when to give up."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from steadyrl.collect.snapshots import MAX_REPLAY
from steadyrl.core.envs import EnvError
from steadyrl.core.errors import RunError, SteadyError
from steadyrl.core.references import user_traceback
from steadyrl.workers import WorkerDied, WorkerError, WorkerTimeout, watchdog

Fault = EnvError | WorkerDied
FAULTS = (EnvError, WorkerDied)

TRIES = 3  # of one step or reset. After that its episode is dropped
REPLAY_TRIES = 20  # a replay is many steps, each of which may fail
_EARLY_STEPS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0  # seconds
_log = logging.getLogger("steadyrl")


class Unrestored(NamedTuple):
    """Why an env could not be restored."""

    cause: Literal["vector", "forbidden", "too_long", "failing", "other_start", "other_path"]
    step: int = 0  # of its episode, at which it took the other path

    def __str__(self) -> str:
        return {
            "vector": "it is a vector env",
            "forbidden": "it forbids replay",
            "too_long": f"it has no get_state(), and its episode is over {MAX_REPLAY:,} steps, the most to replay",
            "failing": "it kept failing while it was replayed",
            "other_start": "with the same seed it began its episode differently",
            "other_path": f"with the same seed and actions it took another path, at step {self.step} of its episode",
        }[self.cause]


class GaveUp(RunError):
    """The envs fail too often. `events` are the faults that led here."""

    def __init__(self, message: str, events: list[dict[str, Any]]) -> None:
        super().__init__(message, events)
        self.message, self.events = message, events

    def __str__(self) -> str:
        return self.message


class FaultLog:
    """Turns faults into events, and keeps to the budget. Envs are known by their `env_index`."""

    def __init__(self, budget: int, *, training: bool) -> None:
        self._budget, self._training = budget, training
        self.events: list[dict[str, Any]] = []
        self._latest = ""
        self._streaks: dict[int, tuple[int, int]] = {}  # by env: its last lost episode, and how many in a row

    def take(self) -> list[dict[str, Any]]:
        events, self.events = self.events, []
        return events

    def restart(self, fault: Fault, in_a_row: int) -> None:
        """Records a fault, and waits: twice as long for each one since the last step that succeeded."""
        self._latest = _described(fault)
        if in_a_row > self._budget:
            raise self._over_budget(f"The env failed {in_a_row} times in a row")
        where = {"env": fault.env} if isinstance(fault, EnvError) else {}
        self.events.append(
            {"kind": "restart", "message": f"Starting again. {self._latest}", "fault": self._latest, **where}
        )
        watchdog.rest()
        if in_a_row > 1:
            time.sleep(min(_FIRST_PAUSE * 2 ** min(in_a_row - 2, 20), _LONGEST_PAUSE))

    def drop(self, fault: Fault, env: int, episode: int, length: int) -> None:
        """The fault has come back `TRIES` times, after `length` steps of the episode."""
        self._latest = _described(fault)
        if self._training and not episode and length < _EARLY_STEPS:
            remedy = "It does so every time, on one of its first steps. Correct the env; `steadyrl check-env` may help."
            raise GaveUp(f"{self._latest}\n{remedy}", self.take())
        message = f"Env {env} fails every time after {length} steps of episode {episode}, which is dropped."
        self._lose("episode_dropped", f"{message} {self._latest}", {env: episode})

    def cut(self, reason: Unrestored, episodes: Mapping[int, int]) -> None:
        """`episodes` are by env."""
        episodes = {env: it for env, it in episodes.items() if self._streaks.get(env, (None, 0))[0] != it}
        if episodes:
            others = f", like {len(episodes) - 1:,} more," if len(episodes) > 1 else ""
            message = f"Env {min(episodes)}{others} cannot be brought back: {reason}."
            details = {"problem": message, "reproducible": reason.cause not in ("other_start", "other_path")}
            self._lose("episode_cut", f"{message} Its episode is cut short as a truncation.", episodes, **details)

    def lose_attributes(self, env: int, names: Sequence[str]) -> None:
        """The episode may go on, but later ones will not be those of an unbroken run."""
        if names and not any(event["kind"] == "state_lost" for event in self.events):
            problem = (
                f"Env {env} keeps {', '.join(names[:5])} from one episode to the next, which could not be restored."
            )
            remedy = "Keep such state in plain attributes, or give the env get_state() and set_state(state)."
            self.events.append({"kind": "state_lost", "env": env, "exact": False, "message": f"{problem} {remedy}"})

    def forget_streaks(self) -> None:
        self._streaks.clear()

    def _lose(self, kind: str, message: str, episodes: Mapping[int, int], **details: Any) -> None:
        self.events.append({"kind": kind, "env": min(episodes), "exact": False, "message": message, **details})
        for env, episode in episodes.items():
            last, count = self._streaks.get(env, (episode, 0))
            count = count + 1 if episode - last <= 2 else 1  # dropping a reset skips a number
            self._streaks[env] = episode, count
            if count > self._budget:
                raise self._over_budget(f"Env {env} lost {count} episodes, one close upon another")

    def _over_budget(self, what: str) -> GaveUp:
        remedy = "Mend the env, or raise that limit, and resume."
        message = f"{what}, and resources.max_faults is {self._budget}. {remedy} The last fault:\n{self._latest}"
        return GaveUp(message, self.take())


def report_unclosed(worker: str, error: BaseException) -> None:
    """The run is over and saved by now, so there is only the log to tell."""
    if isinstance(error, WorkerTimeout):
        problem = "was ended before its envs had closed. If they need longer, raise resources.close_timeout."
        _log.warning(f"{worker} {problem}")
    elif isinstance(error, WorkerError):
        _log.warning(f"An env failed in close:\n{error.traceback.rstrip()}")
    elif not isinstance(error, SteadyError):  # those have been reported, as the cause of the end
        _log.warning(f"An env failed in close:\n{user_traceback(error)}")


def _described(fault: Fault) -> str:
    if isinstance(fault, WorkerDied) and watchdog.has_ended(fault):
        fault = WorkerDied(fault.worker, "hung past resources.step_timeout or start_timeout", fault.output)
    return str(fault)
