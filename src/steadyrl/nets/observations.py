"""From raw observations to what a network reads."""

import itertools

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.core.settings import Settings
from steadyrl.core.spaces import MASK, Part, Spaces
from steadyrl.core.tree import Tree
from steadyrl.nets.normalizer import Normalizer
from steadyrl.nets.program import Tensors


class ObservationSettings(Settings):
    """How observations are treated. The treatment travels with the saved policy."""

    normalize: bool = Field(False, description="Subtract each box's running mean and divide by its deviation.")
    normalized_limit: float = Field(10.0, gt=0, description="Normalised vectors are clipped to ± this.")
    normalize_until: int | None = Field(None, gt=0, description="The step after which the statistics stay fixed.")
    frame_stack: int = Field(1, ge=1, le=64, description="How many of the latest observations the network sees.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        keys = () if self.normalize else ("normalized_limit", "normalize_until")
        return dict.fromkeys(keys, "observations.normalize is false")


class Preprocessor(nn.Module):
    """Raw [row, ...] in; float features out, with the mask passed along.

    With a frame stack, raw parts are [row, frame, ...], oldest first. Images come out [row, channel, height, width]
    with their frames as further channels, boxes and bits keep their shape, and discrete values are one-hot.
    """

    def __init__(self, spaces: Spaces, settings: ObservationSettings) -> None:
        super().__init__()
        self.settings, self.parts = settings, spaces.observation.parts
        self.readers = nn.ModuleList(_reader(part, settings) for part in self.parts.values())
        self._readers_by_key = list(zip(self.parts, self.readers))
        self.image_keys = [key for key, part in self.parts.items() if part.image_sides]
        raw = {key: torch.from_numpy(rows) for key, rows in spaces.observation.zeros(1).items()}
        if settings.frame_stack > 1:
            raw = {key: torch.stack([rows] * settings.frame_stack, 1) for key, rows in raw.items()}
        self.shapes = {key: tuple(feature.shape[1:]) for key, feature in self(raw).items()}

    def forward(self, raw: Tensors) -> Tensors:
        features = {key: reader.forward(raw[key]) for key, reader in self._readers_by_key if key in raw}
        if MASK in raw:
            features[MASK] = raw[MASK]
        return features

    def update(self, raw: Tree, rows: np.ndarray, step: int) -> None:
        """Takes the single frames at `rows` into the running statistics."""
        if self.settings.normalize and step < (self.settings.normalize_until or step + 1):
            for key, reader in self._readers_by_key:
                if isinstance(reader, _Box) and reader.normalizer:
                    reader.normalizer.update(raw[key][rows])


class _Box(nn.Module):
    def __init__(self, part: Part, settings: ObservationSettings) -> None:
        super().__init__()
        self.limit = settings.normalized_limit
        normalize = settings.normalize and part.kind == "box"
        self.normalizer = Normalizer(part.shape, pooled=bool(part.image_sides)) if normalize else None

    def forward(self, raw: Tensor) -> Tensor:
        return self.normalizer.forward(raw.float()).clamp(-self.limit, self.limit) if self.normalizer else raw.float()


class _Image(_Box):
    def __init__(self, part: Part, settings: ObservationSettings) -> None:
        super().__init__(part, settings)
        self.part, self.frames = part, settings.frame_stack

    def forward(self, raw: Tensor) -> Tensor:
        pixels = raw.float()
        if self.normalizer:
            pixels = self.normalizer(pixels)
        elif self.part.dtype == np.uint8:
            pixels = pixels * (1 / max(1, int(self.part.high.max())))
        height, width = self.part.image_sides or ()
        if self.part.channels_first or len(self.part.shape) == 2:
            pixels = pixels.reshape(pixels.shape[0], -1, height, width)
        else:
            pixels = pixels.reshape(pixels.shape[0], self.frames, height, width, -1).movedim(-1, 2).flatten(1, 2)
        return pixels.contiguous(memory_format=torch.channels_last)


class _OneHot(nn.Module):
    component: Tensor
    value: Tensor

    def __init__(self, part: Part, settings: ObservationSettings) -> None:
        super().__init__()
        self.leading = 1 + (settings.frame_stack > 1)
        ranges = [range(low, low + count) for low, count in zip(part.low.ravel().tolist(), part.choices)]
        component = [index for index, values in enumerate(ranges) for _ in values]
        self.register_buffer("component", torch.tensor(component), persistent=False)
        self.register_buffer("value", torch.tensor(list(itertools.chain(*ranges))), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        components = raw.long().reshape(*raw.shape[: self.leading], -1)
        if components.shape[-1] > 1:
            components = components.index_select(-1, self.component)
        return (components == self.value).float()


def _reader(part: Part, settings: ObservationSettings) -> nn.Module:
    if part.kind in ("discrete", "multi_discrete"):
        return _OneHot(part, settings)
    return _Image(part, settings) if part.image_sides else _Box(part, settings)
