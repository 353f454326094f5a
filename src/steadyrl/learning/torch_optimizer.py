"""Any `torch.optim` optimiser in the place of the built-in Adam. It decides in Python, so the update runs eagerly."""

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
from steadyrl.nets.weights import ParameterGroup

_FIRST_RATE = 1e-3  # until the first step
_PYTHON = "python"  # among the keys of its state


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
