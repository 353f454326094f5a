"""Calls and their answers as bytes, and the host that runs them. The same in a process and on Ray."""

import io
import marshal
import pickle
import pkgutil
import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import cloudpickle

from steadyrl.core.errors import InputError, SteadyError
from steadyrl.core.references import is_importable
from steadyrl.workers.base import WorkerError

# A pickle, then the memory of each array in it. The pickle ends in a byte for each of those: whether it is `Lent`.
Parts: TypeAlias = Sequence[bytes | bytearray | memoryview]

# `from random import gauss` names a method of such a generator. A copy would be deaf to the worker's seeding.
_GLOBAL_GENERATORS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
}


def global_generator_name(value: Any) -> str | None:
    """As `module:name`, if `value` is the global random generator of Python, NumPy or torch."""
    if home := _GLOBAL_GENERATORS.get(type(value).__name__):
        return ":".join(home) if getattr(sys.modules.get(home[0]), home[1], None) is value else None
    return None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy and type(value) is numpy.ndarray:
            # Pickle would carry the read-only flag across, and put a strided array in the stream.
            return (value if value.flags.writeable and value.flags.forc else value.copy()).__reduce_ex__(5)
        if name := global_generator_name(value):
            return pkgutil.resolve_name, (name,)
        if type(value) is types.CodeType:
            # Cloudpickle drops the file's name, and tracebacks from a script would show none of its lines.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | types.FunctionType):
            module = sys.modules.get(value.__module__)
            is_from_a_path = getattr(module, "__spec__", None) and getattr(module, "__file__", None)
            if is_from_a_path and not is_importable(value.__module__):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


def pack(value: Any) -> Parts:
    """The arrays' parts are views: copy them before the caller can change the arrays."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"Something cannot be sent between processes: {error}. Create open files, locks and connections "
            "inside the function or class that uses them, not outside it."
        ) from error
    views = [buffer.raw() for buffer in buffers]
    return [stream.getvalue() + bytes(view.readonly for view in views), *views]


def unpack(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def copied(parts: Parts) -> Parts:
    return [bytearray(part) for part in parts]


class Lent:
    """Contiguous arrays by name, which arrive as a dict of read-only ones. `Worker.borrow` does not copy them."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays

    def __reduce__(self) -> tuple[Any, ...]:
        layout = marshal.dumps([(name, it.shape, it.dtype.str) for name, it in self._arrays.items()])
        return _arrays_in, (layout, *(pickle.PickleBuffer(it.data.toreadonly()) for it in self._arrays.values()))


def _arrays_in(layout: bytes, *buffers: Any) -> dict[str, Any]:
    from numpy import ndarray

    return {name: ndarray(shape, dtype, it) for (name, shape, dtype), it in zip(marshal.loads(layout), buffers)}


class Host:
    """Holds a worker's object. Whatever goes wrong in a call becomes that call's answer."""

    def __init__(self, name: str, factory: Parts) -> None:
        self._name = name
        self._failure: Parts | None = None
        try:
            self._object = unpack(factory)()
        except BaseException as error:
            self._failure = self._pack_error(error)

    def answer(self, call: Parts) -> Parts:
        if self._failure:
            return self._failure
        try:
            method, args = unpack(call)
            return pack((True, getattr(self._object, method)(*args)))
        except BaseException as error:
            return self._pack_error(error)

    def _pack_error(self, error: BaseException) -> Parts:
        if isinstance(error, SteadyError):
            try:
                unpack(parts := pack((False, error)))
                return parts
            except Exception:
                pass  # it does not survive pickling, so it travels as text
        below_host = error.__traceback__.tb_next if error.__traceback__ else None
        text = "".join(traceback.format_exception(type(error), error, below_host))
        return pack((False, WorkerError(self._name, f"{type(error).__name__}: {error}", text)))


def open_answer(answer: Parts, *, borrow: bool = False) -> Any:
    """`answer` lies in memory that will be used again."""
    stream, *buffers = answer
    flags = stream[len(stream) - len(buffers) :]
    returned, value = unpack([stream, *(it if borrow and lent else bytearray(it) for it, lent in zip(buffers, flags))])
    if not returned:
        raise value
    return value
