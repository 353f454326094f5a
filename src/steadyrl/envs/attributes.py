"""What an env and its wrappers keep from one episode to the next, such as a data set's cursor or running statistics.

A seed and the actions repeat an episode only from the same attributes. So those that have ever changed are noted
before each reset, to be put back, and after it, to show whether that was needed and whether it was enough.
"""

import dis
import functools
import io
import itertools
import re
import types
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from steadyrl.core.state_codec import CONTAINERS, SCALARS, Unsaveable, is_tensor
from steadyrl.core.tree import State, comparable
from steadyrl.envs.copies import HANDLE, MACHINERY, Copy, TooLarge, copy_of, decoded, digest_of, encoded
from steadyrl.envs.layers import layers_of

MOST_BYTES = 4 << 20  # of one attribute that changes
_SMALL_BYTES, _SMALL_ITEMS = 16 << 10, 256  # a larger one is copied only once it is seen to change
_DEEPEST, _MOST_HOLDERS, _SAMPLES = 5, 200, 16

# These keep nothing across a seeded reset, and need not pay for the looking.
_STATELESS = re.compile(r"(gymnasium\.envs|ale_py|pettingzoo|mpe2|minigrid\.envs|steadyrl\.(tasks|envs))\.")
_STATELESS_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
_NO_STATE = (type, types.ModuleType, functools.partial, gymnasium.envs.registration.EnvSpec)
_OWN_SPACES = re.compile(r"(observation|obs|action|act|state)_?spaces?")
_ROUTINES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_UNWATCHED = {"metadata", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "_np_random_seed"}
_ABSENT = object()
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")


@dataclass
class Attributes:
    """Around one reset, by path. The values are copies."""

    before: dict[str, Any]
    after: dict[str, Any] = field(default_factory=dict)
    rebound: list[str] = field(default_factory=list)  # the others have always held the same object
    unsaved: list[str] = field(default_factory=list)  # what is kept across resets, but cannot be copied

    def state(self) -> State:
        before, after = ({path: encoded(value) for path, value in it.items()} for it in (self.before, self.after))
        return {"before": before, "after": after, "rebound": self.rebound, "unsaved": self.unsaved}


@dataclass
class _Slot:
    path: str
    first: Any  # the object that it first held
    watched: bool = True
    copied: bool = True  # or else there is only its digest
    inner: "_Holder | None" = None
    held: Any = _ABSENT  # when it was last looked at, if it is large or no data
    marks: tuple[Any, Any] = (None, None)  # of a large value: a sample and a checksum
    rebindings: int = 0


@dataclass
class _Holder:
    """The attributes of an object, or the items of a list or dict of objects."""

    path: str
    items: Any
    depth: int
    slots: dict[Any, _Slot] = field(default_factory=dict)


class Tracker:
    """Of one env, from its construction on. `ignored` are objects and attribute names that someone else looks after."""

    def __init__(self, env: Any, ignored: Collection[Any] = ()) -> None:
        self._layers = layers_of(env)
        self._ignored_names = {it for it in ignored if isinstance(it, str)}
        self._ignored = {id(it) for it in (*self._layers, *ignored)}
        self._own = {n: it for n, it in enumerate(self._layers) if hasattr(it, "__dict__") and not _is_stateless(it)}
        self.is_needed = bool(self._own)  # or else its resets need not be reported
        self._resets, self._has_just_reset = 0, False
        self._changing: set[str] = set()
        self._start_looking()
        self._as_built = self._first = self._before = self._capture()
        self.latest: Attributes | None = None

    def before_reset(self) -> None:
        self._has_just_reset = False
        if self._resets:
            self._before = self._noting_changes(self._capture())
            self.latest = Attributes(self._of_changing(self._before), rebound=list(self._rebound))

    def after_reset(self) -> None:
        self._resets, self._has_just_reset = self._resets + 1, True
        if self._resets == 1:  # many envs finish building themselves only now
            self._start_looking()
            self._first = self._capture(digests=True)
            return
        after = self._noting_changes(self._capture(digests=True))
        before = self._of_changing(self._before)
        self.latest = Attributes(before, self._of_changing(after), list(self._rebound), list(self._unsaved))

    def differences(self, saved: State) -> dict[str, Any]:
        """Just after the same reset: the attributes that are not as they were then, with the values that they had."""
        self._changing |= saved["after"].keys()
        self._has_just_reset = False
        now = self._capture(digests=True)
        return {path: it for path, it in saved["after"].items() if comparable(it) != comparable(encoded(now.get(path)))}

    def restore(self, saved: State) -> None:
        self._changing |= saved["before"].keys()
        self._rebound |= dict.fromkeys(saved["rebound"])
        for path, value in saved["before"].items():
            if (found := self._locate(path)) is not None:
                items, key = found
                items[key] = decoded(value, _item(items, key), in_place=path not in saved["rebound"])

    def since_first_reset(self) -> dict[str, Any]:
        """Just after the first reset has been repeated: what is not as it was then."""
        reseeded = {path for path in self._rebound if path.endswith("/_np_random")}
        first = {path: it for path, it in self._of_changing(self._first).items() if path not in reseeded}
        changed = self.differences(Attributes({}, first).state())
        new = (self._capture().keys() & self._changing) - self._first.keys()
        return changed | dict.fromkeys(path for path in new if path in self._large or self._has_default(path))

    def rebindable(self, paths: Collection[str]) -> list[str]:
        """Those that are restored by binding a layer's own attribute anew. What it holds may be the script's too."""
        built = {path: self._as_built.get(path) for path in paths if is_direct(path)}
        rebound = {path for path in built if path in self._rebound and not _is_generator(built[path])}
        return [path for path, it in built.items() if type(it) in SCALARS or path in rebound]

    def restore_as_built(self, paths: Collection[str]) -> None:
        built = {path: it for path in paths if (it := self._as_built.get(path)) is not None}
        self.restore(Attributes(built, rebound=[path for path in built if path in self._rebound]).state())
        for path in set(paths) - self._as_built.keys():
            if self._has_default(path) and (found := self._locate(path)):
                found[0].pop(found[1], None)

    def outside(self, layer: Any) -> State:
        """The present state of the wrappers round a layer that saves itself, and its random generators."""
        depth = next(index for index, other in enumerate(self._layers) if other is layer)
        outer = tuple(f"{index}/" for index in range(depth))
        self._has_just_reset = False
        now = self._noting_changes(self._capture(every_generator=True))
        kept = {path: it for path, it in self._of_changing(now).items() if path.startswith(outer) or _is_generator(it)}
        unsaved = [path for path in self._unsaved if path.startswith(outer)]
        return Attributes(kept, {}, [path for path in self._rebound if path in kept], unsaved).state()

    def is_its_own(self, path: str) -> bool:
        """False for a counter that all envs share."""
        return path.partition("/")[0].isdigit()

    def named(self, path: str) -> str:
        layer, _, rest = path.partition("/")
        is_layer = layer.isdigit() and int(layer) < len(self._layers)
        return f"{type(self._layers[int(layer)]).__name__}.{rest.replace('/', '.')}" if is_layer else path

    def _has_default(self, path: str) -> bool:
        """Whether the class of its owner has a value for it."""
        owner, _, name = path.rpartition("/")
        if owner.isdigit():
            return hasattr(type(self._layers[int(owner)]), name)
        found = self._locate(owner)
        return found is not None and hasattr(type(_item(*found)), name)

    def _start_looking(self) -> None:
        self._large: set[str] = set()
        self._seen = set(self._ignored)
        self._holders = [_Holder(str(index), vars(layer), 0) for index, layer in self._own.items()]
        self._rebound: dict[str, None] = {}
        self._unsaved: dict[str, None] = {}
        self._may_descend = True

    def _noting_changes(self, now: dict[str, Any]) -> dict[str, Any]:
        self._changing.update(path for path, _ in now.items() - self._first.items())
        return now

    def _of_changing(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {path: values[path] for path in self._changing if path in values}

    def _capture(self, *, every_generator: bool = False, digests: bool = False) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self._uncopied: dict[str, Any] = {}
        for holder in self._holders:
            self._capture_into(found, holder, every_generator)
        self._may_descend = False  # an object that comes later is an episode's own, or shows in its digest
        if digests:  # of what cannot be put back
            found |= {path: Copy("digest", digest_of(it, self._ignored)) for path, it in self._uncopied.items()}
            found |= _shared_counters(self._own.values())
        return found

    def _capture_into(self, found: dict[str, Any], holder: _Holder, every_generator: bool) -> None:
        slots, items = holder.slots, holder.items
        for key, value in list(items.items() if isinstance(items, dict) else enumerate(items)):
            if (slot := slots.get(key)) is None:
                slot = slots[key] = self._new_slot(holder, key, value)
            if not slot.watched:
                continue
            if type(value) in SCALARS:
                found[slot.path] = value
                continue
            if value is not slot.first:
                self._rebound[slot.path] = slot.inner = None
                if key == "_np_random" and not every_generator:  # seeded anew by each reset
                    continue
            if slot.inner:
                self._capture_into(found, slot.inner, every_generator)
                continue
            try:
                if slot.copied and (copy := self._copy(slot, value)) is not None:
                    found[slot.path] = copy
                elif not slot.copied:
                    self._uncopied[slot.path] = value
            except Unsaveable:
                slot.inner = self._look_inside(slot, value, holder.depth + 1)
                if slot.inner:
                    self._capture_into(found, slot.inner, every_generator)
                else:
                    self._uncopied[slot.path] = value

    def _new_slot(self, holder: _Holder, key: Any, value: Any) -> _Slot:
        name = str(key)
        is_ignored = name in _UNWATCHED or name in self._ignored_names or id(value) in self._ignored or "/" in name
        is_code = isinstance(value, _NO_STATE) or type(value) in _ROUTINES or _OWN_SPACES.search(name)
        is_handle = HANDLE.search(name.lower()) and isinstance(value, int | str | PurePath | list | None)
        return _Slot(f"{holder.path}/{name}", value, not (is_ignored or is_code or is_handle))

    def _look_inside(self, slot: _Slot, value: Any, depth: int) -> _Holder | None:
        if slot.held is value and self._has_just_reset and _is_cursor(value):  # it has outlived a reset
            self._unsaved[slot.path] = None
        slot.held = value if self._resets else _ABSENT
        if not self._may_descend or depth > _DEEPEST or len(self._seen) > _MOST_HOLDERS or id(value) in self._seen:
            return None
        self._seen.add(id(value))
        if isinstance(value, dict | list):
            return _Holder(slot.path, value, depth) if len(value) <= _SMALL_ITEMS else None
        if MACHINERY.match(type(value).__module__) or not type(value).__dictoffset__:
            return None
        if _is_stateless(value):
            return _Holder(slot.path, {"env": inner}, depth) if (inner := vars(value).get("env")) else None
        return _Holder(slot.path, vars(value), depth)

    def _copy(self, slot: _Slot, value: Any) -> Any:
        is_long = isinstance(value, CONTAINERS) and len(value) > _SMALL_ITEMS
        if not is_long and slot.path not in self._large:
            try:
                return copy_of(value, _SMALL_BYTES)
            except TooLarge:
                if self._may_descend and isinstance(value, dict | list):
                    raise Unsaveable from None  # so that its items are taken one by one
        self._large.add(slot.path)
        return self._copy_large(slot, value) if isinstance(value, CONTAINERS) or hasattr(value, "nbytes") else None

    def _copy_large(self, slot: _Slot, value: Any) -> Any:
        """None while it is as it first was. A sample shows most changes; all of it is read ever more seldom."""
        is_same, slot.held = slot.held is value, value
        slot.rebindings += not is_same
        if slot.rebindings > max(3, self._resets // 2):  # each episode has its own
            slot.copied = False
            return None
        if slot.path not in self._changing:
            is_due = self._resets & (self._resets - 1) == 0
            marks, slot.marks = slot.marks, (_sample(value), _checksum(value) if is_due else slot.marks[1])
            if self._may_descend or (is_same and marks == slot.marks):
                return None
            self._changing.add(slot.path)
        try:
            return None if slot.path in self._unsaved else copy_of(value, MOST_BYTES)
        except TooLarge:
            if is_same and self._has_just_reset:
                self._unsaved[slot.path] = None
            return None

    def _locate(self, path: str) -> tuple[Any, Any] | None:
        """The dict or list that has the path's last part, and its key."""
        layer, *steps = path.split("/")
        value = self._layers[int(layer)] if layer.isdigit() and int(layer) < len(self._layers) else None
        for step in steps:
            items = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
            if isinstance(items, dict):
                key: Any = next((own for own in items if str(own) == step), step)
                value = items.get(key)
            elif isinstance(items, list) and step.isdigit() and int(step) < len(items):
                value = items[key := int(step)]
            else:
                return None
        return (items, key) if steps else None


def is_direct(path: str) -> bool:
    """Whether it is a layer's own attribute, and not a part of an object that the layer holds."""
    return path.count("/") == 1


def _item(items: Any, key: Any) -> Any:
    return items.get(key) if isinstance(items, dict) else items[key]


def _is_stateless(layer: Any) -> bool:
    kind = type(layer)
    return kind in _STATELESS_WRAPPERS or bool(_STATELESS.match(kind.__module__) and "Episode" not in kind.__name__)


def _is_generator(copy: Any) -> bool:
    return type(copy) is Copy and copy.kind == "generator"


def _is_cursor(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable() and value.seekable() and not value.writable()
    return isinstance(value, Iterator)


def _sample(value: Any) -> Any:
    if isinstance(value, CONTAINERS):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLES)
        return len(value), [it if type(it) in (int, str) else id(it) for it in items]
    if is_tensor(value):
        return None if value.is_inference() else value._version
    return value.flat[:: max(1, value.size // _SAMPLES)].tobytes()


def _checksum(value: Any) -> int | None:
    try:
        kind, content = copy_of(value, MOST_BYTES)
    except TooLarge:
        return None
    return zlib.crc32(content[2] if kind == "array" else content)


def _shared_counters(layers: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Those in an env's class, its module or a closure. They cannot be put back, but their loss can be seen."""
    for name, read in (it for layer in layers for it in _counter_readers(layer.__class__).items()):
        with suppress(ValueError):  # an empty cell
            if type(value := read()) in (int, itertools.count):
                yield name, value if type(value) is int else repr(value).encode()


@functools.lru_cache(64)
def _counter_readers(kind: type) -> dict[str, Callable[[], Any]]:
    """One that is only ever added to, for the record, has no effect on the env."""
    classes = [it for it in kind.__mro__ if not it.__module__.startswith(("gymnasium", "pettingzoo", "builtins"))]
    methods = [it for own in classes for it in vars(own).values() if isinstance(it, types.FunctionType)]
    methods = [it for it in methods if it.__name__ != "__init__"]  # it may number the envs
    stores: Counter[str] = Counter()
    loads: Counter[str] = Counter()
    for method in methods:
        steps = list(dis.get_instructions(method))
        for earlier, step in itertools.pairwise(steps):
            if step.opname in _STORES:
                stores[step.argval] += 1
            elif step.opname in _LOADS and not (step.opname == "LOAD_ATTR" and earlier.opname == "COPY"):
                loads[step.argval] += 1
    readers: dict[str, Callable[[], Any]] = {}
    for own in classes:
        for name in (name for name, value in vars(own).items() if _counts(value, stores[name], loads[name])):
            readers[f"{own.__name__}.{name}"] = functools.partial(vars(own).get, name)
    for method in methods:
        for name in method.__code__.co_names:
            if _counts(method.__globals__.get(name), stores[name], loads[name] - stores[name]):
                readers[f"the global {name}"] = functools.partial(method.__globals__.get, name)
        for name, cell in zip(method.__code__.co_freevars, method.__closure__ or ()):
            with suppress(ValueError):
                if _counts(cell.cell_contents, stores[name], loads[name] - stores[name]):
                    readers[f"the variable {name}"] = functools.partial(getattr, cell, "cell_contents")
    return readers


def _counts(value: Any, stores: int, reads: int) -> bool:
    return reads > 0 and (type(value) is itertools.count or (type(value) is int and stores > 0))
