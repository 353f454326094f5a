"""Ends this process, with a traceback, when a call hangs. It needs neither the GIL nor word from the driver."""

import faulthandler
import math
import time

from steadyrl.workers.base import WorkerDied

_SLACK = 0.1  # of the limit. Setting the timer costs more than a small env's step, so it is done only this often
_limit, _set_again_at = 0.0, -math.inf


def allow(seconds: float) -> None:
    """From now, the next `allow` or `rest` must come within `seconds`."""
    global _limit, _set_again_at
    now = time.monotonic()
    if now > _set_again_at or seconds != _limit:
        faulthandler.dump_traceback_later(seconds * (1 + _SLACK), exit=True)
        _limit, _set_again_at = seconds, now + seconds * _SLACK


def rest() -> None:
    global _limit
    if _limit:
        faulthandler.cancel_dump_traceback_later()
        _limit = 0.0


def has_ended(death: WorkerDied) -> bool:
    return death.how == "exited with code 1" and "Timeout (" in death.output
