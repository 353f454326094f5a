"""Reads a pickle as data. No `Unpickler` is involved, so nothing that the file names is imported or called."""

import pickletools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from steadyrl.core.errors import InputError

MAX_BYTES = 2**30
_MAX_OPCODES = 2_000_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERAL = re.compile(r"BININT\d?|INT|LONG\d?|(BIN)?FLOAT|(SHORT_)?(BIN)?(UNICODE|BYTES|STRING)8?|BYTEARRAY8")
_NUMPY = re.compile(r"numpy\.(?:_?core\.\w+\.)?(dtype|scalar|_frombuffer)")


@dataclass(eq=False, repr=False)
class Object:
    """What the pickle says of a class, a function or an instance."""

    name: str  # with its module. An instance has that of its class, and a result that of its function
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)  # of a subclass of dict

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def __repr__(self) -> str:
        return self.name


def check_size(size: int, what: object) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{what} holds {size:,} bytes, and the limit is {MAX_BYTES:,}. Save the policy alone.")


def read_pickle(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy the whole checkpoint.")
    check_size(path.stat().st_size, path)
    try:
        return parse_pickle(path.read_bytes())
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is cut short, or is no pickle that holds a policy's data. Copy it again.") from None


def parse_pickle(content: bytes) -> Any:
    """Numbers, text, containers and NumPy's arrays come as they are, sets as lists, and all else as an `Object`."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each mark
    memo: dict[int, Any] = {}
    places: dict[int, int] = {}  # in the memo, by id
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if count > _MAX_OPCODES:
            raise InputError(f"A pickle has over {_MAX_OPCODES:,} parts, which no policy needs. Save the policy alone.")
        taken: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            taken, stack = stack, outer.pop()
        match name := opcode.name:
            case "PROTO" | "FRAME" | "POP_MARK" | "READONLY_BUFFER" | "STOP":
                pass
            case "MARK":
                outer.append(stack)
                stack = []
            case "POP":
                stack.pop()
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                place = len(memo) if argument is None else argument
                memo[place], places[id(stack[-1])] = stack[-1], place
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])  # type: ignore[index]
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET" | "FROZENSET":
                stack.append(taken)
            case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(taken or _popped(stack, int(name[-1]) if name[-1].isdigit() else 0)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = _popped(stack, 1) if name == "APPEND" else taken
                if isinstance(stack[-1], list):
                    stack[-1] += values
            case "SETITEM" | "SETITEMS":
                values = _popped(stack, 2) if name == "SETITEM" else taken
                mapping = stack[-1].items if isinstance(stack[-1], Object) else stack[-1]
                mapping.update(zip(map(_key, values[::2]), values[1::2]))
            case "GLOBAL" | "STACK_GLOBAL":
                module, attribute = _popped(stack, 2) if argument is None else argument.split(" ")
                stack.append(Object(module[:200] + "." + attribute[:200]))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, args, *_ = _popped(stack, 3 if name == "NEWOBJ_EX" else 2)
                stack.append(_called(function.name, args))
            case "BUILD":
                target, state = _popped(stack, 2)
                stack.append(built := _built(target, state))
                if memo.get(place := places.get(id(target), -1)) is target:
                    memo[place] = built
            case _ if name in _CONSTANTS or _LITERAL.fullmatch(name):
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise ValueError(f"it has the opcode {name}")
    return stack.pop()


def _popped(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _key(key: Any) -> Any:
    """Only what is quick to hash."""
    is_simple = key is None or isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**60)
    return key if is_simple else Object("key")


def _called(name: str, args: tuple[Any, ...]) -> Any:
    if name == "collections.OrderedDict" and not args:
        return {}
    if name.endswith("._make_skeleton_class"):  # cloudpickle's copy of a class that was defined in a script
        return Object("__main__." + args[1][:200])
    match (found := _NUMPY.fullmatch(name)) and found[1], args:
        case "dtype", (str(code), *_) if re.fullmatch(r"[biuf]\d", code):
            return np.dtype(code)
        case "scalar", (np.dtype() as dtype, bytes(data)):
            return np.frombuffer(data, dtype).item()
        case "_frombuffer", (bytes(data) | bytearray(data), np.dtype() as dtype, tuple(shape), "K", tuple(axes)):
            return np.frombuffer(data, dtype).reshape(shape).transpose(axes)
        case "_frombuffer", (bytes(data) | bytearray(data), np.dtype() as dtype, tuple(shape), order, *_):
            return np.frombuffer(data, dtype).reshape(shape, order=order)
    return Object(name, args)


def _built(target: Any, state: Any) -> Any:
    if isinstance(target, np.dtype):
        return target.newbyteorder(state[1])
    if isinstance(target, Object):
        match target.short_name, state:
            case "_reconstruct", (_, tuple(shape), np.dtype() as dtype, is_fortran, bytes(data)):
                return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
        target.state = state
    return target
