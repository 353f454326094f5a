"""Many runs of a compiled function in one call of C, which also gathers their inputs and keeps their outputs."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from steadyrl.compiler import NativeProgram
from steadyrl.core.experience import Batch
from steadyrl.core.tree import Tree
from steadyrl.nets.columns import Rows

_NO_BYTES = ctypes.c_char * 0


class NativeRuns:
    """`Program.repeat` in C. Nothing there checks an address, so each array's layout is checked here."""

    def __init__(self, program: NativeProgram, inputs: Tree, outputs: Tree) -> None:
        self._program = program
        self._planned: tuple[int, Mapping[str, str]] | None = None  # most calls are like the one before
        self._inputs, self._outputs = (
            {path: (_address(it), it.shape, it.dtype, it.nbytes) for path, it in arrays.items()}
            for arrays in (inputs, outputs)
        )

    def __call__(self, batches: Batch, runs: range, carried: Mapping[str, str], until: str | None) -> Tree:
        copies_in: list[int] = []
        alive: list[np.ndarray] = []  # until the call is over
        for path, value in batches.items():
            address, shape, dtype, size = self._inputs[path]
            if type(value) is Rows:
                column = np.ascontiguousarray(value.column, dtype)
                places = np.ascontiguousarray(value.places, np.int64)
                given, rows = places.shape + column.shape[1:], places.size // len(places)
                copies_in += address, _address(column), _address(places), rows, size // rows, len(column)
                alive += column, places
            else:
                alive.append(array := np.ascontiguousarray(value, dtype))
                given = array.shape
                copies_in += address, _address(array), 0, 1, size, 0
            if given[1:] != shape or given[0] < runs.stop:
                raise ValueError(f"{path} has the shape {given}, where {runs.stop} runs need {shape} each.")
        if self._planned != (len(runs), carried):
            self._plan_outputs(len(runs), carried)
        done = self._program.repeat(runs, copies_in, self._copies_out, self._outputs[until][0] if until else 0)
        return self._kept if done == runs else {path: array[: len(done)] for path, array in self._kept.items()}

    def _plan_outputs(self, count: int, carried: Mapping[str, str]) -> None:
        kept, copies = {}, list[int]()
        for path, (address, shape, dtype, size) in self._outputs.items():
            if path not in carried.values():
                kept[path] = np.empty((count, *shape), dtype)
                copies += address, _address(kept[path]), 0, 1, size, 0
        for path, output in carried.items():
            (to, *layout), (address, *its_layout) = self._inputs[path], self._outputs[output]
            if layout != its_layout:
                raise ValueError(f"{output} cannot be carried to {path}, which has another shape or dtype.")
            copies += address, to, 0, 0, self._inputs[path][-1], 0
        self._planned, self._kept, self._copies_out = (count, dict(carried)), kept, copies


def _address(array: Any) -> int:
    """NumPy's own way takes several times as long."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array)) if array.flags.writeable else array.ctypes.data
