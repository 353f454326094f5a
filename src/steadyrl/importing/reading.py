"""Turns another library's checkpoint into the content of a `policy/`."""

import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from steadyrl.config.policies import DEFAULT_POLICY
from steadyrl.core.errors import InputError, SettingError, suggestion
from steadyrl.core.parts import Part
from steadyrl.core.spaces import Spaces
from steadyrl.core.tree import State, merged
from steadyrl.importing import rllib, sb3
from steadyrl.importing.conversion import saved_policy
from steadyrl.importing.source import OWN_MODEL, Source, Unsupported
from steadyrl.runs.migrations import FORMAT_VERSION

IMPORTED = "imported"  # in each policy: its `origin`, `notes`, `env` settings, and known `algorithm` keys
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError, RuntimeError)
_UNREADABLE = (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError)


def is_foreign(path: Path) -> bool:
    return sb3.is_model(path) or rllib.is_checkpoint(path)


def read_foreign(path: Path, name: str | None = None, normalizer: str | None = None) -> State:
    """Of several policies, those that cannot be imported are left out with a warning."""
    readers: dict[str, Callable[[], Source]] = {DEFAULT_POLICY: partial(sb3.read_model, path, normalizer)}
    if not sb3.is_model(path):
        readers = rllib.policies_in(path, normalizer)
    if name is not None and name not in readers:
        hint = suggestion(name, readers) or f" It has: {', '.join(readers)}."
        raise InputError(f"{path} has no policy {name!r}.{hint}")
    policies, refusals, steps = {}, [], 0
    for own in [name] if name else readers:
        what = f"The policy {own} in {path}" if len(readers) > 1 else str(path)
        try:
            with _explained(what):
                policy = saved_policy(source := readers[own]())
        except InputError as error:
            refusals.append(error)
            continue
        for warning in source.warnings:
            warnings.warn(f"{what} {warning}", RuntimeWarning, stacklevel=2)
        if "lr" not in source.config["algorithm"]:
            source.notes.append("Its learning rate is a schedule, or is not in it. To train further, set algorithm.lr.")
        imported = {"origin": source.origin, "notes": source.notes, "env": source.env}
        imported["algorithm"] = list(source.config["algorithm"])
        policies[DEFAULT_POLICY if own == "default_policy" else own] = policy | {IMPORTED: imported}
        steps = max(steps, source.steps)
    if not policies:
        raise refusals[0]
    for refusal in refusals:
        warnings.warn(f"{refusal} It is left out.", RuntimeWarning, stacklevel=2)
    return {"format_version": FORMAT_VERSION, "steps": steps, "policies": policies, "lineup": {}, "statistics": {}}


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise InputError(f"{what} {error}") from None
    except SettingError as error:
        raise InputError(f"{what} cannot be expressed in the built-in networks. {error} {OWN_MODEL}") from None
    except InputError:
        raise
    except (*_MALFORMED, *_UNREADABLE) as error:
        raise InputError(
            f"{what} is damaged, or is not laid out as Ray 2.61 and Stable-Baselines3 2.9 save a policy "
            f"({type(error).__name__}: {error!s:.100}). Copy it again, or load it there and save it anew."
        ) from None


def for_env(state: State, of_agents: Iterable[Spaces]) -> State:
    """With the env's own spaces, where all agents have the same. Frames may have been stacked or transposed."""
    first, *others = of_agents
    if any(it != first for it in others):
        return state
    policies = {name: _with_spaces(it, first) for name, it in state["policies"].items()}
    return state | {"policies": policies}


def _with_spaces(policy: State, spaces: Spaces) -> State:
    saved = Spaces.from_state(policy["spaces"])
    theirs, ours, specs = saved.observation.parts, spaces.observation.parts, policy["config"]["observations"]["specs"]
    same_keys = theirs.keys() == ours.keys()
    layouts = {key: _layout(it, ours[key], specs[key]) for key, it in theirs.items()} if same_keys else {}
    frames = {own and own[0] for own in layouts.values()}
    stacked = policy["config"]["observations"]["frame_stack"]
    is_normalized = policy["config"]["observations"]["normalize"]
    if saved.action != spaces.action or len(frames) != 1 or None in frames or (frames != {1} and is_normalized):
        raise InputError(
            f"The policy reads {saved.observation} and gives {saved.action}, but the env has {spaces.observation} and "
            f"{spaces.action}. Give the env with the wrappers that it was trained behind."
        )
    axes = {key: {"channel_axis": own[1]} for key, own in layouts.items() if own}
    observations = {"frame_stack": stacked * (frames.pop() or 1), "specs": axes}
    config = merged(policy["config"], {"observations": observations})
    return policy | {"spaces": replace(spaces, masked=saved.masked).state(), "config": config}


def _layout(saved: Part, part: Part, spec: dict[str, Any]) -> tuple[int, str] | None:
    """How many of the env's observations make one of the policy's, and where their channels are."""
    if saved.choices != part.choices or (spec["kind"] == "image" and saved.dtype.kind != part.dtype.kind):
        return None
    if saved.shape == part.shape:
        return 1, spec["channel_axis"]
    if spec["kind"] == "image" and spec["channel_axis"] == "last":
        sides, total = saved.shape[:2], saved.shape[2]
        shapes = {"last": part.shape[:2], "first": part.shape[-2:]} if len(part.shape) == 3 else {"first": part.shape}
        axis = next((axis for axis, own in shapes.items() if own == sides), None)
        frames, left = divmod(total, max(1, part.low.size // (sides[0] * sides[1])))
        return (frames, axis) if axis and not left else None
    frames, left = divmod(saved.low.size, part.low.size)
    is_tiled = len(saved.shape) == len(part.shape) == 1 and not left and not spec.get("offset")
    return (frames, "none") if is_tiled else None
