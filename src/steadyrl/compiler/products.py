"""Lowers matrix products and convolutions, and lays out their operands as matmul.c and convolve.c take them."""

from typing import Any

import torch

from steadyrl.compiler.build import has_bfloat16_dot
from steadyrl.compiler.graph import LANES, Convolution, Native, Product, View, assign
from steadyrl.compiler.pointwise import literal

DTYPES = torch.float32, torch.bfloat16


def product(left: str, right: str, out: View, arguments: dict[str, Any]) -> list[Native] | None:
    if out.dtype not in DTYPES or arguments.get("beta", 1) != 1:
        return None
    a, b = (
        view if len(view.shape) == 3 else view.broadcast((1, *view.shape))
        for view in (arguments[left], arguments[right])
    )
    nodes: list[Native] = []
    a, b = as_words(a, 2, nodes), as_words(b, 1, nodes)
    shape = (*a.shape[:2], b.shape[2])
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
    is_plain = len(out.shape) == 4 and arguments["groups"] == 1 and not arguments["transposed"]
    if out.dtype not in DTYPES or not is_plain or any(arguments["padding"]):
        return None
    nodes: list[Native] = []
    images, weight = as_words(arguments["input"], 1, nodes), as_words(arguments["weight"], 1, nodes)
    image, channel, down, right = images.strides
    stride, dilation = arguments["stride"], arguments["dilation"]
    patches = images._replace(
        shape=(out.shape[0], *out.shape[2:], *weight.shape[1:]),
        strides=(image, down * stride[0], right * stride[-1], channel, down * dilation[0], right * dilation[-1]),
    )
    rows, taps = patches.in_memory_order(range(3)), weight.in_memory_order(range(1, 4))
    patches, filters = patches.pick([*rows, *(dim + 2 for dim in taps)]), whole_vectors(weight.pick([*taps, 0]), nodes)
    sums = View.scratch((*patches.shape[:3], filters.shape[3]), torch.float32)
    nodes.append(Convolution(sums, (patches, filters)))
    sums = sums.pick([rows.index(0), 3, rows.index(1), rows.index(2)])._replace(shape=out.shape)
    if (bias := arguments["bias"]) is None:
        return [*nodes, assign(out, "{0}", sums)]
    return [
        *nodes,
        assign(out, "{0} + {1}", sums, bias._replace(shape=(*bias.shape, 1, 1), strides=(*bias.strides, 0, 0))),
    ]


def whole_vectors(filters: View, nodes: list[Native]) -> View:
    """Dense, and filled up with zeros along the last dimension."""
    spare = -filters.shape[-1] % LANES
    if filters.is_dense() and not spare:
        return filters
    dense = View.scratch((*filters.shape[:-1], filters.shape[-1] + spare), filters.dtype)
    nodes += [assign(dense, "0")] * bool(spare) + [assign(dense._replace(shape=filters.shape), "{0}", filters)]
    return dense


def as_words(operand: View, dim: int, nodes: list[Native]) -> View:
    """In 32 bits. Where the CPU multiplies bfloat16, it takes each two neighbours along the summed `dim` as one word."""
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
    nodes.append(assign(even.scratch_like(torch.int32), "pair({0}, {1})", even, odd))
    return nodes[-1].out
