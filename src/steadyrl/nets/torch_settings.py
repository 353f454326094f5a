"""PyTorch's process-wide settings that change results. Each is set while we compute, and given back afterwards."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from steadyrl.core.errors import RunError
from steadyrl.core.generators import GENERATORS_LOCK

CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"
_NOTHING_TO_SET = nullcontext()
_USUAL = (torch.float32, "highest", True, 0, False, False)  # of `_current`
_to_give_back: list[None] = []  # an entry for each setting that some thread has changed for now


def torch_settings(device: str, *, reproducible: bool = True, tf32: bool = False) -> AbstractContextManager[Any]:
    """Sets torch as it is in a new process, whatever the script has set. On CUDA, also determinism and no TF32."""
    if device == "cpu" and not tf32 and not _to_give_back and _current() == _USUAL:
        return _NOTHING_TO_SET
    with ExitStack() as stack:
        if _to_give_back:
            stack.enter_context(GENERATORS_LOCK)
        dtype, precision, has_mkldnn, function_modes, is_inferring, is_autocasting = _current()
        _set(stack, dtype, torch.float32, torch.set_default_dtype)
        _set(stack, precision, "high" if tf32 else "highest", torch.set_float32_matmul_precision)
        _set(stack, has_mkldnn, True, torch._C._set_mkldnn_enabled)
        if function_modes:  # as after torch.set_default_device
            stack.enter_context(torch.device("cpu"))
        if is_inferring:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())  # which leaving inference mode would end
        if is_autocasting:
            stack.enter_context(torch.autocast("cpu", enabled=False))
        if device.startswith("cuda"):
            _set_for_cuda(stack, reproducible, tf32)
        return stack.pop_all()


def torch_threads(count: int) -> AbstractContextManager[Any]:
    """Bits depend on the thread count, so it is set wherever torch computes, and given back to the user after."""
    return _NOTHING_TO_SET if torch.get_num_threads() == count else _OtherThreads(count)


class _OtherThreads:
    def __init__(self, count: int) -> None:
        self._count, self._before = count, torch.get_num_threads()

    def __enter__(self) -> None:
        torch.set_num_threads(self._count)

    def __exit__(self, *details: object) -> None:
        torch.set_num_threads(self._before)


def prepare_cublas() -> None:
    """cuBLAS reads this variable when it starts, and is deterministic only with it."""
    os.environ.setdefault(CUBLAS_WORKSPACE, ":4096:8")


def _current() -> tuple[Any, ...]:
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # the script has lowered it through `fp32_precision`, which this getter cannot express
        precision = "high"
    modes = torch._C._len_torch_function_stack(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    return torch.get_default_dtype(), precision, torch._C._get_mkldnn_enabled(), *modes


def _set_for_cuda(stack: ExitStack, reproducible: bool, tf32: bool) -> None:
    cudnn = torch.backends.cudnn
    _set(stack, _cudnn_allows_tf32(), tf32, partial(setattr, cudnn, "allow_tf32"))
    if reproducible:
        prepare_cublas()
        _set(stack, cudnn.benchmark, False, partial(setattr, cudnn, "benchmark"))
        _set(stack, cudnn.deterministic, True, partial(setattr, cudnn, "deterministic"))
        _set(stack, torch.get_deterministic_debug_mode(), 2, torch.set_deterministic_debug_mode)  # 2 raises
        stack.enter_context(_explaining_nondeterminism())


def _set(stack: ExitStack, now: Any, wanted: Any, setter: Callable[[Any], Any]) -> None:
    if now != wanted:
        stack.enter_context(GENERATORS_LOCK)  # so that no other trainer sets it back meanwhile
        _to_give_back.append(None)
        stack.callback(_to_give_back.pop)
        stack.callback(setter, now)
        setter(wanted)


def _cudnn_allows_tf32() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the script has set it through `fp32_precision`
        return True


@contextmanager
def _explaining_nondeterminism() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        operator, found, _ = str(error).partition(_NO_DETERMINISTIC_KERNEL)
        if not found:
            raise
        raise RunError(
            f"The model uses {operator.strip()}, which has no deterministic CUDA kernel. Use another layer, or set "
            "numerics.reproducible to false."
        ) from error
