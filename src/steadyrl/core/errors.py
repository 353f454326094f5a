"""The errors that steadyrl explains itself. The command line prints them without a traceback."""

import difflib
import importlib
import shlex
from collections.abc import Iterable
from types import ModuleType


class SteadyError(Exception):
    """A failure whose message names the cause and the remedy."""


class InputError(SteadyError, ValueError):
    """Bad input, such as a config, a flag or a path. It is a `ValueError`, and the command exits with status 2."""


class SettingError(InputError):
    """A setting that is wrong. Whoever holds the config's source adds the file and line of `key`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key} {self.problem}"


class NeedsResume(SettingError):
    """A setting that cannot change while the run trains, but can as this `override` of a resume."""

    def __init__(self, key: str, override: str, run: str = "RUN") -> None:
        command = shlex.join(["steadyrl", "resume", run, override])
        super().__init__(key, f"cannot change while the run goes on. Stop it, then: {command}")
        self.override = override


class RunError(SteadyError, RuntimeError):
    """A run failed, or a file is damaged. It is a `RuntimeError`, and the command exits with status 1."""


class Damaged(RunError):
    """A stored file that is missing, or is not what was written."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest known word, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f"{what} needs the '{extra}' extra. Install it with: pip install 'steadyrl[{extra}]'")


def import_extra(module: str, extra: str, what: str) -> ModuleType:
    """Imports an optional dependency, or says which command installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(what, extra) from error
