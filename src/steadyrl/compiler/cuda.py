"""On a GPU, a CUDA graph does the replaying."""

from collections.abc import Callable

import torch

from steadyrl.compiler.graph import NotCompilable
from steadyrl.compiler.record import Recording


def capture(step: Callable[[], None], recording: Recording) -> Callable[[], None]:
    written = [view.buffer.storage for call in recording.calls for view in call.writes]
    if any(storage is not None and storage.device.type == "cpu" for storage in written):
        raise NotCompilable("the step writes to both CPU and CUDA tensors. Keep all of its tensors on one device.")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    try:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()  # Libraries set up their workspaces on first use, which a capture does not allow.
        with torch.cuda.graph(graph, stream=side):
            step()
    except RuntimeError as error:
        raise NotCompilable(f"CUDA could not capture the step ({error}). Keep its tensors on the GPU.") from error
    finally:
        torch.cuda.synchronize()
        recording.restore()

    def replay(_keep_alive: Recording = recording) -> None:
        graph.replay()

    return replay
