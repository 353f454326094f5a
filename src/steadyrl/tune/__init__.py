"""Tunes any Python function, and steadyrl configs natively. The names are Ray Tune's. See docs/tuning.md."""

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
from steadyrl.tune.session import get_checkpoint, report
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
