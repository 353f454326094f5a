"""Operators written in terms of simpler ones, which are recorded in their place.

Each function takes the operator's real result, then its arguments in the schema's order, and fills the result again.
One that returns NotImplemented leaves the call to PyTorch.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from steadyrl.compiler.decompose_convolutions import convolution, convolution_backward


def widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def cat(out: Tensor, tensors: list[Tensor], dim: int) -> None:
    parts = [tensor for tensor in tensors if tensor.numel()]
    for place, part in zip(out.split([part.shape[dim] for part in parts], dim), parts):
        place.copy_(part)


def stack(out: Tensor, tensors: list[Tensor], dim: int) -> None:
    for place, part in zip(out.unbind(dim), tensors):
        place.copy_(part)


def roll(out: Tensor, x: Tensor, shifts: list[int], dims: list[int]) -> None:
    x = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0]):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    out.copy_(x.view(out.shape))


def flip(out: Tensor, x: Tensor, dims: list[int]) -> None:
    for dim in dims if x.dim() else ():
        x = x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim], device=x.device))
    out.copy_(x)


def repeat(out: Tensor, x: Tensor, repeats: list[int]) -> None:
    sizes = [1] * (len(repeats) - x.dim()) + [*x.shape]
    tiles = out.view([size for pair in zip(repeats, sizes) for size in pair])
    tiles.copy_(x.reshape([one for size in sizes for one in (1, size)]))


def constant_pad(out: Tensor, x: Tensor, pad: list[int], value: float) -> None:
    """A negative width crops, as in the gradient."""
    inner = out.fill_(value)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        size = x.shape[-back] + min(before, 0) + min(after, 0)
        x, inner = x.narrow(-back, max(-before, 0), size), inner.narrow(-back, max(before, 0), size)
    inner.copy_(x)


def cross(out: Tensor, x: Tensor, y: Tensor, dim: int) -> None:
    xs, ys = widen(x).unbind(dim), widen(y).unbind(dim)
    stack(out, [xs[n - 2] * ys[n - 1] - xs[n - 1] * ys[n - 2] for n in range(3)], dim)


def slice_backward(out: Tensor, grad: Tensor, _sizes: Any, dim: int, start: int, end: int, step: int) -> None:
    torch.ops.aten.slice(out.zero_(), dim, start, end, step).copy_(grad)


def select_backward(out: Tensor, grad: Tensor, _sizes: Any, dim: int, index: int) -> None:
    out.zero_().select(dim, index).copy_(grad)


def mean(out: Tensor, x: Tensor, *options: Any) -> None:
    dims = options[0] if len(options) > 1 else None
    out.copy_(widen(x.to(out.dtype)).sum(dims).view(out.shape) / (x.numel() // out.numel()))


def variance(root: bool, out: Tensor, x: Tensor, dims: Any, correction: float | None, _keepdim: bool) -> None:
    x = widen(x)
    count = max(0, x.numel() // out.numel() - (1 if correction is None else correction))
    value = (x - x.mean(dims, keepdim=True)).square().sum(dims).view(out.shape) / count
    out.copy_(value.sqrt() if root else value)


def vector_norm(out: Tensor, x: Tensor, order: float, dims: Any, _keepdim: bool, _dtype: Any) -> Any:
    if order != 2 or x.is_complex():
        return NotImplemented
    return out.copy_(widen(x.to(out.dtype)).square().sum(dims).sqrt().view(out.shape))


def position(extreme: Callable[..., Tensor], out: Tensor, x: Tensor, dim: int | None, _keepdim: bool) -> None:
    """Where the first extreme, or the first NaN, lies."""
    x = x.reshape(-1) if dim is None or x.dim() == 0 else x.movedim(dim, -1)
    places = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)
    is_extreme = (x == extreme(x, -1, keepdim=True)) | x.isnan()
    out.copy_(places.masked_fill(~is_extreme, len(places)).amin(-1).view(out.shape))


def max_or_min(extreme: Callable[..., Tensor], out: Any, x: Tensor, *options: Any) -> None:
    if options:
        out[0].copy_(extreme(x, *options))
        position(extreme, out[1], x, *options)
    else:
        out.copy_(extreme(x))


def softmax(out: Tensor, x: Tensor, dim: int, _half_to_float: bool) -> None:
    weights = (widen(x) - x.amax(dim, keepdim=True)).exp()
    out.copy_(weights / weights.sum(dim, keepdim=True))


def softmax_backward(out: Tensor, grad: Tensor, result: Tensor, dim: int, _dtype: Any) -> None:
    out.copy_(result * (grad - (widen(grad) * result).sum(dim, keepdim=True)))


def log_softmax(out: Tensor, x: Tensor, dim: int, _half_to_float: bool) -> None:
    shifted = widen(x) - x.amax(dim, keepdim=True)
    out.copy_(shifted - shifted.exp().sum(dim, keepdim=True).log())


def log_softmax_backward(out: Tensor, grad: Tensor, result: Tensor, dim: int, _dtype: Any) -> None:
    out.copy_(grad - widen(result).exp() * widen(grad).sum(dim, keepdim=True))


def logsumexp(out: Tensor, x: Tensor, dims: list[int], _keepdim: bool) -> None:
    x = widen(x.to(out.dtype))
    top = x.amax(dims, keepdim=True)
    top = top.masked_fill(top.abs() == inf, 0)
    out.copy_(((x - top).exp().sum(dims, keepdim=True).log() + top).view(out.shape))


def layer_norm(out: Any, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    dims = list(range(-len(shape), 0))
    centre = widen(x).mean(dims, keepdim=True)
    scale = ((x - centre).square().mean(dims, keepdim=True) + eps).rsqrt()
    y = (x - centre) * scale
    y = y if weight is None else y * weight
    for place, value in zip(out, (y if bias is None else y + bias, centre, scale)):
        place.copy_(value)


def layer_norm_backward(
    out: Any, grad: Tensor, x: Tensor, shape: list[int], centre: Tensor, scale: Tensor, weight: Tensor | None, *_: Any
) -> None:
    dims, grad = list(range(-len(shape), 0)), widen(grad)
    y = (widen(x) - centre) * scale
    dy = grad if weight is None else grad * weight
    dx = (dy - dy.mean(dims, keepdim=True) - y * (dy * y).mean(dims, keepdim=True)) * scale
    for place, value in zip(out, (dx, grad * y, grad)):
        if place is not None:
            place.copy_(value.sum_to_size(place.shape))


def loss(op: Any, out: Tensor, x: Tensor, target: Tensor, reduction: int, *options: Any) -> Any:
    if reduction == 0:  # 0 is none, 1 the mean and 2 the sum.
        return NotImplemented
    each = op(x, target, 0, *options)
    return out.copy_(each.mean() if reduction == 1 else each.sum())


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "cat": cat,
    "stack": stack,
    "roll": roll,
    "flip": flip,
    "repeat": repeat,
    "constant_pad_nd": constant_pad,
    "linalg_cross": cross,
    "__lshift__": lambda out, x, by: out.copy_(x.bitwise_left_shift(by)),
    "__rshift__": lambda out, x, by: out.copy_(x.bitwise_right_shift(by)),
    "slice_backward": slice_backward,
    "select_backward": select_backward,
    "mean": mean,
    "var": partial(variance, False),
    "std": partial(variance, True),
    "linalg_vector_norm": vector_norm,
    "argmax": partial(position, torch.amax),
    "argmin": partial(position, torch.amin),
    "max": partial(max_or_min, torch.amax),
    "min": partial(max_or_min, torch.amin),
    "_softmax": softmax,
    "_softmax_backward_data": softmax_backward,
    "_log_softmax": log_softmax,
    "_log_softmax_backward_data": log_softmax_backward,
    "logsumexp": logsumexp,
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "convolution": convolution,
    "convolution_backward": convolution_backward,
    "dot": lambda out, x, y: out.copy_((widen(x) * y).sum()),
    **{name: partial(loss, getattr(torch.ops.aten, name)) for name in ("mse_loss", "huber_loss", "smooth_l1_loss")},
}
