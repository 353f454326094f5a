"""Writes the C of a loop or a reduction. It names no address, so equal work shares one kernel."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import torch

from steadyrl.compiler.graph import LANES, Loop, Reduction, View
from steadyrl.compiler.pointwise import C_TYPES, cast

SHARED_FROM = 32_768  # Fewer elements than this are not worth waking a thread for.


class Axis(NamedTuple):
    counter: str
    size: int
    strides: tuple[int, ...]  # One for each view.

    def loop(self) -> str:
        return f"for (i64 {self.counter} = 0; {self.counter} < {self.size}; {self.counter}++)"


def axes_of(views: Sequence[View], dims: Iterable[int], prefix: str) -> list[Axis]:
    """At least one axis that runs over `dims`. Neighbours that every view steps through evenly are merged."""
    axes: list[Axis] = []
    for dim in dims:
        size, strides = views[0].shape[dim], tuple(view.strides[dim] for view in views)
        if axes and axes[-1].strides == tuple(stride * size for stride in strides):
            size *= axes.pop().size
        axes.append(Axis(f"{prefix}{len(axes)}", size, strides))
    return axes or [Axis(prefix, 1, (0,) * len(views))]


def position(axes: Sequence[Axis], operand: int) -> str:
    return " + ".join(f"{axis.counter} * {axis.strides[operand]}" for axis in axes if axis.strides[operand]) or "0"


def function(views: Sequence[View], lines: list[str]) -> str:
    """The body of `int kernel(void **arguments)`, which returns whether an index was out of range."""
    pointers = [f"{C_TYPES[view.dtype][0]} *p{n} = arguments[{n}];" for n, view in enumerate(views)]
    return "\n".join(["{", *pointers, "int failed = 0;", *lines, "return failed;", "}"])


def stored(value: str, dtype: torch.dtype) -> str:
    return f"to_bfloat16({value})" if dtype == torch.bfloat16 else value


def emit_loop(loop: Loop, threads: int) -> tuple[str, list[View]]:
    """The kernel, and the views whose addresses it takes."""
    views = list(dict.fromkeys(loop.reads + loop.writes))
    first = loop.statements[0].out
    if not loop.writes:
        return function([], []), []
    axes = axes_of(views, range(len(first.shape)), "i")
    # Vectors run along the last axis, or along the one before it if the last is so short that it can be unrolled.
    split = len(axes) - (2 if len(axes) > 1 and axes[-1].size <= 4 and axes[-2].size >= LANES else 1)
    outer, inner = axes[:split], axes[split:]
    hoisted: list[str] = []
    body: list[str] = []
    values: dict[View, str] = {}
    for n, view in enumerate(loop.reads):
        values[view] = f"x{n}" if view.reach is None else f"(p{n} + {position(axes, n)})"
        if view.reach is None:
            load = f"{C_TYPES[view.dtype][1]} x{n} = VALUE(p{n}[{position(axes, n)}]);"
            (body if any(axis.strides[n] for axis in inner) else hoisted).append(load)
    for n, statement in enumerate(loop.statements):
        dtype = statement.out.dtype
        value = cast(statement.expression.format(*(values[view] for view in statement.reads)), dtype)
        rounded = "round_bfloat16" * (dtype == torch.bfloat16 and not statement.is_exact)
        body.append(f"{C_TYPES[dtype][1]} y{n} = {rounded}({value});")
        values[statement.out] = f"y{n}"
    is_scatter = first.reach is not None
    for view in loop.writes:
        n = views.index(view)
        body.append(f"p{n}[{position(axes, n)}{' + x0' * is_scatter}] = {stored(values[view], view.dtype)};")

    checks = " reduction(|:failed)" * any("CHECKED" in statement.expression for statement in loop.statements)
    is_shared = threads > 1 and prod(first.shape) >= SHARED_FROM and not is_scatter
    shared = f"parallel for{'' if outer else ' simd'} num_threads({threads}){checks}"
    lines = [f"OMP({shared})"] if is_shared and outer else []
    lines += [*(axis.loop() for axis in outer), "{", *hoisted]
    if not is_scatter and inner[0].size > 1:
        lines.append(f"OMP({shared})" if is_shared and not outer else f"OMP(simd{checks})")
    lines += [inner[0].loop(), *(f"UNROLL {axis.loop()}" for axis in inner[1:]), "{", *body, "}", "}"]
    return function(views, lines), views


def emit_reduction(node: Reduction, threads: int) -> tuple[str, list[View]]:
    """Keeps a row of running totals, so that the order of additions is fixed by the source and not by the compiler."""
    out, source = views = [node.out, node.reads[0]]
    dims = sorted((dim for dim, size in enumerate(source.shape) if size > 1), key=lambda dim: -source.strides[dim])
    kept = axes_of(views, [dim for dim in dims if out.strides[dim]], "i")
    folded = axes_of(views, [dim for dim in dims if not out.strides[dim]], "r")
    # The totals lie along the last folded axis, to be folded themselves at the end, or along the last kept one.
    across = folded[-1].size >= LANES and (kept[-1].size == 1 or folded[-1].strides[1] < kept[-1].strides[1])
    axis = folded.pop() if across else kept.pop()
    width = (4 * LANES if axis.size >= 1024 else LANES) if across else min(axis.size, 8 * LANES)
    whole, rest = axis.size - axis.size % width, axis.size % width
    counted = [*kept, *folded, axis._replace(counter="(block + j)")]
    element = node.expression.format(f"VALUE(p1[{position(counted, 1)}])")
    element = f"({element} != 0)" if node.fold in ("ALL", "ANY") else cast(element, out.dtype)
    rounded = "round_bfloat16" * (out.dtype == torch.bfloat16)
    start = f"{C_TYPES[out.dtype][1]} total[{width}]; for (int j = 0; j < {width}; j++) total[j] = {node.start};"
    folds = " ".join(axis.loop() for axis in folded)
    blocks = f"for (i64 block = 0; block < {whole}; block += {width})"

    def add(count: int) -> str:
        return f"OMP(simd) for (i64 j = 0; j < {count}; j++) total[j] = {node.fold}(total[j], {element});"

    def store(count: int, axes: list[Axis]) -> str:
        result = stored(f"{rounded}(total[j])", out.dtype)
        return f"OMP(simd) for (i64 j = 0; j < {count}; j++) p0[{position(axes, 0)}] = {result};"

    if across:
        body = [start, folds, "{", blocks, "{", add(width), "}", f"i64 block = {whole};", add(rest), "}"]
        body += [f"for (int j = 1; j < {width}; j++) total[0] = {node.fold}(total[0], total[j]);", store(1, kept)]
    else:
        body = [blocks, "{", start, folds, "{", add(width), "}", store(width, counted), "}"]
        body += [f"i64 block = {whole};", start, folds, "{", add(rest), "}", store(rest, counted)] * bool(rest)
    is_shared = threads > 1 and prod(source.shape) >= SHARED_FROM and (not kept or kept[0].size > 1)
    lines = [f"OMP(parallel for num_threads({threads}))"] * is_shared
    return function(views, [*lines, *(axis.loop() for axis in kept), "{", *body, "}"] if kept else lines + body), views
