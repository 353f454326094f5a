"""Removes work that is done twice, and passes over memory that are not needed.

No layout and no element's arithmetic changes, so neither do the bits.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, TypeGuard

import torch

from steadyrl.compiler.graph import ALIGNMENT, Buffer, Call, Loop, Native, Node, Reduction, Statement, View
from steadyrl.compiler.pointwise import cast

Homes = dict[Buffer, tuple[Buffer, int]]  # Scratch that now lies in another buffer, from this byte on.


def simplify(nodes: list[Call | Native]) -> list[Call | Native]:
    return fold_into_reductions(drop_copies(drop_repeats(nodes)))


def movable_buffers(nodes: list[Any]) -> set[Buffer]:
    """The scratch that only C touches."""
    scratch = {view.buffer for node in nodes for view in node.writes if view.buffer.storage is None}
    return scratch - {view.buffer for node in nodes if isinstance(node, Call) for view in node.writes + node.reads}


def moved_view(view: View, homes: Homes) -> View:
    while view.buffer in homes:
        buffer, start = homes[view.buffer]
        view = view._replace(buffer=buffer, offset=view.offset + start // view.dtype.itemsize)
    return view


def moved(node: Any, homes: Homes) -> Any:
    if not any(view.buffer in homes for view in node.writes + node.reads):
        return node
    if isinstance(node, Loop):
        return node.with_each_view(partial(moved_view, homes=homes))
    return node.with_views([moved_view(view, homes) for view in node.writes + node.reads])


def drop_repeats(nodes: list[Call | Native]) -> list[Call | Native]:
    """Common subexpressions, such as the bfloat16 copy of a weight that is used twice."""
    writers = Counter(view.buffer for node in nodes for view in node.writes)
    movable, versions = movable_buffers(nodes), Counter[Buffer]()
    homes: Homes = {}
    known: dict[Any, Buffer] = {}
    kept = []
    for original in nodes:
        node = moved(original, homes)
        if isinstance(node, Native) and (out := node.out).buffer in movable and writers[out.buffer] == 1:
            work = type(node), *(value for name, value in vars(node).items() if name != "out")
            key = work, out.buffer.nbytes, out[1:], tuple(versions[view.buffer] for view in node.reads)
            if known.setdefault(key, out.buffer) is not out.buffer:
                homes[out.buffer] = known[key], 0
                continue
        versions.update(view.buffer for view in node.writes)
        kept.append(node)
    return kept


def drop_copies(nodes: list[Call | Native]) -> list[Call | Native]:
    """Makes a value in the place that it would be copied to, such as a gradient in the optimiser's flat vector."""
    movable, writes = movable_buffers(nodes), defaultdict[Buffer, list[tuple[int, View]]](list)
    for n, node in enumerate(nodes):
        for view in node.writes:
            writes[view.buffer].append((n, view))
    homes: Homes = {}
    kept = []
    for n, node in enumerate(nodes):
        if isinstance(node, Statement) and is_whole_copy(node):
            out, source = node.out, node.reads[0]
            is_final = all(when < n for when, _ in writes[source.buffer])
            is_alone = all(when == n or not view.overlaps(out) for when, view in writes[out.buffer])
            if is_final and is_alone and {out.buffer, source.buffer} <= movable and source.buffer not in homes:
                homes[source.buffer] = out.buffer, out.span()[0]
                continue
        kept.append(node)
    return [moved(node, homes) for node in kept]


def is_whole_copy(statement: Statement) -> bool:
    """Whether it copies all of a buffer, byte for byte, to an aligned place."""
    out = statement.out
    return (
        statement.expression in ("{0}", cast("{0}", out.dtype))
        and is_alike(out, source := statement.reads[0])
        and source.buffer.nbytes == prod(source.shape) * source.dtype.itemsize
        and source.pick(source.in_memory_order(range(len(source.shape)))).is_dense()
        and out.span()[0] % ALIGNMENT == 0
    )


def is_alike(one: View, other: View) -> bool:
    """Whether their elements are of one type and lie in one pattern."""
    steps = zip(one.shape, one.strides, other.strides)
    is_plain = one.reach is None and other.reach is None and (one.dtype, one.shape) == (other.dtype, other.shape)
    return is_plain and all(size == 1 or own == others for size, own, others in steps)


def fold_into_reductions(nodes: list[Call | Native]) -> list[Call | Native]:
    """A function of one tensor that is only summed, as the squares in a norm are, is never stored."""
    uses = Counter(view.buffer for node in nodes for view in node.writes + node.reads)
    kept = nodes[:1]
    for before, node in pairwise(nodes):
        if isinstance(node, Reduction) and is_unary(before) and node.reads == before.writes:
            out, source = before.out, before.reads[0]
            is_private = out.buffer.storage is None and uses[out.buffer] == 2
            if is_private and out.dtype == torch.float32 and is_alike(out, source) and not node.out.overlaps(source):
                kept[-1] = replace(node, reads=(source,), expression=cast(before.expression, out.dtype))
                continue
        kept.append(node)
    return kept


def is_unary(node: Call | Native) -> TypeGuard[Statement]:
    return isinstance(node, Statement) and len(node.reads) == 1


def views_of(node: Node) -> set[View]:
    """Its views, including those of a loop that never leave its registers."""
    return {view for it in (node.statements if isinstance(node, Loop) else [node]) for view in it.writes + it.reads}


def work_in_place(nodes: list[Node]) -> list[Node]:
    """A loop writes its result over an operand that nothing needs afterwards, which is still in the cache."""
    movable = movable_buffers(nodes)
    uses = [(view.buffer, n) for n, node in enumerate(nodes) for view in views_of(node)]
    first_use, last_use = dict(reversed(uses)), dict(uses)
    homes: Homes = {}
    for n, loop in enumerate(nodes):
        if not isinstance(loop, Loop) or not loop.statements[0].out.shape:
            continue
        views = Counter(view.buffer for view in views_of(loop))
        alone = [view for view in loop.reads + loop.writes if view.buffer in movable and views[view.buffer] == 1]
        spent = [view for view in alone if view not in loop.writes and last_use[view.buffer] == n]
        for out in (view for view in alone if view not in loop.reads and first_use[view.buffer] == n):
            if operand := next((view for view in spent if can_overwrite(loop, view, out)), None):
                spent.remove(operand)
                homes[out.buffer] = operand.buffer, 0
    return [moved(node, homes) for node in nodes]


def can_overwrite(loop: Loop, operand: View, out: View) -> bool:
    made = next(n for n, statement in enumerate(loop.statements) if statement.out == out)
    is_used_later = any(operand in views_of(statement) for statement in loop.statements[made + 1 :])
    fits = is_alike(operand, out) and (operand.offset, operand.buffer.nbytes) == (out.offset, out.buffer.nbytes)
    return fits and not is_used_later
