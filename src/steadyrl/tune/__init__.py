"""Tunes any Python function, and steadyrl configs natively. The names are Ray Tune's. See docs/tuning.md.

What a trial does not need loads on first use: the smaller a process, the faster it forks.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadyrl.tune.session import get_checkpoint, report

if TYPE_CHECKING:
    from steadyrl.tune.domains import (
        choice,
        grid_search,
        lograndint,
        loguniform,
        qlograndint,
        qloguniform,
        qrandint,
        quniform,
        randint,
        sample_from,
        uniform,
    )
    from steadyrl.tune.launch import run
    from steadyrl.tune.schedulers import ASHAScheduler, PopulationBasedTraining
    from steadyrl.tune.study import Study, load
    from steadyrl.tune.trial import Trial

__all__ = [
    "ASHAScheduler",
    "PopulationBasedTraining",
    "Study",
    "Trial",
    "choice",
    "get_checkpoint",
    "grid_search",
    "load",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "quniform",
    "randint",
    "report",
    "run",
    "sample_from",
    "uniform",
]


def __getattr__(name: str) -> Any:
    for home in ("domains", "study", "schedulers", "launch") if name in __all__ else ():  # the lightest first
        if hasattr(module := importlib.import_module(f"steadyrl.tune.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'steadyrl.tune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
