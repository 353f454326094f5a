"""Messages between the driver and one process: small ones through a pipe, the rest through shared memory."""

import marshal
import mmap
import os
from multiprocessing.connection import Connection
from typing import Any

from steadyrl.workers.calls import Parts, copied

# So few and so small that they fit the smallest pipe buffer (8 kB, on macOS and Windows): a send never waits.
SLOTS = 7
PIPE_BYTES = 1000


class _Memory:
    """A nameless file that one side grows and writes, and the other reads."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._view = memoryview(b"")

    def view(self, end: int) -> memoryview:
        if end > len(self._view):
            if os.fstat(self._descriptor).st_size < end:
                os.ftruncate(self._descriptor, end)
            self._view = memoryview(mmap.mmap(self._descriptor, end))
        return self._view

    def close(self) -> None:
        self._view = memoryview(b"")
        os.close(self._descriptor)


class Channel:
    """A call holds a slot until its answer is read, so no memory is overwritten before it has been copied out."""

    def __init__(self, pipe: Connection, outgoing: int, incoming: int) -> None:
        self.pipe = pipe
        self._outgoing, self._incoming = _Memory(outgoing), _Memory(incoming)
        self._regions = [range(0)] * SLOTS
        self._end = 0

    def send(self, slot: int, parts: Parts) -> None:
        size = 8 + sum(8 + len(part) for part in parts)
        if size <= PIPE_BYTES:
            self.pipe.send_bytes(marshal.dumps(("pipe", slot, [*parts])))
            return
        if size > len(self._regions[slot]):
            self._regions[slot] = range(self._end, self._end + 2 * size)  # pages cost nothing until touched
            self._end += 2 * size
        view, at = self._outgoing.view(self._end), self._regions[slot].start
        for part in parts:
            view[at : at + 8] = len(part).to_bytes(8)
            at += 8 + len(part)
            view[at - len(part) : at] = part
        self.pipe.send_bytes(marshal.dumps(("memory", slot, (self._regions[slot].start, at))))

    def receive(self) -> tuple[str, int, Parts]:
        """('parts', slot, writable copies), or a notice: ('started', pid, []) or ('exited', status, [])."""
        kind, number, body = marshal.loads(self.pipe.recv_bytes())
        if kind == "pipe":
            return "parts", number, copied(body)
        if kind != "memory":
            return kind, number, []
        at, end = body
        view, parts = self._incoming.view(end), []
        while at < end:
            size = int.from_bytes(view[at : at + 8])
            at += 8 + size
            parts.append(view[at - size : at])
        return "parts", number, copied(parts)

    def close(self) -> None:
        self.pipe.close()
        self._outgoing.close()
        self._incoming.close()


def notify(pipe: Any, kind: str, number: int) -> None:
    """The server tells the driver about a worker, through that worker's end of the pipe."""
    try:
        pipe.send_bytes(marshal.dumps((kind, number, None)))
    except OSError:
        return  # the driver has dropped this worker
