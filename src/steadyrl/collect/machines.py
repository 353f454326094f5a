"""What an actor's bits depend on, besides the config. A worker must agree with the trainer on all of it."""

import platform
from typing import NamedTuple

import numpy as np
import torch

from steadyrl.compiler import toolchain
from steadyrl.core.errors import SettingError
from steadyrl.nets.columns import HOST


class Machine(NamedTuple):
    cpu: str
    torch: str
    numpy: str
    compiler: str | None

    @classmethod
    def here(cls, *, compiled: bool) -> "Machine":
        cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return cls(cpu, torch.__version__.partition("+")[0], np.__version__, toolchain() if compiled else None)

    def admit_worker(self, device: str, *, compiled: bool, reproducible: bool) -> bool:
        """Checks the machine that this runs on, and returns whether it is to compile. CUDA graphs need no compiler."""
        builds = compiled and device == HOST and self.compiler is not None
        worker = Machine.here(compiled=builds)
        if reproducible:
            if builds and worker.compiler is None:
                problem = "is true, but a worker has no C compiler, and would compute other bits than the rest."
                raise SettingError("numerics.compile", f"{problem} Install gcc or clang there, or set this to false.")
            for part, own, other in zip(("CPU", "torch", "NumPy", *["C compiler"] * builds), self, worker):
                if own != other:
                    raise SettingError(
                        "numerics.reproducible",
                        f"is true, but a worker's {part} is {other} and the trainer's is {own}, so the result would "
                        "depend on where the workers run. Use like machines, or set this to false.",
                    )
        return compiled if device != HOST else builds and worker.compiler is not None
