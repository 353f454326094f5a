"""Serves Gymnasium or old gym envs to steadyrl from any Python from 3.7 on: serve.py FILE.py:NAME or MODULE:NAME.

It needs only NumPy, and may be copied anywhere. steadyrl reads and writes its own messages with this file too.
docs/protocol.md describes them.
"""

from __future__ import annotations

import importlib
import inspect
import os
import random
import socket
import struct
import sys
import traceback
from pathlib import Path
from typing import Any, Callable

import numpy as np

VERSION = 1
MAX_MESSAGE = 2**28  # bytes
_HEADER = struct.Struct("<2sHI")
_MAX_DEPTH = 32
_CONSTANTS = {b"N": None, b"T": True, b"F": False}
_ELEMENTS = {b"?": "?", b"B": "u1", b"i": "<i4", b"q": "<i8", b"f": "<f4", b"d": "<f8"}
_CODES = {np.dtype(name): code for code, name in _ELEMENTS.items()}


class ProtocolError(Exception):
    """A message that breaks the protocol."""


def frame(message: Any) -> bytes:
    body = _encode(message)
    if len(body) > MAX_MESSAGE:
        raise ProtocolError(f"a message has {len(body):,} bytes, and the limit is {MAX_MESSAGE:,}")
    return _HEADER.pack(b"SR", VERSION, len(body)) + body


def read_message(receive: Callable[[int], bytes]) -> dict[str, Any]:
    """`receive` gives up to so many bytes, and none at the end. An end between messages is an EOFError."""
    header = _read(receive, _HEADER.size)
    if not header:
        raise EOFError
    if len(header) < _HEADER.size or header[:2] != b"SR":
        raise ProtocolError(f"a message starts with {header!r}, which is no header")
    _, version, size = _HEADER.unpack(header)
    if version != VERSION:
        raise ProtocolError(f"a message is of version {version}, but this side speaks version {VERSION}")
    if size > MAX_MESSAGE:
        raise ProtocolError(f"a message claims {size:,} bytes, and the limit is {MAX_MESSAGE:,}")
    body = _read(receive, size)
    if len(body) < size:
        raise ProtocolError(f"a message was cut off after {len(body):,} of its {size:,} bytes")
    decoder = _Decoder(body)
    message = decoder.value(0)
    if decoder.place < size or not isinstance(message, dict):
        raise ProtocolError("a message must be one map, with nothing after it")
    return message


def _read(receive: Callable[[int], bytes], size: int) -> bytes:
    chunks = []
    while size:
        chunks.append(receive(min(size, 2**20)))
        size = size - len(chunks[-1]) if chunks[-1] else 0
    return b"".join(chunks)


def _encode(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        code = _CODES.get(value.dtype) or (b"q" if value.dtype.kind in "iu" else b"d")
        shape = struct.pack(f"<B{value.ndim}I", value.ndim, *value.shape)
        return b"a" + code + shape + value.astype(_ELEMENTS[code], copy=False).tobytes()
    if isinstance(value, str):
        text = value.encode(errors="replace")
        return b"s" + struct.pack("<I", len(text)) + text
    if isinstance(value, dict):
        pairs = (_encode(str(key)) + _encode(inner) for key, inner in value.items())
        return b"m" + struct.pack("<I", len(value)) + b"".join(pairs)
    if isinstance(value, (list, tuple)):
        return b"l" + struct.pack("<I", len(value)) + b"".join(map(_encode, value))
    if value is None or isinstance(value, (bool, np.bool_)):
        return b"N" if value is None else b"T" if value else b"F"
    if isinstance(value, (int, np.integer)) and abs(int(value)) < 2**63:
        return b"q" + struct.pack("<q", value)
    if isinstance(value, (float, np.floating)):
        return b"d" + struct.pack("<d", value)
    raise ProtocolError(f"it has no way to write {value!r:.80}")


class _Decoder:
    def __init__(self, body: bytes) -> None:
        self._body, self.place = body, 0

    def value(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ProtocolError(f"a message is nested more than {_MAX_DEPTH} deep")
        tag = self._take(1)
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in (b"q", b"d"):
            return struct.unpack(b"<" + tag, self._take(8))[0]
        if tag == b"a":
            return self._array()
        if tag not in (b"s", b"l", b"m"):
            raise ProtocolError(f"a message has the unknown tag {tag!r} at byte {self.place - 1}")
        (count,) = struct.unpack("<I", self._take(4))
        if tag == b"s":
            return self._take(count).decode(errors="replace")
        items = [self.value(depth + 1) for _ in range(count * 2 if tag == b"m" else count)]
        if tag == b"l":
            return items
        if not all(isinstance(key, str) for key in items[::2]):
            raise ProtocolError("a map has a key that is not a string")
        return dict(zip(items[::2], items[1::2]))

    def _array(self) -> np.ndarray:
        code, dimensions = self._take(1), self._take(1)[0]
        if code not in _ELEMENTS:
            raise ProtocolError(f"an array has the unknown element type {code!r}")
        shape = struct.unpack(f"<{dimensions}I", self._take(4 * dimensions))
        size = np.dtype(_ELEMENTS[code]).itemsize
        for side in shape:
            size *= side
        data = self._take(size)
        try:
            array = np.frombuffer(data, _ELEMENTS[code]).reshape(shape)
        except ValueError:
            raise ProtocolError(f"an array has the impossible shape {shape}") from None
        return array.view("u1") != 0 if code == b"?" else array

    def _take(self, size: int) -> bytes:
        if size > len(self._body) - self.place:
            raise ProtocolError(f"a value at byte {self.place} runs past the end of its message")
        self.place += size
        return self._body[self.place - size : self.place]


def describe(space: Any) -> dict[str, Any]:
    """A space of gym or Gymnasium, known by its class's name."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Dict" in kinds:
        return {"type": "dict", "spaces": {key: describe(inner) for key, inner in space.spaces.items()}}
    if "Tuple" in kinds:
        return {"type": "tuple", "spaces": [describe(inner) for inner in space.spaces]}
    if "Box" in kinds:
        return {"type": "box", "low": np.asarray(space.low), "high": np.asarray(space.high)}
    if "Discrete" in kinds:
        return {"type": "discrete", "n": int(space.n), "start": int(getattr(space, "start", 0))}
    if "MultiDiscrete" in kinds:
        counts = np.asarray(space.nvec, np.int64)
        return {"type": "multi_discrete", "n": counts, "start": getattr(space, "start", 0) + 0 * counts}
    if "MultiBinary" in kinds:
        return {"type": "multi_binary", "shape": list(space.shape)}
    raise TypeError(f"The env has a {type(space).__name__} space. Use Box, Discrete, MultiDiscrete or MultiBinary.")


def has_old_api(env: Any) -> bool:
    """That of gym before 0.26: seed(), a bare observation from reset(), and four values from step()."""
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return "return_info" in parameters or ("seed" not in parameters and (hasattr(env, "seed") or not takes_any))


class OldApi:
    """Gives an env of the old API the new one."""

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped = env, getattr(env, "unwrapped", env)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        if "seed" in inspect.signature(self.unwrapped.reset).parameters:
            return self.env.reset(seed=seed), {}
        if hasattr(self.env, "seed"):
            self.env.seed(seed)
        elif hasattr(self.unwrapped, "np_random"):
            self.unwrapped.np_random = np.random.default_rng(seed)
        result = self.env.reset()
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result if is_pair and type(self.observation_space).__name__ != "Tuple" else (result, {})

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) != 4:
            return result
        observation, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, done and not truncated, truncated, info or {}

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class _Server:
    """Each env has global random generators of its own, so that its path does not depend on its neighbours."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._envs: list[Any] = []
        self._randomness: dict[int, Any] = {}
        self.current = 0

    def make(self, numbers: np.ndarray, seeds: np.ndarray, config: dict[str, Any]) -> dict[str, Any]:
        factory = _load(self._target)
        for env, (number, seed) in enumerate(zip(numbers.tolist(), seeds.tolist())):
            index = {"env_index": number} if "env_index" in inspect.signature(factory).parameters else {}
            made = self._call(env, seed, factory, **config, **index)
            self._envs.append(OldApi(made) if has_old_api(made) else made)
        first = self._envs[0]
        self._seen, self._done = describe(first.observation_space), describe(first.action_space)
        replayable = bool(getattr(getattr(first, "unwrapped", first), "replayable", True))
        return {"observation_space": self._seen, "action_space": self._done, "replayable": replayable}

    def reset(self, envs: np.ndarray, seeds: np.ndarray) -> dict[str, Any]:
        pairs = zip(envs.tolist(), seeds.tolist())
        return self._shown(*zip(*(self._call(env, it, self._envs[env].reset, seed=it) for env, it in pairs)))

    def step(self, envs: np.ndarray, actions: Any) -> dict[str, Any]:
        results = [
            self._call(env, None, self._envs[env].step, _row(self._done, actions, row))
            for row, env in enumerate(envs.tolist())
        ]
        observations, rewards, terminated, truncated, infos = zip(*results)
        reply = {"rewards": np.array(rewards, float).ravel(), "metrics": [_numbers(it.get("metrics")) for it in infos]}
        if any("is_success" in it for it in infos):
            reply["successes"] = [_numbers(it.get("is_success")) for it in infos]
        reply.update(terminated=np.array(terminated, bool).ravel(), truncated=np.array(truncated, bool).ravel())
        return {**self._shown(observations, infos), **reply}

    def close(self) -> None:
        for env in self._envs:
            if hasattr(env, "close"):
                env.close()

    def _shown(self, observations: Any, infos: Any) -> dict[str, Any]:
        reply = {"observations": _stack(self._seen, observations)}
        masks = [info.get("action_mask") for info in infos]
        if any(mask is not None for mask in masks):
            every = np.ones(next(np.size(mask) for mask in masks if mask is not None), bool)
            reply["masks"] = np.array([every if mask is None else np.ravel(mask) for mask in masks], bool)
        return reply

    def _call(self, _env: int, _seed: int | None, _function: Any, *arguments: Any, **keywords: Any) -> Any:
        self.current = _env
        if _seed is None:
            np.random.set_state(self._randomness[_env][0])
            random.setstate(self._randomness[_env][1])
        else:
            np.random.seed([_seed, 1])  # an env may seed a generator of its own with the bare seed
            random.seed(_seed)
        result = _function(*arguments, **keywords)
        self._randomness[_env] = np.random.get_state(), random.getstate()
        return result


def _load(target: str) -> Any:
    where, _, name = target.rpartition(":")
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).absolute().parent if is_file else Path.cwd()))
    return getattr(importlib.import_module(Path(where).stem if is_file else where), name)


def _stack(space: dict[str, Any], values: Any) -> Any:
    if space["type"] == "dict":
        return {key: _stack(inner, [it[key] for it in values]) for key, inner in space["spaces"].items()}
    if space["type"] == "tuple":
        return [_stack(inner, [it[index] for it in values]) for index, inner in enumerate(space["spaces"])]
    return np.array(values, space["low"].dtype if space["type"] == "box" else np.int64)


def _row(space: dict[str, Any], batch: Any, row: int) -> Any:
    if space["type"] == "dict":
        return {key: _row(inner, batch[key], row) for key, inner in space["spaces"].items()}
    if space["type"] == "tuple":
        return tuple(_row(inner, part, row) for inner, part in zip(space["spaces"], batch))
    return int(batch[row]) if space["type"] == "discrete" else batch[row].copy()


def _numbers(metrics: Any) -> Any:
    if isinstance(metrics, dict):
        return {key: _numbers(value) for key, value in metrics.items()}
    if isinstance(metrics, (int, float, np.number, np.bool_, np.ndarray)) and np.asarray(metrics).dtype.kind in "biuf":
        # Of anything but a number, only enough is sent to say what was left out.
        return float(np.ravel(metrics)[0]) if np.size(metrics) == 1 else []
    return None if metrics is None else ""


def main(target: str) -> None:
    host, port = os.environ["STEADYRL_ADDRESS"].split(":")
    server = _Server(target)
    with socket.create_connection((host, int(port))) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(frame({"token": os.environ["STEADYRL_TOKEN"]}))
        while True:
            try:
                request = read_message(link.recv)
            except (EOFError, ConnectionError):
                return server.close()
            try:
                reply = frame(getattr(server, request.pop("call"))(**request))
            except Exception:
                reply = frame({"error": traceback.format_exc(), "env": server.current})
            link.sendall(reply)


if __name__ == "__main__":
    if len(sys.argv) != 2 or ":" not in sys.argv[1] or "STEADYRL_ADDRESS" not in os.environ:
        sys.exit("steadyrl starts this, from `env: {command: [python, steadyrl:serve.py, FILE.py:NAME]}`.")
    del sys.path[0]  # this file's neighbours must not hide the user's modules
    main(sys.argv[1])
