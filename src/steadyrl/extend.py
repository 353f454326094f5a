"""What an algorithm or a check of your own is written with. These names are public, like those of `steadyrl` itself."""

from steadyrl.algorithms.off_policy import OffPolicy, OffPolicySettings
from steadyrl.buffers.epochs import Epochs
from steadyrl.core.settings import LearningRate, Live, Scheduled
from steadyrl.doctor.findings import Chart, Finding
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings, Decision, Loss, UpdateStage
from steadyrl.nets.encoders import Encoder, Head, ModelSettings
from steadyrl.nets.history import HistorySettings
from steadyrl.nets.whole_batch import whole_batch

__all__ = [
    "Algorithm",
    "AlgorithmSettings",
    "Chart",
    "Decision",
    "Encoder",
    "Epochs",
    "Finding",
    "Head",
    "HistorySettings",
    "LearningRate",
    "Live",
    "Loss",
    "ModelSettings",
    "OffPolicy",
    "OffPolicySettings",
    "Scheduled",
    "UpdateStage",
    "whole_batch",
]
