"""A model's parameters and saved buffers stay in the memory where the optimiser, the compiled update and the workers'
copies expect them, even if its code assigns them anew.
"""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadyrl.core.errors import RunError


class _Entry(NamedTuple):
    path: str
    holder: dict[str, Any]  # a module's `_parameters` or `_buffers`
    name: str
    tensor: Tensor
    memory: Tensor  # the same, but safe from `tensor.data = ...`

    @property
    def held(self) -> Any:
        return self.holder[self.name] if self.name in self.holder else None  # noqa: SIM401  TorchScript's has no `get`


class Registered:
    def __init__(self, root: nn.Module) -> None:
        self._entries = [
            _Entry(f"{path}.{name}".lstrip("."), holder, name, tensor, tensor.detach())
            for path, module in root.named_modules()
            for holder in (module._parameters, module._buffers)
            for name, tensor in holder.items()
            if tensor is not None and name not in module._non_persistent_buffers_set
            if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
        ]
        self.tensors = {entry.path: entry.tensor for entry in self._entries}
        self._addresses = [entry.memory.data_ptr() for entry in self._entries]
        self._ids = set(map(id, self.tensors.values()))

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._ids

    def settle(self, other_holders: Callable[[], Iterable[Any]] = list) -> bool:
        """Turns each assignment since the last call into a write in place, and says whether there was one.

        Where `other_holders` have kept the old tensor, they get a copy. A buffer of a new shape is left as it is.
        """
        moved = [
            (entry, now)
            for entry, address in zip(self._entries, self._addresses)
            if (now := entry.held) is not entry.tensor or entry.tensor.data_ptr() != address
            if _fits(entry, now)
        ]
        if not moved:
            return False
        values = [now.detach().clone() for _, now in moved if now is not None]
        old = {id(entry.tensor): entry.memory for entry, now in moved if now is not entry.tensor}
        ours = {id(entry.holder) for entry in self._entries}
        for holder in other_holders() if old else ():
            if id(holder) not in ours and not isinstance(holder, set):
                for key, value in list(holder.items() if isinstance(holder, MutableMapping) else enumerate(holder)):
                    if id(value) in old:
                        holder[key] = old[id(value)].clone()
        for (entry, _), value in zip(moved, values):
            entry.tensor.data = entry.memory.copy_(value)
            entry.holder[entry.name] = entry.tensor
        return True

    def copies(self) -> list[Tensor]:
        return [entry.memory.clone() for entry in self._entries]

    def differing(self, copies: list[Tensor]) -> list[str]:
        return [entry.path for entry, copy in zip(self._entries, copies) if not _is_same(entry.memory, copy)]

    def restore(self, copies: list[Tensor]) -> list[str]:
        """Returns the paths of those that had changed."""
        changed = self.differing(copies)
        for entry, copy in zip(self._entries, copies):
            if entry.path in changed:
                entry.memory.copy_(copy)
        return changed


def _fits(entry: _Entry, now: Any) -> bool:
    if isinstance(now, Tensor) and now.shape == entry.memory.shape and now.dtype == entry.memory.dtype:
        return True
    if now is entry.tensor:
        raise RunError(
            f"The model has given {entry.path} the shape {list(now.shape)} and the type {now.dtype}, but a parameter "
            "must keep those that it was built with. Build it at its full size, and mask what is not in use yet."
        )
    return False


def _is_same(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | ((one != one) & (other != other))).all())
