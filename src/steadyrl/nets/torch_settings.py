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
_to_give_back: list[None] = []  # an entry for each setting that some thread has changed for now


def torch_settings(device: str, *, reproducible: bool = True, tf32: bool = False) -> AbstractContextManager[Any]:
    """Those of a new process, such as a worker, whatever the script has set. On CUDA, also determinism and no TF32."""
    if device == "cpu" and not tf32 and not _to_give_back and _are_untouched():
        return _NOTHING_TO_SET
    with ExitStack() as stack:
        if _to_give_back:
            stack.enter_context(GENERATORS_LOCK)
        _set(stack, torch.get_default_dtype(), torch.float32, torch.set_default_dtype)
        _set(stack, _matmul_precision(), "high" if tf32 else "highest", torch.set_float32_matmul_precision)
        _set(stack, torch._C._get_mkldnn_enabled(), True, torch._C._set_mkldnn_enabled)
        if torch._C._len_torch_function_stack():  # as after torch.set_default_device
            stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())  # which leaving inference mode would end
        if torch.is_autocast_enabled("cpu"):
            stack.enter_context(torch.autocast("cpu", enabled=False))
        if device.startswith("cuda"):
            _set_for_cuda(stack, reproducible, tf32)
        return stack.pop_all()


def prepare_cublas() -> None:
    """It reads this when it starts, and is deterministic only with it."""
    os.environ.setdefault(CUBLAS_WORKSPACE, ":4096:8")


def _are_untouched() -> bool:
    """The usual case, which is met at every iteration."""
    return (
        torch.get_default_dtype() is torch.float32
        and _matmul_precision() == "highest"
        and torch._C._get_mkldnn_enabled()
        and not (torch._C._len_torch_function_stack() or torch.is_inference_mode_enabled())
        and not torch.is_autocast_enabled("cpu")
    )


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


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the script has lowered it through `fp32_precision`, which this getter cannot express
        return "high"


def _cudnn_allows_tf32() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # likewise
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
