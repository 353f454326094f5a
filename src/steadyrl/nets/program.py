"""A torch function over arrays of fixed shapes, run compiled where it can be and eagerly where not."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from steadyrl.compiler import BuildFailed, NativeProgram, NotCompilable, compile_step
from steadyrl.core.errors import RunError
from steadyrl.core.experience import Batch
from steadyrl.core.tree import Tree, nest
from steadyrl.nets.columns import HOST, Mirror, Rows, batch_at, fetch
from steadyrl.nets.native_runs import NativeRuns
from steadyrl.workers import watchdog

Tensors: TypeAlias = dict[str, Tensor]
Step: TypeAlias = Callable[[], None]


class Guard:
    """Says whether a function may be compiled. This one is for our own code, which keeps no state in Python."""

    why_eager: Any = None  # text, or a property that gives it

    def on_trial(self) -> AbstractContextManager[Any]:
        """Undoes what the function does within."""
        return nullcontext()

    def compile(self, step: Step, preview: Step, compile_step: Callable[[Step], Step]) -> Step:
        preview()
        return compile_step(step)

    def after_eager_step(self) -> None: ...


class Program:
    """Write into `inputs`, call `run`, read `outputs`. The arrays stay the same objects from run to run.

    The function gets the inputs as tensors, nested one level, and returns a flat dict of tensors. It is called once at
    the start to see that result, so it must have no side effects. One that has comes with a `preview` that has none;
    its `outputs` then exist from the first run, and an eager run may change their shapes.

    On a device, a run is one upload and one download. Of `Rows` that already lie there, only the places cross.
    """

    def __init__(
        self,
        function: Callable[[dict[str, Any]], Tensors],
        inputs: Batch,
        preview: Callable[[dict[str, Any]], Tensors] | None = None,
        *,
        compiled: bool,
        threads: int = 1,
        device: str = HOST,
        guard: Guard | None = None,
    ) -> None:
        self._function, self._compiled, self._threads = function, compiled, threads
        self._preview, self._guard = preview or function, guard or Guard()
        self._device, self._on_device = device, device != HOST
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
        self.inputs = self._inbound.arrays
        with nullcontext() if preview else self._guard.on_trial():
            self._make_outputs({} if preview else function(self._arguments))
        self._replay: Step | None = None
        self._native_runs: NativeRuns | None = None
        self._refusal: str | None = None

    @property
    def why_eager(self) -> str | None:
        """Why it is not compiled, if that was asked for."""
        return (self._guard.why_eager or self._refusal) if self._compiled else None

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

    def run(self, around_python: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """`around_python` is entered only if the function itself has to be called."""
        if self._replay is None or self._guard.why_eager:
            with around_python():
                return self._run_on_device(self._step) if self._on_device else self._step()
        return self._run_on_device(self._replay) if self._on_device else self._replay()

    @property
    def is_native(self) -> bool:
        """Whether `repeat` is one call, with no Python between the runs."""
        return self._native_runs is not None and not self._guard.why_eager

    def repeat(self, batches: Batch, runs: range, carried: Mapping[str, str] = {}, until: str | None = None) -> Tree:
        """Runs on each of stacked batches, [run, ...], and stacks the outputs. Other inputs stay as they are.

        After a run, each input in `carried` takes the output that it names. A true output `until` ends the runs.
        The next call may overwrite the result.
        """
        if self._native_runs and not self._guard.why_eager:
            return self._native_runs(batches, runs, carried, until)
        if self._on_device and not until and not any(isinstance(it, Rows) for it in batches.values()):
            return self._repeat_on_device(batches, runs, carried)
        kept: dict[str, list[np.ndarray]] = {}
        for run in runs:
            for path, output in self(batch_at(batches, run)).items():
                kept.setdefault(path, []).append(output.copy())
            for path, output_path in carried.items():
                self.inputs[path][...] = self.outputs[output_path]
            if until and self.outputs[until]:
                break
        return {path: np.array(each) for path, each in kept.items() if path not in carried.values()}

    def _repeat_on_device(self, batches: Batch, runs: range, carried: Mapping[str, str]) -> Tree:
        """Nothing waits for the device until the last run is over."""
        sent = {
            path: torch.tensor(array[runs.start : runs.stop], device=self._device) for path, array in batches.items()
        }
        inputs, kept = self._inbound.tensors, []
        self._send()
        self._inbound.await_upload()
        for run in range(len(runs)):
            for path, tensor in sent.items():
                inputs[path].copy_(tensor[run])
            self._step()
            outputs = self._outbound.tensors
            kept.append({path: it.clone() for path, it in outputs.items() if path not in carried.values()})
            for path, output_path in carried.items():
                inputs[path].copy_(outputs[output_path])
        self._outbound.download()
        self._inbound.download()
        return {path: torch.stack([own[path] for own in kept]).cpu().numpy() for path in kept[0]}

    @property
    def _step(self) -> Step:
        if self._replay is None or self._guard.why_eager:
            return self._run_uncompiled if self._compiled else self._eager_step
        return self._replay

    def _run_on_device(self, step: Step) -> None:
        try:
            self._send()
            step()
            self._outbound.download()
        finally:
            self._inbound.await_upload()  # only then may `inputs` be written again

    def _send(self) -> None:
        """Gathering is no part of the step, since a column may be another tensor in the next iteration."""
        self._inbound.upload()
        for path, column in self._columns.items():
            places = self._inbound.tensors[path].view(-1)
            torch.index_select(column, 0, places, out=self._gathered[path].view(len(places), *column.shape[1:]))

    def _run_uncompiled(self) -> None:
        if self.why_eager is None:
            self._compile()
        if self._replay and self.why_eager is None:
            self._replay()
            return
        self._eager_step()
        self._guard.after_eager_step()

    def _compile(self) -> None:
        watchdog.rest()  # compiling is no env's hang
        try:
            self._replay = self._guard.compile(
                self._eager_step,
                lambda: self._fit_outputs(self._preview(self._arguments)),
                partial(compile_step, threads=self._threads),
            )
        except BuildFailed as reason:
            problem = f"This run is compiled, and running a part eagerly would change its result, but {reason}"
            raise RunError(f"{problem} Or set numerics.compile to false.") from None
        except NotCompilable as reason:
            self._refusal = str(reason)
        if isinstance(self._replay, NativeProgram) and not self._on_device:
            self._native_runs = NativeRuns(self._replay, self.inputs, self.outputs)

    def _eager_step(self) -> None:
        results = self._function(self._arguments)
        if self._preview is not self._function:
            self._fit_outputs(results)
        for path, result in results.items():
            self._outbound.tensors[path].copy_(result.detach() if result.requires_grad else result)

    def _fit_outputs(self, results: Tensors) -> None:
        if self._preview is not self._function and self._shapes != [it.shape for it in results.values()]:
            self._make_outputs(results)

    def _make_outputs(self, results: Tensors) -> None:
        self._outbound, self._shapes = Mirror(results, self._device), [it.shape for it in results.values()]
        self.outputs = self._outbound.arrays


def in_chunks(program: Program, inputs: Tree) -> Tree:
    """Runs a row-by-row program over any number of rows."""
    rows, size = len(next(iter(inputs.values()))), len(next(iter(program.inputs.values())))
    places = np.arange(rows + -rows % size).reshape(-1, size)
    places[-1, places[-1] >= rows] = places[-1, 0]
    outputs = program.repeat({path: Rows(array, places) for path, array in inputs.items()}, range(len(places)))
    return {path: array.reshape(-1, *array.shape[2:])[:rows].copy() for path, array in outputs.items()}


def without_gradients() -> AbstractContextManager[None]:
    """Inference mode makes each small operation cheaper, but it would hide from a recording what some consist of."""
    return torch.no_grad() if is_in_torch_dispatch_mode() else torch.inference_mode()
