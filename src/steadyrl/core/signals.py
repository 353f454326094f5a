"""Ctrl-C and a batch system's signals wait until the run can be saved."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

# What a terminal or a batch system sends to all of a job's processes. The driver saves, then ends its workers.
JOB_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
INTERRUPTED = 130  # the exit status


@contextmanager
def handled_by(handler: Callable[[int, Any], None], numbers: Iterable[int]) -> Iterator[None]:
    """Does nothing outside the main thread, which alone may set handlers."""
    with ExitStack() as restoring:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(number, handler) or signal.SIG_DFL  # one that was set from C cannot be put back
            restoring.callback(signal.signal, number, before)
        yield


class Interrupts:
    """The first signal is put off while `deferring`. A second one, or one at any other time, raises at once."""

    def __init__(self) -> None:
        self._deferring = False
        self.received: int | None = None

    def handling(self) -> AbstractContextManager[None]:
        # A signal that the user has taken for themselves, or that is ignored, stays as it is.
        usual = (signal.SIG_DFL, signal.default_int_handler)
        return handled_by(self._receive, (number for number in JOB_SIGNALS if signal.getsignal(number) in usual))

    @contextmanager
    def deferring(self) -> Iterator[None]:
        with self.handling():
            self._deferring = True
            try:
                yield
                self.raise_if_received()
            finally:
                self._deferring, self.received = False, None

    def request(self) -> None:
        """As if a batch system had sent its signal."""
        self.received = self.received or signal.SIGTERM

    def raise_if_received(self) -> None:
        if self.received is not None:
            number, self.received = self.received, None
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(INTERRUPTED)

    def _receive(self, number: int, frame: Any) -> None:
        at_once = self.received is not None or not self._deferring
        self.received = number
        if at_once:
            self.raise_if_received()
