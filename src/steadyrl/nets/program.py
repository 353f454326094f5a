"""A torch function over arrays of fixed shapes, run compiled where it can be and eagerly where not."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from steadyrl.compiler import NotCompilable, compile_step
from steadyrl.core.experience import Batch
from steadyrl.core.settings import Settings
from steadyrl.core.tree import Tree, nest
from steadyrl.nets.columns import HOST, Rows, fetch
from steadyrl.nets.mirror import Mirror
from steadyrl.workers import watchdog

Tensors: TypeAlias = dict[str, Tensor]


class Numerics(Settings):
    """How the arithmetic is done. Each of these changes the bits of the result."""

    compile: Literal["auto"] | bool = Field("auto", description="Compile the update and the actor, or run eagerly.")
    precision: Literal["fp32", "bf16", "auto"] = Field(
        "fp32", description="Of the hidden layers while learning. auto is bf16 where the hardware multiplies it."
    )
    threads: Literal["auto"] | int = Field("auto", description="The learner's threads. Acting always uses one.")
    device: str = Field("auto", description="The learner's device: cpu, cuda or cuda:N. Actors follow the env.")


class Program:
    """Write into `inputs`, call `run`, read `outputs`. The arrays stay the same objects from run to run.

    The function gets the inputs as tensors, nested one level, and returns a flat dict of tensors. `outputs` is an
    example of that result; without one, the function is called once to see, so it must then have no side effects.

    On a device, a run is one upload and one download. Of `Rows` that already lie there, only the places cross.
    """

    def __init__(
        self,
        function: Callable[[dict[str, Any]], Tensors],
        inputs: Batch,
        outputs: Tensors | None = None,
        *,
        compiled: bool,
        threads: int = 1,
        device: str = HOST,
    ) -> None:
        self._function, self._compiled, self._threads = function, compiled, threads
        self._on_device = device != HOST
        examples = {path: torch.tensor(array) for path, array in fetch(inputs).items()}
        resident = {path: it for path, it in inputs.items() if isinstance(it, Rows) and isinstance(it.column, Tensor)}
        self._columns: dict[str, Any] = {path: rows.column for path, rows in resident.items()}
        self._gathered = {path: examples[path].to(device) for path in resident}
        sent = examples | {path: torch.tensor(rows.places) for path, rows in resident.items()}
        self._inbound = Mirror(sent, device)
        for path, tensor in self._inbound.tensors.items():
            tensor.copy_(sent[path])
            self._inbound.arrays[path][...] = sent[path].numpy()
        self._arguments = nest(self._inbound.tensors | self._gathered)
        self._outbound = Mirror(function(self._arguments) if outputs is None else outputs, device)
        self._step: Callable[[], None] | None = None
        self.inputs, self.outputs = self._inbound.arrays, self._outbound.arrays
        self.why_eager: str | None = None  # set if compiling was asked for and failed

    def __call__(self, batch: Batch) -> Tree:
        inputs = self.inputs
        for path, value in batch.items():
            if type(value) is not Rows:
                inputs[path][...] = value
            elif isinstance(value.column, np.ndarray):
                value.column.take(value.places, 0, inputs[path], "clip")  # in its default mode, `take` copies twice
            else:
                self._columns[path], inputs[path][...] = value.column, value.places
        self.run()
        return self.outputs

    def run(self) -> None:
        if self._on_device:
            self._send()
        if self._step is None:
            self._step = self._prepare()
        self._step()
        if self._on_device:
            self._outbound.download()  # and so the upload is over too, and `inputs` may be written again

    def _send(self) -> None:
        """Gathering is no part of the step, since a column may be another tensor in the next phase."""
        self._inbound.upload()
        for path, column in self._columns.items():
            places = self._inbound.tensors[path].view(-1)
            torch.index_select(column, 0, places, out=self._gathered[path].view(len(places), *column.shape[1:]))

    def _prepare(self) -> Callable[[], None]:
        watchdog.rest()  # compiling is no env's hang
        if self._compiled:
            try:
                return compile_step(self._eager_step, threads=self._threads)
            except NotCompilable as reason:
                self.why_eager = str(reason)
        return self._eager_step

    def _eager_step(self) -> None:
        for path, result in self._function(self._arguments).items():
            self._outbound.tensors[path].copy_(result)


def in_chunks(program: Program, inputs: Tree) -> Tree:
    """Runs a row-by-row program over any number of rows."""
    rows, size = len(next(iter(inputs.values()))), len(next(iter(program.inputs.values())))
    outputs = {path: np.empty((rows, *array.shape[1:]), array.dtype) for path, array in program.outputs.items()}
    for start in range(0, rows, size):
        used = min(size, rows - start)
        for path, array in inputs.items():
            program.inputs[path][:used] = array[start : start + used]
            program.inputs[path][used:] = array[start]
        program.run()
        for path, array in outputs.items():
            array[start : start + used] = program.outputs[path][:used]
    return outputs


def without_gradients() -> AbstractContextManager[None]:
    """Inference mode makes each small operation cheaper, but it would hide from a recording what some consist of."""
    return torch.no_grad() if is_in_torch_dispatch_mode() else torch.inference_mode()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Bits depend on the thread count, so it is set wherever torch computes, and given back to the user after."""
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


@contextmanager
def torch_seed(seed: int, device: str = HOST) -> Iterator[None]:
    """For what draws from torch's global generator: initial weights and dropout."""
    generator, place = torch.default_generator, torch.device(device)
    if place.type == "cuda":
        generator = torch.cuda.default_generators[torch.cuda.current_device() if place.index is None else place.index]
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)
