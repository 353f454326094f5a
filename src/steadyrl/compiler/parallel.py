"""Shares a step out among threads: independent nodes side by side or, where that is slower, each node in parts.

A small actor and its critic are the first case. Their products are over before a second thread could join in.
"""

import re
from collections import defaultdict
from math import prod

from steadyrl.compiler.bands import band
from steadyrl.compiler.graph import (
    LANES,
    Band,
    Buffer,
    Call,
    Loop,
    Node,
    Product,
    Reduction,
    Spreading,
    Task,
    TaskGraph,
    View,
)

# Rough nanoseconds. They decide who does what, and so change no bit.
LAUNCH, MULTIPLY_ADD, OPERATION, SLOW_FUNCTION = 30, 0.015, 0.04, 0.4
FORK, SIGNAL, BYTE_BETWEEN_CORES = 4000, 300, 0.05
SHARING_OVERHEAD = 1.5  # Of one node in parts, whose operands were made by other cores.
MOST_TASKS, LONGEST_GRAPH = 500, 2e7  # Beyond these, planning would take too long, and scratch too much memory.


def parallelize(nodes: list[Node], threads: int) -> list[Node | Band] | list[TaskGraph]:
    in_parts = band(nodes, threads)
    is_native = not any(isinstance(node, Call) for node in nodes)
    if threads == 1 or not is_native or len(nodes) > MOST_TASKS or sum(map(duration, nodes)) > LONGEST_GRAPH:
        return in_parts
    graph, time = list_schedule([piece for node in band(nodes, 1) for piece in pieces(node, threads)], threads)
    time_in_parts = sum(min(it, FORK + it * SHARING_OVERHEAD / threads) for it in map(duration, in_parts))
    return [graph] if FORK + time < time_in_parts else in_parts


def duration(node: Node | Band) -> float:
    if isinstance(node, Band):
        return node.parts * sum(map(duration, node.nodes))
    if isinstance(node, Loop):
        slow = sum(len(re.findall("EXP|LOG|TANH|SIGMOID|SQRT", it.expression)) for it in node.statements)
        operations = len(node.statements) + len(node.writes)
        return LAUNCH + prod(node.statements[0].out.shape) * (operations * OPERATION + slow * SLOW_FUNCTION)
    if isinstance(node, Reduction):
        return LAUNCH + prod(node.reads[0].shape) * 2 * OPERATION
    left, right = node.reads
    terms = right.shape[0] if isinstance(node, Spreading) else prod(right.shape[isinstance(node, Product) : -1])
    return LAUNCH + prod(node.writes[0].shape) * terms * MULTIPLY_ADD + prod(left.shape) * OPERATION


def pieces(node: Node | Band, threads: int) -> list[Node | Band]:
    """A long loop over vectors, such as the optimiser's, is cut so that it does not hold up the other threads."""
    if not isinstance(node, Loop) or duration(node) < FORK:
        return [node]
    first = node.statements[0].out
    if len(first.shape) != 1 or first.reach is not None:
        return [node]
    length = -(-first.shape[0] // (threads * LANES)) * LANES

    def piece(start: int) -> Loop:
        def cut(view: View) -> View:
            size = min(length, view.shape[0] - start)
            return view._replace(offset=view.offset + start * view.strides[0], shape=(size,))

        return node.with_each_view(cut)

    return [piece(start) for start in range(0, first.shape[0], length)]


def dependencies(nodes: list[Node | Band]) -> list[dict[int, int]]:
    """For each node, the earlier ones that it must wait for, and how many bytes it gets from each."""
    uses: dict[Buffer, list[tuple[int, bool, int, int]]] = defaultdict(list)
    result = []
    for n, node in enumerate(nodes):
        own = {(view, False) for view in node.reads} | {(view, True) for view in node.writes}
        spans = [(view.buffer, writes, *span(view, node)) for view, writes in own]
        earlier: dict[int, int] = defaultdict(int)
        for buffer, writes, start, end in spans:
            for other, has_written, other_start, other_end in uses[buffer]:
                if (writes or has_written) and (shared := min(end, other_end) - max(start, other_start)) > 0:
                    earlier[other] = max(earlier[other], shared * has_written)
        for buffer, writes, start, end in spans:
            uses[buffer].append((n, writes, start, end))
        result.append(earlier)
    return result


def span(view: View, node: Node | Band) -> tuple[int, int]:
    start, end = view.span()
    return start, end + view.per_part * (node.parts - 1) if isinstance(node, Band) else end


def list_schedule(nodes: list[Node | Band], threads: int) -> tuple[TaskGraph, float]:
    """Of the ready nodes, the one with the longest path ahead of it, less its wait, goes next (Sih and Lee, 1993)."""
    needs, durations = dependencies(nodes), [duration(node) for node in nodes]
    ahead, followers = durations.copy(), defaultdict(list)
    for n in reversed(range(len(nodes))):
        for earlier in needs[n]:
            ahead[earlier] = max(ahead[earlier], durations[earlier] + ahead[n])
            followers[earlier].append(n)
    free, tasks = [0.0] * threads, list[Task]()
    placed: dict[int, tuple[int, float]] = {}  # A node's place among the tasks, and when it ends.

    def start(n: int, thread: int) -> float:
        foreign = {it: size for it, size in needs[n].items() if tasks[placed[it][0]].thread != thread}
        ready = max([free[thread], *(placed[it][1] + SIGNAL for it in foreign)])
        return ready + sum(foreign.values()) * BYTE_BETWEEN_CORES

    ready = [n for n in range(len(nodes)) if not needs[n]]
    while ready:
        _, n, thread = min((start(n, thread) - ahead[n], n, thread) for n in ready for thread in range(threads))
        free[thread] = start(n, thread) + durations[n]
        waits = [0] * threads
        for place in sorted(placed[it][0] for it in needs[n]):
            waits[tasks[place].thread] = place + 1
        placed[n] = len(tasks), free[thread]
        tasks.append(Task(nodes[n], thread, waits))
        ready.remove(n)
        ready += [it for it in followers[n] if placed.keys() >= needs[it].keys()]
    return TaskGraph(tasks), max(free)
