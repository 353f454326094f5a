"""Running mean and standard deviation."""

import numpy as np
import torch
from torch import Tensor, nn

_VARIANCE_FLOOR = 1e-8


class Normalizer(nn.Module):
    """Statistics are merged in float64 (Chan et al., 1979); networks read `mean`, in `dtype`, and `deviation`.

    With `pooled`, all components share one standard deviation, so that a pixel which seldom changes is not blown up.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: tuple[int, ...], *, pooled: bool = False, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self._pooled = pooled
        self.count, self.exact_mean, self.squares = 0, np.zeros(shape), np.zeros(shape)
        self.register_buffer("mean", torch.zeros(shape, dtype=dtype))
        self.register_buffer("deviation", torch.ones(() if pooled else shape, dtype=torch.float32))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation

    def update(self, rows: np.ndarray) -> None:
        """Takes in `rows` [row, ...], unless that would leave a statistic non-finite."""
        if not len(rows):
            return
        with np.errstate(over="ignore", invalid="ignore"):
            count, rows_mean = self.count + len(rows), rows.mean(0, dtype=np.float64)
            shift = rows_mean - self.exact_mean
            mean = self.exact_mean + shift * (len(rows) / count)
            squares = self.squares + np.square(rows - rows_mean).sum(0) + shift**2 * (self.count * len(rows) / count)
            variance = (squares.mean() if self._pooled else squares) / count
            deviation = np.sqrt(variance + _VARIANCE_FLOOR).astype(np.float32)
            if not np.isfinite(deviation + mean.astype(np.float32)).all():
                return
        self.count, self.exact_mean, self.squares = count, np.asarray(mean), np.asarray(squares)
        self.mean.copy_(torch.from_numpy(self.exact_mean))
        self.deviation.copy_(torch.from_numpy(np.asarray(deviation)))

    def state(self) -> dict:
        return {"count": self.count, "mean": self.exact_mean, "squares": self.squares}

    def restore(self, state: dict) -> None:
        self.count, self.exact_mean, self.squares = state["count"], state["mean"], state["squares"]
