import compileall
import os
import signal
from pathlib import Path

import pytest

import steadyrl

# Two test processes share the machine, and BLAS threads would only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A script's background job inherits an ignored Ctrl-C, and would pass that on to the commands tested.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart():
    """The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile these files anew."""
    for folder in (Path(steadyrl.__file__).parent, Path(__file__).with_name("support")):
        compileall.compile_dir(folder, quiet=2)


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Shared by the test processes of one run, and apart from the user's own."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("STEADYRL_CACHE", str(shared / "compiled"))
    os.environ["XDG_DATA_HOME"] = str(shared / "data")  # the record of the user's own code
