"""Reinforcement learning that gives the same result at any worker count, resumes exactly, and is fast.

The public API is the names below and those of the modules `tune`, `extend`, `tasks` and `client`: see docs/api.md.
Every other module is private. The names load on first use, since torch takes seconds to.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadyrl.comparing import compare as compare
    from steadyrl.config.config import Config as Config
    from steadyrl.core.errors import InputError as InputError
    from steadyrl.core.errors import RunError as RunError
    from steadyrl.core.tensor_env import TensorEnv as TensorEnv
    from steadyrl.driver.imported_runs import import_policy as import_policy
    from steadyrl.evaluating import evaluate as evaluate
    from steadyrl.inference import serve as serve
    from steadyrl.nets.noise import Noise as Noise
    from steadyrl.ope import evaluate_on_data as evaluate_on_data
    from steadyrl.policy import Policy as Policy
    from steadyrl.policy import load_policy as load_policy
    from steadyrl.recording import record as record
    from steadyrl.report import make_report as make_report
    from steadyrl.rllib import from_rllib as from_rllib
    from steadyrl.saved_run import SavedRun as SavedRun
    from steadyrl.saved_run import load_run as load_run
    from steadyrl.seeds import resume_seeds as resume_seeds
    from steadyrl.seeds import train_seeds as train_seeds
    from steadyrl.trainer import Trainer as Trainer
    from steadyrl.zoo import from_zoo as from_zoo

_HOMES = {
    "Config": "config.config",
    "InputError": "core.errors",
    "Noise": "nets.noise",
    "Policy": "policy",
    "RunError": "core.errors",
    "SavedRun": "saved_run",
    "TensorEnv": "core.tensor_env",
    "Trainer": "trainer",
    "compare": "comparing",
    "evaluate": "evaluating",
    "evaluate_on_data": "ope",
    "from_rllib": "rllib",
    "from_zoo": "zoo",
    "import_policy": "driver.imported_runs",
    "load_policy": "policy",
    "load_run": "saved_run",
    "make_report": "report",
    "record": "recording",
    "resume_seeds": "seeds",
    "serve": "inference",
    "train_seeds": "seeds",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("steadyrl")
    if name not in _HOMES:
        raise AttributeError(f"module 'steadyrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"steadyrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
