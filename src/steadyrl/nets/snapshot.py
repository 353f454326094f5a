"""The contents of a user's Python state and tensors at one moment: shows what has changed since, and puts it back."""

import itertools
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steadyrl.core.errors import RunError
from steadyrl.core.generators import generator_state, with_state
from steadyrl.core.state_codec import MISSING, is_dense, refill, tensor_bytes
from steadyrl.core.tree import comparable
from steadyrl.nets.reachable import GENERATORS, SCALARS, Namespace, Reachable

_QUICKLY_COMPARED, _MOST_COPIED = 2**16, 2**28  # bytes
_SAMPLES = 1024  # of an array that is not compared whole
_GLOBAL_GENERATORS = (random.random.__self__, np.random.mtrand._rand)  # type: ignore[attr-defined]


class Place(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace.partition('#')[0]}.{self.name}"


class Snapshot:
    """Data is followed into its containers. Any other object counts by identity, as it has a namespace of its own.

    So does a tensor for which `is_kept_elsewhere`. With `logs`, containers that are only added to count as well.
    """

    def __init__(
        self,
        reachable: Reachable,
        namespaces: Iterable[Namespace],
        is_kept_elsewhere: Callable[[Tensor], bool],
        *,
        logs: bool = False,
    ) -> None:
        self._is_kept_elsewhere = is_kept_elsewhere
        self._namespaces = [(it, dict(it.items)) for it in namespaces]
        self._containers: list[tuple[Place, Any, Any]] = []  # with a shallow copy
        self._values: list[tuple[Place, _SavedArray | _SavedGenerator]] = []
        self.held: dict[int, Any] = dict(reachable.skipped)
        for namespace, saved in self._namespaces:
            for name, value in saved.items():
                if not reachable.is_log(name, value):
                    self._add(Place(namespace.path, name), value)
                elif logs:
                    self._containers.append((Place(namespace.path, name), value, _shallow(value)))
        # Every mapping and sequence.
        self.holders = [it.items for it, _ in self._namespaces] + [it for _, it, _ in self._containers]
        self._views = [it.values() if isinstance(it, MutableMapping) else it for it in self.holders]
        self._sizes, self._elements = list(map(len, self.holders)), list(itertools.chain.from_iterable(self._views))

    def changes(self, *, thorough: bool = False) -> list[Place]:
        """Unless `thorough`, a large array is judged by samples and by PyTorch's count of writes."""
        places = [place for place, value in self._values if value.has_changed(thorough)]
        if not self._holds_the_same_objects():
            for namespace, saved in self._namespaces:
                places += [Place(namespace.path, name) for name in self._changed_names(namespace.items, saved)]
            places += [place for place, container, saved in self._containers if self._differs(container, saved)]
        return list(dict.fromkeys(places))

    def restore(self, *, thorough: bool = True) -> None:
        for _, value in self._values:
            if value.has_changed(thorough):
                value.restore()
        if not self._holds_the_same_objects():
            for namespace, saved in self._namespaces:
                for name in self._changed_names(namespace.items, saved):
                    put(namespace.items, name, saved.get(name, MISSING))
            for _, container, saved in self._containers:
                if self._differs(container, saved):
                    refill(container, saved)

    def _add(self, place: Place, value: Any) -> None:
        if isinstance(value, SCALARS) or id(value) in self.held:
            return
        self.held[id(value)] = value
        if isinstance(value, list | deque | set | bytearray | dict):
            self._containers.append((place, value, _shallow(value)))
        if isinstance(value, list | deque | tuple | dict):
            for inner in value.values() if isinstance(value, dict) else value:
                self._add(place, inner)
        elif isinstance(value, np.ndarray) or (is_dense(value) and not self._is_kept_elsewhere(value)):
            self._values.append((place, _SavedArray(value)))
        elif isinstance(value, (*GENERATORS, itertools.count)) and has_own_stream(value):
            self._values.append((place, _SavedGenerator(value)))

    def _holds_the_same_objects(self) -> bool:
        now = itertools.chain.from_iterable(self._views)
        return list(map(len, self.holders)) == self._sizes and all(map(operator.is_, now, self._elements))

    def _changed_names(self, items: MutableMapping[Any, Any], saved: dict[Any, Any]) -> list[Any]:
        now = dict(items)
        return [name for name in saved | now if not self._is_same(now.get(name, MISSING), saved.get(name, MISSING))]

    def _differs(self, container: Any, saved: Any) -> bool:
        if isinstance(container, dict):
            return bool(self._changed_names(container, saved))
        return len(container) != len(saved) or not all(map(self._is_same, container, saved))

    def _is_same(self, one: Any, other: Any) -> bool:
        if one is other or type(one) is not type(other):
            return one is other
        if isinstance(one, tuple):
            return len(one) == len(other) and all(map(self._is_same, one, other))
        return isinstance(one, (*SCALARS, torch.device)) and bool(one == other)


class _SavedArray:
    def __init__(self, value: Tensor | np.ndarray) -> None:
        self._value, self._marks = value, self._marks_of(value)
        self._alias = value.detach() if isinstance(value, Tensor) else value
        self._copy: Any = None
        if value.nbytes <= _MOST_COPIED:
            self._copy = value.detach().clone() if isinstance(value, Tensor) else value.copy()
        self._is_small = value.nbytes <= _QUICKLY_COMPARED
        self._bytes = _bytes(value if self._is_small else _samples(value))

    def has_changed(self, thorough: bool) -> bool:
        value = self._value
        if self._is_small:
            return _bytes(value) != self._bytes or value.shape != self._copy.shape
        if thorough and self._copy is not None:
            return _bytes(value) != _bytes(self._copy)
        return self._marks_of(value) != self._marks or _bytes(_samples(value)) != self._bytes

    def restore(self) -> None:
        if self._copy is not None and isinstance(self._value, Tensor):
            with torch.inference_mode(self._value.is_inference()):
                self._value.data = self._alias.copy_(self._copy)  # type: ignore[union-attr]
        elif self._copy is not None:
            self._value[...] = self._copy
        self._marks = self._marks_of(self._value)

    @staticmethod
    def _marks_of(value: Any) -> Any:
        return (value.data_ptr(), value._version) if isinstance(value, Tensor) and not value.is_inference() else None


class _SavedGenerator:
    """A count cannot be put back, so whoever uses one must not call the code on trial."""

    def __init__(self, value: Any) -> None:
        self._value, self._state = value, generator_state(value) or repr(value)

    def has_changed(self, thorough: bool) -> bool:
        return comparable(generator_state(self._value) or repr(self._value)) != comparable(self._state)

    def restore(self) -> None:
        if isinstance(self._state, dict):
            with_state(self._value, self._state)


def has_own_stream(value: Any) -> bool:
    return not isinstance(value, random.SystemRandom) and all(value is not it for it in _GLOBAL_GENERATORS)


def put(items: MutableMapping[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        items.pop(name, None)
    else:
        items[name] = value


def _shallow(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _bytes(value: Tensor | np.ndarray) -> bytes:
    return (tensor_bytes(value) if isinstance(value, Tensor) else value).tobytes()


def _samples(value: Tensor | np.ndarray) -> Any:
    step = max(1, int(np.prod(value.shape)) // _SAMPLES)
    return value.detach().reshape(-1)[::step] if isinstance(value, Tensor) else value.flat[::step]


class _Entry(NamedTuple):
    path: str
    holder: dict[str, Any]  # a module's `_parameters` or `_buffers`
    name: str
    tensor: Tensor
    memory: Tensor  # the same, but safe from `tensor.data = ...`

    @property
    def held(self) -> Any:
        return self.holder[self.name] if self.name in self.holder else None  # noqa: SIM401  TorchScript's has no `get`


class RegisteredTensors:
    """A model's parameters and saved buffers stay in the memory where the optimiser, the compiled update and the
    workers' copies expect them, even if its code assigns them anew.
    """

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
        return [entry.path for entry, copy in zip(self._entries, copies) if not _are_equal(entry.memory, copy)]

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


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | ((one != one) & (other != other))).all())
