"""A converted config, and what became of each of RLlib's keys."""

import reprlib
import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from steadyrl.core.documents import Document

Fate = Literal["carried over", "changed", "not needed", "unsupported", "untouched default"]

_WIDTH = 110
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class Entry(NamedTuple):
    key: str
    value: Any
    fate: Fate
    detail: str


@dataclass(frozen=True)
class Conversion:
    """`config` goes to `Trainer` or `tune.run`. Printing it gives the account."""

    name: str
    _document: Document = field(repr=False)
    entries: list[Entry] = field(repr=False)
    _defaults: dict[str, Any] = field(repr=False)  # RLlib's, by our keys, where the source was silent
    notes: list[str] = field(repr=False)

    @property
    def config(self) -> dict[str, Any]:
        return self._document.data

    @property
    def unsupported(self) -> list[Entry]:
        return self._with("unsupported")

    def __str__(self) -> str:
        lines = [f"{self.name}: {len(self.entries)} keys"]
        for fate in ("carried over", "changed", "not needed", "unsupported"):
            told = [f"{_short(it.key)}: {brief(it.value)} -> {it.detail}" for it in self._with(fate)]
            lines += _block(f"{fate.capitalize()} ({len(told)})", told)
        untouched = [_short(entry.key) for entry in self._with("untouched default")]
        lines += _block(f"Untouched defaults ({len(untouched)})", [", ".join(untouched)])
        written = ", ".join(f"{key}={brief(value)}" for key, value in self._defaults.items())
        lines += _block("Written in to match RLlib's defaults", [written])
        return "\n".join(lines + _block("Notes", self.notes))

    def _with(self, fate: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.fate == fate]


def brief(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) and value.isprintable() and len(value) < 200 else _BRIEF.repr(value)


def _short(key: str) -> str:
    return key.removeprefix("config.")


def _block(heading: str, paragraphs: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, "  ", "      ", break_long_words=False, break_on_hyphens=False)
    lines = [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]
    return ["", heading, *lines] if lines else []
