"""The processes that an env has started and still holds."""

import subprocess
from collections.abc import Iterable
from multiprocessing import active_children
from multiprocessing.process import BaseProcess
from typing import Any

from steadyrl.workers.system import kill_tree


def end_children(holders: Iterable[Any]) -> None:
    """Those that it holds in an attribute are surely its own. Any others end with the worker."""
    for held in (value for holder in holders for value in vars(holder).values()):
        if isinstance(held, subprocess.Popen) and held.poll() is None:
            kill_tree(held.pid)
            held.wait()
        elif isinstance(held, BaseProcess) and held in active_children() and held.pid:
            kill_tree(held.pid)
            held.join()
