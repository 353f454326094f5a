"""Data in the host's memory or in a device's: columns, rows of them that are yet to be gathered, and mirrors."""

from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.experience import Batch
from steadyrl.core.tree import Tree

HOST = "cpu"  # any other name is a memory of its own, even "cpu:0", by which the tests go a device's way

Column: TypeAlias = np.ndarray | Tensor  # [row, ...]: an array on the host, a tensor on a device
_ALIGNMENT = 512  # as CUDA's allocator has it, since libraries choose their kernels by a tensor's alignment


@dataclass(slots=True)
class Rows:
    """Stands in a batch for `column[places]`, which a `Program` gathers straight into its input."""

    column: Column
    places: np.ndarray

    def fetch(self) -> np.ndarray:
        if isinstance(self.column, np.ndarray):
            return self.column.take(self.places, 0)
        rows = self.column.index_select(0, torch.tensor(self.places.ravel(), device=self.column.device))
        return rows.cpu().numpy().reshape(*self.places.shape, *self.column.shape[1:])


def fetch(batch: Batch) -> Tree:
    """As arrays on the host, which no later write to a column changes."""
    return {path: value.fetch() if isinstance(value, Rows) else value for path, value in batch.items()}


def batch_at(batches: Batch, index: int) -> Batch:
    """One of several batches that are stacked."""
    return {
        path: Rows(it.column, it.places[index]) if isinstance(it, Rows) else it[index, ...]
        for path, it in batches.items()
    }


def blank_column(example: np.ndarray, rows: int, device: str) -> Column:
    """The host hands out zeroed memory only as it is written. A device hands it out at once."""
    shape = (rows, *example.shape[1:])
    if device == HOST:
        return np.zeros(shape, example.dtype)
    return torch.zeros(shape, dtype=_tensor(example).dtype, device=device)


def as_column(array: np.ndarray, device: str) -> Column:
    return array if device == HOST else _tensor(array).to(device)


def write_rows(column: Column, start: int, rows: np.ndarray) -> None:
    if isinstance(column, np.ndarray):
        column[start : start + len(rows)] = rows
    else:
        column[start : start + len(rows)].copy_(_tensor(rows))


def as_array_on_host(tensor: Tensor) -> Column:
    """The same memory. After an update has emptied the cache, NumPy's copy costs a fraction of PyTorch's."""
    return tensor.numpy() if tensor.is_cpu else tensor


def overwrite(column: Column, values: np.ndarray) -> None:
    column[...] = values if isinstance(column, np.ndarray) else _tensor(values)  # type: ignore[assignment]


def copy_to_host(column: Column) -> np.ndarray:
    return column.copy() if isinstance(column, np.ndarray) else column.cpu().numpy()


class Storage:
    """Decides where the feeds of all policies keep observations. A batch is the same wherever they lie."""

    def __init__(self, device: str = HOST) -> None:
        self._device = device
        self._room = 0 if device == HOST else total_memory(device) // 2  # the rest is left to the updates
        self.notes: list[str] = []  # for the user

    def place(self, what: str, size: int) -> str:
        """The device, if so many bytes more fit there, or else the host."""
        device, what = self._device, f"{what} ({size / 1e9:,.2f} GB)"
        if device == HOST:
            return HOST
        if size > self._room:
            why = f"only {self._room / 1e9:,.2f} GB are left of the half of {device} that observations may take"
        elif not _is_free(size, device):
            why = f"too much of {device} is in use"
        else:
            self._room -= size
            self.notes.append(f"{what} are kept on {device}.")
            return device
        self.notes.append(f"{what} stay in the host's memory, which is slower and changes no result: {why}.")
        return HOST


def total_memory(device: str) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def _is_free(size: int, device: str) -> bool:
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    return True


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=("C", "W")))


class Mirror:
    """`arrays` on the host and their twins on a device, `tensors`, packed so that all cross in one copy.

    They have the shapes of the examples and start as zeros. Without a device they are one memory.
    """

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
