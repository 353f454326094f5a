"""Joins a Ray cluster, or starts one of our own that addresses nothing but this machine."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil

from steadyrl.core.errors import InputError, RunError, import_extra
from steadyrl.workers.process import ServerLink

_LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no other address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_own_cluster: str | None = None  # its address. It is kept for the driver's life, since a start takes seconds


def connect(address: str | None) -> bool:
    """True if the cluster is one that we started."""
    global _own_cluster
    ray = import_extra("ray", "ray", "The Ray backend")
    if not ray.is_initialized():
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        with _keeping_signal_handlers():
            if address == "local":
                _start(ray)
                _own_cluster = ray.get_runtime_context().gcs_address
            else:
                _join(ray, address)
    elif address not in (None, "auto", "local") and _port(address) != _port(ray.get_runtime_context().gcs_address):
        raise InputError(
            f"This process is already in the Ray cluster at {ray.get_runtime_context().gcs_address}, "
            f"so it cannot join {address}. Leave the address out, or call ray.shutdown() first."
        )
    return ray.get_runtime_context().gcs_address == _own_cluster


def _port(address: Any) -> str:
    """One host has many names, so only ports can be compared."""
    return str(address).rpartition(":")[2]


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Could not join the Ray cluster at {address}: {error}\n"
            "Check the address with `ray status`, or leave it out to start Ray on this machine."
        ) from None


def _start(ray: Any) -> None:
    """Ray has no public switch for two of the ways in which it reaches outward."""
    guard = ServerLink((), {})
    others = psutil.Process().children(recursive=True)
    with (
        mock.patch.dict(os.environ, _LOCAL_SETTINGS),
        # The first of those settings, for this process, where it was read when Ray was imported.
        mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and reporting off, this server asks the clouds' metadata services who hosts it.
        # Actors do not need it, and (None, None) is what Ray carries on with when it fails to start.
        mock.patch.object(ray._private.services, "start_api_server", return_value=(None, None)),
    ):
        try:
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
        except Exception as error:  # a timeout is a bare Exception
            raise RunError(
                f"Could not start Ray on this machine: {error}\n"
                "Ray times out on a very busy machine, so try again. On one machine, --backend process does the same."
            ) from None
        made = {name: value for name, value in os.environ.items() if name not in _LOCAL_SETTINGS}
    os.environ.update(made)  # such as the mode of authentication, which Ray reads again later
    # After a kill -9 of the driver, Ray's agents would linger for a minute.
    guard.guard([process.pid for process in psutil.Process().children(recursive=True) if process not in others])


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """ray.init replaces the SIGTERM handler, and the driver would then exit without saving."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
