"""Any `torch.optim` optimiser in the place of the built-in Adam. It decides in Python, so the update runs eagerly."""

from typing import Any

import torch
from torch import Tensor

from steadyrl.core.errors import SettingError
from steadyrl.core.references import user_traceback
from steadyrl.core.tree import State
from steadyrl.nets.algorithm import AlgorithmSettings
from steadyrl.nets.weights import ParameterGroup


class TorchOptimizer:
    def __init__(self, group: ParameterGroup, settings: AlgorithmSettings) -> None:
        self._group = group
        for key in {"lr", "weight_decay"} & settings.optimizer_config.keys():
            raise SettingError(f"algorithm.optimizer_config.{key}", f"would be overwritten. Set algorithm.{key}.")
        target = settings.optimizer.load()
        try:
            self._optimizer = target(group.parameters, lr=1e-3, **settings.optimizer_config)
        except Exception as error:
            problem = "cannot be built from the parameters, lr and algorithm.optimizer_config."
            raise SettingError("algorithm.optimizer", f"{problem}\n{user_traceback(error)}") from None

    def step(self, gradient: Tensor, rate: Tensor, decay: Tensor, allowed: Tensor) -> None:
        if not allowed or rate == 0:
            return
        if "weight_decay" not in self._optimizer.defaults:
            gradient = gradient + decay * self._group.vector
        for options in self._optimizer.param_groups:
            options.update(lr=rate.item(), weight_decay=decay.item())
        for parameter, own in zip(self._group.parameters, self._group.views(gradient)):
            parameter.grad = own
        self._optimizer.step()

    def state(self) -> State:
        states = self._optimizer.state_dict()["state"].items()
        return {str(index): {name: _stored(value) for name, value in own.items()} for index, own in states}

    def restore(self, state: State) -> None:
        states = {int(index): {name: _loaded(value) for name, value in own.items()} for index, own in state.items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})


def _stored(value: Any) -> Any:
    return value.cpu().numpy().copy() if isinstance(value, Tensor) else value


def _loaded(value: Any) -> Any:
    return torch.from_numpy(value) if hasattr(value, "dtype") else value
