"""The global random generators of torch, NumPy and `random` belong to the process, so threads take turns with them."""

import os
import threading

GENERATORS_LOCK = threading.RLock()  # held by whoever seeds or swaps them, until they are given back

if hasattr(os, "register_at_fork"):  # the thread that held it does not exist in the child
    os.register_at_fork(after_in_child=GENERATORS_LOCK._at_fork_reinit)  # type: ignore[attr-defined]
