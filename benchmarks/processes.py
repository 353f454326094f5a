"""Starts each measurement in a process of its own, and builds the venv that the peers run in."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent


class Failed(Exception):
    """A measurement's process that failed, with the end of its output."""

    def __init__(self, log: Path) -> None:
        super().__init__(log.read_text(errors="replace")[-2000:])


def peers_python() -> Path:
    """The venv that STEADYRL_PEERS names, as it is; or else .venv-peers, built when peers.txt has changed."""
    if given := os.environ.get("STEADYRL_PEERS"):
        return Path(given).absolute() / "bin" / "python"
    venv, wanted = HERE.parent / ".venv-peers", HERE / "peers.txt"
    python, installed = venv / "bin" / "python", venv / "peers.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing the peers in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        constraints = HERE.parent / "constraints.txt"
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-c", constraints, "-r", wanted], check=True)
        shutil.copy(wanted, installed)
    return python


def jax_environment() -> dict[str, str]:
    """What JAX compiles is kept with the peers. It is never timed, and would be most of the wait."""
    return {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(peers_python().parents[1] / "jax-cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def run(command: list[object], folder: Path, cache: Path, threads: int | None = None, **variables: str) -> None:
    log = folder / "output.log"
    with log.open("w") as output:
        environment = environment_for(folder, cache, threads) | variables
        process = subprocess.run(list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=output)
    if process.returncode:
        raise Failed(log)


def environment_for(folder: Path, cache: Path, threads: int | None) -> dict[str, str]:
    """Whatever is compiled goes to `cache`, so that an empty one is truly cold."""
    environment = os.environ | _loopback_only(folder) | {"STEADYRL_CACHE": str(cache), "TMPDIR": str(cache)}
    environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or a venv without bytecode would start several times slower
    if threads:  # the last is XLA's
        names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"
        environment |= dict.fromkeys(names, str(threads))
    return environment


def _loopback_only(home: Path) -> dict[str, str]:
    """Ray's defaults route to a public DNS server, ask cloud metadata services who hosts it, and report usage."""
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # with this in HOME it asks no cloud
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
