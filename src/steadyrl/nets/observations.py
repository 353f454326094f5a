"""From raw observations to what a network reads."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.settings import Fixed, Settings
from steadyrl.core.spaces import MASK, Part, Spaces
from steadyrl.core.tree import Tree
from steadyrl.nets.observation_specs import Evidence, ObservationSpec, completed, with_kind
from steadyrl.nets.program import Tensors

# Features beside the observation's own: the outputs of a `HistoryEncoder` and of its target network.
HISTORY, TARGET_HISTORY = "history:online", "history:target"
_PASSED_ALONG = MASK, HISTORY, TARGET_HISTORY
SHIFT = "augmentation:shift"  # beside a batch's raw observations: [row, 2], the pixels by which to move their images
_VARIANCE_FLOOR = 1e-8
_KEY = "observations.treatments"


class Treatment(Settings):
    """One of `clip`, `clip_keeping_ratios` and `log`, for a group of components."""

    key: str | None = Field(None, description="An observation key, or a dict of them; null is each vector.")
    components: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(None, description="Counted flat; null is all.")
    clip: float | None = Field(None, gt=0, description="Each component is clipped to ± this.")
    clip_keeping_ratios: float | None = Field(None, gt=0, description="The group shrinks until it is within ± this.")
    log: float | None = Field(None, gt=0, description="x becomes sign(x) log(1 + |x| / this).")

    @model_validator(mode="after")
    def _does_one_thing(self) -> "Treatment":
        if sum(it is not None for it in (self.clip, self.clip_keeping_ratios, self.log)) != 1:
            raise ValueError("must have exactly one of clip, clip_keeping_ratios and log")
        return self


def treatments_by_key(treatments: Sequence[Treatment], parts: Mapping[str, Part]) -> dict[str, list[Treatment]]:
    """`parts` are the observation's vectors."""
    boxes = list(parts)
    found: dict[str, list[Treatment]] = {key: [] for key in parts}
    for treatment in treatments:
        keys = [key for key in boxes if treatment.key is None or f"{key}/".startswith(f"{treatment.key}/")]
        if not keys:
            hint = suggestion(treatment.key or "", boxes) or f" Those are: {', '.join(boxes) or 'none'}."
            what = "has nothing to treat" if treatment.key is None else f"names {treatment.key!r}"
            raise SettingError(_KEY, f"{what}, but only keys of the kind vector can be treated.{hint}")
        for key in keys:
            size, chosen = math.prod(parts[key].shape), treatment.components
            if chosen is not None and not 0 <= max(chosen, default=-1) < size:
                problem = f"has the components {list(chosen)} for {key}."
                raise SettingError(_KEY, f"{problem} Give at least one, each from 0 to {size - 1}.")
            found[key].append(treatment)
    return found


class ObservationTransform(nn.Module):
    """Values are [..., *shape], so each frame of a stack is treated alone."""

    chosen: Tensor

    def __init__(self, treatment: Treatment, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._treatment = treatment
        size = math.prod(shape)
        chosen = [treatment.components is None or index in treatment.components for index in range(size)]
        self.register_buffer("chosen", torch.tensor(chosen), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        flat, treatment = values.reshape(-1, self.chosen.shape[0]), self._treatment
        if limit := treatment.clip:
            treated = flat.clamp(-limit, limit)
        elif limit := treatment.clip_keeping_ratios:
            largest = torch.where(self.chosen, flat.abs(), 0.0).amax(-1, keepdim=True)
            treated = flat / (largest / limit).clamp(min=1)
        else:
            treated = flat.sign() * (flat.abs() / (treatment.log or 1.0)).log1p()
        return torch.where(self.chosen, treated, flat).reshape(values.shape)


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


class ObservationSettings(Settings):
    """Observation preprocessing, which is saved with the policy."""

    treatments: tuple[Treatment, ...] = Field(
        (), description="Observation transforms, applied in order before normalisation."
    )
    normalize: Fixed[bool] = Field(
        False, description="Subtract the running mean of each vector and image, and divide by its standard deviation."
    )
    normalized_limit: float = Field(10.0, gt=0, description="Normalised vectors are clipped to ± this.")
    normalize_until: int | None = Field(None, ge=0, description="The step at which the running statistics are frozen.")
    frame_stack: Fixed[int] = Field(1, ge=1, le=64, description="Number of stacked observations.")
    specs: Fixed[dict[str, ObservationSpec]] = Field({}, description="By key: see observations.specs.KEY.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        normalizes = self.normalize or any(spec.normalize for spec in self.specs.values())
        keys = () if normalizes else ("normalized_limit", "normalize_until")
        return dict.fromkeys(keys, "observations.normalize is false")


class Preprocessor(nn.Module):
    """Raw [row, ...] in; features out, as each key's spec says, with the mask passed along.

    With a frame stack, raw parts are [row, frame, ...], oldest first. Whatever has a channel axis comes out
    [row, channel, height, width], with its frames as further channels. One-hot codes are flat, and the rest keeps its
    shape.
    """

    def __init__(self, spaces: Spaces, settings: ObservationSettings) -> None:
        super().__init__()
        self.spaces, self.settings, self.parts = spaces, settings, spaces.observation.parts
        self.specs = {key: settings.specs.get(key) or _plain_spec(key, it, settings) for key, it in self.parts.items()}
        self.readers = nn.ModuleList(_reader(self.parts[key], spec, settings) for key, spec in self.specs.items())
        self._readers_by_key = list(zip(self.parts, self.readers))
        vectors = {key: part for key, part in self.parts.items() if self.specs[key].kind == "vector"}
        wanted = treatments_by_key(settings.treatments, vectors).items()
        self._treatments = [(key, ObservationTransform(it, self.parts[key].shape)) for key, own in wanted for it in own]
        self.treatments = nn.ModuleList(treat for _, treat in self._treatments)
        self.relabelled_from: dict[str, str] = {}  # by key: another, whose values it may also hold in a batch
        self.image_keys = [key for key, spec in self.specs.items() if spec.channel_axis != "none"]
        self._shorter_stacks = {
            key: spec.frame_stack
            for key, spec in self.specs.items()
            if spec.frame_stack and spec.frame_stack < settings.frame_stack
        }
        self.history_size = 0  # once it is set, each new `Encoder` reads `HISTORY` instead of the observation
        self.shapes = {key: tuple(feature.shape[1:]) for key, feature in self.blank(1).items() if key != MASK}

    def blank(self, rows: int) -> Tensors:
        """Features of the right shapes, to try a network on. Whatever is padded has one real element."""
        raw = {key: torch.from_numpy(array) for key, array in self.spaces.blank_observations(rows).items()}
        for key in (key for padding in self.spaces.observation.paddings for key in padding.masks):
            raw[key][:, 0] = True
        if (frames := self.settings.frame_stack) > 1:
            raw |= {key: torch.stack([raw[key]] * frames, 1) for key in self.parts}
        return self(raw)

    def select(self, wanted: Sequence[str] | None, setting: str) -> list[str]:
        return select_keys(list(self.parts), wanted, setting)

    def forward(self, raw: Tensors) -> Tensors:
        for key, frames in self._shorter_stacks.items():
            if key in raw:
                raw = raw | {key: raw[key][:, -frames:] if frames > 1 else raw[key][:, -1]}
        for key, treat in self._treatments:
            if key in raw:
                raw = raw | {key: treat.forward(raw[key].to(_precision(self.specs[key])))}
        features = {key: reader.forward(raw[key]) for key, reader in self._readers_by_key if key in raw}
        if SHIFT in raw:  # after normalising, or each pixel would lose the mean of another
            features |= {key: _shifted(features[key], raw[SHIFT]) for key in self.image_keys if key in raw}
        return features | {key: raw[key] for key in _PASSED_ALONG if key in raw}

    def update(self, raw: Tree, rows: np.ndarray, step: int) -> None:
        """Takes the single frames at `rows` into the running statistics."""
        if self.settings.normalize_until is None or step < self.settings.normalize_until:
            for key, reader in self._readers_by_key:
                if isinstance(reader, _Numbers) and reader.normalizer:
                    for source in (key, self.relabelled_from[key]) if key in self.relabelled_from else (key,):
                        reader.normalizer.update(reader.rescaled(self.treated(key, raw[source][rows])))

    def treated(self, key: str, values: np.ndarray) -> np.ndarray:
        """Raw values [row, ...] after the treatments."""
        for treat in (treat for own, treat in self._treatments if own == key):
            tensor = torch.from_numpy(values).to(treat.chosen.device, _precision(self.specs[key]))
            values = treat.forward(tensor).cpu().numpy()
        return values


def select_keys(keys: list[str], wanted: Sequence[str] | None, setting: str) -> list[str]:
    """The name of a nested dict stands for all that is in it; None is everything."""
    if wanted is None:
        return keys
    found = {name: [key for key in keys if f"{key}/".startswith(f"{name}/")] for name in wanted}
    for name in (name for name, own in found.items() if not own):
        hint = suggestion(name, keys) or f" Its keys are: {', '.join(keys)}."
        raise SettingError(setting, f"names {name!r}, which is not in the observation.{hint}")
    return [key for key in keys if any(key in own for own in found.values())]


class _Numbers(nn.Module):
    """Every kind but one-hot. Only vectors and images have an offset, a scale or a normaliser."""

    offset: Tensor | None

    def __init__(self, part: Part, spec: ObservationSpec, settings: ObservationSettings) -> None:
        super().__init__()
        self._scale, self._dtype = spec.scale or 1.0, getattr(torch, str(spec.dtype))
        self._sides = spec.image_sides(part.shape)
        self._channels = part.shape[-1] if spec.channel_axis == "last" and len(part.shape) > 2 else None
        self._limit = settings.normalized_limit if spec.kind == "vector" else None
        offset = torch.tensor(spec.offset, dtype=torch.float64) if spec.offset else None
        self.register_buffer(
            "offset", offset.view(part.shape) if offset is not None and offset.dim() else offset, False
        )
        normalize = spec.is_normalized(settings.normalize)
        self.normalizer = Normalizer(part.shape, pooled=spec.kind == "image", dtype=self._dtype) if normalize else None

    def forward(self, raw: Tensor) -> Tensor:
        values = raw if self.offset is None else raw.double() - self.offset
        values = values if values.dtype is self._dtype else values.to(self._dtype)
        if self._scale != 1:
            values = values * self._scale
        if self.normalizer:
            values = self.normalizer.forward(values).float()
            values = values if self._limit is None else values.clamp(-self._limit, self._limit)
        if self._sides is None:
            return values
        if self._channels is None:
            return values.reshape(values.shape[0], -1, *self._sides)
        return values.reshape(values.shape[0], -1, *self._sides, self._channels).movedim(-1, 2).flatten(1, 2)

    def rescaled(self, values: np.ndarray) -> np.ndarray:
        """With offset and scale applied, as the normaliser gets them."""
        values = values if self.offset is None else values - self.offset.cpu().numpy()
        return values if self._scale == 1 else values * self._scale


class _OneHot(nn.Module):
    component: Tensor
    value: Tensor

    def __init__(self, part: Part, spec: ObservationSpec, settings: ObservationSettings) -> None:
        super().__init__()
        self.leading = 1 + ((spec.frame_stack or settings.frame_stack) > 1)  # the axes of rows and of frames
        self._dtype = getattr(torch, str(spec.dtype))
        ranges = [range(low, high + 1) for low, high in zip(part.low.ravel().tolist(), part.high.ravel().tolist())]
        component = [index for index, values in enumerate(ranges) for _ in values]
        self.register_buffer("component", torch.tensor(component), persistent=False)
        self.register_buffer("value", torch.tensor(list(itertools.chain(*ranges))), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        components = raw.long().reshape(*raw.shape[: self.leading], -1)
        if components.shape[-1] > 1:
            components = components.index_select(-1, self.component)
        return (components == self.value).to(self._dtype)


def _shifted(images: Tensor, shift: Tensor) -> Tensor:
    """Pixel (y, x) of each [channel, height, width] becomes that at (y, x) + `shift`, or the nearest on the edge."""
    count, channels, height, width = images.shape
    row, y, x = (torch.arange(size, device=images.device) for size in (count, height, width))
    y, x = (y + shift[:, :1]).clamp(0, height - 1), (x + shift[:, 1:]).clamp(0, width - 1)
    sources = ((row[:, None] * height + y) * width)[:, :, None] + x[:, None]
    pixels = images.permute(0, 2, 3, 1).reshape(-1, channels)  # channels last, as the convolutions want them
    return pixels.index_select(0, sources.flatten()).reshape(count, height, width, channels).permute(0, 3, 1, 2)


def _reader(part: Part, spec: ObservationSpec, settings: ObservationSettings) -> nn.Module:
    return (_OneHot if spec.kind == "one_hot" else _Numbers)(part, spec, settings)


def _precision(spec: ObservationSpec) -> torch.dtype:
    return torch.float64 if spec.dtype == "float64" or spec.offset else torch.float32


def _plain_spec(key: str, part: Part, settings: ObservationSettings) -> ObservationSpec:
    """The spec that follows from the space alone."""
    evidence = Evidence(key, part)
    return completed(with_kind(ObservationSpec(), evidence), evidence, normalize=settings.normalize, asked=True)
