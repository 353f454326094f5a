"""Population-based bandits (Parker-Holder et al., 2020): a copy's new values come from a time-varying GP bandit."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from steadyrl.tune.domains import Range, from_ray, uniform
from steadyrl.tune.folder import StudyFolder
from steadyrl.tune.result import TIME_TOTAL_S
from steadyrl.tune.schedulers.base import Scheduler
from steadyrl.tune.schedulers.population import Population, PopulationSettings
from steadyrl.tune.trial import Trial
from steadyrl.tune.values import flattened, lookup

_GENERATIONS, _MOST_ROWS, _CANDIDATES = 16, 256, 1000
_KERNELS = list(itertools.product((0.1, 0.3, 1.0), (0.01, 0.1, 0.3), (0.01, 0.1, 0.5)))  # length, forgetting, noise


class PB2(PopulationSettings):
    fills_config: ClassVar[bool] = True

    name: Literal["pb2"] = "pb2"
    time_attr: str | None = TIME_TOTAL_S
    perturbation_interval: float = Field(60, gt=0, description="The length of a generation.")
    hyperparam_bounds: dict[str, Any] = Field(description="What may change, each with its [lower, upper].")
    log_config: bool = True
    synch: bool = False

    @field_validator("hyperparam_bounds")
    @classmethod
    def _read_bounds(cls, bounds: dict[str, Any]) -> dict[str, Any]:
        def read(given: Any) -> Any:
            if isinstance(given, dict):
                return {name: read(child) for name, child in given.items()}
            if isinstance(given, list | tuple) and len(given) == 2:
                return uniform(*given)
            if not isinstance(given := from_ray(given), Range):
                raise ValueError("must give each key a [lower, upper], or a range such as loguniform")
            return given

        return read(bounds)

    def mutations(self) -> Mapping[str, Any]:
        return self.hyperparam_bounds

    def build(self, *parts: Any) -> Scheduler:
        return _Bandit(self, *parts)


class _Bandit(Population):
    """A row is a trial's generation: its number, the loss at its start, the values used, and the fall in the loss."""

    settings: PB2

    def wake(self, folder: StudyFolder) -> list[Trial]:
        self._ranges: dict[str, Range] = flattened(self.settings.hyperparam_bounds)
        self._chosen: list[np.ndarray] = []  # for this generation's earlier copies
        for trial in self.trials:
            if trial.status == "paused" and (row := self._row(trial)) and row not in trial._history:
                folder.record_with_next(trial.id, history=[*trial._history[1 - _GENERATIONS :], row])
        return super().wake(folder)

    def _row(self, trial: Trial) -> list[float] | None:
        start = self.loss_at(trial, trial._generation * self.settings.perturbation_interval)
        end = self.goal.last_loss(trial)
        if start is None or end is None or math.isinf(end):
            return None
        shares = [domain.share(lookup(trial.sampled, key)) for key, domain in self._ranges.items()]
        return [trial._generation, start, *shares, start - end]

    def explore(self, donor: Trial, generator: np.random.Generator) -> dict[str, Any]:
        shares = generator.random((_CANDIDATES, len(self._ranges)))
        best = 0
        if rows := sorted(row for trial in self.trials for row in trial._history)[-_MOST_ROWS:]:
            known, gains = np.array(rows)[:, :-1], np.array(rows)[:, -1]
            context = [self.generation_at(donor), min(self.goal.last_loss(donor) or 0.0, known[:, 1].max())]
            candidates = np.column_stack([np.tile(context, (_CANDIDATES, 1)), shares])
            scale = np.ptp(known[:, 1]) or 1.0
            known[:, 1] /= scale
            candidates[:, 1] /= scale
            best = int(upper_bounds(known, gains, candidates, self._chosen).argmax())
            self._chosen.append(candidates[best])
        return {key: it.value(it.at(share)) for (key, it), share in zip(self._ranges.items(), shares[best].tolist())}


def upper_bounds(known: np.ndarray, gains: np.ndarray, candidates: np.ndarray, pending: list[np.ndarray]) -> np.ndarray:
    """GP-UCB, with the most likely of a few kernels. Column 0 is time. Pending points lower only the variance."""

    def kernel(a: np.ndarray, b: np.ndarray, length: float, forgetting: float) -> np.ndarray:
        distances = ((a[:, None, 1:] - b[None, :, 1:]) ** 2).sum(-1)
        return np.exp(-distances / (2 * length**2)) * (1 - forgetting) ** (abs(a[:, None, 0] - b[None, :, 0]) / 2)

    def covariance(points: np.ndarray, length: float, forgetting: float, noise: float) -> np.ndarray:
        return kernel(points, points, length, forgetting) + noise * np.eye(len(points))

    def surprise(settings: tuple[float, float, float]) -> float:
        matrix = covariance(known, *settings)
        return gains @ np.linalg.solve(matrix, gains) + np.linalg.slogdet(matrix)[1]

    gains = (gains - gains.mean()) / (gains.std() or 1.0)
    settings = min(_KERNELS, key=surprise)
    mean = kernel(candidates, known, *settings[:2]) @ np.linalg.solve(covariance(known, *settings), gains)
    seen = np.vstack([known, *pending])
    across = kernel(seen, candidates, *settings[:2])
    variance = 1 - (across * np.linalg.solve(covariance(seen, *settings), across)).sum(0)
    beta = 0.2 + max(0.0, math.log(0.4 * len(known)))
    return mean + np.sqrt(beta * variance.clip(0))
