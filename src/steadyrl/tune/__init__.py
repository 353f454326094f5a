"""Tunes any Python function, and steadyrl configs natively. The names are Ray Tune's. See docs/tuning.md.

What a trial does not need loads on first use: the smaller a process, the faster it forks.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadyrl.tune.checkpoint import Checkpoint as Checkpoint
from steadyrl.tune.session import get_checkpoint as get_checkpoint
from steadyrl.tune.session import get_context as get_context
from steadyrl.tune.session import report as report

if TYPE_CHECKING:
    from steadyrl.tune.analysis import ExperimentAnalysis, Result, ResultGrid  # noqa: F401
    from steadyrl.tune.callback import Callback  # noqa: F401
    from steadyrl.tune.configs import CheckpointConfig, CLIReporter, FailureConfig, RunConfig, TuneConfig  # noqa: F401
    from steadyrl.tune.domains import (  # noqa: F401
        choice,
        grid_search,
        lograndint,
        loguniform,
        qlograndint,
        qloguniform,
        qrandint,
        qrandn,
        quniform,
        randint,
        randn,
        sample_from,
        uniform,
    )
    from steadyrl.tune.launch import run  # noqa: F401
    from steadyrl.tune.registry import register_env, register_trainable  # noqa: F401
    from steadyrl.tune.schedulers.population import PopulationBasedTraining  # noqa: F401
    from steadyrl.tune.schedulers.stopping import ASHAScheduler  # noqa: F401
    from steadyrl.tune.stopper import Stopper  # noqa: F401
    from steadyrl.tune.study import Study, load  # noqa: F401
    from steadyrl.tune.trainable import Trainable, with_parameters, with_resources  # noqa: F401
    from steadyrl.tune.trial import Trial  # noqa: F401
    from steadyrl.tune.tuner import TuneError, Tuner  # noqa: F401

_HOMES = {
    "analysis": "ExperimentAnalysis Result ResultGrid",
    "callback": "Callback",
    "configs": "CLIReporter CheckpointConfig FailureConfig RunConfig TuneConfig",
    "domains": "choice grid_search lograndint loguniform qlograndint qloguniform qrandint qrandn quniform randint "
    "randn sample_from uniform",
    "launch": "run",
    "registry": "register_env register_trainable",
    "schedulers.population": "PopulationBasedTraining",
    "schedulers.stopping": "ASHAScheduler",
    "stopper": "Stopper",
    "study": "Study load",
    "trainable": "Trainable with_parameters with_resources",
    "trial": "Trial",
    "tuner": "TuneError Tuner",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
_MODULES = ("logger", "registry", "result", "schedulers", "search", "stopper")
__all__ = sorted([*_HOME_OF, "Checkpoint", "get_checkpoint", "get_context", "report"])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"steadyrl.tune.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'steadyrl.tune' has no attribute {name!r}. docs/from-tune.md lists what it has.")
    return getattr(importlib.import_module(f"steadyrl.tune.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
