"""The machine that the figures are from."""

import os
import platform
import re
import sys
from pathlib import Path

import psutil

CORES = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1024)
_FEATURES = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_bf16": "bf16", "bf16": "bf16", "amx_bf16": "AMX"}


def has_bf16() -> bool:
    return "bf16" in _features()


def described() -> str:
    features = f" ({', '.join(_features())})" if _features() else ""
    return f"{CORES} cores of {_cpu_info('model name') or platform.machine()}{features}"


def _features() -> list[str]:
    flags = _cpu_info("flags|Features").split()
    return [name for flag, name in _FEATURES.items() if flag in flags]


def _cpu_info(key: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^(?:{key})\s*: (.*)", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1] if found else ""
