"""Ctrl-C and a batch system's signals wait until the run can be saved."""

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from steadyrl.core.signals import handled_by
from steadyrl.workers.system import JOB_SIGNALS

INTERRUPTED = 130  # the exit status


class Interrupts:
    """The first signal is put off while `deferring`. A second one, or one at any other time, raises at once."""

    def __init__(self) -> None:
        self._deferring = False
        self._received: int | None = None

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
                self._deferring, self._received = False, None

    def request(self) -> None:
        """As if a batch system had sent its signal."""
        self._received = self._received or signal.SIGTERM

    def raise_if_received(self) -> None:
        if self._received is not None:
            number, self._received = self._received, None
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(INTERRUPTED)

    def _receive(self, number: int, frame: Any) -> None:
        at_once = self._received is not None or not self._deferring
        self._received = number
        if at_once:
            self.raise_if_received()
