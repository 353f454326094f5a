"""Handles signals for a while, and gives them back."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def handled_by(handler: Callable[[int, Any], None], numbers: Iterable[int]) -> Iterator[None]:
    """Does nothing outside the main thread, which alone may set handlers."""
    with ExitStack() as restoring:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(number, handler) or signal.SIG_DFL  # one that was set from C cannot be put back
            restoring.callback(signal.signal, number, before)
        yield
