"""Shows the run in a notebook, as a curve that is drawn again while it trains."""

import io
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from steadyrl.core.errors import InputError, import_extra
from steadyrl.loop import Hook, Row, Run
from steadyrl.runs import plots
from steadyrl.runs.folder import RunFolder

_LEAST_SECONDS = 1.0  # between two drawings
_SHARE_OF_TIME = 0.1  # that drawing may take


def current_cell() -> int | None:
    """The number of the notebook's cell that is running. None outside a notebook."""
    shell = _shell()
    return shell.execution_count if hasattr(shell, "kernel") else None


def _shell() -> Any:
    """Whoever runs under IPython has imported it."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


class LiveCurve(Hook):
    """Each cell that trains has one output, which is replaced."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._cell = current_cell()  # that trained last
        self._output: Any = None  # in that cell
        self._unseen: Row | None = None
        self._due = 0.0

    def on_start(self, run: Run) -> None:
        _shell().events.register("post_execute", self._catch_up)  # a cell may end between two calls of `train`

    def on_report(self, run: Run, row: Row) -> None:
        if self._is_in_another_cell():
            self._cell, self._output, self._due = current_cell(), None, 0.0
        self._unseen = row
        if time.monotonic() >= self._due:
            self._catch_up()

    def on_pause(self, run: Run) -> None:
        if not self._is_in_another_cell():  # any later one may close the trainer
            summary = self._folder.read_summary()
            self._show(summary["status"], summary | {"time": summary})

    def close(self) -> None:
        with suppress(ValueError):  # the run never started
            _shell().events.unregister("post_execute", self._catch_up)

    def _is_in_another_cell(self) -> bool:
        """A thread that trains in the background stays with its first output."""
        return self._cell != current_cell() and threading.current_thread() is threading.main_thread()

    def _catch_up(self) -> None:
        if self._unseen:
            self._show("running", self._unseen)

    def _show(self, status: str, row: Row) -> None:
        score = "" if row["return_mean"] is None else f", return {row['return_mean']:.5g}"
        text = f"{status} at step {row['steps']:,}{score}, after {row['time']['seconds']:,.0f} s"
        content: dict[str, Any] = {"text/plain": f"{self._folder.shown_path}: {text}"}
        try:
            figure = import_extra("matplotlib.figure", "notebook", "The curve").Figure(plots.SIZE, layout="constrained")
            started = time.monotonic()
            plots.plot({"": [self._folder.path]}, ax=figure.add_subplot(title=text))
            figure.savefig(picture := io.BytesIO(), format="png", dpi=100)
            content["image/png"] = picture.getvalue()
            pause = (time.monotonic() - started) / _SHARE_OF_TIME if self._output else 0  # the first loads fonts
        except InputError as error:
            content["text/plain"], pause = f"{content['text/plain']}. {error}", 0
        self._unseen, self._due = None, time.monotonic() + max(pause, _LEAST_SECONDS)
        if self._output is None:
            from IPython.display import display

            self._output = display(content, raw=True, display_id=True)
        else:
            self._output.update(content, raw=True)
