"""Action distributions. They take their noise as an argument, so that a compiled actor stays a pure function."""

import math
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import NoiseSpec
from steadyrl.nets.program import Tensors

# Finite, so that 0 × log 0 is 0 in the entropy and in its gradient, yet low enough for a probability of exactly 0.
ILLEGAL = -1e9
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
DISCRETE, CONTINUOUS = "discrete", "continuous"


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else torch.where(mask, scores, ILLEGAL)


class Categorical:
    """One choice. Actions are [row, 1]."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probabilities = logits.log_softmax(-1)

    def sample(self, gumbel: Tensor | None) -> Tensor:
        scores = self.log_probabilities if gumbel is None else self.log_probabilities + gumbel
        return scores.argmax(-1, keepdim=True)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probabilities.gather(-1, action).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probabilities.exp() * self.log_probabilities).sum(-1)


class MultiCategorical:
    """Independent choices, whose logits [row, sum(choices)] lie side by side. Actions are [row, len(choices)]."""

    def __init__(self, logits: Tensor, choices: list[int]) -> None:
        self._choices, self._parts = choices, [Categorical(own) for own in logits.split(choices, -1)]

    def sample(self, gumbel: Tensor | None) -> Tensor:
        noises = [None] * len(self._parts) if gumbel is None else gumbel.split(self._choices, -1)
        return torch.cat([part.sample(noise) for part, noise in zip(self._parts, noises)], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return reduce(add, [part.log_prob(own) for part, own in zip(self._parts, action.split(1, -1))])

    def entropy(self) -> Tensor:
        return reduce(add, [part.entropy() for part in self._parts])


class Gaussian:
    """Diagonal. `log_std` is [row, component], or [component] if it does not depend on the state."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std, self.std = mean, log_std, log_std.exp()

    def sample(self, normal: Tensor | None) -> Tensor:
        return self.mean if normal is None else torch.addcmul(self.mean, self.std, normal)

    def log_prob(self, action: Tensor) -> Tensor:
        distance = (action - self.mean) / self.std
        return torch.addcmul(-_HALF_LOG_TWO_PI - self.log_std, distance, distance, value=-0.5).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TWO_PI)).sum(-1).expand(self.mean.shape[0])


class ActionDistributions:
    """The built-in family: it says what outputs and noise it needs, and makes a distribution for each batch."""

    def __init__(self, spaces: Spaces, *, tanh_mean: bool = False) -> None:
        self._tanh_mean = tanh_mean
        self._choices, logits, means = spaces.choices, sum(spaces.choices), spaces.continuous
        self.sizes = {name: size for name, size in {"logits": logits, "mean": means, "log_std": means}.items() if size}
        noise: NoiseSpec = {DISCRETE: ("gumbel", (logits,)), CONTINUOUS: ("normal", (means,))}
        self.noise = {kind: entry for kind, entry in noise.items() if entry[1][0]}

    def __call__(self, outputs: Tensors, mask: Tensor | None) -> "ActionDistribution":
        parts: dict[str, Any] = {}
        if choices := self._choices:
            logits = masked(outputs["logits"], mask)
            parts[DISCRETE] = Categorical(logits) if len(choices) == 1 else MultiCategorical(logits, choices)
        if "mean" in outputs:
            mean = outputs["mean"].tanh() if self._tanh_mean else outputs["mean"]
            parts[CONTINUOUS] = Gaussian(mean, outputs["log_std"])
        return ActionDistribution(parts)


class ActionDistribution(NamedTuple):
    """The joint distribution of an action's discrete and continuous components."""

    parts: dict[str, Any]

    def sample(self, noise: Tensors | None) -> Tensors:
        """No noise means the likeliest action."""
        return {kind: part.sample(noise[kind] if noise else None) for kind, part in self.parts.items()}

    def log_prob(self, action: Tensors) -> Tensor:
        return reduce(add, [part.log_prob(action[kind]) for kind, part in self.parts.items()])

    def entropy(self) -> Tensor:
        return reduce(add, [part.entropy() for part in self.parts.values()])


def bounded(values: Tensor, low: float, high: float) -> Tensor:
    """A clamp that cannot trap its input: beyond a bound, the gradient that leads back inside still passes."""
    return _Bounded.apply(values, low, high) if values.requires_grad else values.clamp(low, high)


class _Bounded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, low: float, high: float) -> Tensor:
        inside = values.clamp(low, high)
        context.save_for_backward(values - inside)
        return inside

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (excess,) = context.saved_tensors
        return torch.where(excess * gradient < 0, 0.0, gradient), None, None


def log_std_statistics(outputs: Tensors) -> Tensors:
    if "log_std" not in outputs:
        return {}
    log_std = outputs["log_std"].detach()
    return {"log_std_min": log_std.amin(), "log_std_mean": log_std.mean(), "log_std_max": log_std.amax()}
