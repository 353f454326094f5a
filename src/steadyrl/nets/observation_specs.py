"""What each key of an observation is, and so how it reaches a network: as the config says, or else as inferred."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from steadyrl.core.errors import SettingError
from steadyrl.core.settings import Settings
from steadyrl.core.spaces import ONE_HOT_KINDS, Part

Kind = Literal["vector", "image", "categories", "binary", "one_hot"]
Role = Literal["actor", "critic"]

_SMALLEST_IMAGE_SIDE = 8  # below it, the default convolutions have no room
_LARGEST_BOARD_SIDE = 32
_MOST_COLOUR_CHANNELS = 4
_MOST_GRID_CODES = 32  # pictures are brighter than this somewhere
_PIXEL_RANGES = (255, 65_535)
_LOSES_DIGITS = 16  # from here on, float32's rounding can exceed the changes that matter, as in a latitude
_FAR_FROM_ZERO = 2**16
_EXACT_IN_FLOAT32 = 2**24


class ObservationSpec(Settings):
    """One key of the observation. Omitted fields are inferred, and recorded in the run."""

    kind: Kind | None = Field(None, description="The type of data.")
    channel_axis: Literal["first", "last", "none"] | None = Field(
        None, description="Where an image, grid or board has its channels. With none, it is not convolved."
    )
    categories: int | None = Field(None, ge=1, le=65_536, description="Number of categories for the built-in network.")
    offset: float | tuple[float, ...] | None = Field(None, description="Subtracted first, in float64. A list is flat.")
    scale: float | None = Field(None, gt=0, description="Multiplies the values, after offset.")
    dtype: Literal["float32", "float64", "int64", "bool"] | None = Field(
        None, description="The dtype of normalisation or, without it, of your module's input."
    )
    normalize: bool | None = Field(None, description="null uses observations.normalize, for vectors and images.")
    frame_stack: int | None = Field(
        None, ge=1, description="null uses observations.frame_stack, which is also the maximum."
    )
    read_by: tuple[Role, ...] | None = Field(
        None, description="The networks that read this key; null uses model.actor_keys and critic_keys."
    )

    def is_normalized(self, by_default: bool) -> bool:
        return by_default and self.kind in ("vector", "image") if self.normalize is None else self.normalize

    def image_sides(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Height and width, if it has a channel axis."""
        if self.channel_axis not in ("first", "last"):
            return None
        return shape[-2:] if self.channel_axis == "first" or len(shape) == 2 else shape[-3:-1]


@dataclass(frozen=True)
class Evidence:
    """All that inference goes by. The first observation counts, since envs declare looser spaces than they use."""

    key: str
    part: Part
    first: np.ndarray | None = None
    own_model: bool = False  # the user's module reads it
    padded: bool = False
    unconverted: tuple[Kind, ...] = ()  # the kinds that the user's module cannot take as floats

    @property
    def whole_numbers(self) -> bool:
        return self.part.dtype.kind != "f"

    @property
    def bounds(self) -> tuple[float, float]:
        return (float(self.part.low.min()), float(self.part.high.max())) if self.part.low.size else (0.0, 0.0)

    @property
    def peak(self) -> float | None:
        """The greatest finite magnitude in the first observation."""
        if self.first is None:
            return None
        return float(np.abs(np.nan_to_num(self.first.astype(np.float64), posinf=0, neginf=0)).max(initial=0))

    def error(self, name: str, problem: str) -> SettingError:
        return SettingError(f"observations.specs.{self.key}.{name}", problem)


def with_kind(given: ObservationSpec, evidence: Evidence, *, as_numbers: bool = False) -> ObservationSpec:
    """Settles the kind and the channel axis, on which an algorithm's defaults depend.

    With `as_numbers`, the user has asked to normalise this box, so it is a vector or an image.
    """
    kind, part = given.kind, evidence.part
    if kind is None and part.kind == "box" and (as_numbers or given.normalize or given.scale or given.offset):
        kind = "image" if _could_be_image(evidence) else "vector"
    if kind is None and given.categories:
        kind = "categories"
    kind = kind or _infer_kind(evidence)
    axis = given.channel_axis
    if axis is None:
        is_spatial = kind == "image" or (kind in ("categories", "binary") and _could_be_image(evidence))
        axis = _infer_channel_axis(evidence) if is_spatial else "none"
    if given.kind is None and kind in ("image", "vector"):
        kind = "vector" if axis == "none" else "image"
    if axis != "none" and (len(part.shape) < 2 or kind == "one_hot"):
        raise evidence.error("channel_axis", f"is {axis}, but {evidence.key} is no image, grid or board. Use none.")
    if kind == "one_hot" and part.kind not in ONE_HOT_KINDS:
        raise evidence.error("kind", f"is one_hot, but {evidence.key} is no Discrete or MultiDiscrete. Use categories.")
    return given.model_copy(update={"kind": kind, "channel_axis": axis})


def completed(spec: ObservationSpec, evidence: Evidence, *, normalize: bool, asked: bool) -> ObservationSpec:
    """Settles the rest. `normalize` is the section's setting, and `asked` says whether the user gave it."""
    inferred: dict[str, Any] = {}
    is_numbers, peak = spec.kind in ("vector", "image"), evidence.peak or 0.0
    is_wide = evidence.part.dtype.itemsize == 8 or (evidence.whole_numbers and evidence.part.dtype.itemsize == 4)
    at_risk = is_wide and is_numbers and spec.dtype is None and spec.offset is None
    if spec.normalize is None and spec.dtype is None and is_numbers:
        if evidence.padded and normalize:
            inferred["normalize"] = False  # the padding would count as data
        elif at_risk and peak >= _FAR_FROM_ZERO and not (normalize or asked or evidence.own_model or spec.scale):
            inferred["normalize"] = True
    normalized = inferred.get("normalize", spec.is_normalized(normalize))
    if at_risk and peak >= _EXACT_IN_FLOAT32 and not normalized:
        raise evidence.error(
            "offset",
            f"is needed: {evidence.key} holds values near {peak:.3g}, whose changes float32 would round away. Give "
            "one, or set this spec's normalize: true, or its dtype: float64 for your module or float32 to round.",
        )
    inferred["dtype"] = (
        "float64" if at_risk and normalized and peak >= _LOSES_DIGITS else _feature_dtype(spec, evidence)
    )
    if spec.kind == "image":
        inferred["scale"] = 1.0 if normalized else _pixel_scale(evidence)
    if spec.kind == "categories" and not evidence.own_model:
        inferred["categories"] = spec.categories or _count_codes(evidence)
    spec = spec.model_copy(update={name: it for name, it in inferred.items() if getattr(spec, name) is None})
    _check(spec, evidence, normalized)
    return spec


def _infer_kind(evidence: Evidence) -> Kind:
    part, (low, high) = evidence.part, evidence.bounds
    if part.kind in ONE_HOT_KINDS:
        return "one_hot"
    if (low, high) == (0, 1) and (evidence.whole_numbers or _is_float_mask(evidence)):
        return "binary"
    if evidence.whole_numbers and (evidence.padded or (len(part.shape) >= 2 and _holds_codes(evidence))):
        return "categories"
    is_pixels = not evidence.whole_numbers or part.dtype == np.uint8 or high in _PIXEL_RANGES
    if _could_be_image(evidence) and (is_pixels or not evidence.own_model):
        return "image"
    # The user's module may embed whole numbers. To the built-in network, counts and positions are the likelier.
    return "categories" if evidence.whole_numbers and evidence.own_model else "vector"


def _is_float_mask(evidence: Evidence) -> bool:
    """Nothing is lost if it is none: values within 0 and 1 need no normalising."""
    is_bits = evidence.first is not None and bool(np.isin(evidence.first, (0, 1)).all())
    is_key = bool(evidence.part.path) and not _could_be_image(evidence)
    return is_bits and is_key and (evidence.own_model or "mask" in evidence.key.lower())


def _holds_codes(evidence: Evidence) -> bool:
    """Whether a grid of whole numbers holds category codes, as opposed to pixels or counts."""
    (low, high), peak, shape = evidence.bounds, evidence.peak, evidence.part.shape
    if high - low < _MOST_GRID_CODES:
        return True
    if peak is None or peak >= _MOST_GRID_CODES or not (low == 0 and high == 255):
        return False
    is_board = sorted(shape)[-2] <= _LARGEST_BOARD_SIDE
    if is_board and (peak or not evidence.own_model):
        return True  # if it is a dark picture after all, the built-in network still gets its brighter pixels
    if not (is_board or peak):
        return False  # a black screen
    raise evidence.error(
        "kind",
        f"is needed: {evidence.key} is declared as 0 to 255, but its first observation holds nothing above {peak:g}. "
        "Set it to image if these are pixels, or to categories if they are codes.",
    )


def _could_be_image(evidence: Evidence) -> bool:
    part, shape = evidence.part, evidence.part.shape
    if part.kind in ONE_HOT_KINDS or evidence.padded:
        return False
    is_bytes = part.dtype == np.uint8 or evidence.bounds == (0, 255)
    if len(shape) == 2:
        return is_bytes and min(shape) >= _SMALLEST_IMAGE_SIDE
    is_stack = len(shape) == 4 and (is_bytes or min(shape[1], shape[3]) <= _MOST_COLOUR_CHANNELS)
    return (len(shape) == 3 or is_stack) and max(min(shape[-2:]), min(shape[-3:-1])) >= _SMALLEST_IMAGE_SIDE


def _infer_channel_axis(evidence: Evidence) -> Literal["first", "last", "none"]:
    """Any axis before the last three counts frames."""
    if len(shape := evidence.part.shape) <= 2:
        return "first"
    first, middle, last = shape[-3:]
    fewest = min(first, last)
    shorter, longer = sorted((middle, max(first, last)))
    is_clear = fewest <= _MOST_COLOUR_CHANNELS or (2 * fewest <= shorter and longer <= 3 * shorter)
    axis: Literal["first", "last"]
    if (first == middle) != (middle == last):  # square sides
        axis = "last" if first == middle else "first"
    elif first != last and is_clear:
        axis = "first" if first < last else "last"
    else:
        raise evidence.error(
            "channel_axis",
            f"is needed: the shape of {evidence.key}, {list(shape)}, does not show which axis holds the channels. "
            "Set it to first or last, or to none if this is no image or board.",
        )
    return axis if min(middle, last if axis == "first" else first) >= _SMALLEST_IMAGE_SIDE else "none"


def _pixel_scale(evidence: Evidence) -> float:
    """Brings pixels to within ±1. A wrapper that rescales often leaves the declared bounds as they were."""
    declared, peak = max(map(abs, evidence.bounds)), evidence.peak
    if evidence.first is not None and (peak or 0) <= 1 and (evidence.first % 1).any():
        return 1.0
    if (peak or 0) <= declared <= max(_PIXEL_RANGES):
        return 1 / declared if evidence.whole_numbers or declared >= min(_PIXEL_RANGES) else 1.0
    if peak is None or peak < _MOST_GRID_CODES:
        return 1.0
    return 1 / max(peak, min(_PIXEL_RANGES))


def _count_codes(evidence: Evidence) -> int:
    (low, high), peak = evidence.bounds, evidence.peak
    if (low, high) == (0, 255) and peak is not None and peak < _MOST_GRID_CODES and not evidence.padded:
        return _MOST_GRID_CODES // 2 if peak < 12 else _MOST_GRID_CODES
    if not high - low < 65_536:
        raise evidence.error("categories", f"is needed, since the space of {evidence.key} does not bound the codes.")
    return int(high - low) + 1


def _feature_dtype(spec: ObservationSpec, evidence: Evidence) -> str:
    is_exact = evidence.padded or spec.kind in evidence.unconverted or (evidence.peak or 0) >= _EXACT_IN_FLOAT32
    exact = {"categories": "int64", "binary": "bool"}.get(str(spec.kind), "float32")
    return exact if evidence.own_model and is_exact else "float32"


def _check(spec: ObservationSpec, evidence: Evidence, normalized: bool) -> None:
    unused: Mapping[str, Any] = {"normalize": spec.normalize, "scale": spec.scale, "offset": spec.offset}
    for name, value in unused.items() if spec.kind not in ("vector", "image") else ():
        if value:
            raise evidence.error(name, f"is for a vector or an image, but the kind is {spec.kind}. Change one of them.")
    if spec.categories and (spec.kind != "categories" or evidence.own_model):
        raise evidence.error(
            "categories", "would have no effect: it is for categories that the built-in network reads."
        )
    if isinstance(spec.offset, tuple) and len(spec.offset) != evidence.part.low.size:
        raise evidence.error("offset", f"has {len(spec.offset)} numbers. Give one, or {evidence.part.low.size}.")
    allowed = ["float32", "float64"] if normalized or evidence.own_model else ["float32"]
    if evidence.own_model and spec.kind not in ("vector", "image"):
        allowed += ["int64", "bool"] if spec.kind != "categories" else ["int64"]
    if spec.dtype not in allowed:
        raise evidence.error("dtype", f"is {spec.dtype}, but here it must be {' or '.join(allowed)}.")
