"""Notices edits to the code that a run depends on but holds no copy of: modules, and objects given in Python."""

import hashlib
import inspect
import json
import shlex
import sys
import textwrap
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import gymnasium

from steadyrl.config.resolve import ResolvedConfig
from steadyrl.config.stored_code import with_names
from steadyrl.config.storing import changed_original, stored_name
from steadyrl.core.errors import SettingError
from steadyrl.core.provenance import imports_of, is_library, module_file, normalized, users_modules
from steadyrl.core.references import Reference, name_of
from steadyrl.core.tree import State, dotted
from steadyrl.loop import Event
from steadyrl.runs.folder import RunFolder

_OWN, _LIBRARY = "own", "library"
_KNOWN_BY_VERSION = ("steadyrl", "torch", "gymnasium")


def code_digests(resolved: ResolvedConfig) -> State:
    """Hashes of the code that the config names, by setting and then by module."""
    found: State = {}
    for reference in (*resolved.written.references, *_entry_point(resolved.written.data["env"])):
        if reference.key != "doctor.checks":
            own = found.setdefault(reference.key, {_OWN: {}, _LIBRARY: {}})
            for kind, name, source in _sources(reference):
                own[kind][name] = _digests(source)
    return found


def edits_since(before: State, now: State, resolved: ResolvedConfig, asked: Collection[str]) -> list[Event]:
    """Refuses to go on with the user's edited modules, unless an override names the code again."""
    edited, upgraded = (_changed(before, now, kind) for kind in (_OWN, _LIBRARY))
    for name, keys in edited.items():
        if not any(f".{path}".endswith(f".{key}") for path in asked for key in keys):
            raise SettingError(
                keys[0],
                f"depends on {name}, which has changed since the run was saved, and the run holds no copy of it. "
                f"Undo the edit, or name the code to go on with it: steadyrl resume RUN {_override(resolved, keys[0])}",
            )
    events = [*_on_copies(resolved.written.references)]
    if names := [*edited, *upgraded]:
        message = f"The code of {', '.join(names)} has changed, so the run no longer repeats from its config."
        keys = sorted({key for own in (edited | upgraded).values() for key in own})
        events.append({"kind": "code_changed", "message": message, "exact": False, "keys": keys})
    return events


def edited_modules(folder: RunFolder) -> list[str]:
    """The user's modules that have changed since the run was last saved."""
    code = folder.checkpoints.peek("setup", "code") or {}
    saved = {name: digests for own in code.values() for name, digests in own[_OWN].items()}
    files = {name: path for name in saved if (path := module_file(name))}
    return sorted(name for name, path in files.items() if not set(saved[name]) & set(_digests(path.read_bytes())))


def _digests(source: bytes) -> list[str]:
    """Of the code without its layout, and of its text too, since another Python may print the code differently."""
    return [hashlib.sha256(text).hexdigest()[:16] for text in (source, normalized(source).encode() or source)]


def _changed(before: State, now: State, kind: str) -> dict[str, list[str]]:
    """The settings that depend on each module that has changed."""
    changed: dict[str, list[str]] = {}
    for key in (key for key in now if key in before):
        old, new = before[key][kind], now[key][kind]
        for name in (name for name in new if name in old and not set(old[name]) & set(new[name])):
            changed.setdefault(name, []).append(key)
    return changed


def _on_copies(references: list[Reference]) -> Iterator[Event]:
    for reference in {(it.key, str(it.target)): it for it in references}.values():
        if original := changed_original(reference):
            name = "" if original.suffix == ".jl" else f":{str(reference.target).rpartition(':')[2]}"
            message = f"{original}, or a file that it imports, has changed. The run goes on with its own copy."
            remedy = f"For the new one, resume with {reference.key}={original}{name}"
            yield {"kind": "code_changed", "message": f"{message} {remedy}", "warning": True}


def _override(resolved: ResolvedConfig, key: str) -> str:
    data, references = resolved.written
    targets = {stored_name(it): it.target for it in references if isinstance(it.target, str)}
    path, value = next(item for item in dotted(data).items() if f".{item[0]}".endswith(f".{key}") and item[1])
    value = with_names(value, lambda name: targets.get(name, name))
    return shlex.quote(f"{path}={value if isinstance(value, str) else json.dumps(value)}")


def _entry_point(env: Any) -> list[Reference]:
    spec = gymnasium.registry.get(env.rpartition(":")[2]) if isinstance(env, str) else None
    return [Reference("env", spec.entry_point)] if spec and spec.entry_point else []


def _sources(reference: Reference) -> Iterator[tuple[str, str, bytes]]:
    if reference.files:
        copied = {name.partition("/")[0].removesuffix(".py") for name in reference.files}
        imported = (it for name, text in reference.files.items() if name.endswith(".py") for it in imports_of(text))
        roots = [name for name in imported if name.partition(".")[0] not in copied]
    elif isinstance(reference.target, str):
        roots = [reference.target.rpartition(":")[0]]
    else:
        target = getattr(reference.target, "func", reference.target)  # of a partial
        target = target if hasattr(target, "__qualname__") else type(target)
        roots = [getattr(target, "__module__", None) or ""]
        if roots == ["__main__"] and target.__name__ != "<lambda>":  # the rest of a script holds its settings
            with suppress(OSError, TypeError, SyntaxError):
                yield _OWN, name_of(target), textwrap.dedent(inspect.getsource(target)).encode()
    yield from ((_OWN, name, path.read_bytes()) for name, path in users_modules(roots).items())
    if not reference.files and (top := roots[0].partition(".")[0]) not in ("", "__main__", *_KNOWN_BY_VERSION):
        path = module_file(roots[0])
        if path and is_library(path) and path.suffix == ".py":
            version = str(getattr(sys.modules.get(top), "__version__", ""))
            yield _LIBRARY, roots[0], path.read_bytes() + f"\n{version!r}".encode()
