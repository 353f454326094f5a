"""ε-greedy exploration, as pure functions of the noise that an actor is given."""

import torch
from torch import Tensor

from steadyrl.core.streams import NoiseSpec
from steadyrl.nets.distributions import masked
from steadyrl.nets.program import Tensors


def epsilon_noise(choices: int) -> NoiseSpec:
    """What `epsilon_greedy` needs for so many choices, or `epsilon_uniform` for so many components."""
    return {"explore": ("uniform", (1 + choices,))}


def epsilon_greedy(action: Tensor, mask: Tensor | None, noise: Tensors, epsilon: Tensor) -> Tensor:
    """`action` [row, 1], or with chance `epsilon` any legal one."""
    coin, scores = noise["explore"][:, :1], noise["explore"][:, 1:]
    return torch.where(coin < epsilon[:, None], masked(scores, mask).argmax(-1, keepdim=True), action)


def epsilon_uniform(action: Tensor, noise: Tensors, epsilon: Tensor) -> Tensor:
    """`action` [row, component], or with chance `epsilon` any within ±1."""
    coin, anywhere = noise["explore"][:, :1], 2 * noise["explore"][:, 1:] - 1
    return torch.where(coin < epsilon[:, None], anywhere, action)
