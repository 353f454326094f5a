"""Schedulers under the names and with the defaults of `ray.tune.schedulers`."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field

from steadyrl.tune.result import TIME_TOTAL_S, TRAINING_ITERATION
from steadyrl.tune.schedulers import population, stopping
from steadyrl.tune.schedulers.pb2 import PB2
from steadyrl.tune.schedulers.stopping import HyperBandScheduler, MedianStoppingRule

__all__ = [
    "PB2",
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
]


@dataclass
class FIFOScheduler:
    """The same as no scheduler."""


class AsyncHyperBandScheduler(stopping.ASHAScheduler):
    time_attr: str | None = TRAINING_ITERATION
    max_t: float | None = Field(100, gt=0)


ASHAScheduler = AsyncHyperBandScheduler


class PopulationBasedTraining(population.PopulationBasedTraining):
    fills_config: ClassVar[bool] = True

    time_attr: str | None = TIME_TOTAL_S
    perturbation_interval: float = Field(60, gt=0)
    log_config: bool = True  # a trial's lineage is always recorded
    synch: bool = False  # a generation always ends for all trials together, which is what makes it reproducible
