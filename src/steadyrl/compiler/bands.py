"""Runs chains of nodes a few rows at a time, so that what passes between them stays in one core's cache.

No element's arithmetic changes, so the bits are the same however the rows are parted.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from steadyrl.compiler.graph import Band, Buffer, Call, Loop, Node, Product, Reduction, View, aligned

FITS_THE_CACHE = 1 << 19  # Bytes that one part may touch. A 64th of that would not be worth its launches.
WORTH_PARTING = 1 << 15  # Elements in the largest view of a chain's first node.
LEAST_PRODUCT_ROWS = 16  # A part with fewer might count as narrow in matmul.c, and be summed in another order.


def band(nodes: list[Node], threads: int) -> list[Node | Band]:
    """A chain stays open, independent of the others, until a node that cannot join it depends on it."""
    users = users_of(nodes)
    result: list[Node | Band] = []
    chains: list[Chain] = []
    for node in nodes:
        alone = Chain(node, threads)
        needed = [chain for chain in chains if isinstance(node, Call) or chain.dependencies(alone)]
        home = next((chain for chain in reversed(needed) if chain.can_take(alone)), None)
        for chain in (chain for chain in needed if chain is not home):
            chains.remove(chain)
            result += chain.closed(users)
        if home:
            home.take(alone)
        elif alone.most_parts > 1 and max(prod(view.shape) for view in node.writes + node.reads) >= WORTH_PARTING:
            chains.append(alone)
        else:
            result.append(node)
    return result + [node for chain in chains for node in chain.closed(users)]


class Use(NamedTuple):
    view: View
    is_written: bool
    is_sliced: bool  # Each part keeps to its own equal slice of the buffer.


class Chain:
    """Nodes whose rows can be cut into any divisor of `most_parts`, such that no part needs another's results."""

    def __init__(self, node: Node, threads: int) -> None:
        self.nodes, self.threads, self.most_parts = [node], threads, most_parts(node, threads)
        self.uses: dict[Buffer, list[Use]] = defaultdict(list)
        for n, view in enumerate(node.writes + node.reads):
            is_cut = self.most_parts > 1 and (isinstance(node, Loop) or n < 2)
            self.uses[view.buffer].append(Use(view, n < len(node.writes), is_cut and slices(view, row_dim(node))))

    def dependencies(self, later: "Chain") -> list[tuple[Use, Use]]:
        """The pairs of uses whose order matters."""
        return [
            (own, other)
            for buffer in self.uses.keys() & later.uses.keys()
            for own, other in product(self.uses[buffer], later.uses[buffer])
            if (own.is_written or other.is_written) and own.view.overlaps(other.view)
        ]

    def can_take(self, later: "Chain") -> bool:
        is_row_by_row = all(own.is_sliced and other.is_sliced for own, other in self.dependencies(later))
        return is_row_by_row and gcd(self.most_parts, later.most_parts) >= max(2, self.parts())

    def take(self, later: "Chain") -> None:
        self.nodes += later.nodes
        self.most_parts = gcd(self.most_parts, later.most_parts)
        for buffer, uses in later.uses.items():
            self.uses[buffer] += uses

    def parts(self) -> int:
        """Of the counts that the threads can share about evenly, the least that fits the cache, or else the most."""
        size = sum(buffer.nbytes for buffer, uses in self.uses.items() if any(use.is_sliced for use in uses))
        possible = range(1, min(self.most_parts, 64 * size // FITS_THE_CACHE) + 1)
        counts = [n for n in possible if self.most_parts % n == 0 and (n % self.threads == 0 or n > 4 * self.threads)]
        return next((n for n in counts if size <= n * FITS_THE_CACHE), max(counts, default=1))

    def closed(self, users: Counter[Buffer]) -> list[Node | Band]:
        """Scratch that no other node uses shrinks to one slice for each thread."""
        if len(self.nodes) < 2 or (parts := self.parts()) < 2:
            return [*self.nodes]
        private = {}
        for buffer, count in users_of(self.nodes).items():
            if buffer.storage is None and count == users[buffer] and all(use.is_sliced for use in self.uses[buffer]):
                size = aligned(buffer.nbytes // parts)
                private[buffer] = Buffer(size * self.threads, per_thread=size)
        return [Band([first_part(node, parts, private) for node in self.nodes], parts)]


def users_of(nodes: list[Node]) -> Counter[Buffer]:
    return Counter(buffer for node in nodes for buffer in {view.buffer for view in node.writes + node.reads})


def row_dim(node: Node) -> int:
    """The dimension that is cut: in all views of a loop, and in the result and first operand of any other node."""
    return 1 if isinstance(node, Product) else 0


def most_parts(node: Node, threads: int) -> int:
    if isinstance(node, Call) or not node.writes or not (out := node.writes[0]).shape or out.reach is not None:
        return 1
    if isinstance(node, Product):  # Each part packs all of the right matrix again, so there is only one a thread.
        batches, rows, columns = out.shape
        is_tall = batches == 1 and 2 * rows >= columns and rows >= LEAST_PRODUCT_ROWS * threads
        return gcd(rows, threads) if is_tall else 1
    if isinstance(node, Reduction):  # A lone row would be summed in another order.
        return out.shape[0] // 2 if out.strides[0] and out.shape[0] % 2 == 0 else 1
    return out.shape[0]


def slices(view: View, dim: int) -> bool:
    """Whether each index along `dim` keeps to its own equal slice of the whole buffer."""
    pitch = view.strides[dim] * view.dtype.itemsize
    return view.shape[dim] * pitch == view.buffer.nbytes and resized(view, dim, 1).span()[1] <= pitch


def resized(view: View, dim: int, size: int) -> View:
    return view._replace(shape=(*view.shape[:dim], size, *view.shape[dim + 1 :]))


def first_part(node: Node, parts: int, private: dict[Buffer, Buffer]) -> Node:
    dim = row_dim(node)

    def cut(view: View) -> View:
        view = resized(view, dim, view.shape[dim] // parts)
        if view.buffer in private:
            return view._replace(buffer=private[view.buffer])
        return view._replace(per_part=view.shape[dim] * view.strides[dim] * view.dtype.itemsize)

    if isinstance(node, Loop):
        return node.with_each_view(cut)
    assert not isinstance(node, Call)
    return replace(node, out=cut(node.out), reads=(cut(node.reads[0]), *node.reads[1:]))
