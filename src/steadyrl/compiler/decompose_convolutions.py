"""Padded convolutions of images, and their gradients, as convolutions with no padding: the one kind that has a kernel.

Each function fills the operator's real result again, like those of decompose.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d


def convolution(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    if x.dim() != 4 or transposed or groups != 1 or not any(padding):
        return NotImplemented
    return out.copy_(conv2d(_padded(x, padding, padding), weight, bias, stride, 0, dilation))


def convolution_backward(out: Any, grad: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, (of_input, of_weight, of_bias) = options
    if x.dim() != 4 or transposed or groups != 1 or set(dilation) != {1}:
        return NotImplemented
    stride, padding = (stride[0], stride[-1]), (padding[0], padding[-1])
    if of_input:
        _input_gradient(out[0], grad, weight, stride, padding)
    if of_weight:  # The batch is summed over as channels are, and the gradient is the filter.
        height, width = ((grad.shape[d] - 1) * stride[d - 2] + weight.shape[d] for d in (2, 3))
        seen = _padded(x, padding, padding)[:, :, :height, :width]
        out[1].copy_(conv2d(seen.transpose(0, 1), grad.transpose(0, 1), dilation=stride).transpose(0, 1))
    if of_bias:
        out[2].copy_(grad.sum((0, 2, 3)))
    return out


def _input_gradient(out: Tensor, grad: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> None:
    """Each place within a stride is reached by taps of its own, so it gets channels of its own, to be interleaved."""
    spare = [-size % step for size, step in zip(weight.shape[2:], stride)]
    filters = _padded(weight, (0, 0), spare).unflatten(3, (-1, stride[1])).unflatten(2, (-1, stride[0]))
    border = filters.shape[2] - 1, filters.shape[4] - 1
    for dim, last in zip((2, 4), border):
        filters = filters.index_select(dim, last - torch.arange(last + 1, device=out.device))
    places = conv2d(_padded(grad, border, border), filters.permute(3, 5, 1, 0, 2, 4).flatten(0, 2))
    places = places.unflatten(1, (*stride, -1)).permute(0, 3, 4, 1, 5, 2)  # [image, channel, y, dy, x, dx]

    height, width = places.shape[2] * stride[0], places.shape[4] * stride[1]
    fits = not any(padding) and out.shape[2:] == (height, width)
    sides = max(height, padding[0] + out.shape[2]), max(width, padding[1] + out.shape[3])
    canvas = out if fits else _blank(out, *sides)
    canvas[:, :, :height, :width].unflatten(3, (-1, stride[1])).unflatten(2, (-1, stride[0])).copy_(places)
    if not fits:
        out.copy_(_within(canvas, padding, out))


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    if not any(before) and not any(after):
        return x
    canvas = _blank(x, before[0] + x.shape[2] + after[0], before[-1] + x.shape[3] + after[-1])
    _within(canvas, before, x).copy_(x)
    return canvas


def _blank(like: Tensor, height: int, width: int) -> Tensor:
    return like.new_zeros(like.shape[0], height, width, like.shape[1]).permute(0, 3, 1, 2)


def _within(canvas: Tensor, corner: Sequence[int], like: Tensor) -> Tensor:
    return canvas.narrow(2, corner[0], like.shape[2]).narrow(3, corner[-1], like.shape[3])
