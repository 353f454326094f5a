"""Gives scratch its addresses, and joins kernels and the calls left to PyTorch into one callable."""

import ctypes
from array import array
from bisect import insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
import torch

from steadyrl.compiler.build import build, has_amx
from steadyrl.compiler.emit import emit_loop, emit_reduction
from steadyrl.compiler.graph import (
    ALIGNMENT,
    Band,
    Buffer,
    Call,
    Convolution,
    Launch,
    Loop,
    Node,
    Product,
    Reduction,
    Spreading,
    TaskGraph,
    View,
    aligned,
)
from steadyrl.compiler.record import tensors_in

PARTS = 2  # The kernels are split into this many libraries, to be compiled side by side.
OUT_OF_RANGE = "index out of range in a compiled step. Run it eagerly to see where."
_COPY_WORDS = 6
Words = list[int | View]  # A view stands for its address.
AnyProduct = Product | Convolution | Spreading
SOURCES: dict[type, str] = {Product: "matmul.c", Convolution: "convolve.c", Spreading: "spread.c"}


class Arena:
    """One block of memory, in which buffers that are never needed at the same time share a place."""

    def __init__(self, nodes: Sequence[Launch]) -> None:
        last_use = {view.buffer: n for n, node in enumerate(nodes) for view in node.reads + node.writes}
        self.places: dict[Buffer, int] = {}
        taken: list[tuple[int, int, int]] = []  # Start, end and last use, in the order of memory.
        for n, node in enumerate(nodes):
            taken = [block for block in taken if block[2] >= n]
            for buffer in (view.buffer for view in node.reads + node.writes):
                if buffer.storage is None and buffer not in self.places:
                    size, place = aligned(buffer.nbytes), 0
                    for start, end, _ in taken:
                        if start - place >= size:
                            break
                        place = end
                    self.places[buffer] = place
                    insort(taken, (place, place + size, last_use[buffer]))
        size = max((place + buffer.nbytes for buffer, place in self.places.items()), default=0)
        block = np.full(size + ALIGNMENT, 0, np.uint8)  # Unlike PyTorch, NumPy asks for huge pages.
        self.arena = torch.from_numpy(block[-block.ctypes.data % ALIGNMENT :]).untyped_storage()
        self.buffers = list(last_use)  # Keeps the outside tensors' memory alive.
        self._tables: list[np.ndarray] = []

    def locate(self, view: View) -> tuple[torch.UntypedStorage, int]:
        if view.buffer.storage is not None:
            return view.buffer.storage, view.offset
        return self.arena, self.places[view.buffer] // view.dtype.itemsize + view.offset

    def address(self, view: View) -> int:
        storage, offset = self.locate(view)
        return storage.data_ptr() + offset * view.dtype.itemsize

    def offsets(self, view: View) -> int:
        """The address of a new table of where each of the view's elements lies."""
        self._tables.append(np.array(view.strides, np.int64) @ np.indices(view.shape).reshape(len(view.shape), -1))
        return self._tables[-1].ctypes.data

    def tensors(self, value: Any) -> Any:
        if isinstance(value, View):
            return torch.empty(0, dtype=value.dtype, device="cpu").set_(*self.locate(value), value.shape, value.strides)
        return [self.tensors(item) for item in value] if isinstance(value, list) else value


@dataclass
class CompiledStep:
    segments: list[Callable[[], Any]]
    memory: Arena

    def __call__(self) -> None:
        for segment in self.segments:
            if segment():
                raise IndexError(OUT_OF_RANGE)


class NativeProgram(CompiledStep):
    """A compiled step that leaves nothing to PyTorch, so that it can run many times in one call."""

    def __init__(self, library: Any, launches: ctypes.Array, memory: Arena) -> None:
        super().__init__([partial(library.replay, launches)], memory)
        word, address = ctypes.c_int64, ctypes.c_void_p
        signature = ctypes.CFUNCTYPE(word, address, word, word, address, word, word, address)
        self._repeat = partial(signature(("repeat", library)), launches)

    def repeat(self, runs: range, copies_in: list[int], copies_out: list[int], done: int) -> range:
        """The runs that were done. Copies are the words of kernel.h's `Copy`, and `done` is a flag's address or 0."""
        copies = array("q", copies_in + copies_out)
        inputs, count = len(copies_in) // _COPY_WORDS, len(copies) // _COPY_WORDS
        if (stop := self._repeat(runs.start, runs.stop, copies.buffer_info()[0], inputs, count, done)) < 0:
            raise IndexError(OUT_OF_RANGE)
        return range(runs.start, stop)


def link(nodes: Sequence[Launch], threads: int) -> CompiledStep:
    memory = Arena(nodes)
    plain = plain_nodes(nodes, threads)
    kernels = {
        id(node): emit_loop(node, own_threads) if isinstance(node, Loop) else emit_reduction(node, own_threads)
        for node, own_threads in plain
        if isinstance(node, Loop | Reduction)
    }
    bodies = list(dict.fromkeys(body for body, _ in kernels.values()))
    products = list(dict.fromkeys(source_of(node) for node, _ in plain if isinstance(node, AnyProduct)))
    library, functions, libraries = load_functions(bodies, products, threads)

    def launch(node: Launch, threads: int) -> Words:
        words: Words
        if isinstance(node, TaskGraph):
            function, words = address_of(library.task_graph), [threads, len(node.tasks)]
            words += [word for task in node.tasks for word in (task.thread, *task.waits, *launch(task.node, 1))]
        elif isinstance(node, Band):
            inner = [*(word for own in node.nodes for word in launch(own, 1)), 0]
            function, words = address_of(library.band), [threads, node.parts, len(inner), *inner]
            words += [word.per_part if isinstance(word, View) else 0 for word in inner]
            words += [word.buffer.per_thread if isinstance(word, View) else 0 for word in inner]
        elif isinstance(node, AnyProduct):
            function = address_of(libraries[source_of(node)][type(node).__name__.lower()])
            words = [*product_arguments(node, memory), threads]
        else:
            body, views = kernels[id(node)]
            function, words = functions[body], [*views]
        return [function, len(words), *words]

    def launches(group: Iterable[Launch]) -> ctypes.Array:
        words = [*(word for node in group for word in launch(node, threads)), 0]
        return (ctypes.c_int64 * len(words))(*(memory.address(it) if isinstance(it, View) else it for it in words))

    if not any(isinstance(node, Call) for node in nodes):
        return NativeProgram(library, launches(nodes), memory)
    segments: list[Callable[[], Any]] = []
    for is_call, group in groupby(nodes, lambda node: isinstance(node, Call)):
        if is_call:
            segments += [eager_segment(node, memory) for node in group if isinstance(node, Call)]
        else:
            segments.append(partial(library.replay, launches(group)))
    return CompiledStep(segments, memory)


def plain_nodes(nodes: Sequence[Launch], threads: int) -> list[tuple[Node, int]]:
    """The nodes, with those inside bands and task graphs, each with the threads that it may use."""
    plain = [(node, threads) for node in nodes if not isinstance(node, Band | TaskGraph)]
    plain += [(inner, 1) for node in nodes if isinstance(node, Band) for inner in node.nodes]
    tasks = [task.node for node in nodes if isinstance(node, TaskGraph) for task in node.tasks]
    return plain + plain_nodes(tasks, 1) if tasks else plain


def product_arguments(node: AnyProduct, memory: Arena) -> Words:
    """The fields of the struct that its C file takes, but for the threads."""
    a, b, out = *node.reads, node.out
    if isinstance(node, Product):
        return [a, *a.strides, b, *b.strides, out, *out.strides, *out.shape, a.shape[2]]
    if isinstance(node, Convolution):
        patches, sizes = a, [prod(a.shape[:3]), b.shape[3], prod(b.shape[:3])]
    else:
        images = [a.shape[0], out.strides[0]]
        patches, sizes = out, [*images, prod(a.shape[1:3]), prod(b.shape[1:]), b.shape[0], b.strides[0]]
    return [a, b, out, *(memory.offsets(patches.pick(dims)) for dims in (range(3), range(3, 6))), *sizes]


def source_of(node: AnyProduct) -> tuple[str, bool]:
    """The file that has a product's code, and whether it multiplies pairs of bfloat16."""
    pairs = node.reads[0].dtype == torch.int32
    return "amx.c" if pairs and has_amx() else SOURCES[type(node)], pairs


def read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def load_functions(bodies: list[str], products: list[tuple[str, bool]], threads: int) -> tuple[Any, Any, Any]:
    """A library with kernel.h's own functions, each kernel's address by its body, and each product's library."""
    bodies = sorted(bodies, key=len)
    parts = [bodies[start::PARTS] for start in range(PARTS)]
    texts = ["\n".join(f"int kernel{n}(void **arguments) {body}" for n, body in enumerate(part)) for part in parts]
    # A compiler free to fuse a * b + c might do so in a loop's vector part and not in its remainder.
    sources = [(read("kernel.h") + text, ["-ffp-contract=off"]) for text in texts]
    headers = "".join(map(read, ["tiles.h", "pack.h", "sparse.h"]))
    flags = ["-ffp-contract=fast", "-fno-tree-vectorize"]  # Their vectors are written out.
    sources += [(headers + read(name), [*flags, f"-DPAIRS={pairs:d}"]) for name, pairs in products]
    libraries = build(sources, threads)
    found = {body: library[f"kernel{n}"] for library, part in zip(libraries, parts) for n, body in enumerate(part)}
    functions = {body: address_of(function) for body, function in found.items()}
    return libraries[0], functions, dict(zip(products, libraries[PARTS:]))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def eager_segment(call: Call, memory: Arena) -> Callable[[], None]:
    arguments = {key: memory.tensors(value) for key, value in call.arguments.items()}
    keywords = {p.name: arguments.pop(p.name) for p in call.op._schema.arguments if p.kwarg_only}
    inputs = {view.buffer for view in call.reads}
    made = [(n, view) for n, view in enumerate(call.results) if view in call.writes and view.buffer not in inputs]
    places = [(n, memory.tensors(view)) for n, view in made]

    def run() -> None:
        with torch.set_grad_enabled(call.grad_enabled):
            result = call.op(*arguments.values(), **keywords)
        results = tensors_in(result, keep_gaps=True)
        for n, place in places:
            place.copy_(results[n])

    return run
