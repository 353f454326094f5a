"""Compares what a device made of the first update with what the CPU makes of it."""

import numpy as np

from steadyrl.core.errors import RunError
from steadyrl.core.tree import Tree
from steadyrl.nets.numerics import Numerics

# Shares of the CPU's value. They are wide: Adam's first step is as long for a gradient that is all rounding error.
_OF_A_STATISTIC = {"fp32": 0.01, "tf32": 0.1, "bf16": 0.2}
_LEAST_SCALE = {"fp32": 0.05, "tf32": 1.0, "bf16": 1.0}  # of a statistic, which may be a small difference
_OF_THE_STEP = {"fp32": 0.2, "tf32": 0.7, "bf16": 0.9}


class Incomparable(Exception):
    """Its message says why the CPU cannot make the same update."""


def compare_statistics(numerics: Numerics, on_device: Tree, on_cpu: Tree) -> None:
    tolerance, least = _OF_A_STATISTIC[numerics.precision], _LEAST_SCALE[numerics.precision]
    for name, got, wanted in zip(("loss", "gradient's norm"), on_device["statistics"], on_cpu["statistics"]):
        if np.isfinite(wanted) and not abs(got - wanted) <= tolerance * max(abs(wanted), least):
            raise _mismatch(numerics, f"the {name} is {got:.6g} there and {wanted:.6g} on the CPU")


def compare_steps(numerics: Numerics, before: Tree, on_device: Tree, on_cpu: Tree) -> None:
    """Each holds the parameters, by name."""
    error = size = 0.0
    for name, start in before.items():
        got, wanted = (after[name].astype(np.float64) - start for after in (on_device, on_cpu))
        error, size = error + np.square(got - wanted).sum(), size + np.square(wanted).sum()
        if not got.any() and np.count_nonzero(wanted) > wanted.size / 2 > 1:
            raise _mismatch(numerics, f"{name} learns on the CPU, but does not move there")
    if np.isfinite(size) and not error <= _OF_THE_STEP[numerics.precision] ** 2 * size + 1e-20:
        raise _mismatch(numerics, f"the weights' step differs from the CPU's by {np.sqrt(error / (size or 1)):.0%}")


def _mismatch(numerics: Numerics, what: str) -> RunError:
    precision = "" if numerics.precision == "fp32" else "numerics.precision to fp32, "
    return RunError(
        f"{numerics.device} does not compute the first update as the CPU does: {what}. "
        f"Set {precision}numerics.compile to false, or numerics.device to cpu."
    )
