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
from steadyrl.core.settings import Settings
from steadyrl.core.tree import Tree, nest
from steadyrl.workers import watchdog

Tensors: TypeAlias = dict[str, Tensor]


class Numerics(Settings):
    """How the arithmetic is done. Each of these changes the bits of the result."""

    compile: Literal["auto"] | bool = Field("auto", description="Compile the update and the actor, or run eagerly.")
    precision: Literal["fp32", "bf16"] = Field("fp32", description="Of the hidden layers while learning.")
    threads: Literal["auto"] | int = Field("auto", description="The learner's threads. Acting always uses one.")
    device: str = Field("auto", description="The learner's device: cpu, cuda or cuda:N. Actors follow the env.")


class Program:
    """Write into `inputs`, call `run`, read `outputs`. The arrays stay the same objects from run to run.

    The function gets the inputs as tensors, nested one level, and returns a flat dict of tensors. `outputs` is an
    example of that result; without one, the function is called once to see, so it must then have no side effects.
    """

    def __init__(
        self,
        function: Callable[[dict[str, Any]], Tensors],
        inputs: Tree,
        outputs: Tensors | None = None,
        *,
        compiled: bool,
        threads: int = 1,
        device: str = "cpu",
    ) -> None:
        self._function, self._compiled, self._threads = function, compiled, threads
        host_inputs = {path: torch.tensor(array) for path, array in inputs.items()}  # torch aligns its memory
        device_inputs = {path: tensor.to(device) for path, tensor in host_inputs.items()}
        self._arguments = nest(device_inputs)
        outputs = function(self._arguments) if outputs is None else outputs
        host_outputs = {path: torch.zeros(tensor.shape, dtype=tensor.dtype) for path, tensor in outputs.items()}
        self._results = {path: tensor.to(device) for path, tensor in host_outputs.items()}
        self._uploads = _transfers(device_inputs, host_inputs)
        self._downloads = _transfers(host_outputs, self._results)
        self._step: Callable[[], None] | None = None
        self.inputs: Tree = {path: tensor.numpy() for path, tensor in host_inputs.items()}
        self.outputs: Tree = {path: tensor.numpy() for path, tensor in host_outputs.items()}
        self.why_eager: str | None = None  # set if compiling was asked for and failed

    def __call__(self, inputs: Tree) -> Tree:
        for path, array in inputs.items():
            self.inputs[path][...] = array
        self.run()
        return self.outputs

    def run(self) -> None:
        for target, source in self._uploads:
            target.copy_(source)
        if self._step is None:
            self._step = self._prepare()
        self._step()
        for target, source in self._downloads:
            target.copy_(source)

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
            self._results[path].copy_(result)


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
def torch_seed(seed: int, device: str = "cpu") -> Iterator[None]:
    """For what draws from torch's global generator: initial weights and dropout."""
    index = torch.device(device).index or 0
    generator = torch.default_generator if device == "cpu" else torch.cuda.default_generators[index]
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)


def _transfers(targets: Tensors, sources: Tensors) -> list[tuple[Tensor, Tensor]]:
    return [(target, sources[path]) for path, target in targets.items() if target is not sources[path]]
