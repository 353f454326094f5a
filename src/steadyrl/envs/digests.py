"""A checksum of a value that cannot be copied, by which a resume can at least tell that it has been lost."""

import enum
import itertools
import re
import types
import zlib
from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from steadyrl.envs.frozen import is_tensor

# What belongs to this process would be wrong, or harmful, in another.
MACHINERY = re.compile(
    r"(_?io|_?thread|threading|queue|asyncio|concurrent|subprocess|multiprocessing|socket|ssl|http|urllib3|requests"
    r"|grpc|zmq|logging|tempfile|ctypes|mujoco|Box2D|pygame|matplotlib|pandas|tqdm|ray|wandb|unittest)(\.|$)"
)
HANDLE = re.compile(r"(^|_)((pid|pgid|fd|port|handle|ptr)s?(_id|_num|_number)?$|(tmp|tmpdir|tempdir)(_|$))")
LEAST_TIMESTAMP = 10**9
_MOST_VALUES, _MOST_ELEMENTS, _LONGEST_WORD = 2000, 10_000, 15


def digest_of(value: Any, ignored: Container[int]) -> int:
    """Breadth first, and of so many values at most. Times and made-up names differ in any case, and are left out."""
    checksum, waiting, seen = 0, deque([value]), {}
    for _ in range(_MOST_VALUES):
        if not waiting:
            break
        value = waiting.popleft()
        if isinstance(value, int | float | np.number):
            is_time = abs(value.real) >= LEAST_TIMESTAMP
            checksum = zlib.crc32(b"" if is_time else repr(value).encode(), checksum)
        elif isinstance(value, str | enum.Enum):
            checksum = zlib.crc32(ascii(value).encode() if len(str(value)) <= _LONGEST_WORD else b"", checksum)
        elif id(value) not in seen and id(value) not in ignored:
            seen[id(value)] = value
            checksum = zlib.crc32(_own_bytes(value), checksum)
            waiting.extend(itertools.islice(_inside(value), _MOST_VALUES - len(waiting)))
    return checksum


def _own_bytes(value: Any) -> bytes:
    kind = type(value)
    if is_tensor(value) and value.is_cpu and not value.is_sparse:
        value = value.detach().flatten()[:: 1 + value.numel() // _MOST_ELEMENTS].double().numpy()
    elif kind.__module__.startswith("pandas") and hasattr(kind, "to_numpy") and value.size <= _MOST_ELEMENTS:
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return value.flat[:: 1 + value.size // _MOST_ELEMENTS].tobytes()
    return str(len(value)).encode() if isinstance(value, list | tuple | deque | dict | set | frozenset) else b"."


def _inside(value: Any) -> Iterator[Any]:
    kind = type(value)
    if isinstance(value, dict | list | tuple | deque):
        yield from value.values() if isinstance(value, Mapping) else value
    elif not (isinstance(value, type | types.ModuleType | types.FunctionType) or MACHINERY.match(kind.__module__)):
        slots = [it for base in kind.__mro__ for it in vars(base).items() if type(it[1]) is types.MemberDescriptorType]
        named = {name: getattr(value, name, None) for name, _ in slots if not name.startswith("__")}
        named |= vars(value) if kind.__dictoffset__ else {}
        yield from (it for name, it in named.items() if not HANDLE.search(name.lower()))
