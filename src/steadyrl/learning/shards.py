"""Cuts a batch into `numerics.shards` equal parts, and refuses what would then learn something else."""

from dataclasses import replace

import numpy as np
from torch import nn

from steadyrl.core.errors import SettingError
from steadyrl.core.experience import Batch
from steadyrl.learning.users_code import TrainingMode
from steadyrl.nets.algorithm import Algorithm, AlgorithmSettings
from steadyrl.nets.columns import Rows
from steadyrl.nets.policy_spec import PolicySpec


class BatchSplitter:
    """Deals out rows in turn, or with memory, sequences. What does not belong to rows goes to every shard whole."""

    def __init__(self, policy_spec: PolicySpec, algorithm: Algorithm, shards: int) -> None:
        self.shards = shards
        self._together = 1 if algorithm.sequence_axes else algorithm.sequence_length  # consecutive rows
        self._axes = algorithm.sequence_axes | _noise_axes(policy_spec, algorithm, shards)

    def __call__(self, batch: Batch) -> list[Batch]:
        rows, shards = len(batch["weight"]), [batch.copy() for _ in range(self.shards)]
        for path, value in batch.items():
            array = value.places if isinstance(value, Rows) else value
            by_its_shape = 0 if array.shape[:1] == (rows,) else None
            if (axis := self._axes.get(path, self._axes.get(path.partition("/")[0], by_its_shape))) is None:
                continue
            if array.shape[axis] % (self.shards * self._together):
                raise refusal(self.shards, f"a batch's {path}, of the shape {list(array.shape)}, has no such parts")
            for shard, places in zip(shards, self._places(array.shape[axis])):
                own = array.take(places, axis)
                shard[path] = Rows(value.column, own) if isinstance(value, Rows) else own
        for shard in shards:  # so that a weighted sum over a shard, like a mean, is right on average
            shard["weight"] = shard["weight"] * self.shards
        return shards

    def joined(self, by_shard: np.ndarray) -> np.ndarray:
        """[row] in the batch's order, of [shard, row]."""
        return by_shard.reshape(self.shards, -1, self._together).swapaxes(0, 1).reshape(-1)

    def _places(self, count: int) -> np.ndarray:
        return np.arange(count).reshape(-1, self.shards, self._together).swapaxes(0, 1).reshape(self.shards, -1)


def size_key(settings: AlgorithmSettings) -> str | None:
    """The setting that holds the rows in a batch."""
    return next((key for key in ("minibatch_size", "batch_size") if hasattr(settings, key)), None)


def check_shards(algorithm: Algorithm, shards: int) -> None:
    key, length = size_key(algorithm.settings), algorithm.sequence_length
    if key and (size := getattr(algorithm.settings, key)) % (shards * length):
        sequences = f", in sequences of {length}" if length > 1 else ""
        problem = f"is {shards}, but algorithm.{key} is {size}{sequences}, which has no {shards} equal parts."
        raise SettingError("numerics.shards", f"{problem} Make that a multiple of {shards * length}.")
    with TrainingMode(algorithm):
        for name, module in algorithm.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                raise refusal(shards, f"batch norm ({name}) needs the whole batch", "Use layer norm or group norm")


def refusal(shards: int, problem: str, remedy: str | None = None) -> SettingError:
    ending = f"{remedy}, or set numerics.shards to 1." if remedy else "Set numerics.shards to 1."
    return SettingError("numerics.shards", f"is {shards}, but {problem}. {ending}")


def _noise_axes(policy_spec: PolicySpec, algorithm: Algorithm, shards: int) -> dict[str, int | None]:
    """The axis of a noise that shrinks with the batch. Its size cannot tell: there may be as many quantiles as rows."""
    settings, axes = policy_spec.settings, dict[str, int | None]()
    if algorithm.learning_noise and (key := size_key(settings)):
        smaller = settings.model_copy(update={key: getattr(settings, key) // shards})
        for name, (_, shape) in replace(policy_spec, settings=smaller).build().algorithm.learning_noise.items():
            sizes = zip(shape, algorithm.learning_noise[name][1])
            axes[f"noise/{name}"] = next((axis for axis, (own, whole) in enumerate(sizes) if own != whole), None)
    return axes
