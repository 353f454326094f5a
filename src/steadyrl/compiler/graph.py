"""What a step is made of: memory, views of it, and the kinds of work that read and write them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any, NamedTuple

import torch

LANES = 16  # Floats in the widest vector.
ALIGNMENT = 64  # In bytes.


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class NotCompilable(Exception):
    """The step must run eagerly. The message gives the reason and the remedy."""


class NotRepeatable(NotCompilable):
    """The step does something else each time."""


@dataclass(eq=False)
class Buffer:
    """A block of memory: the storage of a tensor that outlives the step or, without one, scratch."""

    nbytes: int
    storage: torch.UntypedStorage | None = None
    per_thread: int = 0  # In a band: the bytes of it that each thread has to itself.


class View(NamedTuple):
    """A tensor's place in a buffer, counted in elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    reach: int | None = None  # In a gather or scatter: how far past each element an index may lead.
    per_part: int = 0  # In a band: how many bytes further on it lies in each part than in the one before.

    @staticmethod
    def scratch(shape: Sequence[int], dtype: torch.dtype) -> "View":
        strides = tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return View(Buffer(prod(shape) * dtype.itemsize), 0, tuple(shape), strides, dtype)

    @staticmethod
    def scratch_in_order(shape: Sequence[int], order: list[int], dtype: torch.dtype) -> "View":
        """Its dimensions lie in this order in memory."""
        return View.scratch([shape[dim] for dim in order], dtype).pick([order.index(dim) for dim in range(len(order))])

    def scratch_like(self, dtype: torch.dtype) -> "View":
        """Of the same shape, with its dimensions in the same order in memory."""
        return View.scratch_in_order(self.shape, self.in_memory_order(range(len(self.shape))), dtype)

    def in_memory_order(self, dims: Iterable[int]) -> list[int]:
        return sorted(dims, key=lambda dim: -(self.strides[dim] or inf) if self.shape[dim] > 1 else -inf)

    def is_dense(self) -> bool:
        packed = View.scratch(self.shape, self.dtype).strides
        return all(size == 1 or stride == wanted for size, stride, wanted in zip(self.shape, self.strides, packed))

    def pick(self, dims: Sequence[int]) -> "View":
        """Only these dimensions, in this order."""
        return self._replace(shape=tuple(self.shape[d] for d in dims), strides=tuple(self.strides[d] for d in dims))

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides)

    def span(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        last = self.offset + (self.reach or 0) + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides))
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    def overlaps(self, other: "View") -> bool:
        return self.buffer is other.buffer and self.span()[0] < other.span()[1] and other.span()[0] < self.span()[1]


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from views_in(item)


@dataclass
class Call:
    """A call of an ATen operator. Those that `lower` leaves as they are, PyTorch runs."""

    op: Any
    arguments: dict[str, Any]  # Every argument by its name in the schema, with views for tensors.
    results: list[View | None]
    writes: tuple[View, ...]
    grad_enabled: bool  # Some operators keep what their backward needs only if it is.

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple(views_in(list(self.arguments.values())))

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags


@dataclass
class Native:
    """Work that runs as C."""

    out: View
    reads: tuple[View, ...]

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)

    def with_views(self, views: Sequence[View]) -> Any:
        return replace(self, out=views[0], reads=tuple(views[1:]))


@dataclass
class Statement(Native):
    """out = expression, element by element. All views have one shape, and {0}, {1}, ... stand for the reads.

    A read with a reach stands for a pointer to its element. An `out` with one is written {0} elements further on.
    """

    expression: str
    is_exact: bool = False  # It only picks among values of its own type, so there is nothing to round.


def assign(out: View, expression: str, *reads: View) -> Statement:
    return Statement(out, tuple(view.broadcast(out.shape) for view in reads), expression)


@dataclass
class Reduction(Native):
    """Folds the one read along the dimensions in which `out`, broadcast to its shape, has a stride of 0."""

    start: str
    fold: str
    expression: str = "{0}"  # What is folded, of each element.


class Product(Native):
    """out[batch, m, n] = reads[0][batch, m, k] @ reads[1][batch, k, n], of float32, or of bfloat16 pairs as int32."""


class Convolution(Native):
    """A `Product` whose rows and depth have three dimensions each, so that reads[0] can be the patches of images.

    out[*rows, n] = reads[0][*rows, *taps] @ reads[1][*taps, n]. `out` and reads[1] are dense, and n is whole vectors.
    """


class Spreading(Native):
    """The transpose of a `Convolution`: out[*rows, *taps] += reads[0][*rows, k] @ reads[1][k, *taps].

    `out` is patches, which may overlap, of dense images that it first sets to zero. The last tap is whole vectors.
    reads[0] is dense, and so is each of the k rows of reads[1].
    """


@dataclass
class Loop:
    """Statements of one shape that run together, element by element."""

    statements: list[Statement]
    reads: tuple[View, ...] = ()  # What is loaded from memory,
    writes: tuple[View, ...] = ()  # and what is stored there.

    def with_each_view(self, change: Callable[[View], View]) -> "Loop":
        statements = [it.with_views([change(view) for view in it.writes + it.reads]) for it in self.statements]
        return Loop(statements, tuple(map(change, self.reads)), tuple(map(change, self.writes)))


Node = Call | Native | Loop


@dataclass
class Band:
    """Nodes that run one after another on a part of their rows, and then on the next. Their views are of the first."""

    nodes: list[Node]
    parts: int

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple(view for node in self.nodes for view in node.reads)

    @property
    def writes(self) -> tuple[View, ...]:
        return tuple(view for node in self.nodes for view in node.writes)


class Task(NamedTuple):
    node: Node | Band
    thread: int
    waits: list[int]  # For each thread: how many of the graph's tasks it must have got past.


@dataclass
class TaskGraph:
    """Nodes that each run whole on one thread, in an order in which a single thread could run them too."""

    tasks: list[Task]

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple(view for task in self.tasks for view in task.node.reads)

    @property
    def writes(self) -> tuple[View, ...]:
        return tuple(view for task in self.tasks for view in task.node.writes)


Launch = Node | Band | TaskGraph
