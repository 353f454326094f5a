"""What the user's callbacks and scripted modules keep in their attributes, in a form that a checkpoint can hold."""

from contextlib import suppress
from typing import Any

from steadyrl.core.state_codec import Unsaveable
from steadyrl.core.tree import State
from steadyrl.envs.attributes import MOST_BYTES
from steadyrl.envs.copies import TooLarge, copy_of, decoded, encoded


def copies_of(owner: Any) -> dict[str, Any]:
    """Of the attributes that are plain data. Equal copies are of equal values."""
    copies = {}
    for name, value in vars(owner).items():
        with suppress(Unsaveable, TooLarge):
            copies[name] = copy_of(value, MOST_BYTES)
    return copies


def changes_since(copies: dict[str, Any], owner: Any) -> State:
    return {name: encoded(it) for name, it in copies_of(owner).items() if name not in copies or it != copies[name]}


def restore(owner: Any, changes: State) -> None:
    for name, saved in changes.items():
        vars(owner)[name] = decoded(saved, vars(owner).get(name), in_place=False)
