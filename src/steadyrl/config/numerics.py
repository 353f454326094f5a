"""Resolves each `auto` under `numerics`, from the model and the machine alone."""

import os
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import torch

from steadyrl.compiler import toolchain, why_no_builds
from steadyrl.config.schema import ResourceSettings
from steadyrl.core.errors import SettingError
from steadyrl.learning.shards import check_shards, size_key
from steadyrl.nets.algorithm import Algorithm
from steadyrl.nets.numerics import Numerics
from steadyrl.nets.torch_settings import CUBLAS_WORKSPACE, prepare_cublas
from steadyrl.workers import usable_cpus

# Multiply-adds in a forward pass over one batch, below which more threads, or a GPU, cost more than they save.
_WORTH_THREADS, _WORTH_A_GPU = 16_000_000, 100_000_000
_MOST_THREADS = 8
_WEIGHT_REUSE_OF_IMAGES = 10  # a convolution uses each weight many times


def resolve_numerics(
    asked: Numerics, algorithms: Sequence[Algorithm], *, overlapping: bool
) -> tuple[Numerics, list[dict[str, Any]]]:
    """Also returns events that explain the choices."""
    work, notes = max(map(_work, algorithms)) // asked.shards, []
    if asked.shards > 1:
        for algorithm in algorithms:
            check_shards(algorithm, asked.shards)
    threads = asked.threads
    if threads == "auto":
        cpus = (usable_cpus() - overlapping) // asked.shards  # there may be a learner for each, now or after a resume
        threads = max(1, min(cpus, _MOST_THREADS, 1 + work // _WORTH_THREADS))
    elif threads < 1:
        raise SettingError("numerics.threads", f"is {threads}, but it must be at least 1, or auto.")
    if (device := asked.device).lower() == "auto":
        device = "cuda" if work >= _WORTH_A_GPU and torch.cuda.is_available() else "cpu"
    device = resolve_device(device, "numerics.device")
    if device != "cpu" and asked.reproducible:
        prepare_cublas()
    compiled = asked.compile is not False
    if compiled and (why := why_no_builds()):
        compiled = device != "cpu" and toolchain() is None  # CUDA graphs need no compiler
        message = f"{'Acting' if compiled else 'Running'} eagerly, which is several times slower: {why}"
        notes.append({"kind": "eager", "message": message, "warning": asked.compile is True})
    if not asked.reproducible:
        message = "numerics.reproducible is false, so another run of this config may give other bits."
        notes.append({"kind": "not_reproducible", "message": message, "exact": False})
    precision = asked.precision
    if precision == "auto":
        precision = "bf16" if multiplies_bfloat16(device) else "fp32"
    elif precision == "bf16" and not multiplies_bfloat16(device):
        message = "This machine has no bf16 arithmetic, so bf16 is slower than fp32. Set numerics.precision to auto."
        notes.append({"kind": "slow_precision", "message": message})
    elif precision == "tf32" and device == "cpu":
        raise SettingError("numerics.precision", "is tf32, which only a GPU has. Set it to fp32 or auto.")
    resolved = {"compile": compiled, "precision": precision, "threads": threads, "device": device}
    return asked.model_copy(update=resolved), notes


def resolve_device(asked: str, key: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device := asked.strip().lower()):
        raise SettingError(key, f"is {asked!r}, but it must be {'auto, ' * ('.' in key)}cpu, cuda or cuda:N.")
    if not has_device(device):
        problem = f"is {device}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs."
        raise SettingError(key, f"{problem} Use cpu, or install a CUDA build of torch.")
    return device


def check_learners(learners: int, shards: int) -> None:
    if learners > shards:
        problem = f"is {learners}, but numerics.shards is {shards}, and each learner needs a shard of the batch."
        remedy = f"Set numerics.shards to {learners} or a multiple. Results depend on it, and not on the learners."
        raise SettingError("resources.learners", f"{problem} {remedy}")


def further_devices(resources: ResourceSettings, numerics: Numerics) -> list[str]:
    """One for each learner but the first. On this machine they take the next GPUs, and on Ray those that it gives."""
    further = range(1, resources.learners)
    if numerics.device == "cpu" or resources.backend == "ray":
        return [numerics.device.partition(":")[0] for _ in further]
    devices = [f"cuda:{(torch.device(numerics.device).index or 0) + rank}" for rank in further]
    if not has_device(devices[-1]):
        problem = f"is {resources.learners}, and each needs a GPU of its own, but there is no {devices[-1]}."
        raise SettingError("resources.learners", f"{problem} Lower it, or set numerics.device to cpu.")
    return devices


def multiplies_bfloat16(device: str) -> bool:
    if device != "cpu":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(_cpu_capabilities().get("avx512_bf16"))


def has_device(device: str) -> bool:
    return not device.startswith("cuda") or (torch.device(device).index or 0) < torch.cuda.device_count()


def machine(numerics: Numerics) -> dict[str, str | None]:
    """What a bit-identical result depends on, besides the config."""
    return {
        "CPU": str(_cpu_capabilities().get("cpu_name", "")) + " " + torch.backends.cpu.get_cpu_capability(),
        "system": f"{platform.system()} {platform.machine()}",
        "GPU": None if numerics.device == "cpu" else torch.cuda.get_device_name(numerics.device),
        "C compiler": toolchain() if numerics.compile else None,
        **{package: version(package) for package in ("torch", "numpy", "gymnasium")},
    } | ({} if numerics.device == "cpu" else _cuda_libraries())


def _cuda_libraries() -> dict[str, str | None]:
    driver = None
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.partition("\n")[0]
    return {
        "CUDA": torch.version.cuda,
        "cuDNN": str(torch.backends.cudnn.version()),
        "GPU driver": driver,
        "cuBLAS workspace": os.environ.get(CUBLAS_WORKSPACE),
    }


def _cpu_capabilities() -> Mapping[str, Any]:
    if not hasattr(torch.cpu, "get_capabilities"):  # as in the oldest torch that is supported
        return {"avx512_bf16": torch.cpu._is_avx512_bf16_supported()}
    return torch.cpu.get_capabilities()


def _work(algorithm: Algorithm) -> int:
    parameters = sum(parameter.numel() for parameter in algorithm.parameters() if parameter.requires_grad)
    rows = getattr(algorithm.settings, size_key(algorithm.settings) or "", 1)
    return parameters * rows * (_WEIGHT_REUSE_OF_IMAGES if algorithm.spaces.has_images else 1)
