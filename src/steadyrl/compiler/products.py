"""Lowers matrix products and convolutions, and lays out their operands as their kernels take them."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from steadyrl.compiler.build import has_bfloat16_dot
from steadyrl.compiler.graph import LANES, Convolution, Native, Product, Spreading, View, assign
from steadyrl.compiler.pointwise import literal

DTYPES = torch.float32, torch.bfloat16
CHANNELS_LAST = 0, 2, 3, 1
FEW_WORDS = 4

Sides = Sequence[int]
Steps = tuple[Sides, Sides]  # stride and dilation


def product(left: str, right: str, out: View, arguments: dict[str, Any]) -> list[Native] | None:
    if out.dtype not in DTYPES or arguments.get("beta", 1) != 1:
        return None
    a, b = (
        view if len(view.shape) == 3 else view.broadcast((1, *view.shape))
        for view in (arguments[left], arguments[right])
    )
    shape = (*a.shape[:2], b.shape[2])
    if left == "self" and a.shape[2] == 1:  # With nothing to sum, it can be fused with what follows.
        return [assign(out.broadcast(shape), "0 + {0} * {1}", a, b)]
    nodes: list[Native] = []
    a, b = as_words(a, 2, nodes), as_words(b, 1, nodes)
    if left == "self" and out.dtype == torch.float32:
        return [*nodes, Product(out.broadcast(shape), (a, b))]
    # The bias and the rounding are a statement, which costs nothing once it is fused with the activation.
    sums = View.scratch(out.shape, torch.float32)
    nodes.append(Product(sums.broadcast(shape), (a, b)))
    if left == "self":
        return [*nodes, assign(out, "{0}", sums)]
    return [*nodes, assign(out, f"(float){literal(arguments['alpha'])} * {{0}} + {{1}}", sums, arguments["self"])]


def convolution(out: View, arguments: dict[str, Any]) -> list[Native] | None:
    """Of images, with no padding. Padding and gradients are written in terms of this, in decompose_convolutions.py."""
    if out.dtype not in DTYPES or len(out.shape) != 4 or arguments["groups"] != 1 or any(arguments["padding"]):
        return None
    nodes: list[Native] = []
    images, steps = as_words(arguments["input"], 1, nodes), (arguments["stride"], arguments["dilation"])
    if arguments["transposed"]:
        sums = spread(images, as_words(arguments["weight"], 0, nodes), out.shape, steps, nodes)
    else:
        sums = convolve(images, as_words(arguments["weight"], 1, nodes), out.shape, steps, nodes)
    sums = sums._replace(shape=out.shape)
    if (bias := arguments["bias"]) is None:
        return [*nodes, assign(out, "{0}", sums)]
    by_channel = bias._replace(shape=(*bias.shape, 1, 1), strides=(*bias.strides, 0, 0))
    return [*nodes, assign(out, "{0} + {1}", sums, by_channel)]


def convolve(images: View, weight: View, shape: tuple[int, ...], steps: Steps, nodes: list[Native]) -> View:
    """Rows and taps are taken in the order of memory, whatever the layout."""
    patches = patches_of(images, shape[2:], weight.shape[2:], *steps)
    rows, taps = patches.in_memory_order(range(3)), weight.in_memory_order(range(1, 4))
    patches, filters = patches.pick([*rows, *(dim + 2 for dim in taps)]), dense(weight.pick([*taps, 0]), LANES, nodes)
    sums = View.scratch((*patches.shape[:3], filters.shape[3]), torch.float32)
    nodes.append(Convolution(sums, (patches, filters)))
    return sums.pick([rows.index(0), 3, rows.index(1), rows.index(2)])


def spread(images: View, weight: View, shape: tuple[int, ...], steps: Steps, nodes: list[Native]) -> View:
    pixels, filters = dense(images.pick(CHANNELS_LAST), 1, nodes), dense(weight.pick(CHANNELS_LAST), LANES, nodes)
    pitch = (prod(filters.shape[1:]) // LANES | 1) * LANES  # at an even count of cache lines, rows evict each other
    apart = View.scratch((filters.shape[0], pitch), filters.dtype)
    apart = apart._replace(
        shape=filters.shape, strides=(pitch, *View.scratch(filters.shape[1:], filters.dtype).strides)
    )
    nodes.append(assign(apart, "{0}", filters))
    sums = View.scratch((shape[0], *shape[2:], filters.shape[3]), torch.float32).pick([0, 3, 1, 2])
    patches = patches_of(sums, images.shape[2:], weight.shape[2:], *steps).pick([0, 1, 2, 4, 5, 3])
    nodes.append(Spreading(patches, (pixels, apart)))
    return sums


def patches_of(images: View, grid: Sides, kernel: Sides, stride: Sides, dilation: Sides) -> View:
    """[image, down, across, channel, kernel's row, kernel's column]."""
    image, channel, down, right = images.strides
    return images._replace(
        shape=(images.shape[0], *grid, images.shape[1], *kernel),
        strides=(image, down * stride[0], right * stride[-1], channel, down * dilation[0], right * dilation[-1]),
    )


def dense(view: View, multiple: int, nodes: list[Native]) -> View:
    """Without gaps, and with the last dimension filled up with zeros to a multiple."""
    spare = -view.shape[-1] % multiple
    if view.is_dense() and not spare:
        return view
    copy = View.scratch((*view.shape[:-1], view.shape[-1] + spare), view.dtype)
    nodes += [assign(copy, "0")] * bool(spare) + [assign(copy._replace(shape=view.shape), "{0}", view)]
    return copy


def as_words(operand: View, dim: int, nodes: list[Native]) -> View:
    """In 32 bits. A CPU that multiplies bfloat16 takes two neighbours along the summed `dim` as one word."""
    if operand.dtype == torch.float32:
        return operand
    if operand.shape[dim] % 2 or not has_bfloat16_dot():
        nodes.append(assign(operand.scratch_like(torch.float32), "{0}", operand))
        return nodes[-1].out
    shape = tuple(size // 2 if d == dim else size for d, size in enumerate(operand.shape))
    strides = tuple(stride * 2 if d == dim else stride for d, stride in enumerate(operand.strides))
    if operand.strides[dim] == 1 and all(n % 2 == 0 for n in (operand.offset, *strides)):
        return View(operand.buffer, operand.offset // 2, shape, tuple(n // 2 for n in strides), torch.int32)
    even = operand._replace(shape=shape, strides=strides)
    odd = even._replace(offset=even.offset + operand.strides[dim])
    order = even.in_memory_order(range(len(shape)))
    if shape[dim] <= FEW_WORDS:  # A frame stack's channels go last, so that a patch has longer runs of neighbours.
        order.sort(key=lambda it: it == dim)
    nodes.append(assign(View.scratch_in_order(shape, order, torch.int32), "pair({0}, {1})", even, odd))
    return nodes[-1].out
