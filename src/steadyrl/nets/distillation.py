"""The networks of random network distillation: a target that stays as it was drawn, and a predictor that learns it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from steadyrl.core.tree import Tree
from steadyrl.nets.encoders import Dense, ModelSettings, default_convolutions, initialize_orthogonally
from steadyrl.nets.observations import Normalizer, ObservationSettings, Preprocessor
from steadyrl.nets.program import Tensors

_WIDTH, _OUTPUTS = 128, 64
_LIMIT = 5.0  # in standard deviations
_ROWS_AT_ONCE = 256  # since a rollout of images would be large in float64


class Distillation(nn.Module):
    """Reads single frames of `keys`. A random network cannot adapt to their scale, so each number is standardised."""

    def __init__(self, observations: Preprocessor, keys: Sequence[str]) -> None:
        super().__init__()
        specs = {
            key: spec.model_copy(
                update={
                    "normalize": False,
                    "frame_stack": None,
                    "dtype": spec.dtype if spec.dtype == "float64" else "float32",
                }
            )
            for key, spec in observations.specs.items()
        }
        self.keys, settings = keys, ObservationSettings(treatments=observations.settings.treatments, specs=specs)
        self.observe = Preprocessor(observations.spaces, settings)
        blank = self.observe.blank(1)
        self.normalizers = nn.ModuleList(
            Normalizer(tuple(blank[key].shape[1:]), dtype=blank[key].dtype) for key in keys
        )
        self.target = _Embedding(self.observe, keys, [_WIDTH]).requires_grad_(False)
        self.predictor = _Embedding(self.observe, keys, [_WIDTH] * 3)

    def forward(self, raw: Tensors) -> Tensor:
        """The predictor's mean squared error, [row]."""
        features = self.observe.forward(raw)
        inputs = [
            it.forward(features[key]).float().clamp(-_LIMIT, _LIMIT) for key, it in zip(self.keys, self.normalizers)
        ]
        return (self.predictor.forward(inputs) - self.target.forward(inputs)).square().mean(-1)

    def update_normalizers(self, raw: Tree, device: str) -> None:
        for key, normalizer in zip(self.keys, self.normalizers):
            for chunk in torch.from_numpy(raw[key]).split(_ROWS_AT_ONCE):
                normalizer.update(self.observe.forward({key: chunk.to(device)})[key].cpu().numpy())  # type: ignore[operator]


class _Embedding(nn.Module):
    """Convolutions for images, then dense layers over everything."""

    def __init__(self, observations: Preprocessor, keys: Sequence[str], hidden: Sequence[int]) -> None:
        super().__init__()
        self.readers, size = nn.ModuleList(), 0
        for key in keys:
            reader, shape = nn.Sequential(), observations.shapes[key]
            for width, kernel, stride in (
                default_convolutions(observations.spaces) if key in observations.image_keys else ()
            ):
                convolution = nn.Conv2d(shape[0], width, kernel, stride).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
                reader.extend([convolution, nn.ReLU()])
                shape = (width, *((side - kernel) // stride + 1 for side in shape[1:]))
            self.readers.append(reader)
            size += math.prod(shape)
        self.dense = Dense(size, hidden, ModelSettings(activation="relu"))
        self.head = nn.Linear(self.dense.size, _OUTPUTS)
        initialize_orthogonally(self)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        columns = [reader(it).reshape(len(it), -1) for reader, it in zip(self.readers, inputs)]
        return self.head.forward(self.dense.forward(torch.cat(columns, -1)))
