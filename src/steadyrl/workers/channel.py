"""Messages between the driver and one process: small ones through a pipe, the rest through shared memory."""

import marshal
import mmap
import os
import weakref
from multiprocessing.connection import Connection
from typing import Any

from steadyrl.workers.calls import Parts

# So few and so small that they fit the smallest pipe buffer (8 kB, on macOS and Windows): a send never waits.
SLOTS = 7
PIPE_BYTES = 1000


class Memory:
    """A nameless file that one side grows and writes, and the other reads."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._view, self._end = descriptor, memoryview(b""), 0
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False  # a run that is left open is saved at exit

    def view(self, end: int) -> memoryview:
        if end > len(self._view):
            if os.fstat(self.descriptor).st_size < end:
                os.ftruncate(self.descriptor, end)
            self._view = memoryview(mmap.mmap(self.descriptor, end))
        return self._view

    def write(self, at: int, parts: Parts) -> tuple[int, int]:
        """Returns where they start and end."""
        start, view = at, self.view(at + _size(parts))
        for part in parts:
            view[at : at + 8] = len(part).to_bytes(8)
            at += 8 + len(part)
            view[at - len(part) : at] = part
        return start, at

    def read(self, at: int, end: int) -> Parts:
        view, parts = self.view(end), []
        while at < end:
            size = int.from_bytes(view[at : at + 8])
            at += 8 + size
            parts.append(view[at - size : at])
        return parts

    def reserve(self, size: int) -> range:
        """Twice the room, since pages cost nothing until they are touched."""
        region = range(self._end, self._end + 2 * size)
        self._end = region.stop
        self.view(self._end)
        return region

    def close(self) -> None:
        self._view = memoryview(b"")
        self._close()


class Broadcast:
    """A call for many workers. Its place in their pool's memory is used again once nobody refers to it."""

    def __init__(self, memory: Memory, free: list[range], parts: Parts) -> None:
        size = _size(parts)
        region = next((it for it in free if len(it) >= size), None)
        self._free, self._region = free, free.pop(free.index(region)) if region else memory.reserve(size)
        self.place = memory.write(self._region.start, parts)

    def __del__(self) -> None:
        self._free.append(self._region)


class Channel:
    """A call holds a slot until its answer has been used, so no memory is overwritten while it is needed."""

    def __init__(self, pipe: Connection, outgoing: int, incoming: int, broadcasts: int | None = None) -> None:
        self.pipe = pipe
        self._outgoing, self._incoming = Memory(outgoing), Memory(incoming)
        self._readable = {"memory": self._incoming} | ({} if broadcasts is None else {"broadcast": Memory(broadcasts)})
        self._regions = [range(0)] * SLOTS

    def send(self, slot: int, parts: Parts | Broadcast) -> None:
        if isinstance(parts, Broadcast):
            message: tuple[str, int, Any] = "broadcast", slot, parts.place
        elif (size := _size(parts)) <= PIPE_BYTES:
            message = "pipe", slot, [*parts]
        else:
            if size > len(self._regions[slot]):
                self._regions[slot] = self._outgoing.reserve(size)
            message = "memory", slot, self._outgoing.write(self._regions[slot].start, parts)
        self.pipe.send_bytes(marshal.dumps(message))

    def receive(self) -> tuple[str, int, Parts]:
        """('parts', slot, views), or a notice: ('started', pid, []) or ('exited', status, [])."""
        kind, number, body = marshal.loads(self.pipe.recv_bytes())
        if kind == "pipe":
            return "parts", number, body
        return ("parts", number, self._readable[kind].read(*body)) if kind in self._readable else (kind, number, [])

    def close(self) -> None:
        self.pipe.close()
        self._outgoing.close()
        self._incoming.close()


def _size(parts: Parts) -> int:
    return 8 + sum(8 + len(part) for part in parts)


def notify(pipe: Any, kind: str, number: int) -> None:
    """The server tells the driver about a worker, through that worker's end of the pipe."""
    try:
        pipe.send_bytes(marshal.dumps((kind, number, None)))
    except OSError:
        return  # the driver has dropped this worker
