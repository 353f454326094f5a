"""Records a step of PyTorch code once and replays it as C: what CUDA graphs do, for the CPU.

record (ATen calls) → lower (statements) → schedule (fused loops) → bands (rows that fit the cache) →
parallel (threads) → emit (C) → build (libraries) → program (replay)
"""

from collections.abc import Callable

import torch

from steadyrl.compiler.build import BuildFailed, toolchain, why_no_builds
from steadyrl.compiler.cuda import capture
from steadyrl.compiler.graph import NotCompilable, NotRepeatable
from steadyrl.compiler.lower import lower
from steadyrl.compiler.parallel import parallelize
from steadyrl.compiler.program import NativeProgram, link
from steadyrl.compiler.record import record
from steadyrl.compiler.schedule import schedule

__all__ = [
    "BuildFailed",
    "NativeProgram",
    "NotCompilable",
    "NotRepeatable",
    "compile_step",
    "toolchain",
    "why_no_builds",
]


def compile_step(step: Callable[[], None], *, threads: int = 1) -> Callable[[], None]:
    """A faster `step`, which must work in place on tensors that existed before it and that never move.

    Compiling changes no tensor and no random state. It raises `NotCompilable`, with the reason, where `step` has to
    be run as it is.
    """
    recording = record(step)
    if recording.uses_cuda:
        return capture(step, recording)
    with torch.inference_mode(False):
        return link(parallelize(schedule(lower(recording.calls)), threads), threads)
