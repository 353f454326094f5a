"""A worker imports a user's module afresh, so it lacks what the script has set in it, as by `model.SCALE = 2`."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from steadyrl.core.references import Reference
from steadyrl.nets.reachable import SCALARS, Namespace, Reachable, package_of

Constants = dict[tuple[str, str], Any]
_MOST_ITEMS = 10_000


def read_constants(code: Iterable[Reference]) -> Constants:
    """The plain values among the globals and class attributes that the code mentions."""
    return {(namespace.path, name): value for namespace, name, value in _plain_values(code)}


def write_constants(code: Iterable[Reference], constants: Constants) -> None:
    for namespace, name, value in list(_plain_values(code)):
        if (wanted := constants.get((namespace.path, name), value)) != value:
            namespace.items[name] = wanted


def _plain_values(code: Iterable[Reference]) -> Iterator[tuple[Namespace, str, Any]]:
    targets = {reference.key: reference.load() for reference in code}
    found = Reachable([package_of(it) for it in targets.values()], constructors=True).add(targets)
    for namespace in found.namespaces.values():
        for name, value in namespace.items.items():
            if not name.startswith("__") and not found.is_log(name, value) and _is_plain(value):
                yield namespace, name, value


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple, set):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return len(items) <= _MOST_ITEMS and all(map(_is_plain, items))
    return isinstance(value, SCALARS) and not (isinstance(value, str) and os.path.isabs(value))  # noqa: PTH117
