"""Implicit quantile networks (Dabney et al., 2018): DQN that learns the return's quantile function.

For a fraction τ between 0 and 1, the network gives the return that is undercut with probability τ. The mean over τ is
the Q-value. Acting, the choice of the next action and the priorities are DQN's, on that mean.
"""

import math

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.algorithms.q_learning import QLearning, QLearningSettings
from steadyrl.core.errors import SettingError
from steadyrl.core.settings import Fixed
from steadyrl.core.streams import NoiseSpec
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors
from steadyrl.nets.q_network import QModelSettings, QNetwork, UserQNetwork

_COSINES = 64


class IQNSettings(QLearningSettings):
    quantiles: Fixed[int] = Field(16, ge=1, le=1024, description="Quantiles sampled per forward pass.")
    huber_threshold: float = Field(
        1.0, gt=0, description="The quantile Huber loss's κ. Smaller values give less biased quantiles."
    )


class Fractions(nn.Module):
    """One τ from each of `count` equal parts of [0, 1], placed by uniform noise [..., count], or else at the centre.

    The paper draws each from all of [0, 1]. This has the same expectation and less variance, so fewer are needed.
    """

    parts: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.register_buffer("parts", torch.arange(count, dtype=torch.float32), persistent=False)

    def noise(self, *names: str) -> NoiseSpec:
        return dict.fromkeys(names, ("uniform", (self.count,)))

    def forward(self, noise: Tensor | None) -> Tensor:
        return (self.parts + (0.5 if noise is None else noise)) / self.count


class QuantileNetwork(QNetwork):
    """Z_τ = heads(ψ(s) ⊙ φ(τ)) with φ(τ) = ReLU(Linear(cos(π i τ))), as [row, action, quantile].

    In an update all rows have the same noise, so φ is computed once for the batch.
    """

    frequencies: Tensor

    def __init__(
        self, observations: Preprocessor, settings: QModelSettings, actions: int, *, quantiles: int, dueling: bool
    ) -> None:
        super().__init__(observations, settings, actions, atoms=1, dueling=dueling, noise_scale=None)
        self.fractions, self.embedding = Fractions(quantiles), nn.Linear(_COSINES, self.body.size)
        nn.init.ones_(self.embedding.bias)  # so that at first every feature passes, whatever τ is
        self.register_buffer("frequencies", math.pi * torch.arange(1, _COSINES + 1), persistent=False)

    def noise(self, *names: str) -> NoiseSpec:
        return self.fractions.noise(*names)

    def forward(self, features: Tensors, noise: Tensor | None = None) -> Tensor:
        cosines = (self.fractions.forward(noise)[..., None] * self.frequencies).cos()
        mixed = self.body.forward(features)[:, None] * self.embedding.forward(cosines).relu()  # [row, quantile, size]
        outputs = self.heads(mixed.flatten(0, 1), None)
        return outputs.reshape(-1, self.fractions.count, outputs.shape[1]).transpose(1, 2)


class UserQuantileNetwork(UserQNetwork):
    """The user's module takes the fractions [row, quantile] too, and gives [row, action × quantile]."""

    def __init__(self, observations: Preprocessor, settings: QModelSettings, actions: int, *, quantiles: int) -> None:
        super().__init__(observations, settings, actions, atoms=quantiles, extra=quantiles)
        self.fractions = Fractions(quantiles)

    def noise(self, *names: str) -> NoiseSpec:
        return self.fractions.noise(*names)

    def forward(self, features: Tensors, noise: Tensor | None = None) -> Tensor:
        rows = next(iter(features.values())).shape[0]
        fractions = self.fractions.forward(noise).expand(rows, -1).contiguous()
        return self.own.forward(features, fractions)["q"].reshape(self._shape)


class IQN(QLearning):
    Settings = IQNSettings
    settings: IQNSettings
    model: QuantileNetwork | UserQuantileNetwork

    def _network(self, observations: Preprocessor, model: QModelSettings, actions: int) -> QNetwork | UserQNetwork:
        quantiles, dueling = self.settings.quantiles, self.settings.dueling
        if not model.custom:
            return QuantileNetwork(observations, model, actions, quantiles=quantiles, dueling=dueling)
        if dueling:
            problem = "gives the quantiles itself, so it cannot have dueling heads."
            remedy = "Set algorithm.dueling to false, or give your module as model.encoder."
            raise SettingError("model.custom", f"{problem} {remedy}")
        return UserQuantileNetwork(observations, model, actions, quantiles=quantiles)

    def _values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def _losses(self, taken: Tensor, future: Tensor, reward: Tensor, discount: Tensor, noise: Tensors) -> Tensor:
        """Σ_i mean_j |τ_i - 1[δ_ij < 0]| Huber(δ_ij) / κ, where δ_ij = r + γ Z⁻_j(s', a*) - Z_i(s, a)."""
        returns = reward[:, None] + discount[:, None] * future
        errors = returns[:, None, :] - taken[:, :, None]  # [row, i, j]
        fractions = self.model.fractions.forward(noise["online"])[:, None]
        huber = nn.functional.smooth_l1_loss(
            errors, torch.zeros_like(errors), reduction="none", beta=self.settings.huber_threshold
        )
        return (torch.where(errors < 0, 1 - fractions, fractions) * huber).mean(-1).sum(-1)
