"""From raw observations to what a network reads."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.settings import Settings
from steadyrl.core.spaces import MASK, Part, Spaces
from steadyrl.core.tree import Tree
from steadyrl.nets.normalizer import Normalizer
from steadyrl.nets.program import Tensors
from steadyrl.nets.treatments import Treat, Treatment, treatments_by_key


class ObservationSettings(Settings):
    """How observations are treated. The treatment travels with the saved policy."""

    treatments: tuple[Treatment, ...] = Field((), description="Applied in order, before the running statistics.")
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
        self.spaces, self.settings, self.parts = spaces, settings, spaces.observation.parts
        self.readers = nn.ModuleList(_reader(part, settings) for part in self.parts.values())
        self._readers_by_key = list(zip(self.parts, self.readers))
        wanted = treatments_by_key(settings.treatments, self.parts).items()
        self._treatments = [(key, Treat(it, self.parts[key].shape)) for key, own in wanted for it in own]
        self.treatments = nn.ModuleList(treat for _, treat in self._treatments)
        self.image_keys = [key for key, part in self.parts.items() if part.image_sides]
        self.shapes = {key: tuple(feature.shape[1:]) for key, feature in self.blank(1).items() if key != MASK}

    def blank(self, rows: int) -> Tensors:
        """Features of the right shapes, to try a network on."""
        raw = {key: torch.from_numpy(array) for key, array in self.spaces.blank_observations(rows).items()}
        if (frames := self.settings.frame_stack) > 1:
            raw |= {key: torch.stack([raw[key]] * frames, 1) for key in self.parts}
        return self(raw)

    def select(self, wanted: Sequence[str] | None, setting: str) -> list[str]:
        """The keys that a network reads. The name of a nested dict stands for all that is in it; None is everything."""
        if wanted is None:
            return list(self.parts)
        found = {name: [key for key in self.parts if f"{key}/".startswith(f"{name}/")] for name in wanted}
        for name in (name for name, keys in found.items() if not keys):
            hint = suggestion(name, self.parts) or f" Its keys are: {', '.join(self.parts)}."
            raise SettingError(setting, f"names {name!r}, which is not in the observation.{hint}")
        return sorted({key for keys in found.values() for key in keys}, key=list(self.parts).index)

    def forward(self, raw: Tensors) -> Tensors:
        for key, treat in self._treatments:
            if key in raw:
                raw = raw | {key: treat.forward(raw[key].float())}
        features = {key: reader.forward(raw[key]) for key, reader in self._readers_by_key if key in raw}
        if MASK in raw:
            features[MASK] = raw[MASK]
        return features

    def update(self, raw: Tree, rows: np.ndarray, step: int) -> None:
        """Takes the single frames at `rows` into the running statistics."""
        if self.settings.normalize and step < (self.settings.normalize_until or step + 1):
            for key, reader in self._readers_by_key:
                if isinstance(reader, _Box) and reader.normalizer:
                    reader.normalizer.update(self.treated(key, raw[key][rows]))

    def treated(self, key: str, values: np.ndarray) -> np.ndarray:
        """Raw values [row, ...] as the running statistics see them."""
        for treat in (treat for own, treat in self._treatments if own == key):
            values = treat.forward(torch.from_numpy(values).to(treat.chosen.device, torch.float32)).cpu().numpy()
        return values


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
            return pixels.reshape(pixels.shape[0], -1, height, width)
        return pixels.reshape(pixels.shape[0], self.frames, height, width, -1).movedim(-1, 2).flatten(1, 2)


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
