"""What a user's code keeps outside parameters and saved buffers: counters, flags, plain tensors, generators.

A compiled step would freeze it, and workers and checkpoints would miss it. So it is watched. Once any of it has
changed, the code runs eagerly, and the changed places travel with the weights.
"""

import hashlib
import io
import itertools
import json
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from steadyrl.core.generators import generators_kept
from steadyrl.core.state_codec import MISSING, StateCodec, Unsaveable
from steadyrl.core.tree import State, Tree, section, under
from steadyrl.nets.columns import HOST
from steadyrl.nets.reachable import GENERATORS, Namespace, Reachable, attribute_of_each, cached_objects, package_of
from steadyrl.nets.snapshot import Place, RegisteredTensors, Snapshot, put
from steadyrl.runs import codec

SCRATCH = "_steadyrl_scratch"  # on a module: its attributes that every call writes before it reads them
PYTHON_STATE = "python state"  # starts its keys among a policy's arrays
_INDEX, _REQUIRES_GRAD = "index", "requires_grad"
CHANGES_IN_PYTHON = "{} changes in Python, which a compiled step would miss. Keep it in a registered buffer."


@dataclass
class Effects:
    """What a trial run did, and what was undone."""

    places: list[Place] = field(default_factory=list)
    logs: list[Place] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)  # parameters and saved buffers
    draws: list[str] = field(default_factory=list)  # by library
    generators: list[str] = field(default_factory=list)  # the places of its own that it drew from
    scratch: dict[Place, Any] = field(default_factory=dict)

    @property
    def why_eager(self) -> str | None:
        for place in (*self.places, *self.logs):
            return CHANGES_IN_PYTHON.format(place)
        for library in (it for it in self.draws if it != "torch"):
            return f"the code draws from {library}, which a compiled step would not do again. Draw with torch."
        for place, value in self.scratch.items():
            if not all(it is None or isinstance(it, Tensor | int | float | str) for it in tree_leaves(value)):
                return f"every call leaves a new object in {place}, as a compiled step would not. Keep tensors there."
        return None


class PythonState:
    """Watches `model`, and `learning`: further objects by name, which acting does not use.

    Each key of `tables` is watched by itself. The attributes of `untouched` modules are not, which saves time.
    """

    def __init__(
        self,
        model: nn.Module,
        packages: Collection[str],
        learning: Mapping[str, Any] | None = None,
        *,
        skip: Collection[Any] = (),
        tables: Mapping[str, dict[str, Any]] | None = None,
        untouched: Iterable[nn.Module] = (),
        device: str = HOST,
    ) -> None:
        self._device, self.registered = device, RegisteredTensors(model)
        self.reachable = Reachable(packages).add({"policy": model}, skip=skip).add(learning or {}, is_acting=False)
        for path, table in (tables or {}).items():
            self.reachable.add_table(path, table)
        parameters = {path: it for path, it in self.registered.tensors.items() if isinstance(it, nn.Parameter)}
        flags = Namespace(_REQUIRES_GRAD, attribute_of_each(parameters, _REQUIRES_GRAD), False, False, False)
        ignored = {id(vars(module)) for module in untouched}
        watched = {path: it for path, it in self.reachable.namespaces.items() if id(it.items) not in ignored}
        self.namespaces = watched | {flags.path: flags}
        self._first = self.snapshot()
        self.changed: dict[Place, None] = {}  # ever, in the order in which it was seen
        self._scratch: dict[Place, None] = {}
        self._hidden = {path: _fingerprint(it) for path, it in self.reachable.hidden.items()}
        self.unsent: dict[Place, str] = {}  # what acting may read but cannot be given, and what it is
        known = self.reachable.objects | {f"tensor {path}": it for path, it in self.registered.tensors.items()}
        self.codec = StateCodec(known, self._first.held, device)

    @property
    def why_eager(self) -> str | None:
        for path, value in self.reachable.hidden.items():
            what = getattr(value, "__name__", None) or f"a {type(value).__name__}"
            return f"the code uses {path} ({what}), whose state cannot be seen, so compiling might change what it does."
        return CHANGES_IN_PYTHON.format(next(iter(self.changed))) if self.changed else None

    def snapshot(self, only: Callable[[Namespace], bool] = bool, *, logs: bool = False) -> Snapshot:
        namespaces = filter(only, self.namespaces.values())
        return Snapshot(self.reachable, namespaces, self.registered.__contains__, logs=logs)

    def settle(self) -> bool:
        """See `RegisteredTensors.settle`. It may run while the compiler records, so it reads no tensor."""
        namespaces = (it for path, it in self.namespaces.items() if path != _REQUIRES_GRAD)
        return self.registered.settle(lambda: Snapshot(self.reachable, namespaces, lambda tensor: True).holders)

    def look(self, *, thorough: bool = False) -> None:
        """Notes what has changed by now."""
        self.settle()
        for place in self._first.changes(thorough=thorough):
            if self.is_scratch(place):
                self._scratch[place] = None
            elif self._is_state(place):
                self.changed[place] = None

    def rewind(self) -> None:
        """Puts everything back as the model was built."""
        self._first.restore()

    def differing(self) -> list[Place]:
        """The places that are not as the model was built."""
        return list(filter(self._is_state, self._first.changes()))

    @contextmanager
    def on_trial(self) -> Iterator[Effects]:
        """Undoes all that happens within, and tells at the end what that was."""
        self.settle()
        before, tensors, effects = self.snapshot(logs=True), self.registered.copies(), Effects()
        with generators_kept(self._device) as drawn:
            try:
                yield effects
            finally:
                was_assigned, effects.draws = self.settle(), drawn()
                for place in before.changes(thorough=True):
                    if self.is_scratch(place):
                        effects.scratch[place] = tree_map(lambda it: it, self[place])  # its containers are rewound next
                    elif place.name != "training":
                        (effects.places if self._is_state(place) else effects.logs).append(place)
                effects.generators = [str(it) for it in effects.places if isinstance(self[it], GENERATORS)]
                before.restore()
                effects.tensors = self.registered.restore(tensors) or ["its weights"] * was_assigned

    def __getitem__(self, place: Place) -> Any:
        return self.namespaces[place.namespace].items.get(place.name, MISSING)

    def __setitem__(self, place: Place, value: Any) -> None:
        put(self.namespaces[place.namespace].items, place.name, value)

    def is_scratch(self, place: Place) -> bool:
        """Whether the next call cannot depend on it, as with features that `forward` leaves for an extra loss."""
        namespace = self.namespaces[place.namespace]
        if namespace.is_shared or not namespace.is_acting or place in self.changed:
            return False
        if place in self._scratch or place.name in namespace.items.get(SCRATCH, ()):
            return True
        is_unread = namespace.is_users and place.name not in self.reachable.read_by_acting
        return is_unread and isinstance(value := self[place], Tensor) and id(value) not in self._first.held

    def state(self, *, acting: bool = False) -> State:
        """Empty if nothing has changed. With `acting`, only what acting may read."""
        self.look(thorough=bool(self.changed))
        places = [it for it in self.changed if self.namespaces[it.namespace].is_acting] if acting else [*self.changed]
        values, lost = [], []
        for place in places if acting else self.changed | self._scratch:
            try:
                values.append([*place, self.codec.encode(self[place])])
            except Unsaveable as what:
                values.append([*place])
                if place in self.changed and package_of(type(self[place])) != "steadyrl":
                    lost.append(f"{place} holds {what}")
                    self.unsent |= {place: str(what)} if acting else {}
        for path, value in () if acting else self.reachable.hidden.items():
            is_used_up = isinstance(value, Iterator) and not isinstance(value, itertools.count | io.IOBase)
            if is_used_up or _fingerprint(value) != self._hidden[path]:
                lost.append(f"{path} holds a {type(value).__name__}")
        scratch = [] if acting else [[*place] for place in self._scratch if place not in self.changed]
        return {"values": values, "scratch": scratch, "lost": lost} if values or lost else {}

    def load(self, state: State, *, shared: bool = True) -> list[str]:
        """Returns what could not be loaded. A place that this code lacks has been edited away, and is not missed."""
        lost = list(state.get("lost", ()))
        for path, name, *value in state.get("values", ()):
            if (namespace := self.namespaces.get(path)) is None or (namespace.is_shared and not shared):
                continue
            place = Place(path, name)
            try:
                if value:
                    self[place] = self.codec.decode(value[0], self[place])
            except Unsaveable as what:
                lost.append(f"{place} holds {what}")
        return lost

    def restore(self, state: State, *, shared: bool = True) -> list[str]:
        lost = self.load(state, shared=shared)
        for path, name, *_ in state.get("values", ()):
            if path in self.namespaces and (shared or not self.namespaces[path].is_shared):
                is_scratch = [path, name] in state.get("scratch", ())
                (self._scratch if is_scratch else self.changed)[Place(path, name)] = None
        return lost

    def _is_state(self, place: Place) -> bool:
        return place.name != "training" and not self.reachable.is_log(place.name, self[place])


def packed(state: Any) -> Tree:
    """The state as arrays alone, to go wherever weights go."""
    index, arrays = codec.encode(state, None)
    return under(PYTHON_STATE, arrays | {_INDEX: np.frombuffer(json.dumps(index).encode(), np.uint8)})


def unpacked(arrays: Tree) -> Any:
    """None if they hold no Python state."""
    if f"{PYTHON_STATE}/{_INDEX}" not in arrays:
        return None
    own = section(PYTHON_STATE, arrays)
    return codec.decode(json.loads(own[_INDEX].tobytes()), own, None)


def without_python_state(arrays: Tree) -> Tree:
    return {name: array for name, array in arrays.items() if not name.startswith(f"{PYTHON_STATE}/")}


def _fingerprint(value: Any) -> bytes | None:
    """Shows whether an object has changed whose state cannot be seen. Its pickle is only hashed."""
    if isinstance(value, Iterator | ModuleType) or package_of(type(value)) == "steadyrl":
        return None
    digest = hashlib.sha256()
    try:
        held = cached_objects(value) if hasattr(type(value), "cache_info") else value
        pickle.dump(held, SimpleNamespace(write=digest.update))
    except Exception:
        return None
    return digest.digest()
