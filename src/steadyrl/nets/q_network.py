"""Action values, with a switch each for dueling heads, return distributions and noisy layers."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.core.settings import Fixed
from steadyrl.core.streams import NoiseSpec
from steadyrl.nets.custom import UserNetwork, build_module
from steadyrl.nets.encoders import ACTIVATIONS, Encoder, HeadSettings, Layers
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

_OUTPUT_GAIN = 0.1  # so that the first values say little, and rewards soon outweigh them


class QModelSettings(HeadSettings):
    head_hidden: Fixed[Layers] = Field((), description="Widths of each dueling stream's own layers, after hidden.")


class QNetwork(nn.Module):
    """Gives [row, action, atom]. With one atom that is the value; with more, logits.

    `noise_scale` makes the heads' layers noisy. `noise` is then [noise_size] or [row, noise_size]; none is the mean.
    """

    def __init__(
        self,
        observations: Preprocessor,
        settings: QModelSettings,
        actions: int,
        *,
        atoms: int,
        dueling: bool,
        noise_scale: float | None,
    ) -> None:
        super().__init__()
        self._shape, self._dueling = (-1, actions + dueling, atoms), dueling
        self.body = Encoder(observations, settings, settings.hidden)
        # Streams that have no layers of their own are one matrix.
        outputs = [actions, 1] if dueling and settings.head_hidden else [actions + dueling]
        self.streams = nn.ModuleList(_Stream(self.body.size, size * atoms, settings, noise_scale) for size in outputs)
        self.noise_size = 0
        for layer in self.modules():
            if isinstance(layer, NoisyLinear):
                layer.first_noise, self.noise_size = self.noise_size, self.noise_size + sum(layer.weight.shape)

    def noise(self, *names: str) -> NoiseSpec:
        return {name: ("normal", (self.noise_size,)) for name in names if self.noise_size}

    def forward(self, features: Tensors, noise: Tensor | None = None) -> Tensor:
        return self.heads(self.body.forward(features), noise)

    def heads(self, body: Tensor, noise: Tensor | None) -> Tensor:
        factors = None if noise is None else noise.sign() * noise.abs().sqrt()
        columns = [stream.forward(body, factors) for stream in self.streams]
        outputs = (columns[0] if len(columns) == 1 else torch.cat(columns, -1)).reshape(self._shape)
        if not self._dueling:
            return outputs
        advantage, value = outputs[:, :-1], outputs[:, -1:]
        return advantage + (value - advantage.mean(1, keepdim=True))  # Wang et al., 2016


class UserQNetwork(nn.Module):
    """The user's module gives [row, action × atom] itself, so it has no dueling or noisy heads of ours.

    With `extra`, it takes a second argument of so many columns.
    """

    def __init__(
        self, observations: Preprocessor, settings: QModelSettings, actions: int, *, atoms: int, extra: int = 0
    ) -> None:
        super().__init__()
        self._shape, keys = (-1, actions, atoms), settings.keys_of("actor", observations)
        network = build_module(settings.custom, settings.config, observations, keys)
        self.own = UserNetwork(network, {"q": actions * atoms}, observations, keys, extra)

    def noise(self, *names: str) -> NoiseSpec:
        return {}

    def forward(self, features: Tensors, noise: Tensor | None = None) -> Tensor:
        return self.own.forward(features)["q"].reshape(self._shape)


class NoisyLinear(nn.Linear):
    """Factorised noise (Fortunato et al., 2018). It scales inputs and outputs, so each row can have its own."""

    def __init__(self, inputs: int, outputs: int, scale: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_spread = nn.Parameter(torch.full((outputs, inputs), scale / math.sqrt(inputs)))
        self.bias_spread = nn.Parameter(torch.full((outputs,), scale / math.sqrt(inputs)))
        self.first_noise = 0

    def forward(self, input: Tensor, factors: Tensor | None = None) -> Tensor:
        mean = super().forward(input)
        if factors is None:
            return mean
        middle = self.first_noise + self.in_features
        before, after = factors[..., self.first_noise : middle], factors[..., middle : middle + self.out_features]
        return mean + nn.functional.linear(input * before, self.weight_spread, self.bias_spread) * after


class _Stream(nn.Module):
    def __init__(self, size: int, outputs: int, settings: QModelSettings, noise_scale: float | None) -> None:
        super().__init__()
        self.hidden, self.activation = nn.ModuleList(), ACTIVATIONS[settings.head_activation or settings.activation]()
        self._noisy = noise_scale is not None
        for width in settings.head_hidden:
            self.hidden.append(nn.Linear(size, width) if noise_scale is None else NoisyLinear(size, width, noise_scale))
            size = width
        self.output = nn.Linear(size, outputs) if noise_scale is None else NoisyLinear(size, outputs, noise_scale)
        self.output.weight.data *= _OUTPUT_GAIN
        nn.init.zeros_(self.output.bias)

    def forward(self, input: Tensor, factors: Tensor | None) -> Tensor:
        noise = (factors,) if self._noisy else ()
        for layer in self.hidden:
            input = self.activation(layer.forward(input, *noise))
        with torch.autocast(input.device.type, enabled=False):
            return self.output.forward(input.float(), *noise)
