"""The built-in Adam, and any `torch.optim` optimiser in its place. Each steps one flat vector of parameters."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from steadyrl.core.errors import SettingError
from steadyrl.core.references import parameters_of, user_traceback
from steadyrl.core.tree import State
from steadyrl.nets.algorithm import AlgorithmSettings
from steadyrl.nets.python_state import PythonState
from steadyrl.nets.reachable import package_of
from steadyrl.nets.weights import ParameterGroup, to_arrays

# An average that decays towards zero would become denormal, which is a hundred times slower to compute with.
_NEGLIGIBLE = 1e-30
_FIRST_RATE = 1e-3  # until the first step
_PYTHON = "python"  # among the keys of its state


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


class TorchOptimizer:
    def __init__(self, group: ParameterGroup, settings: AlgorithmSettings) -> None:
        self._group = group
        for key in {"lr", "weight_decay"} & settings.optimizer_config.keys():
            raise SettingError(f"algorithm.optimizer_config.{key}", f"would be overwritten. Set algorithm.{key}.")
        target = settings.optimizer.load()
        try:
            self._optimizer = target(group.parameters, lr=_FIRST_RATE, **settings.optimizer_config)
        except Exception as error:
            problem = "cannot be built from the parameters, lr and algorithm.optimizer_config."
            raise SettingError("algorithm.optimizer", f"{problem}\n{user_traceback(error)}") from None
        closure = parameters_of(self._optimizer.step).get("closure")
        if closure and closure.default is closure.empty:
            problem = "needs a closure that computes the loss again, but an update has one gradient. Choose another."
            raise SettingError("algorithm.optimizer", problem)
        # Where a function has made groups of its own, each keeps its share of the rate and of the decay.
        groups = self._optimizer.param_groups
        self._parameters = [parameter for options in groups for parameter in options["params"]]
        decays = [options.get("weight_decay", 0) for options in groups]
        self._rate_shares = [options["lr"] / _FIRST_RATE for options in groups]
        self._decay_shares = [decay / max(decays) if max(decays) else 1.0 for decay in decays]
        # Some keep a step size in `param_groups`, a counter in an attribute, or another optimiser.
        own = {"optimizer": self._optimizer}
        parameters, packages = nn.ParameterList(group.parameters), [package_of(target)]
        device, skip = str(group.vector.device), [self._optimizer.state, groups]
        tables = {f"param_groups[{index}]": options for index, options in enumerate(groups)}
        self._python = PythonState(parameters, packages, own, skip=skip, tables=tables, device=device)

    def step(self, gradient: Tensor, rate: Tensor, decay: Tensor, allowed: Tensor, missing: Sequence[int]) -> None:
        if not allowed or rate == 0:
            return
        if "weight_decay" not in self._optimizer.defaults:
            gradient = gradient + decay * self._group.vector
        for options, *shares in zip(self._optimizer.param_groups, self._rate_shares, self._decay_shares):
            options.update(lr=rate.item() * shares[0], weight_decay=decay.item() * shares[1])
        for index, (parameter, own) in enumerate(zip(self._group.parameters, self._group.views(gradient))):
            parameter.grad = None if index in missing else own
        self._optimizer.step()
        self._python.settle()

    def state(self) -> State:
        indices = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        states = {str(indices.get(id(key), key)): tree_map(_stored, own) for key, own in self._optimizer.state.items()}
        return states | ({_PYTHON: python} if (python := self._python.state()) else {})

    def restore(self, state: State) -> list[str]:
        """Returns what could not be restored."""
        lost = self._python.restore(state.get(_PYTHON, {}))
        for key in (key for key in state if key != _PYTHON):
            own = tree_map(partial(_loaded, device=self._group.vector.device), state[key])
            self._optimizer.state[self._parameters[int(key)] if key.isdigit() else key] = own
        return lost


def _stored(value: Any) -> Any:
    return value.cpu().numpy().copy() if isinstance(value, Tensor) else value


def _loaded(value: Any, device: torch.device) -> Any:
    """PyTorch keeps a count of steps on the CPU."""
    return torch.from_numpy(value).to(device if value.ndim else "cpu") if isinstance(value, np.ndarray) else value
