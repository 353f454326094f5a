"""Arrays on the host with their twins on a device, packed so that all of them cross in one copy."""

from itertools import accumulate

import torch
from torch import Tensor

from steadyrl.core.tree import Tree
from steadyrl.nets.columns import HOST

_ALIGNMENT = 512  # as CUDA's allocator has it, since libraries choose their kernels by a tensor's alignment


class Mirror:
    """`arrays` and `tensors` have the shapes of the examples and start as zeros. On the host they are one memory."""

    def __init__(self, examples: dict[str, Tensor], device: str) -> None:
        self._uploaded = torch.cuda.Event() if device.startswith("cuda") else None
        if device == HOST:  # apart, since the compiler takes views of one block to depend on each other
            on_host = self.tensors = {path: torch.zeros(it.shape, dtype=it.dtype) for path, it in examples.items()}
        else:
            *starts, size = accumulate((_padded(it.nbytes) for it in examples.values()), initial=0)
            self._device_block = torch.zeros(size, dtype=torch.uint8, device=device)
            self._host_block = torch.zeros(size, dtype=torch.uint8, pin_memory=self._device_block.is_cuda)
            on_host, self.tensors = (
                {path: _view(block, start, it) for (path, it), start in zip(examples.items(), starts)}
                for block in (self._host_block, self._device_block)
            )
        self.arrays: Tree = {path: tensor.numpy() for path, tensor in on_host.items()}

    def upload(self) -> None:
        """Only queues the copy: `arrays` must not be written before `await_upload`."""
        self._device_block.copy_(self._host_block, non_blocking=True)
        if self._uploaded is not None:
            self._uploaded.record(torch.cuda.current_stream(self._device_block.device))

    def await_upload(self) -> None:
        if self._uploaded is not None:
            self._uploaded.synchronize()

    def download(self) -> None:
        """Waits for the copy, and so for all that was queued before it."""
        self._host_block.copy_(self._device_block)


def _padded(size: int) -> int:
    return (size // _ALIGNMENT + 1) * _ALIGNMENT


def _view(block: Tensor, start: int, example: Tensor) -> Tensor:
    """With `data`, autograd does not take a write to one view for a write to them all."""
    return block[start : start + example.nbytes].view(example.dtype).view(example.shape).data
