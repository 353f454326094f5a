"""Fitted Q evaluation (Le et al., 2019), on a bootstrap sample of the episodes (Hao et al., 2021).

Q_0 = 0, and Q_k is the regression of r + γ Q_k-1(s', π(s')) on (s, a). So Q_k is the value of k steps, and after
`horizon` regressions, its mean over first observations is the discounted return under that time limit.

An error that each regression repeats adds up over the horizon. So each ends by solving for the last layer exactly,
which leaves the errors with a mean of zero, and lets no target lag.
"""

from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.core.generators import generators_for_building
from steadyrl.core.settings import Settings
from steadyrl.core.tree import under
from steadyrl.learning.optimizers import Adam
from steadyrl.nets.algorithm import AlgorithmSettings
from steadyrl.nets.columns import Rows, batch_at
from steadyrl.nets.encoders import Encoder, Layers, ModelSettings, default_convolutions
from steadyrl.nets.program import Program, Tensors
from steadyrl.nets.weights import ParameterGroup
from steadyrl.ope.transitions import Transitions

_RIDGE = 1e-6
_MOST_BYTES = 32 << 20  # of the raw observations in one regression


class FittedQSettings(Settings):
    gamma: float | None = Field(None, ge=0, le=1, description="The discount factor. Default: the policy's.")
    horizon: int | None = Field(
        None, ge=1, le=10_000, description="The time limit. Default: the run's, or else the data's."
    )
    hidden: Layers = Field((64, 64), min_length=1, description="The widths of the Q-network's dense layers.")
    lr: float = Field(3e-3, gt=0, description="Adam's learning rate, which falls to 0 in each regression.")
    batch_size: int = Field(256, ge=1, le=65_536, description="Transitions in each update.")
    updates: int = Field(64, ge=1, le=10_000, description="In each regression.")
    transitions: int = Field(4096, ge=1, description="Drawn anew for each regression.")
    compile: bool = Field(True, description="Compile the update, if there is a C compiler.")


class QNetwork(nn.Module):
    def __init__(self, transitions: Transitions, settings: FittedQSettings) -> None:
        super().__init__()
        spaces = transitions.observe.spaces
        model = ModelSettings(activation="relu", conv=default_convolutions(spaces) if spaces.has_images else ())
        extra = transitions.action.shape[1] + transitions.memory.shape[1]
        self.body = Encoder(transitions.observe, model, settings.hidden, extra=extra)
        self.head = nn.Linear(self.body.size, 1)

    def forward(self, features: Tensors, extra: Tensor) -> Tensor:
        return self.head(self.body(features, extra))[:, 0]

    @torch.no_grad()
    def solve_head(self, features: Tensors, extra: Tensor, targets: Tensor) -> None:
        """By least squares."""
        hidden = self.body(features, extra)
        centred = (hidden - (centre := hidden.mean(0))).double()
        gram = centred.T @ centred / len(centred) + _RIDGE * torch.eye(len(centre))
        weight = torch.linalg.solve(gram, centred.T @ targets.double() / len(centred)).float()
        self.head.weight.copy_(weight[None])
        self.head.bias.copy_(targets.mean() - centre @ weight)


class FittedQ:
    def __init__(self, transitions: Transitions, settings: FittedQSettings, *, compiled: bool) -> None:
        self._data, self._settings, self._compiled = transitions, settings, compiled
        with generators_for_building(0):
            self._q = QNetwork(transitions, settings)
        self._group = ParameterGroup(list(self._q.parameters()))
        self._adam = Adam(self._group, AlgorithmSettings(name="fqe"))
        self._always, self._no_decay = torch.tensor(True), torch.tensor(0.0)
        self._program: Program | None = None

    def estimate(self, gamma: float, horizon: int, generator: np.random.Generator) -> float:
        """The discounted return, from a new network and a new bootstrap sample."""
        data = self._data
        with generators_for_building(int(generator.integers(1 << 31))):
            self._q.load_state_dict(QNetwork(data, self._settings).state_dict())
        self._adam.restore({name: np.zeros_like(it) for name, it in self._adam.state().items()})
        drawn = generator.integers(len(data.starts), size=len(data.starts))
        starts, lengths = data.starts[drawn], data.lengths[drawn]
        numbers = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
        size = min(self._settings.transitions, max(256, _MOST_BYTES // data.row_bytes))
        worst, best = np.quantile(data.reward[data.acted], [0, 1]).clip([-np.inf, 0], [0, np.inf])
        offset = scale = steps = 0.0  # Q is offset + scale × the network's output, and spans so many discounted steps

        @torch.no_grad()
        def value(at: np.ndarray) -> np.ndarray:
            outputs = self._q(*self._inputs(at, data.policy_action)).double().numpy()
            return (offset + scale * outputs).clip(worst * steps, best * steps)

        for _ in range(horizon):
            at = generator.choice(numbers, min(size, len(numbers)), replace=False)
            returns = data.reward[at] + gamma * data.goes_on[at] * value(at + 1)
            offset, scale, steps = returns.mean(), returns.std(), 1 + gamma * steps
            self._regress(at, ((returns - offset) / (scale or 1)).astype(np.float32), generator)
        return float(value(starts[:size]).mean())

    def _regress(self, at: np.ndarray, targets: np.ndarray, generator: np.random.Generator) -> None:
        settings, (features, extra) = self._settings, self._inputs(at, self._data.action)
        columns = under("obs", {key: it.contiguous().numpy() for key, it in features.items()})
        columns |= {"extra": extra.numpy(), "target": targets}
        places = generator.integers(len(at), size=(settings.updates, settings.batch_size))
        batches: dict[str, Any] = {path: Rows(column, places) for path, column in columns.items()}
        batches["rate"] = np.linspace(settings.lr, 0, settings.updates, endpoint=False, dtype=np.float32)
        if self._program is None:
            self._program = Program(self._update, batch_at(batches, 0), self._loss, compiled=self._compiled)
        self._program.repeat(batches, range(settings.updates))
        self._q.solve_head(features, extra, torch.from_numpy(targets))

    def _inputs(self, at: np.ndarray, actions: np.ndarray) -> tuple[Tensors, Tensor]:
        return self._data.features(at), torch.from_numpy(np.hstack([actions[at], self._data.memory[at]]))

    def _loss(self, batch: dict[str, Any]) -> Tensors:
        return {"loss": (self._q(batch["obs"], batch["extra"]) - batch["target"]).square().mean()}

    def _update(self, batch: dict[str, Any]) -> Tensors:
        with torch.enable_grad():
            loss = self._loss(batch)["loss"]
            gradients = torch.autograd.grad(loss, self._group.parameters)
        with torch.no_grad():
            self._adam.step(self._group.flatten(gradients), batch["rate"], self._no_decay, self._always)
        return {"loss": loss.detach()}
