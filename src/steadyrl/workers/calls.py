"""Calls and their answers as bytes, and the host that runs them. The same in a process and on Ray."""

import io
import marshal
import pickle
import pkgutil
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any, TypeAlias

import cloudpickle

from steadyrl.core.errors import InputError, SteadyError
from steadyrl.core.references import is_importable
from steadyrl.workers.base import WorkerError

Parts: TypeAlias = Sequence[bytes | bytearray | memoryview]  # a pickle, then the memory of each array in it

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
    return [stream.getvalue(), *(buffer.raw() for buffer in buffers)]


def unpack(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def copied(parts: Parts) -> Parts:
    return [bytearray(part) for part in parts]


class Shared:
    """A value packed once. Inside another pickle it costs only a copy, and it unpickles as the value itself."""

    def __init__(self, parts: Parts) -> None:
        self.parts = copied(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, ([pickle.PickleBuffer(part) for part in self.parts],)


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


def open_answer(answer: Parts) -> Any:
    returned, value = unpack(answer)
    if not returned:
        raise value
    return value
