"""Columns of observations, in the host's memory or in a device's, and rows of them that are yet to be gathered."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.experience import Batch
from steadyrl.core.tree import Tree

HOST = "cpu"  # any other name is a memory of its own, even "cpu:0", by which the tests go a device's way

Column: TypeAlias = np.ndarray | Tensor  # [row, ...]: an array on the host, a tensor on a device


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
