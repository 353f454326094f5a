"""What an algorithm of your own is written with. These names are public, like those of `steadyrl` itself."""

from steadyrl.algorithms.off_policy import OffPolicy, OffPolicySettings
from steadyrl.core.settings import Live, Scheduled
from steadyrl.learning.epochs import Epochs
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings, Decision, Loss
from steadyrl.nets.encoders import Encoder, Head, ModelSettings

__all__ = [
    "Algorithm",
    "AlgorithmSettings",
    "Decision",
    "Encoder",
    "Epochs",
    "Head",
    "Live",
    "Loss",
    "ModelSettings",
    "OffPolicy",
    "OffPolicySettings",
    "Scheduled",
]
