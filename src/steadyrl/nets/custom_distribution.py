"""The user's own action distribution, written like those of `torch.distributions`."""

from typing import Any

import torch
from torch import Tensor

from steadyrl.core.errors import SettingError
from steadyrl.core.generators import generators_kept, seed_generators
from steadyrl.core.references import Reference, parameters_of, user_traceback
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import NoiseSpec
from steadyrl.nets.custom import TRIAL_ROWS
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE, masked
from steadyrl.nets.program import Tensors

_KEY, _OUTPUT, _SEED = "model.distribution", "params", "seed"


class UserDistributions:
    """Makes one for each batch. A `sample` that takes `normal`, `uniform` or `gumbel` noise can be compiled. One that
    draws for itself is called row by row under a seed of the row's own, which is slower but as repeatable.
    """

    def __init__(self, reference: Reference, spaces: Spaces) -> None:
        if spaces.choices and spaces.continuous:
            raise SettingError(_KEY, "needs actions that are all discrete or all continuous. Remove it.")
        self._target, self._spaces = reference.load(), spaces
        self.kind, self.width = (DISCRETE, len(spaces.choices)) if spaces.choices else (CONTINUOUS, spaces.continuous)
        size = getattr(self._target, "size", sum(spaces.choices) + 2 * spaces.continuous)
        self.size: int = size(spaces.action.to_gymnasium()) if callable(size) else size
        self.sizes = {_OUTPUT: self.size}
        self._wants_mask = "mask" in parameters_of(self._target)
        if spaces.masked and not self._wants_mask and self.size != sum(spaces.choices):
            raise SettingError(_KEY, "cannot be masked, since its parameters are no logits. Give it a `mask` argument.")
        try:
            self.noise = self._noise_spec()
            self._try_out()
        except SettingError:
            raise
        except Exception as error:
            problem = f"fails on parameters of shape [{TRIAL_ROWS}, {self.size}]. It needs sample, log_prob, entropy,"
            raise SettingError(_KEY, f"{problem} and mode or mean.\n{user_traceback(error)}") from None

    def __call__(self, outputs: Tensors, mask: Tensor | None) -> "_Distribution":
        return _Distribution(self, outputs[_OUTPUT], mask)

    def make(self, parameters: Tensor, mask: Tensor | None) -> Any:
        return self._target(parameters, mask=mask) if self._wants_mask else self._target(masked(parameters, mask))

    def _noise_spec(self) -> NoiseSpec:
        asked = parameters_of(self.make(*self._blank()).sample)
        shape = (sum(self._spaces.choices) + self._spaces.continuous,)
        spec: NoiseSpec = {kind: (kind, shape) for kind in ("normal", "uniform", "gumbel") if kind in asked}
        return spec or {_SEED: ("uniform", (2,))}

    def _blank(self) -> tuple[Tensor, Tensor | None]:
        mask = torch.ones(TRIAL_ROWS, sum(self._spaces.choices), dtype=torch.bool) if self._spaces.masked else None
        return torch.zeros(TRIAL_ROWS, self.size), mask

    def _try_out(self) -> None:
        distribution = _Distribution(self, *self._blank())
        noise = {name: torch.full((TRIAL_ROWS, *shape), 0.5) for name, (_, shape) in self.noise.items()}
        for action in (distribution.sample(noise), distribution.sample(None)):
            if (width := action[self.kind].shape[1]) != self.width:
                raise SettingError(_KEY, f"gives actions of {width} components, but the env takes {self.width}.")
            distribution.log_prob(action)
        distribution.entropy()


class _Distribution:
    def __init__(self, family: UserDistributions, parameters: Tensor, mask: Tensor | None) -> None:
        self._family, self._parameters, self._mask = family, parameters, mask
        self._own, self._rows = family.make(parameters, mask), len(parameters)

    def sample(self, noise: Tensors | None) -> Tensors:
        if not noise:
            best = self._own.mode if hasattr(self._own, "mode") else self._own.mean
            action = best() if callable(best) else best
        elif _SEED in noise:
            with generators_kept(str(self._parameters.device)):
                action = torch.cat([self._draw(row, *seed) for row, seed in enumerate(noise[_SEED].tolist())])
        else:
            action = self._own.sample(**noise)
        action = action.reshape(self._rows, -1)
        return {self._family.kind: action.long() if self._family.kind == DISCRETE else action.float()}

    def log_prob(self, action: Tensors) -> Tensor:
        own = action[self._family.kind]
        single_choice = self._family.kind == DISCRETE and self._family.width == 1
        return self._own.log_prob(own[:, 0] if single_choice else own).reshape(self._rows, -1).sum(-1)

    def entropy(self) -> Tensor:
        return self._own.entropy().reshape(self._rows, -1).sum(-1)

    def _draw(self, row: int, coarse: float, fine: float) -> Tensor:
        rows = slice(row, row + 1)
        seed_generators(int(coarse * 2**16) << 16 | int(fine * 2**16), str(self._parameters.device))
        return self._family.make(self._parameters[rows], None if self._mask is None else self._mask[rows]).sample()
