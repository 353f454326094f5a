"""TD7's networks: state-action learned embeddings (SALE), and the actor and the critics that read them."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.core.settings import Fixed
from steadyrl.core.spaces import Spaces
from steadyrl.nets.custom import STAYS_IN_EVAL
from steadyrl.nets.encoders import Dense, Encoder, Head, Size
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.off_policy import CriticSettings
from steadyrl.nets.program import Tensors

_LEAST_MEAN = 1e-8
Network = TypeVar("Network", bound=nn.Module)


class EmbeddingSettings(CriticSettings):
    embedding_size: Fixed[Size] = Field(
        256, description="The width of each embedding, and of the actor's and the critics' input layers."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        layers = dict.fromkeys(("head_hidden", "fusion_hidden"), "td7's networks have no such layers")
        return layers | super().unused(spaces)


def average_l1_norm(values: Tensor) -> Tensor:
    """x / mean|x_i|. It keeps an embedding from growing, or from collapsing to zero."""
    values = values.float()
    return values * values.abs().mean(-1, keepdim=True).clamp(min=_LEAST_MEAN).reciprocal()


def fixed_copy(network: Network) -> Network:
    """Like a target network, it has no dropout and gathers no batch statistics."""
    fixed = copy.deepcopy(network).requires_grad_(False)
    for module in fixed.modules():
        vars(module)[STAYS_IN_EVAL] = True
    return fixed


def copy_into(fixed: Network, network: Network) -> None:
    for own, its in zip([*fixed.parameters(), *fixed.buffers()], [*network.parameters(), *network.buffers()]):
        own.copy_(its.detach())


class StateEncoder(nn.Module):
    """z_s = f(s). Since the actor reads z_s, f reads only what the actor may."""

    def __init__(self, observations: Preprocessor, settings: EmbeddingSettings) -> None:
        super().__init__()
        self.body = Encoder(observations, settings, settings.hidden)
        self.head = nn.Linear(self.body.size, settings.embedding_size)

    def forward(self, features: Tensors) -> Tensor:
        return average_l1_norm(self.head.forward(self.body.forward(features)))


class Embeddings(nn.Module):
    """z_s = f(s) and z_sa = g(z_s, a)."""

    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: EmbeddingSettings) -> None:
        super().__init__()
        settings, size = settings.for_critics(), settings.embedding_size
        self.state = StateEncoder(observations, settings)
        self.dynamics = _Layers([size, spaces.continuous], settings, nn.Linear, size)

    def of_state(self, features: Tensors) -> Tensor:
        return self.state.forward(features)

    def of_action(self, z_s: Tensor, action: Tensor) -> Tensor:
        return self.dynamics.forward((z_s, action))


class EmbeddingPolicy(nn.Module):
    """π(s, z_s), within ±1."""

    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: EmbeddingSettings) -> None:
        super().__init__()
        self.inputs = Encoder(observations, settings, ())
        self.first = Head(self.inputs.size, settings.embedding_size)
        self.layers = _Layers([settings.embedding_size] * 2, settings, Head, spaces.continuous)

    def forward(self, features: Tensors, z_s: Tensor) -> Tensor:
        return self.unsquashed(features, z_s).tanh()

    def unsquashed(self, features: Tensors, z_s: Tensor) -> Tensor:
        own = average_l1_norm(self.first.forward(self.inputs.forward(features)))
        return self.layers.forward((own, z_s)).float()


class WholePolicy(nn.Module):
    """π(s, f(s)): an actor, with the encoder that it was trained to read."""

    def __init__(self, actor: EmbeddingPolicy, encoder: StateEncoder) -> None:
        super().__init__()
        self.actor, self.encoder = actor, encoder

    def forward(self, features: Tensors) -> Tensor:
        return self.actor.forward(features, self.encoder.forward(features))


class EmbeddingCritics(nn.ModuleList):
    """Two of Q(s, a, z_sa, z_s) that share nothing, as [row, critic]."""

    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: EmbeddingSettings) -> None:
        super().__init__(_Critic(spaces, observations, settings.for_critics()) for _ in range(2))

    def forward(self, features: Tensors, action: Tensor, z_sa: Tensor, z_s: Tensor) -> Tensor:
        return torch.cat([critic.forward(features, action, z_sa, z_s) for critic in self], -1)


class _Critic(nn.Module):
    def __init__(self, spaces: Spaces, observations: Preprocessor, settings: EmbeddingSettings) -> None:
        super().__init__()
        self.inputs = Encoder(observations, settings, (), role="critic", extra=spaces.continuous)
        self.first = Head(self.inputs.size, settings.embedding_size)
        self.layers = _Layers([settings.embedding_size] * 3, settings, Head, 1)

    def forward(self, features: Tensors, action: Tensor, z_sa: Tensor, z_s: Tensor) -> Tensor:
        own = average_l1_norm(self.first.forward(self.inputs.forward(features, action)))
        return self.layers.forward((own, z_sa, z_s)).float()


class _Layers(Dense):
    """Hidden layers and an output layer, over a tuple of inputs."""

    def __init__(self, sizes: list[int], settings: EmbeddingSettings, output: type[nn.Linear], outputs: int) -> None:
        super().__init__(sum(sizes), settings.hidden, settings)
        self.append(output(self.size, outputs))
        self[0] = _SplitLinear(self[0], sizes)

    def forward(self, input: Any) -> Tensor:
        return super().forward(input)


class _SplitLinear(nn.Module):
    """A linear layer of inputs side by side. Were they concatenated, each would get a gradient if one needs it."""

    def __init__(self, whole: Any, sizes: list[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(part.clone() for part in whole.weight.detach().split(sizes, 1))
        self.bias: nn.Parameter = whole.bias

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, *others = map(nn.functional.linear, inputs, self.weights)
        return sum(others, first + self.bias.to(first.dtype))
