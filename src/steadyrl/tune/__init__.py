"""Tunes any Python function, and steadyrl configs natively. The names are Ray Tune's. See docs/tuning.md.

What a trial does not need loads on first use: the smaller a process, the faster it forks.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadyrl.tune.session import get_checkpoint, report

if TYPE_CHECKING:
    from steadyrl.tune.asha import ASHAScheduler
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
    from steadyrl.tune.pbt import PopulationBasedTraining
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

_HOMES = {
    "ASHAScheduler": "asha",
    "PopulationBasedTraining": "pbt",
    "Study": "study",
    "Trial": "trial",
    "load": "study",
    "run": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'steadyrl.tune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"steadyrl.tune.{_HOMES.get(name, 'domains')}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
