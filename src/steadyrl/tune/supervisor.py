"""A worker's object. It gives each trial a new process, so that no trial can leave anything to the next.

It runs none of the user's code, and unpickles none of the user's objects.
"""

import contextlib
import logging
import marshal
import math
import os
import subprocess
import time
from multiprocessing import connection
from typing import Any

from steadyrl.core.errors import RunError
from steadyrl.tune import template
from steadyrl.tune.session import Message
from steadyrl.workers import forking, system
from steadyrl.workers.child import Surroundings

EXIT_SECONDS = 10.0  # for the threads and exit handlers that a trial leaves behind
_POLL_SECONDS = 0.05
_log = logging.getLogger("steadyrl")


class Supervisor:
    def __init__(self, trainable: template.Trainable) -> None:
        self._trainable = trainable
        self._template: Any = None

    def ready(self) -> None:
        """Answers once the function has been loaded, which no trial's timeout should count."""
        if not self._template:
            self._pipe, theirs = connection.Pipe()
            with theirs:
                self._template = self._fork(theirs) if system.start_method() == "fork" else self._spawn(theirs)
            if error := self._expect("loaded", "error").error:
                raise RunError(f"The function could not be loaded:\n{error}")

    def tell(self, word: Any) -> tuple[bytes, bool]:
        """Gives a trial its packed assignment, or says whether it may go on.

        Returns the trial's next message, and whether `ready` must be called before another trial.
        """
        with contextlib.suppress(ConnectionError):  # it has died, as receiving will show
            self._pipe.send_bytes(marshal.dumps(word))
        message = self._expect("report", "return", "error")
        if message.kind != "report":
            self._await_exit()
        return message.encoded(), not self._template

    def _fork(self, pipe: Any) -> system.Fork:
        forking.prepare_to_fork()
        if not (pid := forking.fork()):
            try:
                self._pipe.close()
                template.serve(pipe, self._trainable)
            finally:
                os._exit(1)
        return system.Fork(pid)

    def _spawn(self, pipe: Any) -> subprocess.Popen[bytes]:
        ours, theirs = connection.Pipe()
        with ours, theirs:
            process = system.start_python("steadyrl.tune.template:main", theirs, dict(os.environ))
            system.send_files(ours, process.pid, pipe, [1])
            ours.send((Surroundings.here({}), self._trainable))
        return process

    def _expect(self, *kinds: str) -> Message:
        message = self._receive(math.inf)
        if not message or message.kind not in kinds:
            # This worker dies as the trial did, and so the driver reports the cause with the last output.
            forking.die_of(0 if message else self._template.wait())
        return message

    def _receive(self, seconds: float) -> Message | None:
        """None after `seconds` or a death, which the pipe may not show: a trial's own forks can keep it open."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(EOFError, OSError):
            while not system.readable([self._pipe], _POLL_SECONDS):
                if time.monotonic() > deadline or (self._template.poll() is not None and not self._pipe.poll()):
                    return None
            return Message(*marshal.loads(self._pipe.recv_bytes()))
        return None

    def _await_exit(self) -> None:
        """Its files are then written and all that it started is gone, before after_trial or the next trial looks."""
        began = time.monotonic()
        if self._receive(EXIT_SECONDS):
            return
        if time.monotonic() - began > EXIT_SECONDS:
            _log.warning(f"A trial's threads still ran {EXIT_SECONDS:g} s after its end, and were killed.")
            system.kill_tree(self._template.pid)
        self._template.wait()
        system.kill_group(self._template.pid)
        forking.kill_adopted()
        self._pipe.close()
        self._template = None
