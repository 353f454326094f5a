"""Finds the installed package that registers an env's id, since Gymnasium knows only those that have been imported."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib import metadata
from pathlib import Path

import gymnasium

from steadyrl.core.errors import SettingError
from steadyrl.core.references import user_traceback

_FIRST_WORD = re.compile(r"[A-Z]*[a-z0-9]+|[A-Z]+")
_GYMNASIUM = re.compile(r"gymnasium(?![\w.-])[^;]*", re.IGNORECASE)  # as a requirement that is no extra's


def register_from_packages(name: str) -> None:
    """Imports the packages that may have the id, until it is registered."""
    if not (word := _FIRST_WORD.match(name)):
        return
    for module, register in _candidates(word[0].lower()):
        try:
            with redirect_stdout(sys.stderr):  # some greet the user
                register()
        except Exception as error:
            problem = f"is {name!r}, which {module} may register, but that fails to import:"
            raise SettingError("env", f"{problem}\n{user_traceback(error)}") from None
        if name in gymnasium.registry:
            return


def _candidates(word: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """The packages of envs that have the id's first word in their name, and then those that have it in an id."""
    packages = dict(sorted(_env_packages(), key=lambda it: it[0]))
    named = [module for module in packages if word in module.lower()]
    for module in (*named, *(it for it in packages if it not in named and _spells(it, word))):
        yield module, packages[module]


def _env_packages() -> Iterator[tuple[str, Callable[[], object]]]:
    """The modules of those that require Gymnasium or are its plug-ins, each with what registers its ids."""
    for package in metadata.distributions():
        plug_ins = [it for it in package.entry_points if it.group.startswith("gymnasium.envs")]
        yield from ((it.module.partition(".")[0], partial(_plug_in, it)) for it in plug_ins)
        if not plug_ins and any(map(_GYMNASIUM.fullmatch, package.requires or ())) and package.name != "steadyrl":
            modules = package.read_text("top_level.txt") or re.sub(r"[-.]", "_", package.name.lower())
            found = (it for it in modules.split() if it.isidentifier() and importlib.util.find_spec(it))
            yield from ((it, partial(importlib.import_module, it)) for it in found)


def _plug_in(entry_point: metadata.EntryPoint) -> None:
    """A function that registers ids would warn if it were called again."""
    prefix = entry_point.module.partition(".")[0] + "."
    found = entry_point.load()
    if callable(found) and not any(str(it.entry_point).startswith(prefix) for it in gymnasium.registry.values()):
        found()


def _spells(module: str, word: str) -> bool:
    """Whether a string in the module's own file starts with the word, and the file registers something."""
    spec = importlib.util.find_spec(module)
    text = Path(spec.origin).read_bytes().lower() if spec and spec.origin and spec.origin.endswith(".py") else b""
    return b"register" in text and any(f"{quote}{word}".encode() in text for quote in "\"'")
