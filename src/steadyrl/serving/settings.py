"""Where a server listens, its limits, and spaces as plain data. None of it needs torch."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from pydantic import Field

from steadyrl.client import PORT, TOKEN_VARIABLE
from steadyrl.core.envs import Agent
from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.settings import Fixed, Free, RestartsEnvs, Settings
from steadyrl.core.spaces import Spaces, SpaceSettings
from steadyrl.envs.env_list import AGENT
from steadyrl.serving.sockets import is_loopback

_SHORTEST_TOKEN = 16
_MOST_ELEMENTS = 1 << 24
_KEYS = {
    "box": ("shape", "low", "high", "dtype"),
    "discrete": ("n", "start"),
    "multi_discrete": ("n", "start"),
    "multi_binary": ("shape",),
    "dict": ("spaces",),
    "tuple": ("spaces",),
}


class ServerSettings(Settings):
    host: Free[str] = Field(
        "127.0.0.1", min_length=1, description=f"The address to bind. A non-loopback one needs {TOKEN_VARIABLE}."
    )
    port: Free[int] = Field(PORT, ge=0, le=65535, description="The port; 0 picks a free one.")
    max_body_bytes: Free[int] = Field(1 << 20, ge=1024, le=1 << 30, description="Maximum request size.")
    max_episodes: RestartsEnvs[int] = Field(
        1024, ge=1, le=1_000_000, description="Maximum number of concurrent episodes."
    )
    episode_timeout: Free[float] = Field(600.0, gt=0, description="Seconds of inactivity before an episode is dropped.")

    def token(self) -> str | None:
        """It is no setting, so that no run stores it."""
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        remedy = f"Set {TOKEN_VARIABLE} to {_SHORTEST_TOKEN} or more random letters and digits."
        if token and not re.fullmatch(rf"[!-~]{{{_SHORTEST_TOKEN},}}", token):
            raise InputError(f"The token is too short, or is not ASCII without spaces. {remedy}")
        if not token and not is_loopback(self.host):
            raise InputError(f"Other machines can reach {self.host}, so listening there needs a token. {remedy}")
        return token or None


class AgentSpaces(Settings):
    observation_space: Fixed[dict[str, Any] | None] = Field(None, description="Such as {type: box, shape: [4]}.")
    action_space: Fixed[dict[str, Any] | None] = Field(None, description="Such as {type: discrete, n: 2}.")
    masked: Fixed[bool] = Field(False, description="Every observation comes with an action mask.")


class ListenSettings(ServerSettings, AgentSpaces):
    """Training on external simulators that connect over HTTP."""

    max_reward: Free[float] = Field(1e9, gt=0, description="Rewards with a larger absolute value are rejected.")
    agents: Fixed[dict[str, AgentSpaces]] = Field({}, description="Multi-agent: each agent's spaces, by name.")

    def agent_spaces(self, settings: SpaceSettings) -> dict[Agent, Spaces]:
        if self.agents and (self.observation_space or self.action_space or self.masked):
            raise SettingError("listen.agents", "has the spaces of every agent. Remove those beside it.")
        found = {}
        for agent, own in (self.agents or {AGENT: self}).items():
            key = f"listen.agents.{agent}" if self.agents else "listen"
            observations = read_space(f"{key}.observation_space", own.observation_space)
            actions = read_space(f"{key}.action_space", own.action_space)
            found[agent] = Spaces.of(observations, actions, settings, mask_in_info=own.masked)
            if own.masked and not found[agent].masked:
                raise SettingError(f"{key}.masked", "needs discrete actions, and masks that are not ignored.")
        return found


def read_space(key: str, given: Any) -> gym_spaces.Space:
    """The inverse of `describe_space`."""
    if not isinstance(given, Mapping) or (kind := str(given.get("type")).lower()) not in _KEYS:
        example = "such as {type: box, shape: [4], low: -1, high: 1} or {type: discrete, n: 2}"
        raise SettingError(key, f"must be a space, {example}. The types are: {', '.join(_KEYS)}.")
    for name in sorted(given.keys() - {"type", *_KEYS[kind]}, key=str):
        hint = suggestion(str(name), _KEYS[kind]) or f" It takes: {', '.join(_KEYS[kind])}."
        raise SettingError(f"{key}.{name}", f"is no key of a {kind} space.{hint}")
    try:
        return _space(key, kind, given)
    except SettingError:
        raise
    except KeyError as error:
        raise SettingError(key, f"lacks {error}. Add it.") from None
    except (AssertionError, AttributeError, OverflowError, TypeError, ValueError) as error:
        raise SettingError(key, f"is no valid {kind} space: {str(error).rstrip('.')}. Correct it.") from None


def _space(key: str, kind: str, given: Mapping[str, Any]) -> gym_spaces.Space:
    if kind == "dict":
        inner = [(str(name), read_space(f"{key}.spaces.{name}", it)) for name, it in given["spaces"].items()]
        return gym_spaces.Dict(inner)
    if kind == "tuple":
        return gym_spaces.Tuple(read_space(f"{key}.spaces.{at}", it) for at, it in enumerate(given["spaces"]))
    if kind == "discrete":
        return gym_spaces.Discrete(_counts(given["n"]).item(), start=given.get("start", 0))
    if kind == "multi_discrete":
        counts = _counts(given["n"])
        return gym_spaces.MultiDiscrete(counts, start=np.zeros_like(counts) + given.get("start", 0))
    bounds = [np.array(given.get(name), object) for name in ("low", "high")]
    shape = given["shape"] if "shape" in given or not (implied := np.broadcast(*bounds).shape) else implied
    shape = tuple(_counts(shape).tolist()) if np.size(shape) else ()
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError(f"it has more than {_MOST_ELEMENTS:,} elements")
    if kind == "multi_binary":
        return gym_spaces.MultiBinary(shape)
    dtype = np.dtype(given.get("dtype", "float32"))
    widest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (np.where(it == np.array(None), most, it).astype(dtype) for it, most in zip(bounds, widest))
    if any(it.ndim and it.shape != shape for it in (low, high)):
        raise ValueError(f"low and high must each be one number, or have the shape {list(shape)}")
    return gym_spaces.Box(np.full(shape, low), np.full(shape, high), shape, dtype.type)


def _counts(given: Any) -> np.ndarray:
    counts = np.atleast_1d(given)
    if counts.dtype.kind != "i" or (counts < 1).any():
        raise ValueError(f"{given} must be whole numbers from 1")
    return counts


def describe_space(space: gym_spaces.Space) -> dict[str, Any]:
    """As JSON. A bound is one number if it is the same everywhere, and null where there is none."""
    match space:
        case gym_spaces.Dict():
            return {"type": "dict", "spaces": {key: describe_space(it) for key, it in space.spaces.items()}}
        case gym_spaces.Tuple():
            return {"type": "tuple", "spaces": list(map(describe_space, space.spaces))}
        case gym_spaces.Box():
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return {"type": "box", "shape": list(space.shape), **bounds, "dtype": str(space.dtype)}
        case gym_spaces.Discrete():
            return {"type": "discrete", "n": int(space.n), "start": int(space.start)}
        case gym_spaces.MultiDiscrete():
            return {"type": "multi_discrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
        case gym_spaces.MultiBinary():
            return {"type": "multi_binary", "shape": list(space.shape)}
    return {"type": type(space).__name__.lower(), "description": str(space)}


def _bound(values: np.ndarray) -> Any:
    values = values.flat[0] if (values == values.flat[0]).all() else values
    return np.where(np.isfinite(values), values, np.array(None)).tolist()
