"""Adam and AdamW on one flat vector, as tensor arithmetic that can be compiled and vetoed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from steadyrl.core.tree import State
from steadyrl.nets.algorithm import AlgorithmSettings
from steadyrl.nets.weights import ParameterGroup, to_arrays

# An average that decays towards zero would become denormal, which is a hundred times slower to compute with.
_NEGLIGIBLE = 1e-30


class Adam:
    """Kingma and Ba, 2015; Loshchilov and Hutter, 2019. It moves parameters as `torch.optim` does."""

    def __init__(self, group: ParameterGroup, settings: AlgorithmSettings) -> None:
        self._vector, self._settings = group.vector, settings
        self._mean, self._square = torch.zeros_like(group.vector), torch.zeros_like(group.vector)
        self._count = torch.zeros((), dtype=torch.float64, device=group.vector.device)
        self._log_betas = self._count.new_tensor(settings.adam_betas).log().unbind()
        self._negligible = group.vector.new_tensor(_NEGLIGIBLE)
        self._sizes = [parameter.numel() for parameter in group.parameters]
        self._missed = self._count.new_zeros(len(self._sizes))  # for each parameter, the steps without a gradient
        self._has_missed = False

    def step(self, gradient: Tensor, rate: Tensor, decay: Tensor, allowed: Tensor, missing: Sequence[int] = ()) -> None:
        """Changes nothing unless `allowed`, nor the parameters at `missing`. `gradient` must be finite either way."""
        first, second = self._settings.adam_betas
        vector, share = self._vector, allowed.float()
        if missing:
            share = self._spread([share * (index not in missing) for index in range(len(self._sizes))])
            self._has_missed = True
            for index in missing:
                self._missed[index].add_(allowed)
        rate = rate * share
        if self._settings.optimizer == "adam":
            gradient = torch.addcmul(gradient, vector, decay)
        else:
            vector *= 1 - rate * decay
        self._count += allowed
        count = (self._count - self._missed if self._has_missed else self._count).clamp(min=1)
        # 1 - β^t for both averages, as scalars, so that the compiler can make one pass over the vector.
        corrections = [(1 - (count * log_beta).exp()).float() for log_beta in self._log_betas]
        if self._has_missed:
            corrections = [self._spread(each.unbind()) for each in corrections]
        self._mean.lerp_(gradient + _NEGLIGIBLE, share * (1 - first))
        self._square.lerp_(torch.addcmul(self._negligible, gradient, gradient), share * (1 - second))
        denominator = (self._square / corrections[1]).sqrt_().add_(self._settings.adam_epsilon)
        vector.addcmul_(self._mean / denominator, rate / corrections[0], value=-1)

    def state(self) -> State:
        return dict(to_arrays(self._tensors()))

    def restore(self, state: State) -> list[str]:
        self._has_missed = "missed" in state
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.from_numpy(state[name]))
        return []

    def _tensors(self) -> dict[str, Tensor]:
        missed = {"missed": self._missed} if self._has_missed else {}
        return {"mean": self._mean, "square": self._square, "count": self._count, **missed}

    def _spread(self, scalars: Sequence[Tensor]) -> Tensor:
        """One for each parameter, repeated for each of its elements."""
        return torch.cat([scalar.expand(size) for scalar, size in zip(scalars, self._sizes)])
