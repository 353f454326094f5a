"""On a GPU, a CUDA graph does the replaying."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from weakref import WeakSet

import torch

from steadyrl.compiler.graph import NotCompilable
from steadyrl.compiler.record import Recording
from steadyrl.core.generators import GENERATORS_LOCK


@dataclass(eq=False)
class Graph:
    """A device's graphs share one pool of scratch. A step leaves no result there, so they may replay in any order."""

    graph: torch.cuda.CUDAGraph
    outside: list[torch.UntypedStorage]  # The graph knows only their addresses, so they are kept alive here.

    def __call__(self) -> None:
        self.graph.replay()


def capture(step: Callable[[], None], recording: Recording) -> Graph:
    outside = outside_memory(recording)
    device = next((storage.device for storage in outside if storage.device.type == "cuda"), None)
    gc.collect()  # Freeing an earlier run's graph during a capture would spoil it.
    with GENERATORS_LOCK, torch.cuda.device(device):
        graph, (side, earlier) = torch.cuda.CUDAGraph(), shared_by_graphs(torch.cuda.current_device())
        sharing = next(iter(earlier), None)  # A pool lasts only as long as one of its graphs.
        pool = sharing.graph.pool() if sharing else None
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):  # A capture that fails does not leave its stream by itself.
                step()  # Libraries set up a stream's workspaces on first use, which a capture does not allow.
                with torch.cuda.graph(graph, pool=pool, stream=side, capture_error_mode="thread_local"):
                    step()
        except RuntimeError as error:
            raise NotCompilable(f"CUDA could not capture the step ({error}). Keep its tensors on the GPU.") from error
        finally:
            torch.cuda.synchronize()
            recording.restore()
    earlier.add(captured := Graph(graph, outside))
    return captured


@cache
def shared_by_graphs(device: int) -> tuple[torch.cuda.Stream, WeakSet[Graph]]:
    """The allocator reuses a block only on the stream that it was made for, so all captures use one."""
    return torch.cuda.Stream(device), WeakSet()


def outside_memory(recording: Recording) -> list[torch.UntypedStorage]:
    """The storages that existed before the step. It refuses work on the CPU, which a graph would not repeat."""
    for call in recording.calls:
        if any((storage := view.buffer.storage) is not None and storage.device.type == "cpu" for view in call.writes):
            raise NotCompilable("the step writes to both CPU and CUDA tensors. Keep all of its tensors on one device.")
        if call.is_random and not call.reads and torch.device(call.arguments.get("device") or "cpu").type == "cpu":
            raise NotCompilable("the step draws random numbers on the CPU. Draw them with device=x.device.")
    buffers = dict.fromkeys(view.buffer for call in recording.calls for view in call.reads + call.writes)
    return [buffer.storage for buffer in buffers if buffer.storage is not None]
