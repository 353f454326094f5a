"""Tune's grids and ranges within a config: finds which of our settings each one decides, and puts it there.

Each is tried at some of its values. One of the settings that it alone decides holds it. Any others follow from that one
by `sample_from`, which converts the trial's own point.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from steadyrl.config.conversion import Conversion, Entry
from steadyrl.core.errors import SettingError
from steadyrl.core.generators import generators_seeded
from steadyrl.rllib.plain import plain
from steadyrl.tune.domains import Choice, Range, SampleFrom, from_ray

_MOST_OPTIONS = 2000
_SHARES = (0.001, 0.5, 0.999)  # of a range. Its very ends, such as a weight of 0, may turn a feature off

Place = tuple[Any, ...]  # keys and indices, from the top down


@dataclass(eq=False)
class Axis:
    place: Place
    domain: Choice | Range | SampleFrom
    tried: list[Any] = field(default_factory=list)
    decides: dict[Place, list[list[Any]]] = field(default_factory=dict)  # our values at those tried, from each start
    holder: Place | None = None

    @property
    def is_grid(self) -> bool:
        return isinstance(self.domain, Choice) and self.domain.is_grid

    @property
    def held(self) -> list[Any]:
        return self.decides[self.holder or ()][0]

    def value_in(self, spec: Any) -> Any:
        """RLlib's value in a trial of ours."""
        held = _at(spec, self.holder or ())
        if isinstance(self.domain, Choice):
            return next(own for own, ours in zip(self.tried, self.held) if held == ours)
        return held if self.held == self.tried else held / (_factor(self.tried, self.held) or 1)


class Search:
    """`convert` takes an experiment without ranges. `computes` allows `sample_from`, which a file cannot hold."""

    def __init__(self, data: dict[str, Any], convert: Callable[[Any], Conversion], *, computes: bool) -> None:
        self._data, self._convert = data, convert
        self.axes = list(_axes(data, ()))
        for axis in self.axes:
            self._values_to_try(axis)
        self._entries: dict[str, Entry] = {}
        for end in (0, -1)[: len(self.axes)]:  # two starts show settings that depend on several axes
            for axis in self.axes:
                self._try(axis, {other: other.tried[end] for other in self.axes})
        for axis in self.axes:
            axis.holder = next((it for it in axis.decides if self._can_hold(axis, it, computes)), None)
        self.misfits = [axis for axis in self.axes if axis.decides and not axis.holder]
        self.misfits += [axis for axis in self.axes if isinstance(axis.domain, SampleFrom) and len(axis.tried) == 1]

    def fixed(self, values: Mapping[Axis, Any]) -> dict[str, Any]:
        data = plain(self._data)
        for axis, value in values.items():
            data = _replaced(data, axis.place, plain(value, axis.place[-1]))
        return data

    def conversion(self) -> Conversion:
        """For when there are no misfits."""
        first = self._convert(self.fixed({axis: axis.tried[0] for axis in self.axes}))
        config = first.config
        for axis in self.axes:
            for place in axis.decides:
                domain = (
                    self._held(axis) if place == axis.holder else SampleFrom(functools.partial(self._follow, place))
                )
                config = _replaced(config, place, domain)
        if any(axis.decides for axis in self.axes):
            config = config | {"tune": config.get("tune", {}) | {"metric": "return_mean"}}
        entries = {entry.key: entry for entry in first.entries} | self._entries
        document = dataclasses.replace(first._document, data=config)
        return dataclasses.replace(first, _document=document, entries=list(entries.values()))

    def _values_to_try(self, axis: Axis) -> list[Any]:
        domain = axis.domain
        if axis.tried:
            return axis.tried
        if isinstance(domain, Choice):
            if len(domain.options) > _MOST_OPTIONS:
                problem = f"has {len(domain.options):,} values, over {_MOST_OPTIONS:,}."
                raise SettingError(_key(axis.place), f"{problem} Convert one of them, then add the rest.")
            axis.tried = [plain(option, axis.place[-1]) for option in domain.options]
        elif isinstance(domain, Range):
            low, high = domain.low, domain.high
            raw = (low * (high / low) ** it if domain.log else low + (high - low) * it for it in _SHARES)
            axis.tried = list(map(domain.value, raw))
        else:
            with generators_seeded(0):
                value = domain.call(_View(self, ("config",), lambda other: self._values_to_try(other)[0]))
            value = value.item() if hasattr(value, "item") else value
            others = {int: lambda: [value + 1], float: lambda: [value / 2], list: lambda: [value * 2]}
            axis.tried = [value, *others.get(type(value), list)()]
        return axis.tried

    def _try(self, axis: Axis, start: dict[Axis, Any]) -> None:
        conversions = [self._convert(self.fixed(start | {axis: value})) for value in axis.tried]
        for place, values in _differences([it.config for it in conversions], axis.tried, ()):
            axis.decides.setdefault(place, []).append(values)
        by_key: dict[str, list[Entry]] = {}
        for entry in (entry for conversion in conversions for entry in conversion.entries):
            by_key.setdefault(entry.key, []).append(entry)
        for key, own in by_key.items():
            values = list({repr(entry.value): entry.value for entry in own}.values())
            worst = max(
                own, key=lambda it: (it.fate == "unsupported", it.fate == "changed", it.fate != "untouched default")
            )
            if len(values) > 1:
                self._entries[key] = worst._replace(value={"grid_search": values} if axis.is_grid else axis.domain)
            elif worst.fate == "unsupported" or len(own) < len(conversions):
                self._entries.setdefault(key, worst)

    def _can_hold(self, axis: Axis, place: Place, computes: bool) -> bool:
        values, *others = axis.decides[place]
        everywhere = [(other, it) for other in self.axes for it in other.decides]
        if any(own != it and _overlap(own, it) for own in axis.decides for _, it in everywhere):
            return False
        is_alone = all(other is axis for other, it in everywhere if it == place)
        if not place or not is_alone or repr(others) != repr([values] * min(len(self.axes) - 1, 1)):
            return False
        if not computes:  # a choice among whole sections would make a file hard to edit
            return len(axis.decides) == 1 and (values == axis.tried or not isinstance(values[0], dict))
        if isinstance(axis.domain, Choice):
            return len(axis.decides) == 1 or len(set(map(repr, values))) == len(set(map(repr, axis.tried)))
        scales = isinstance(axis.domain, Range) and not axis.domain.whole
        return values == axis.tried or (scales and _factor(axis.tried, values) is not None)

    def _held(self, axis: Axis) -> Any:
        domain = axis.domain
        if isinstance(domain, Choice):
            return {"grid_search": axis.held} if domain.is_grid else Choice(axis.held)
        if isinstance(domain, SampleFrom):
            return SampleFrom(functools.partial(self._sample, domain))
        factor = 1 if axis.held == axis.tried else _factor(axis.tried, axis.held) or 1
        return Range(
            domain.low * factor, domain.high * factor, domain.log, domain.whole, domain.q and domain.q * factor
        )

    def _sample(self, domain: SampleFrom, spec: Any) -> Any:
        return domain.call(_View(self, ("config",), functools.partial(_value_in, spec)))

    def _follow(self, place: Place, spec: Any) -> Any:
        values = {axis: _value_in(spec, axis) if place in axis.decides else axis.tried[0] for axis in self.axes}
        return _at(self._convert(self.fixed(values)).config, place)


class _View:
    """What RLlib's own `sample_from` reads: `spec.config.a`, or `spec["a"]`."""

    def __init__(self, search: Search, place: Place, value_of: Callable[[Axis], Any]) -> None:
        self._search, self._place, self._value_of = search, place, value_of

    def __getitem__(self, name: Any) -> Any:
        if (name, self._place) == ("config", ("config",)):
            return self
        place = (*self._place, name)
        if axis := next((it for it in self._search.axes if it.place == place), None):
            return self._value_of(axis)
        node = _at(self._search._data, place)
        return _View(self._search, place, self._value_of) if type(node) is dict else node

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The config has no {name!r} here.") from None


def _value_in(spec: Any, axis: Axis) -> Any:
    return axis.value_in(spec) if axis.holder else axis.tried[0]


def _axes(node: Any, place: Place) -> Iterator[Axis]:
    if type(node) is dict and "grid_search" in node:
        if len(node) > 1 or not isinstance(node["grid_search"], list | tuple | range) or not node["grid_search"]:
            raise SettingError(_key(place), "must be {grid_search: [...]} with some values, and no more.")
        yield Axis(place, Choice(node["grid_search"], is_grid=True))
    elif type(node) in (dict, list, tuple):
        for key, child in node.items() if type(node) is dict else enumerate(node):
            yield from _axes(child, (*place, key))
    elif isinstance(domain := from_ray(node), Choice | Range | SampleFrom):
        yield Axis(place, domain)


def _differences(nodes: Sequence[Any], tried: Sequence[Any], place: Place) -> Iterator[tuple[Place, list[Any]]]:
    """The smallest parts in which the nodes differ, or a larger one that is just what was tried."""
    first, kinds = nodes[0], set(map(type, nodes))
    if len(set(map(repr, nodes))) == 1:
        return
    if kinds == {dict} and nodes != tried and all(node.keys() == first.keys() for node in nodes):
        keys: Any = first
    elif kinds in ({list}, {tuple}) and not isinstance(tried[0], list | tuple) and len(set(map(len, nodes))) == 1:
        keys = range(len(first))
    else:
        yield place, list(nodes)
        return
    for key in keys:
        yield from _differences([node[key] for node in nodes], tried, (*place, key))


def _factor(tried: Sequence[Any], values: Sequence[Any]) -> float | None:
    """The positive number by which each was multiplied, if there is one."""
    if not all(isinstance(it, float) for it in values) or not tried[-1]:
        return None
    factor = values[-1] / tried[-1]
    return factor if factor > 0 and all(math.isclose(own * factor, it) for own, it in zip(tried, values)) else None


def _overlap(first: Place, second: Place) -> bool:
    return all(a == b for a, b in zip(first, second))


def _at(node: Any, place: Place) -> Any:
    return functools.reduce(operator.getitem, place, node)


def _replaced(node: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    inner = _replaced(node[place[0]], place[1:], value)
    if isinstance(node, dict):
        return node | {place[0]: inner}
    return type(node)(inner if index == place[0] else it for index, it in enumerate(node))


def _key(place: Place) -> str:
    return ".".join(map(str, place))
