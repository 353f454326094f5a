"""Runs as a table, in a terminal or in a notebook."""

import json
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.text import Text

from steadyrl.runs.listing import Entry, find

_SECONDS_BETWEEN_VIEWS, _SECONDS_BETWEEN_LINES = 0.5, 10.0
_LONGEST_VALUE = 40


def printable(text: str) -> str:
    """A name or a message may hold codes that a terminal would obey."""
    return "".join(it if it.isprintable() else it.encode("unicode_escape").decode() for it in text)


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """`right` has the columns of numbers. No cell is cut or wrapped, so that the output can be searched."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return "\n".join("  ".join(padded(*it) for it in enumerate(row)).rstrip() for row in cells)


def html_table(rows: Iterable[Iterable[Any]], head: Sequence[str] = (), right: Container[int] = ()) -> str:
    def row(cells: Iterable[Any], tag: str) -> str:
        sided = (("right" if column in right else "left", escape(str(it))) for column, it in enumerate(cells))
        return "<tr>" + "".join(f'<{tag} style="text-align:{side}">{it}</{tag}>' for side, it in sided) + "</tr>"

    heading = f"<thead>{row(head, 'th')}</thead>" if head else ""
    return f"<table>{heading}<tbody>{''.join(row(cells, 'td') for cells in rows)}</tbody></table>"


def as_html(content: str) -> str:
    """A cell's whole output. Jupyter's MathJax would set whatever stands between two dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def assignments(settings: Mapping[str, Any]) -> str:
    """As they would be typed."""
    texts = {key: it if isinstance(it, str) else json.dumps(it, default=str) for key, it in settings.items()}
    cut = {key: it if len(it) <= _LONGEST_VALUE else f"{it[: _LONGEST_VALUE - 3]}..." for key, it in texts.items()}
    return " ".join(f"{key}={text}" for key, text in cut.items())


def cells(entry: Entry) -> list[str]:
    return [entry.status, "-" if entry.steps is None else f"{entry.steps:,}", figure(entry.score)]


@contextmanager
def following(path: Path) -> Iterator[Callable[[], None]]:
    """Shows a folder of seeds, live on a terminal and as plain lines elsewhere. Gives the function that looks again."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    live = Live(console=console, auto_refresh=False) if console.is_terminal else None
    looked_at = printed_at = 0.0
    printed: dict[str, tuple[str, str]] = {}

    def seeds() -> list[Entry]:
        return find(path)[0].members if (path / "seeds.json").exists() else []

    def table(entries: list[Entry]) -> str:
        rows = [[entry.path.name, *cells(entry), entry.note[:200]] for entry in entries]
        return aligned([["", "status", "steps", "return", ""], *rows], right=(2, 3)) if rows else ""

    def show() -> None:
        nonlocal looked_at, printed_at
        if (now := time.monotonic()) - looked_at < _SECONDS_BETWEEN_VIEWS:
            return
        looked_at, entries = now, seeds()
        if live:
            first = sorted(entries, key=lambda entry: entry.status != "running")[: max(1, console.height - 3)]
            live.update(Text(table([entry for entry in entries if entry in first]), no_wrap=True), refresh=True)
            return
        is_due = now - printed_at > _SECONDS_BETWEEN_LINES
        printed_at = now if is_due else printed_at
        for entry in (entry for entry in entries if entry.steps):
            status, steps, score = cells(entry)
            earlier = printed.get(entry.name, (None, None))
            if earlier[0] != status or (is_due and earlier[1] != steps):
                printed[entry.name] = status, steps
                print(f"{entry.path.name}  {status}  step {steps}  return {score}", flush=True)

    print(f"Training seeds into {printable(str(path))}", flush=True)
    if live:
        live.transient = True
        live.start()
    try:
        yield show
    finally:
        if live:
            live.stop()
        if entries := seeds():
            print(f"\n{table(entries)}", flush=True)
