"""Turns a nested state into JSON and a flat dict of arrays, and back, without loss and without pickles.

In the JSON every object has one key, which names the kind of value that it holds.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steadyrl.core.errors import RunError
from steadyrl.core.tree import Segment

_NATIVE_DTYPES = {np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")}


def encode(state: Any, store: Callable[[Segment], str] | None) -> tuple[Any, dict[str, np.ndarray]]:
    """`store` puts a segment away, and returns what finds it again."""
    arrays: dict[str, np.ndarray] = {}

    def put(array: np.ndarray, path: str) -> list[Any]:
        key = path if path not in arrays else f"{path}#{len(arrays)}"
        flat = np.ascontiguousarray(array).reshape(-1)
        # Safetensors lacks some dtypes, and those go as bytes.
        arrays[key] = flat.reshape(array.shape) if array.dtype in _NATIVE_DTYPES else flat.view(np.uint8)
        return [key, array.dtype.str, array.shape]

    def walk(value: Any, path: str) -> Any:
        match value:
            case np.ndarray() | np.generic() if value.dtype.kind in "biufc":
                return {"array" if isinstance(value, np.ndarray) else "scalar": put(np.asarray(value), path)}
            case None | bool() | str():
                return value
            case int():
                return value if abs(value) <= 2**53 else {"int": hex(value)}
            case float():
                return value if np.isfinite(value) else {"float": struct.pack(">d", value).hex()}
            case bytes():
                return {"bytes": put(np.frombuffer(value, np.uint8), path)}
            case list() | tuple():
                return [walk(item, f"{path}.{index}") for index, item in enumerate(value)]
            case Mapping() if all(isinstance(key, str) for key in value):
                return {"dict": {key: walk(item, f"{path}.{key}") for key, item in value.items()}}
            case Segment() if store:
                return {"segment": [value.name, store(Segment(_full_name(path, value.name), value.read))]}
        raise RunError(
            f"{path} cannot be saved: it is {_describe(value)}. "
            "A state holds only numbers, text, bytes, None, numeric arrays, lists, and dicts with text keys."
        )

    return walk(state, "state"), arrays


def decode(tree: Any, arrays: Mapping[str, np.ndarray], fetch: Callable[[str, str], Segment] | None) -> Any:
    def get(key: str, dtype: str, shape: list[int]) -> np.ndarray:
        return np.require(arrays[key].reshape(-1).view(dtype).reshape(shape), requirements=["ALIGNED", "WRITEABLE"])

    def walk(node: Any, path: str) -> Any:
        match node:
            case list():
                return [walk(item, f"{path}.{index}") for index, item in enumerate(node)]
            case {"dict": items}:
                return {key: walk(item, f"{path}.{key}") for key, item in items.items()}
            case {"array": entry}:
                return get(*entry)
            case {"scalar": entry}:
                return get(*entry)[()]
            case {"bytes": entry}:
                return get(*entry).tobytes()
            case {"int": digits}:
                return int(digits, 16)
            case {"float": bits}:
                return struct.unpack(">d", bytes.fromhex(bits))[0]
            case {"segment": [name, place]} if fetch:
                return Segment(name, fetch(_full_name(path, name), place).read)
        return node

    return walk(tree, "state")


def _full_name(path: str, name: str) -> str:
    """Two owners, such as two policies' replay buffers, may choose one name. A place in a list can change."""
    return f"{path.rpartition('.')[0]}.{name}"


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the key {next(key for key in value if not isinstance(key, str))!r}"
    return f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"of type {type(value).__name__}"


def stored_segments(tree: Any) -> set[str]:
    """What `store` returned for each segment of an encoded state."""
    match tree:
        case list():
            return set().union(*map(stored_segments, tree))
        case {"dict": items}:
            return stored_segments(list(items.values()))
        case {"segment": [_, place]}:
            return {place}
    return set()
