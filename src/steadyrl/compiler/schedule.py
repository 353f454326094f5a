"""Drops dead work, lays narrow scratch out for vectors, and fuses statements into loops."""

from collections import defaultdict

import torch

from steadyrl.compiler.graph import LANES, Buffer, Call, Convolution, Loop, Native, Node, Spreading, Statement, View
from steadyrl.compiler.simplify import simplify, work_in_place

LONGEST_LOOP = 64  # In statements. Longer loops compile slowly, and run out of registers.


def schedule(nodes: list[Call | Native]) -> list[Node]:
    fused = fuse(simplify(turn_narrow_buffers(drop_dead(nodes))))
    choose_loads_and_stores(fused)
    return work_in_place(fused)


def drop_dead(nodes: list[Call | Native]) -> list[Call | Native]:
    needed: set[Buffer] = set()
    live = []
    for node in reversed(nodes):
        matters = any(view.buffer.storage is not None or view.buffer in needed for view in node.writes)
        if matters or (isinstance(node, Call) and node.is_random):  # Later draws depend on this one.
            live.append(node)
            needed.update(view.buffer for view in node.reads)
    return live[::-1]


def turn_narrow_buffers(nodes: list[Call | Native]) -> list[Call | Native]:
    """Stores scratch such as [256, 2] logits column by column, so that loops over it run along the batch."""
    uses: dict[Buffer, list[View]] = defaultdict(list)
    for node in nodes:
        for view in node.writes + node.reads:
            uses[view.buffer].append(view)
    fixed = {view.buffer for node in nodes if isinstance(node, Call | Spreading) for view in node.writes + node.reads}
    fixed |= {view.buffer for node in nodes if isinstance(node, Convolution) for view in (node.out, node.reads[1])}
    patches = [node.reads[0] for node in nodes if isinstance(node, Convolution)]
    fixed |= {view.buffer for view in patches if view.dtype == torch.int32}  # `as_words` has laid these out.
    moved: dict[View, View] = {}
    for buffer, views in uses.items():
        first = views[0]
        width = min((step for size, step in zip(first.shape, first.strides) if size > 1 and step > 1), default=LANES)
        height, rest = divmod(buffer.nbytes, width * first.dtype.itemsize)
        if buffer.storage is None and buffer not in fixed and width < min(LANES, height) and not rest:
            turned = {view: new for view in views if view.dtype == first.dtype and (new := turn(view, height, width))}
            if len(turned) == len(set(views)):
                moved |= turned
    return [n if isinstance(n, Call) else n.with_views([moved.get(v, v) for v in n.writes + n.reads]) for n in nodes]


def turn(view: View, height: int, width: int) -> View | None:
    """The view after its [height, width] buffer is transposed, if strides can still describe it."""
    row, column = divmod(view.offset, width)
    last_column = column + sum((size - 1) * (stride % width) for size, stride in zip(view.shape, view.strides))
    if view.reach is not None or last_column >= width:
        return None
    strides = tuple(stride // width + stride % width * height for stride in view.strides)
    return view._replace(offset=row + column * height, strides=strides)


def in_memory_order(statement: Statement) -> Statement:
    out = statement.out
    dims = sorted((dim for dim, size in enumerate(out.shape) if size > 1), key=lambda dim: -out.strides[dim])
    return statement.with_views([view.pick(dims) for view in (out, *statement.reads)])


def fuse(nodes: list[Call | Native]) -> list[Node]:
    """Puts each statement in the latest loop of its shape, unless work that it depends on comes after that loop.

    Every other slot is for scalars, which run as early as they can, so as not to split the loop that needs them.
    """
    slots: list[Node] = [Loop([])]
    latest: dict[tuple[int, ...], int] = {}
    read: dict[Buffer, dict[View, int]] = defaultdict(dict)  # The last slot to read each view,
    written: dict[Buffer, dict[View, int]] = defaultdict(dict)  # and to write it.

    def first_slot(views: tuple[View, ...], earlier: dict[Buffer, dict[View, int]]) -> int:
        # Within a loop, two statements may touch the same memory only element for element.
        clashes = ((view, *use) for view in views for use in earlier[view.buffer].items() if view.overlaps(use[0]))
        return max((slot + (view != other) for view, other, slot in clashes), default=0)

    for node in nodes:
        slot = len(slots)
        if isinstance(node, Statement):
            node = in_memory_order(node)
        if isinstance(node, Statement) and node.out.reach is None:
            earliest = max(first_slot(node.reads + node.writes, written), first_slot(node.writes, read))
            choice = latest.get(node.out.shape, -1) if node.out.shape else earliest + earliest % 2
            loop = slots[choice] if earliest <= choice < len(slots) else None
            if isinstance(loop, Loop) and (len(loop.statements) < LONGEST_LOOP or not node.out.shape):
                slot = choice
                loop.statements.append(node)
            latest[node.out.shape] = slot
        if slot == len(slots):
            slots += [Loop([node]) if isinstance(node, Statement) else node, Loop([])]
        for uses, views in ((read, node.reads), (written, node.writes)):
            for view in views:
                uses[view.buffer][view] = max(slot, uses[view.buffer].get(view, 0))
    return [node for node in slots if not isinstance(node, Loop) or node.statements]


def choose_loads_and_stores(nodes: list[Node]) -> None:
    """A value made and used within one loop stays in a register."""
    needed: set[Buffer] = set()
    for node in reversed(nodes):
        if isinstance(node, Loop):
            loads: dict[View, None] = {}
            made: dict[View, None] = {}
            for statement in node.statements:
                loads |= {view: None for view in statement.reads if view not in made}
                made[statement.out] = None
            node.reads = tuple(loads)
            node.writes = tuple(view for view in made if view.buffer.storage is not None or view.buffer in needed)
        needed.update(view.buffer for view in node.reads)
