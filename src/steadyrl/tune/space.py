"""A search space: a nested config with domains in it. It turns a point's draws into that point's config."""

import contextlib
import dataclasses
import hashlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from steadyrl.core.errors import InputError, suggestion
from steadyrl.core.generators import generators_kept, seed_generators
from steadyrl.core.streams import derive_seed, stream
from steadyrl.tune.domains import Choice, Range, SampleFrom, from_ray, grid_search
from steadyrl.tune.session import SeedOnImport
from steadyrl.tune.values import (
    as_json,
    children,
    copy_of,
    is_list,
    joined,
    locked,
    rebuilt,
    refuse_change,
    with_values,
)

MAX_GRID = 1_000_000
SUGGESTED = "=suggested"  # among a point's draws, what a searcher chose outside the space
_DOMAINS = (Choice, Range, SampleFrom)

Draws: TypeAlias = dict[str, Any]
"""By key: a range's raw number, or a choice's index. Inside option 2 of the choice `a`, keys start with `a=2`."""
Pick: TypeAlias = Callable[[str, Choice | Range], float]


class Space:
    def __init__(self, config: Mapping[Any, Any], seed: int) -> None:
        self.template = _with_tunes_grids(dict(config))
        self.seed = seed
        self.domains: dict[str, Any] = {key: it for key, it in _nodes(self.template, "") if isinstance(it, _DOMAINS)}
        """Those within a choice's options too."""
        self.varied = [key for key, it in _nodes(self.template, "", within_options=False) if isinstance(it, _DOMAINS)]
        self.computed = [key for key, domain in self.domains.items() if isinstance(domain, SampleFrom)]
        self.grids = {key: d for key, d in sorted(self.domains.items()) if isinstance(d, Choice) and d.is_grid}
        if nested := sorted(set(self.grids) - set(self.varied)):
            raise InputError(
                f"{nested[0].partition('=')[0]} has a grid_search within one of its options. "
                "List each combination in the outer grid_search, or make the inner one a choice."
            )
        self.grid_size = math.prod(len(grid.options) for grid in self.grids.values())
        if self.grid_size > MAX_GRID:
            sizes = " × ".join(str(len(grid.options)) for grid in self.grids.values())
            raise InputError(
                f"The grid has {self.grid_size:,} points ({sizes}), and the limit is {MAX_GRID:,}. "
                "Use choice in place of some grid_search, and set num_samples."
            )

    def grid_draws(self, point: int) -> Draws:
        """The whole grid comes first and then repeats, so a larger num_samples only adds points."""
        draws = {}
        for key, grid in reversed(self.grids.items()):
            point, draws[key] = divmod(point, len(grid.options))
        return draws

    def draw(self, pick: Pick) -> Draws:
        draws: Draws = {}
        _filled(self.template, "", lambda key, domain: draws.setdefault(key, pick(key, domain)))
        return draws

    def resolve(self, point: int, draws: Draws, fixed: Mapping[str, Any]) -> tuple[dict[Any, Any], Draws]:
        """The config, and the draws with the results of sample_from added, so that a restart need not call it again.

        `fixed` holds values that replace the space's own or add to them, by key.
        """
        resolver = _Resolver(self.seed, point, dict(draws))
        resolver.root = _filled(with_values(self.template, fixed), "", lambda key, _: draws[key])
        return resolver.whole(resolver.root), resolver.draws

    def example(self, generator: np.random.Generator) -> dict[Any, Any]:
        """A config without the values of sample_from, which may be called only for a real trial."""
        return _without_pending(_filled(self.template, "", lambda _, domain: domain.draw(generator)))

    def without_computed(self, draws: Draws) -> Draws:
        """For another trial, which calls sample_from itself."""
        drawn = {SUGGESTED, *self.domains} - set(self.computed)
        return {key: raw for key, raw in draws.items() if key in drawn}

    def leaves(self) -> Iterator[tuple[str, Any]]:
        """Each fixed value, option and sample_from function, by key."""
        for key, node in _nodes(self.template, ""):
            # A wrapper's name is a key.
            yield from ((joined(key, name), name) for name, _ in children(node) if ":" in str(name))
            if not (isinstance(node, Choice | Range | dict) or is_list(node)):
                yield key, node.function if isinstance(node, SampleFrom) else node

    def description(self) -> dict[str, Any]:
        """What tells this space from another."""
        return _describe(self.template)


def _with_tunes_grids(node: Any) -> Any:
    """Ray Tune's grid_search is a dict, and people write that dict by hand."""
    node = from_ray(node)
    if isinstance(node, Choice) and not isinstance(node.options, range):
        return dataclasses.replace(node, options=_with_tunes_grids(node.options))
    if isinstance(node, Mapping) and list(node) == ["grid_search"]:
        return _with_tunes_grids(grid_search(node["grid_search"]))
    return rebuilt(node, lambda _, child: _with_tunes_grids(child))


def _nodes(node: Any, key: str, within_options: bool = True) -> Iterator[tuple[str, Any]]:
    yield key, node
    if isinstance(node, Choice) and within_options:
        for index, option in children(node.options):
            yield from _nodes(option, f"{key}={index}")
    for name, child in children(node):
        yield from _nodes(child, joined(key, name), within_options)


@dataclasses.dataclass
class _Pending:
    key: str
    domain: SampleFrom


def _filled(node: Any, key: str, pick: Pick) -> Any:
    if isinstance(node, Choice):
        index = pick(key, node)
        return _filled(node.value(index), f"{key}={index}", pick)
    if isinstance(node, Range):
        return node.value(pick(key, node))
    if isinstance(node, SampleFrom):
        return _Pending(key, node)
    return rebuilt(node, lambda name, child: _filled(child, joined(key, name), pick))


def _without_pending(node: Any) -> Any:
    def is_pending(node: Any) -> bool:
        return isinstance(node, _Pending) or (is_list(node) and any(map(is_pending, node)))

    if isinstance(node, dict):
        node = {name: child for name, child in node.items() if not is_pending(child)}
    return rebuilt(node, lambda _, child: _without_pending(child))


class _Resolver:
    """Calls each sample_from when its value is first needed, which is dependency order."""

    def __init__(self, seed: int, point: int, draws: Draws) -> None:
        self.root: Any = None
        self.draws = draws
        self._seed, self._point = seed, point
        self._values: dict[str, Any] = {}
        self._underway: list[str] = []

    def whole(self, node: Any) -> Any:
        if isinstance(node, _Pending):
            return copy_of(self._value(node))
        if isinstance(node, _View):
            return self.whole(node._node)
        return rebuilt(node, lambda _, child: self.whole(child))

    def view(self, node: Any) -> Any:
        """A section is read lazily, or to read one of its keys would need them all, and show cycles that are none."""
        node = self._value(node) if isinstance(node, _Pending) else node
        if isinstance(node, dict):
            return _Section(node, self)
        return _Items(node, self) if is_list(node) and self._is_lazy(node) else locked(self.whole(node))

    def _is_lazy(self, node: Any) -> bool:
        if isinstance(node, _Pending):
            return node.key not in self._values
        return any(isinstance(child, dict) or self._is_lazy(child) for _, child in children(node))

    def _value(self, pending: _Pending) -> Any:
        key = pending.key
        if key in self._underway:
            cycle = " → ".join([*self._underway[self._underway.index(key) :], key])
            raise InputError(f"These sample_from values need each other: {cycle}. Make one of them independent.")
        if key not in self._values:
            self._values[key] = self.draws[key] if key in self.draws else self._call(pending)
            if repr(recorded := as_json(self._values[key])) == repr(self._values[key]):  # nothing is lost
                self.draws[key] = recorded
        return self._values[key]

    def _call(self, pending: _Pending) -> Any:
        def pick(key: str, domain: Choice | Range) -> float:
            if isinstance(domain, Choice) and domain.is_grid:
                raise InputError(f"{pending.key} returns a grid_search, but sample_from adds no trials. Use choice.")
            return domain.draw(stream(self._seed, "draw", self._point, key))

        self._underway.append(pending.key)
        with seeded_globals(derive_seed(self._seed, "sample_from", self._point, pending.key)):
            value = self.whole(pending.domain.call(_Spec(self.root, self)))
        value = self.whole(_filled(value, f"{pending.key}=", pick))
        self._underway.pop()
        return value.item() if isinstance(value, np.generic) else value


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """The driver's own generators go on afterwards as they were."""
    with generators_kept(), contextlib.ExitStack() as stack:
        seed_generators(seed)  # of torch's only the CPU's, which leaves the driver's GPU as it is
        if "torch" not in sys.modules:
            sys.meta_path.insert(0, hook := SeedOnImport(seed))
            stack.callback(sys.meta_path.remove, hook)
        yield


class _View:
    _node: Any
    _resolver: _Resolver

    def __init__(self, node: Any, resolver: _Resolver) -> None:
        vars(self).update(_node=node, _resolver=resolver)

    def __getitem__(self, name: Any) -> Any:
        return self._resolver.view(self._node[name])

    def __len__(self) -> int:
        return len(self._node)

    def __repr__(self) -> str:
        return repr(self._resolver.whole(self._node))

    __setitem__ = __delitem__ = __setattr__ = refuse_change


class _Items(_View, Sequence):
    def __eq__(self, other: object) -> bool:
        return self._resolver.whole(self._node) == other


class _Section(_View, Mapping):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._node)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self._node:
            raise AttributeError(f"The config has no {name!r} here.{suggestion(name, map(str, vars(self)['_node']))}")
        return self[name]


class _Spec(_Section):
    @property
    def config(self) -> _Section:
        return _Section(self._node, self._resolver)


def _describe(node: Any) -> Any:
    if isinstance(node, Choice):
        options = repr(node.options) if isinstance(node.options, range) else _describe(node.options)
        return {"grid_search" if node.is_grid else "choice": options}
    if isinstance(node, Range):
        name = "q" * bool(node.q) + "log" * node.log + ("randint" if node.whole else "uniform")
        return {name: [node.low, node.high, *[node.q] * bool(node.q)]}
    if isinstance(node, SampleFrom):
        code = getattr(node.function, "__code__", None)
        return {"sample_from": _digest(code) if code else as_json(node.function)}
    return as_json(rebuilt(node, lambda _, child: _describe(child)))


def _digest(code: CodeType) -> str:
    """Of what a function does, not of where it is written."""
    constants = [_digest(each) if isinstance(each, CodeType) else as_json(each) for each in code.co_consts]
    return "code " + hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:12]
