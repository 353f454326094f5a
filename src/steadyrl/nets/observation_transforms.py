"""`observations.treatments`: what is done to raw observations before the running statistics, or a network, see them."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.settings import Settings
from steadyrl.core.spaces import Part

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
