"""Runs a step on its real tensors, notes every ATen call, and undoes what the run changed."""

import ctypes
import random
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from steadyrl.compiler.decompose import DECOMPOSITIONS
from steadyrl.compiler.graph import Buffer, Call, NotCompilable, NotRepeatable, View
from steadyrl.core.generators import GENERATORS_LOCK

READS_A_VALUE = "reads a tensor's value in Python", "Keep the value in a tensor, and choose with torch.where."
SHAPE_FROM_DATA = "makes a tensor whose shape depends on the data", "Keep the shape fixed, and mask with torch.where."
ONLY_ALLOCATE = "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"
NOT_DENSE = "uses a tensor that is not plain and dense", "Use ordinary dense tensors."
MOVES_A_GENERATOR = (
    "draws random numbers again from an earlier state, or from a seed, as activation checkpointing does for dropout",
    "Keep dropout outside the checkpointed part, and seed nothing.",
)

_refusals: ContextVar[list[NotCompilable]] = ContextVar("refusals")  # Noted, since the step may catch them.


def record(step: Callable[[], None]) -> "Recording":
    """Records twice: what a replay cannot repeat, such as a counter kept in Python, shows as a difference."""
    with GENERATORS_LOCK:
        first, second = Recording(), Recording()
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        try:
            first.run(step)
            second.run(step)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
    for one, other in zip_longest(first.fingerprints, second.fingerprints):
        if one != other:
            raise NotRepeatable(
                f"two runs of the step differ (first at {(one or other)[0]}), so it depends on state kept in Python or "
                "on numpy's or Python's random numbers. Keep state in tensors changed in place, and draw with torch."
            )
    second.refuse_hidden_aliases()
    return second


def refusal(problem: str, remedy: str) -> NotCompilable:
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(ours))
    error = NotCompilable(f"{frame.filename}:{frame.lineno} {problem}. {remedy}")
    _refusals.get([]).append(error)
    return error


class ValueGuard(TorchFunctionMode):
    """Catches the reads of a value that call no ATen operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "__dlpack__"):
            raise refusal(*READS_A_VALUE)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            data = (*args, *(kwargs or {}).values())
            if tensors_in([value for value in data if isinstance(value, list | tuple)]):
                raise refusal(READS_A_VALUE[0], "Join tensors with torch.stack.")
        if func is torch.nn.functional.one_hot:
            func = one_hot
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            with self:  # A mode is off inside the call that it handles, but hooks and backward methods are Python too.
                return without_override(func)(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@cache
def without_override(function: Any) -> Any:
    """The function as it runs once no mode or subclass has claimed it."""
    unclaimed = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    return FunctionType(function.__code__, function.__globals__ | unclaimed, None, function.__defaults__)


def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """PyTorch's own reads the values to check them."""
    if num_classes < 0:
        raise refusal(SHAPE_FROM_DATA[0], "Give one_hot its num_classes.")
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)


class Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.fingerprints: list[Any] = []
        self.uses_cuda = False
        self._buffers: dict[int, Buffer] = {}
        self._names: dict[Buffer, Any] = {}  # The same in two recordings of the same work.
        self._held: list[torch.UntypedStorage] = []  # So that no address is used twice.
        self._outside: dict[tuple[int, int], Buffer] = {}
        self._undo: list[Callable[[], Any]] = [partial(torch.set_rng_state, torch.get_rng_state())]
        if torch.cuda.is_initialized():
            self._undo.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        self._generators_left = generator_states()  # By the latest draw.
        self._draws = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds.

    def run(self, step: Callable[[], None]) -> None:
        refusals: list[NotCompilable] = []
        token = _refusals.set(refusals)
        try:
            with ValueGuard(), self:
                step()
            if self._draws:
                self._refuse_moved_generators()
        finally:
            _refusals.reset(token)
            self.restore()
        if refusals:
            raise refusals[0]

    def restore(self) -> None:
        """Puts all that the step writes back as it was before the recording."""
        with torch.inference_mode():
            for undo in reversed(self._undo):
                undo()

    def refuse_hidden_aliases(self) -> None:
        written = {view.buffer for call in self.calls for view in call.writes}
        for (start, size), buffer in self._outside.items():
            sharing = sum(start < other + length and other < start + size for other, length in self._outside)
            if buffer in written and sharing > 1:
                raise NotCompilable(
                    "the step writes to a tensor that shares memory with another without being a view of it. "
                    "Call torch.from_numpy once, on the whole array, and slice the tensor."
                )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, parameters, is_composite = describe(func)
        if is_composite:
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if name == "lift_fresh" or func in (torch.ops.aten.arange.default, torch.ops.aten.arange.start):
            return self._constant(func(*args, **kwargs))
        given = dict(zip(parameters, args)) | kwargs
        arguments = {key: given.get(key, default) for key, (default, _) in parameters.items()}
        refuse_dependence_on_data(func, arguments)
        changed = [arguments[key] for key, (_, is_written) in parameters.items() if is_written]
        if "batch_norm" in name and "backward" not in name:  # Its schema does not say that it writes them.
            changed += [arguments.get("running_mean"), arguments.get("running_var")]
        changed = [] if torch.Tag.inplace_view in func.tags else tensors_in(changed)
        for tensor in tensors_in(list(arguments.values())):
            self._buffer(tensor)
        self._prepare_undo(changed, arguments.get("generator"))
        if draws := torch.Tag.nondeterministic_seeded in func.tags:
            self._refuse_moved_generators()

        result = func(*args, **kwargs)

        if draws:
            self._generators_left, self._draws = generator_states(), True
        results = list(result) if isinstance(result, list | tuple) else [result]
        made = [tensor for tensor in tensors_in(results) if storage_of(tensor)._cdata not in self._buffers]
        for tensor in made:
            self._buffer(tensor, is_scratch=True)
        written = [tensor for tensor in changed + made if tensor.numel()]
        if not written or name in ONLY_ALLOCATE:
            return result
        if name in DECOMPOSITIONS and not changed:
            with self:
                if DECOMPOSITIONS[name](result, *arguments.values()) is not NotImplemented:
                    return result
        self._note(func, arguments, tensors_in(results, keep_gaps=True), written)
        return result

    def _refuse_moved_generators(self) -> None:
        """Setting a generator's state calls no operator, so a replay would leave it out."""
        if not all(map(torch.equal, generator_states(), self._generators_left)):
            raise refusal(*MOVES_A_GENERATOR)

    def _note(self, func: Any, arguments: dict[str, Any], results: list[Any], written: list[torch.Tensor]) -> None:
        views = {key: self._views(value) for key, value in arguments.items()}
        call = Call(func, views, self._views(results), tuple(self._views(written)), torch.is_grad_enabled())
        self.calls.append(call)
        self.fingerprints.append((func, self._fingerprint([*views.values(), call.results])))

    def _prepare_undo(self, changed: list[torch.Tensor], generator: torch.Generator | None) -> None:
        for tensor in changed:
            if self._buffer(tensor).storage is not None:
                self._undo.append(partial(tensor.detach().copy_, tensor.clone()))
        if generator is not None:
            self._undo.append(partial(generator.set_state, generator.get_state()))

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor made from Python's data. Its contents name it, as its address may be new in every run."""
        dense = tensor.cpu().contiguous()
        self._names[self._buffer(tensor)] = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        if not tensor.untyped_storage().resizable():  # From numpy: the array may be an input or an output.
            return tensor
        with self:
            return tensor.clone()  # The step may go on to change it.

    def _buffer(self, tensor: torch.Tensor, is_scratch: bool = False) -> Buffer:
        storage = storage_of(tensor)
        if storage._cdata not in self._buffers:
            self._held.append(storage)
            self.uses_cuda |= tensor.is_cuda
            place = None if is_scratch else (storage.data_ptr(), storage.nbytes())
            buffer = Buffer(0) if place is None else self._outside.setdefault(place, Buffer(0, storage))
            self._buffers[storage._cdata] = buffer
            self._names.setdefault(buffer, place or len(self._names))
        buffer = self._buffers[storage._cdata]
        buffer.nbytes = storage.nbytes()  # An `out=` argument may have grown.
        return buffer

    def _views(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return View(self._buffer(value), int(value.storage_offset()), (*value.shape,), value.stride(), value.dtype)
        return [self._views(item) for item in value] if isinstance(value, list | tuple) else value

    def _fingerprint(self, value: Any) -> Any:
        if isinstance(value, View):
            return self._names[value.buffer], *value[1:]
        if isinstance(value, list):
            return [self._fingerprint(item) for item in value]
        if isinstance(value, torch.Generator):
            return value._cdata  # type: ignore[attr-defined]
        return repr(value)  # As NaN is not equal to itself.


def generator_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]


@cache
def describe(op: Any) -> tuple[str, dict[str, tuple[Any, bool]], bool]:
    """Its name, each parameter's default and whether it is written, and whether it only calls other operators."""
    parameters = {p.name: (p.default_value, bool(p.alias_info and p.alias_info.is_write)) for p in op._schema.arguments}
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = op.namespace != "prim" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    return op.name().removeprefix("aten::").partition(".")[0], parameters, is_composite


def refuse_dependence_on_data(op: Any, arguments: dict[str, Any]) -> None:
    if torch.Tag.data_dependent_output in op.tags:
        raise refusal(*READS_A_VALUE)
    if torch.Tag.dynamic_output_shape in op.tags:
        masks = [index for index in tensors_in(arguments.get("indices")) if index.dtype in (torch.bool, torch.uint8)]
        if masks or ("indices" not in arguments and arguments.get("output_size") is None):
            raise refusal(*SHAPE_FROM_DATA)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg() or not (tensor.is_cpu or tensor.is_cuda):
        raise refusal(*NOT_DENSE)
    return tensor.untyped_storage()


def tensors_in(value: Any, keep_gaps: bool = False) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item, keep_gaps)]
    return [value] if isinstance(value, torch.Tensor) else [None] * keep_gaps
