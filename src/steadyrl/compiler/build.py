"""Finds the C compiler, and builds and caches shared libraries with it."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from steadyrl.compiler.graph import NotCompilable
from steadyrl.core.urls import cache_root

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
TARGET = ["-march=native", "-mprefer-vector-width=512"] if IS_X86 else ["-mcpu=native"]
# None of these changes a result: errno and floating-point traps are never looked at.
FLAGS = ["-O2", "-shared", "-fPIC", "-pipe", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math"]
GCC_FLAGS = ["-fno-tree-pre"]  # That pass merges conditions in ways that keep a loop from vectorising.
_TRIES = 3
_REQUEST_TILES = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


class BuildFailed(NotCompilable):
    """The cause lies in this machine, not in the step. So running eagerly would give other bits than elsewhere."""


class Compiler(NamedTuple):
    command: tuple[str, ...]
    macros: str  # Its predefined macros, which give its version and the features of this CPU.


def find_compiler() -> Compiler | None:
    return probe(os.environ.get("CC") or os.environ.get("CXX"), os.environ.get("PATH"))


@cache
def probe(chosen: str | None, path: str | None) -> Compiler | None:
    for name in [chosen] if chosen else ["cc", "gcc", "clang"]:
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            program, *options = shlex.split(name)
            command = (shutil.which(program, path=path) or program, *options, *TARGET, "-x", "c")
            run = run_compiler([*command, "-dM", "-E", "-"], "")
            if not run.returncode and "#define __GNUC__ " in run.stdout:  # Clang defines it too.
                return Compiler(command, "\n".join(sorted(run.stdout.splitlines())))
    return None


def run_compiler(command: list[str], source: str) -> subprocess.CompletedProcess[str]:
    """Ctrl-C does not reach it. A batch system's signal does, and may show as any failure, so it is tried again."""
    for _ in range(_TRIES):
        run = subprocess.run(
            command, input=source, capture_output=True, text=True, errors="replace", start_new_session=True
        )
        if not run.returncode:
            break
    return run


def why_no_builds() -> str | None:
    """A compiler that answers may still lack its headers or its linker."""
    try:
        build([("#include <math.h>\nint works;", [])], 1)
    except BuildFailed as error:
        return str(error)
    return None


def toolchain() -> str | None:
    """Names the C compiler and the CPU features that it builds for. None if there is no compiler that works."""
    compiler = find_compiler()
    if compiler is None:
        return None
    version = compiler.macros.partition('#define __VERSION__ "')[2].partition('"')[0]
    return f"{version} {platform.machine()} {digest(compiler.macros.encode())[:12]}"


def has_bfloat16_dot() -> bool:
    compiler = find_compiler()
    return compiler is not None and "__AVX512BF16__" in compiler.macros


def has_amx() -> bool:
    """Whether the CPU multiplies bfloat16 in tile registers, and this process may use them."""
    compiler = find_compiler()
    return compiler is not None and {"__AMX_BF16__", "__AVX512F__"} <= set(compiler.macros.split()) and _request_tiles()


def _request_tiles() -> bool:
    """Linux wants to be asked, as PyTorch does before its own first product in bfloat16."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILES)) == 0


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def build(sources: list[tuple[str, list[str]]], threads: int) -> list[ctypes.CDLL]:
    """Loads a library for each source and its own flags. Those not in the cache are compiled side by side."""
    compiler = find_compiler()
    if compiler is None:
        raise BuildFailed("no working C compiler was found. Install gcc or clang, or set CC to one.")

    def library(source: str, flags: list[str]) -> ctypes.CDLL:
        flags = flags if "__clang__" in compiler.macros else [*flags, *GCC_FLAGS]
        if threads > 1:
            with suppress(BuildFailed):  # Not every compiler has OpenMP.
                return load(compiler, source, [*FLAGS, *flags, "-fopenmp"])
        return load(compiler, source, [*FLAGS, *flags, "-fopenmp-simd"])

    with ThreadPoolExecutor() as pool:
        return list(pool.map(library, *zip(*sources)))


def load(compiler: Compiler, source: str, flags: list[str]) -> ctypes.CDLL:
    try:
        return load_from(cache_folder(), compiler, source, flags)
    except OSError:
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                return load_from(Path(folder), compiler, source, flags)
        except OSError as error:
            raise BuildFailed(
                f"compiled code could not be saved and loaded ({error}). Set STEADYRL_CACHE to a folder of your own."
            ) from error


def cache_folder() -> Path:
    folder = cache_root() / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")  # What lies there gets run.
    return folder.absolute()


def load_from(folder: Path, compiler: Compiler, source: str, flags: list[str]) -> ctypes.CDLL:
    """A file is named by its recipe and its contents, as loading a damaged one could crash the process."""
    recipe = digest(repr((compiler, source, flags)).encode())
    for path in folder.glob(f"{recipe}-*.so"):
        if path.stem.endswith(digest(path.read_bytes())):
            return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "kernels.so")
        command = [*compiler.command, *flags, "-", "-o", str(built), "-lm"]
        run = run_compiler(command, source)
        if run.returncode:
            raise BuildFailed(
                f"the C compiler {command[0]} failed. Set CC to a recent gcc or clang. It said: {run.stderr[:500]}"
            )
        return ctypes.CDLL(str(built.replace(folder / f"{recipe}-{digest(built.read_bytes())}.so")))
