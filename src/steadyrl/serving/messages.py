"""What a client may send, and how it is checked. docs/serving.md is the specification."""

import json
from collections.abc import Container
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from steadyrl.core.errors import suggestion
from steadyrl.core.parts import key_of
from steadyrl.core.spaces import MASK, ONE_HOT_KINDS, Spaces
from steadyrl.core.tree import Path, Tree, pick

_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = {int, float, bool}
_LONGEST_MESSAGE = 600

Name = Annotated[str, Field(min_length=1, max_length=128)]
Number = Annotated[float, Field(ge=-_LARGEST, le=_LARGEST)]
Step = Annotated[int, Field(ge=0, lt=1 << 62)]


class Refusal(Exception):
    """A request that is answered with this status, and changes nothing."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message if len(message) < _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}...")
        self.status, self.code = status, code


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Whose(Message):
    agent: Name | None = None
    policy: Name | None = None


class Start(Whose):
    episode: Name | None = None


class Observed(Message):
    step: Step | None = None
    obs: Any = None
    mask: Any = None
    reward: Number | None = None


class Act(Observed, Start):
    pass


class End(Observed):
    episode: Name
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None
    metrics: dict[Name, Number] = {}


class Cancel(Message):
    episode: Name


MESSAGES: dict[str, type[Message]] = {"/start": Start, "/act": Act, "/end": End, "/cancel": Cancel}


def bad_request(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


def read_message(path: str, body: bytes) -> Message:
    try:
        data = json.loads(body or b"{}")
    except (ValueError, RecursionError) as error:
        raise bad_request(f"The body is not JSON: {error}.") from None
    if not isinstance(data, dict):
        raise bad_request('The body must be a JSON object, such as {"obs": [0.5]}.')
    if type(step := data.get("step")) is float and step.is_integer():  # some languages have only floats
        data["step"] = int(step)
    kind = MESSAGES[path]
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))[:100]
    if problem["type"] == "extra_forbidden":
        hint = suggestion(field, kind.model_fields) or f" It takes: {', '.join(kind.model_fields)}."
        raise bad_request(f"{path} has no field {field}.{hint}")
    raise bad_request(f"{field}: {problem['msg']}.")


def read_observation(spaces: Spaces, keys: Container[str], message: Observed, *, needs_mask: bool) -> Tree:
    """One row of those `keys`, and of the mask if the policy takes one."""
    obs, space = message.obs, spaces.observation
    if obs is None:
        raise bad_request("obs is missing.")
    mask = obs.get(MASK) if message.mask is None and isinstance(obs, dict) else message.mask
    try:
        paddings = {key: space.padding_of(key) for key in space.parts if key in keys}
        for path, padding in {(it or space.parts[key]).path: it for key, it in paddings.items()}.items():
            value = _at(obs, path)
            if padding and padding.kind == "graph" and isinstance(value, dict):
                value = {name: it for name, it in value.items() if it is not None}
                obs = _replaced(obs, path, SimpleNamespace(**{"edges": None, "edge_links": None} | value))
            if not (padding and padding.kind == "text") and not _is_numeric(value):
                raise ValueError(f"{key_of(('obs', *path))} must hold only numbers.")
        row = space.read(obs, keys, acted_on=isinstance(message, Act))
    except (ValueError, RecursionError) as error:
        raise bad_request(str(error)) from None
    for key, array in row.items():
        if not np.isfinite(array).all():
            raise bad_request(f"The observation holds a NaN, an infinity or too large a number, at {key!r}.")
    return row | _read_mask(spaces, mask, needed=needs_mask, acted_on=isinstance(message, Act))


def check_bounds(spaces: Spaces, row: Tree, *, of_floats: bool) -> None:
    """A whole number may be an index into a table. Floats often stray a little from the bounds of an env."""
    for key, part in spaces.observation.parts.items():
        is_checked = key in row and part.kind not in ONE_HOT_KINDS and (of_floats or part.dtype.kind != "f")
        if is_checked and (outside := (row[key] < part.low) | (row[key] > part.high)).any():
            raise bad_request(f"The observation holds {row[key][outside].flat[0]:g} at {key!r}, outside its bounds.")


def _read_mask(spaces: Spaces, mask: Any, *, needed: bool, acted_on: bool) -> Tree:
    size = sum(spaces.choices)
    if not spaces.masked:
        if mask is not None:
            raise bad_request("The policy takes no action mask. To train one that does, set listen.masked.")
        return {}
    if mask is None:
        if needed and acted_on:
            raise bad_request(f"mask is missing. Send {size} values: 1 for each legal action, and 0 for the others.")
        return {MASK: np.ones(size, bool)}
    if not (isinstance(mask, list) and len(mask) == size and all(it in (0, 1) for it in mask)):
        raise bad_request(f"mask must be one list of {size} values: 1 for each legal action, and 0 for the others.")
    legal = np.array(mask, bool)
    if all(part.any() for part in np.split(legal, np.cumsum(spaces.choices)[:-1])):
        return {MASK: legal}
    if acted_on:
        raise bad_request("mask allows no action. Allow at least one.")
    return {MASK: np.ones(size, bool)}


def _at(obs: Any, path: Path) -> Any:
    try:
        return pick(obs, path)
    except (LookupError, TypeError):
        raise ValueError(f"obs has nothing at {key_of(path)}. GET /spaces shows its form.") from None


def _replaced(whole: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    copy = whole.copy()
    copy[path[0]] = _replaced(whole[path[0]], path[1:], value)
    return copy


def _is_numeric(value: Any) -> bool:
    """NumPy would make every element as large as the longest text among them."""
    if isinstance(value, list):
        return set(map(type, value)) <= _NUMBERS or all(map(_is_numeric, value))
    return all(map(_is_numeric, value.values())) if isinstance(value, dict) else type(value) in _NUMBERS
