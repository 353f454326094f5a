"""Seeds the global random generators: Python's, NumPy's and torch's. It never imports torch."""

import contextlib
import random
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from steadyrl.core.generators import GENERATORS_LOCK
from steadyrl.tune.sources import spec_from_later_finders


class _TorchSeeder:
    """An import hook, for a function that imports torch in its body."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = spec_from_later_finders(self, name, path, target) if name == "torch" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(torch: ModuleType) -> None:
                vars(spec.loader).pop("exec_module", None)  # the loader may serve other modules too
                execute(torch)
                torch.manual_seed(self._seed)

            spec.loader.exec_module = execute_and_seed
        return spec


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    else:
        sys.meta_path.insert(0, _TorchSeeder(seed))


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """For code that runs in the driver, whose own generators go on afterwards as they were."""
    with GENERATORS_LOCK, contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)  # the CPU's alone, which leaves the driver's GPU as it is
        else:
            sys.meta_path.insert(0, seeder := _TorchSeeder(seed))
            stack.callback(sys.meta_path.remove, seeder)
        yield
