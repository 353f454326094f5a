"""A Tuner's arguments as JSON, from which `Tuner.restore` makes them again. Code is left out, never pickled."""

import dataclasses
import datetime
import math
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from steadyrl.core.errors import InputError
from steadyrl.tune import configs, domains, logger, schedulers, search, stopper
from steadyrl.tune.arguments import Arguments
from steadyrl.tune.schedulers import population, stopping
from steadyrl.tune.search import optuna
from steadyrl.tune.values import as_json, joined

_CLASSES: dict[str, type] = {
    f"{kind.__module__.removeprefix('steadyrl.tune.')}.{kind.__name__}": kind
    for module in (configs, domains, logger, schedulers, population, stopping, search, optuna, stopper)
    for kind in vars(module).values()
    if isinstance(kind, type) and (issubclass(kind, Arguments) or dataclasses.is_dataclass(kind))
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}
_VALUES: dict[str, Any] = {
    "float": float,
    "path": Path,
    "range": lambda bounds: range(*bounds),
    "timedelta": lambda seconds: datetime.timedelta(seconds=seconds),
}


def to_record(value: Any) -> Any:
    """A plain value as it is, and any other as `{kind: content}`."""
    value = domains.from_ray(value.item() if isinstance(value, np.generic) else value)
    kind = type(value)
    if value is None or kind in (str, int, bool, float):
        return {"float": str(value)} if kind is float and not math.isfinite(value) else value
    if kind in (list, tuple, dict):
        return {kind.__name__: [to_record(it) for it in (value.items() if kind is dict else value)]}
    if kind in _NAMES:
        is_model = isinstance(value, Arguments)
        names = sorted(value.model_fields_set) if is_model else [it.name for it in dataclasses.fields(value) if it.init]
        return {_NAMES[kind]: {name: to_record(getattr(value, name)) for name in names}}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, PurePath | datetime.timedelta):
        return {"path": str(value)} if isinstance(value, PurePath) else {"timedelta": value.total_seconds()}
    return {"object": as_json(value if hasattr(value, "__qualname__") else kind)}


def from_record(record: Any, key: str) -> Any:
    """`key` starts with the name of the argument of `Tuner.restore` that can take the record's place."""
    if not isinstance(record, dict):
        return record
    [(kind, content)] = record.items()
    if kind == "dict":
        pairs = [(from_record(pair["tuple"][0], key), pair["tuple"][1]) for pair in content]
        return {name: from_record(child, joined(key, name)) for name, child in pairs}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(from_record(child, key) for child in content)
    if kind in _CLASSES:
        return _CLASSES[kind](**{name: from_record(child, joined(key, name)) for name, child in content.items()})
    if kind in _VALUES:
        return _VALUES[kind](content)
    raise InputError(
        f"{key} held {content}, and a study stores no code or objects. "
        f"Give it again, as Tuner.restore(..., {key.partition('.')[0]}=...)."
    )
