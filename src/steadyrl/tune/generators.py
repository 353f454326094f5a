"""Seeds the global random generators: Python's, NumPy's and torch's. It imports neither library."""

import random
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from steadyrl.core.provenance import find_spec

_SEEDING_FUNCTIONS = {"numpy.random": "seed", "torch": "manual_seed"}


class SeedOnImport:
    """An import hook, for a library that is imported only later, as in a function's body."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = find_spec(name, path, target, after=self) if name in _SEEDING_FUNCTIONS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                vars(spec.loader).pop("exec_module", None)  # the loader may serve other modules too
                execute(module)
                getattr(module, _SEEDING_FUNCTIONS[name])(self._seed)

            spec.loader.exec_module = execute_and_seed
        return spec


def seed_globals(seed: int) -> None:
    random.seed(seed)
    for name, function in _SEEDING_FUNCTIONS.items():
        if name in sys.modules:
            getattr(sys.modules[name], function)(seed)
    sys.meta_path.insert(0, SeedOnImport(seed))
