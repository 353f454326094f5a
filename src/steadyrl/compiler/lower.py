"""Turns ATen calls into statements, reductions and matrix products. What it does not know stays a call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch

from steadyrl.compiler.graph import Call, Native, Reduction, Statement, View, assign
from steadyrl.compiler.pointwise import ANY_TYPE, C_TYPES, FLOAT_ONLY, PICKS, PREDICATES, cast, literal
from steadyrl.compiler.products import convolution, product

Arguments = dict[str, Any]
Lowered = Sequence[Native] | None


def lower(calls: list[Call]) -> list[Call | Native]:
    nodes: list[Call | Native] = []
    for call in calls:
        lowered = lower_call(call)
        nodes += [call] if lowered is None else lowered
    return nodes


def lower_call(call: Call) -> Lowered:
    name = call.op.name().removeprefix("aten::").partition(".")[0].removesuffix("_")
    if name not in LOWERINGS or any(v.dtype not in C_TYPES or 0 in v.shape for v in call.reads + call.writes):
        return None
    out = call.writes[0]
    inputs = Call(call.op, call.arguments | {"out": None}, [], (), False).reads
    is_pointwise = name in PREDICATES or name in ANY_TYPE or name in FLOAT_ONLY
    if not any(out.overlaps(view) and not (is_pointwise and view == out) for view in inputs):
        return LOWERINGS[name](out, call.arguments)
    result = View.scratch(out.shape, out.dtype)  # Or an input would be overwritten before it is read.
    nodes = LOWERINGS[name](result, call.arguments)
    return nodes and [*nodes, assign(out, "{0}", result)]


def pointwise(name: str, out: View, arguments: Arguments) -> Lowered:
    entry = PREDICATES.get(name) or ANY_TYPE.get(name) or FLOAT_ONLY[name]
    dtype = promoted(arguments["self"], arguments.get("other", False)) if name in PREDICATES else out.dtype
    if name in FLOAT_ONLY and not dtype.is_floating_point:
        return None
    expression = entry if isinstance(entry, str) else entry(arguments)
    if expression is None:
        return None
    reads: list[View] = []
    operands = {}
    for key, value in arguments.items():
        if f"{{{key}}}" not in expression:
            continue
        if isinstance(value, View):
            operand = f"{{{len(reads)}}}"
            reads.append(value)
        else:
            operand = literal(value)
        if dtype == torch.bfloat16 and (name in PREDICATES or name == "pow"):  # These round their numbers first.
            operand = f"round_bfloat16({operand})"
        operands[key] = operand if key in ("condition", "mask") else cast(operand, dtype)
    is_exact = name in PICKS and bool(reads) and all(view.dtype in (out.dtype, torch.bool) for view in reads)
    return [replace(assign(out, expression.format(**operands), *reads), is_exact=is_exact)]


def promoted(*operands: Any) -> torch.dtype:
    return torch.result_type(
        *(torch.empty([0] * len(x.shape), dtype=x.dtype) if isinstance(x, View) else x for x in operands)
    )


def reduction(fold: str, start: float, out: View, arguments: Arguments) -> Lowered:
    source, dims = arguments["self"], arguments.get("dim")
    rank = len(source.shape)
    if dims == [] and fold in ("ALL", "ANY"):  # To these two it means no dimension; to the others, every one.
        return None
    folded = {dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
    kept = [dim for dim in range(rank) if dim not in folded]
    strides = dict(zip(range(rank) if len(out.shape) == rank else kept, out.strides))
    spread = out._replace(shape=source.shape, strides=tuple(strides[d] if d in kept else 0 for d in range(rank)))
    if abs(start) == inf and not out.dtype.is_floating_point:
        limits: Any = torch.iinfo(torch.uint8 if out.dtype == torch.bool else out.dtype)
        start = limits.max if start > 0 else limits.min
    return [Reduction(spread, (source,), literal(start), fold)]


def offsets(index: View, source: View, dim: int, wrap: bool = False) -> Statement:
    """How many elements of memory each index leads along a dimension of `source`."""
    size = source.shape[dim]
    position = f"{{0}} < 0 ? {{0}} + {size} : {{0}}" if wrap else "{0}"
    return assign(View.scratch(index.shape, torch.int64), f"CHECKED({position}, {size}) * {source.strides[dim]}", index)


def look_up(out: View, source: View, dim: int, indices: list[View], wrap: bool = False) -> Lowered:
    """source[:, ..., *indices], with the first index at `dim`."""
    end = dim + len(indices)
    steps = [offsets(index, source, dim + n, wrap) for n, index in enumerate(indices)]
    index_rank, trailing = len(out.shape) - len(source.shape) + len(indices), len(source.shape) - end
    table = source._replace(
        shape=out.shape,
        strides=source.strides[:dim] + (0,) * index_rank + source.strides[end:],
        reach=sum((source.shape[d] - 1) * source.strides[d] for d in range(dim, end)),
    )
    moves = [
        s.out._replace(shape=s.out.shape + (1,) * trailing, strides=s.out.strides + (0,) * trailing) for s in steps
    ]
    total = " + ".join(f"{{{n + 1}}}" for n in range(len(moves)))
    return [*steps, assign(out, f"VALUE({{0}}[{total}])", table, *moves)]


def index(out: View, arguments: Arguments) -> Lowered:
    dims = [dim for dim, index in enumerate(arguments["indices"]) if index is not None]
    if dims[-1] - dims[0] >= len(dims):
        return None
    return look_up(out, arguments["self"], dims[0], [arguments["indices"][dim] for dim in dims], wrap=True)


def index_select(out: View, arguments: Arguments) -> Lowered:
    source = arguments["self"]
    return look_up(out, source, arguments["dim"] % len(source.shape), [arguments["index"]]) if source.shape else None


def along(table: View, dim: int, shape: tuple[int, ...]) -> View:
    strides = list(table.strides)
    strides[dim] = 0
    return table._replace(shape=shape, strides=tuple(strides), reach=(table.shape[dim] - 1) * table.strides[dim])


def gather(out: View, arguments: Arguments) -> Lowered:
    source, dim = arguments["self"], arguments["dim"]
    if not source.shape or not out.shape:
        return None
    step = offsets(arguments["index"], source, dim)
    return [step, assign(out, "VALUE({0}[{1}])", along(source, dim, out.shape), step.out)]


def scatter(add: bool, out: View, arguments: Arguments) -> Lowered:
    index, dim, source = arguments["index"], arguments["dim"], arguments.get("src")
    if "reduce" in arguments or not out.shape or not index.shape or (source and not source.shape):
        return None
    step, table = offsets(index, out, dim), along(out, dim, index.shape)
    reads = (step.out, table, source._replace(shape=index.shape)) if source else (step.out,)
    value = "VALUE({1}[{0}]) + {2}" if add else "{2}" if source else literal(arguments["value"])
    return [assign(out, "{0}", arguments["self"]), step, Statement(table, reads, value)]


LOWERINGS: dict[str, Callable[[View, Arguments], Lowered]] = {
    **{name: partial(pointwise, name) for name in PREDICATES | ANY_TYPE | FLOAT_ONLY},
    "sum": partial(reduction, "SUM", 0),
    "amax": partial(reduction, "MAX", -inf),
    "amin": partial(reduction, "MIN", inf),
    "all": partial(reduction, "ALL", 1),
    "any": partial(reduction, "ANY", 0),
    "index": index,
    "index_select": index_select,
    "embedding": lambda out, arguments: look_up(out, arguments["weight"], 0, [arguments["indices"]]),
    "gather": gather,
    "scatter": partial(scatter, False),
    "scatter_add": partial(scatter, True),
    "mm": partial(product, "self", "mat2"),
    "bmm": partial(product, "self", "mat2"),
    "addmm": partial(product, "mat1", "mat2"),
    "baddbmm": partial(product, "batch1", "batch2"),
    "convolution": convolution,
}
