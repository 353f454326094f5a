"""What a worker prints: passed on as it comes, with the end kept to explain a death."""

import codecs
import contextlib
import os
import sys
import threading

KEPT_CHARACTERS = 8000


class Output:
    """Written to the driver's sys.stdout and sys.stderr, not its descriptors, so that a notebook shows it."""

    def __init__(self, stdout: int, stderr: int) -> None:
        self._kept = {"stdout": "", "stderr": ""}
        self._threads = [
            threading.Thread(target=self._relay, args=pair, daemon=True, name="steadyrl output")
            for pair in (("stdout", stdout), ("stderr", stderr))
        ]
        for thread in self._threads:
            thread.start()

    def last(self) -> str:
        """Call it once the worker is dead. Errors come last, where a chatty standard output cannot bury them."""
        for thread in self._threads:
            thread.join(2)
        return self._kept["stdout"][-KEPT_CHARACTERS // 8 :] + self._kept["stderr"]

    def _relay(self, stream: str, file: int) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while chunk := os.read(file, 65536):
            text = decoder.decode(chunk)
            self._kept[stream] = (self._kept[stream] + text)[-KEPT_CHARACTERS:]
            with contextlib.suppress(Exception):  # a closed terminal must not block the worker
                getattr(sys, stream).write(text)
                getattr(sys, stream).flush()
        os.close(file)
