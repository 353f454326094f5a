"""Padded convolutions of images, and their gradients, as convolutions with no padding: the kind that has kernels.

Each function fills the operator's real result again, like those of decompose.py.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d


def convolution(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    if x.dim() != 4 or transposed or groups != 1 or not any(padding):
        return NotImplemented
    return out.copy_(conv2d(_padded(x, padding), weight, bias, stride, 0, dilation))


def convolution_backward(out: Any, grad: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, (of_input, of_weight, of_bias) = options
    if x.dim() != 4 or transposed or groups != 1 or set(dilation) != {1}:
        return NotImplemented
    padded = _padded(x, padding)
    height, width = (
        (grad.shape[dim] - 1) * step + weight.shape[dim] for dim, step in ((2, stride[0]), (3, stride[-1]))
    )
    if of_input:
        unseen = padded.shape[2] - height, padded.shape[3] - width
        out[0].copy_(_within(conv_transpose2d(grad, weight, None, stride, 0, unseen), padding, x))
    if of_weight:  # The batch is summed over as channels are, and the gradient is the filter.
        seen = padded[:, :, :height, :width]
        out[1].copy_(conv2d(seen.transpose(0, 1), grad.transpose(0, 1), dilation=stride).transpose(0, 1))
    if of_bias:
        out[2].copy_(grad.sum((0, 2, 3)))
    return out


def _padded(x: Tensor, padding: Sequence[int]) -> Tensor:
    if not any(padding):
        return x
    images, channels, height, width = x.shape
    canvas = x.new_zeros(images, height + 2 * padding[0], width + 2 * padding[-1], channels).permute(0, 3, 1, 2)
    _within(canvas, padding, x).copy_(x)
    return canvas


def _within(canvas: Tensor, corner: Sequence[int], like: Tensor) -> Tensor:
    return canvas.narrow(2, corner[0], like.shape[2]).narrow(3, corner[-1], like.shape[3])
