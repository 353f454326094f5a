"""The one update of every algorithm: loss, gradient, clipping, non-finite guard, optimiser, targets, statistics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadyrl.core.tree import State
from steadyrl.learning.adam import Adam
from steadyrl.learning.extra_loss import ExtraLoss
from steadyrl.learning.gradients import UsersGradients, gradients_of
from steadyrl.learning.torch_optimizer import TorchOptimizer
from steadyrl.nets.algorithm import Algorithm, Loss
from steadyrl.nets.program import Tensors, without_gradients
from steadyrl.nets.python_state import PythonState
from steadyrl.nets.weights import NOT_NETWORKS, ParameterGroup, Weights, stored_tensors

GRADIENT_NORM = 1  # its place among the statistics
_CLIP_FLOOR = 1e-6


class _Part(NamedTuple):
    """Parameters that one optimiser steps."""

    rate: str  # the setting that holds their learning rate
    group: ParameterGroup
    optimizer: Adam | TorchOptimizer


class Update:
    """A function of tensors with no branch on their values, so that the whole of it compiles.

    `python` is the state of the user's code, if there is any.
    """

    def __init__(
        self, algorithm: Algorithm, weights: Weights, live: Tensors, autocast: Any, python: PythonState | None
    ) -> None:
        self._algorithm, self._live, self._autocast, self._python = algorithm, live, autocast, python
        settings = algorithm.settings
        self.compiles = isinstance(settings.optimizer, str)
        self._names = {id(parameter): name for name, parameter in algorithm.named_parameters()}
        self._parts: dict[str, _Part] = {}
        self._parameters: list[nn.Parameter] = []
        for rate, group in weights.groups.items():
            self._add_part(rate, rate, group)
        self._without_gradient = dict.fromkeys(map(id, self._parameters))  # in every update so far
        self._has_run = False
        self._gradients_of = UsersGradients() if python else gradients_of
        self._extra = settings.extra_loss and ExtraLoss(settings.extra_loss, algorithm)
        stored = stored_tensors(algorithm, keep_vars=True)
        networks = [tensor for name, tensor in stored.items() if not name.startswith(NOT_NETWORKS)]
        self._buffers = [tensor for tensor in networks if not isinstance(tensor, nn.Parameter)]  # batch norm's, say
        self._frozen = [tensor for tensor in networks if isinstance(tensor, nn.Parameter) and not tensor.requires_grad]
        self._targets, self._averages = (_Followers(it, algorithm) for it in (algorithm.targets, algorithm.averages))
        self._no_decay = torch.zeros_like(live["weight_decay"])
        self.statistic_names: list[str] = []

    @property
    def without_gradient(self) -> list[str]:
        """The trainable parameters that no update has reached."""
        return [self._names[it] for it in self._without_gradient] if self._has_run else []

    @property
    def strangers(self) -> list[nn.Parameter]:
        """Those that the loss depends on, but that are not the algorithm's."""
        return getattr(self._gradients_of, "strangers", [])

    def __call__(self, batch: dict[str, Any]) -> Tensors:
        buffers_before = [buffer.clone() for buffer in self._buffers]
        loss = self._loss(batch)
        each = self._gradients(loss.total)
        # Torch's optimisers keep what they make, and so may a user's hooks.
        with without_gradients() if self.compiles and not self._python else torch.no_grad():
            gradients = {key: _flattened(part.group, each) for key, part in self._parts.items()}
            norms = self._norms(gradients)
            norm = _joined(list(norms.values()))
            finite = (norm + loss.total).abs() < torch.inf
            halted = torch.zeros_like(finite) if loss.halt is None else loss.halt
            if not (guarded := self._algorithm.settings.guards):
                finite, halted = torch.ones_like(finite), torch.zeros_like(finite)
            allowed = finite & ~halted
            for key, (rate, group, optimizer) in self._parts.items():
                shrink = (self._live["grad_clip"] / (norms[rate] + _CLIP_FLOOR)).clamp(max=1)
                gradient = (gradients[key] * shrink).nan_to_num(0, 0, 0) if guarded else gradients[key]
                decay = self._no_decay if rate in self._algorithm.undecayed else self._live["weight_decay"]
                missing = [index for index, parameter in enumerate(group.parameters) if id(parameter) not in each]
                optimizer.step(gradient, self._live[rate], decay, allowed, missing)
            for buffer, before in zip(self._buffers, buffers_before):
                buffer.copy_(torch.where(allowed, buffer, before))
            if "target_mix" in batch:
                self._targets.move(batch["target_mix"])
            if self._algorithm.averages:
                self._averages.move(allowed * self._algorithm.average_mix)
            return self._outputs(loss, norm, finite, halted)

    def preview(self, batch: dict[str, Any]) -> Tensors:
        """Outputs like a call's, with the loss in the place of the gradient's norm. It takes no step."""
        loss = self._loss(batch)
        return self._outputs(loss, loss.total, loss.total > 0, loss.total > 0)

    def measure(self, batch: dict[str, Any]) -> Tensors:
        """The same with the gradient's norm, unless there is an RNN: cuDNN's have none in evaluation mode."""
        if any(isinstance(module, nn.RNNBase) for module in self._algorithm.modules()):
            return self.preview(batch)
        loss = self._loss(batch)
        gradients = [it for it in self._gradients_of(loss.total, self._parameters) if it is not None]
        norm = _joined([torch.linalg.vector_norm(it.to_dense()) for it in gradients or [loss.total]])
        return self._outputs(loss, norm, loss.total > 0, loss.total > 0)

    def state(self) -> State:
        return {key: part.optimizer.state() for key, part in self._parts.items()}

    def restore(self, state: State) -> list[str]:
        """Returns what could not be restored."""
        for key in (key for key in state if key not in self._parts):
            rate, _, name = key.partition(" ")
            self._unfreeze(rate, self._algorithm.get_parameter(name))
        return [lost for key, part in self._parts.items() for lost in part.optimizer.restore(state[key])]

    def _add_part(self, key: str, rate: str, group: ParameterGroup) -> None:
        optimizer = (Adam if self.compiles else TorchOptimizer)(group, self._algorithm.settings)
        self._parts[key] = _Part(rate, group, optimizer)
        self._parameters += group.parameters

    def _unfreeze(self, rate: str, parameter: nn.Parameter) -> None:
        self._frozen = [it for it in self._frozen if it is not parameter]
        self._add_part(f"{rate} {self._names[id(parameter)]}", rate, ParameterGroup([parameter], in_place=True))

    def _gradients(self, loss: Tensor) -> dict[int, Tensor]:
        """By the id of each parameter that has one."""
        if any(parameter.requires_grad for parameter in self._frozen):
            for rate, group in self._algorithm.parameter_groups().items():
                for parameter in (it for it in group if any(it is frozen for frozen in self._frozen)):
                    self._unfreeze(rate, parameter)
        gradients = self._gradients_of(loss, self._parameters)
        if self._python:
            self._python.settle()
        found = {id(parameter): it for parameter, it in zip(self._parameters, gradients) if it is not None}
        self._without_gradient, self._has_run = {it: None for it in self._without_gradient if it not in found}, True
        return found

    def _norms(self, gradients: Tensors) -> Tensors:
        """By learning rate, as gradients are clipped."""
        norms: dict[str, list[Tensor]] = {}
        for key, part in self._parts.items():
            norms.setdefault(part.rate, []).append(torch.linalg.vector_norm(gradients[key]))
        return {rate: _joined(each) for rate, each in norms.items()}

    def _loss(self, batch: dict[str, Any]) -> Loss:
        with torch.enable_grad(), self._autocast():
            loss = self._algorithm.loss(batch, batch.get("noise", {}), self._live)
            return self._extra.added_to(loss, batch, self._live["extra_loss_coef"]) if self._extra else loss

    def _outputs(self, loss: Loss, norm: Tensor, finite: Tensor, halted: Tensor) -> Tensors:
        if (names := ["loss", "grad_norm", *loss.statistics]) != self.statistic_names:
            self.statistic_names = names
        statistics = torch.stack([loss.total, norm, *loss.statistics.values()]).detach().float()
        priority = {} if loss.priority is None else {"priority": loss.priority.detach().float()}
        return {"statistics": statistics, "finite": finite, "halted": halted, **priority}


class _Followers:
    """Copies of networks, by the names of those that they follow."""

    def __init__(self, copies: nn.ModuleDict, algorithm: Algorithm) -> None:
        followed = [(copied, algorithm.get_submodule(name)) for name, copied in copies.items()]
        self._parameters = [pair for it, online in followed for pair in zip(it.parameters(), online.parameters())]
        self._buffers = [pair for it, online in followed for pair in zip(it.buffers(), online.buffers())]

    def move(self, mix: Tensor) -> None:
        for copied, original in self._parameters:
            copied.lerp_(original, mix)
        for kept, current in self._buffers:
            kept.copy_(torch.where(mix > 0, current, kept))


def _flattened(group: ParameterGroup, gradients: dict[int, Tensor]) -> Tensor:
    """Zeros stand for a gradient that is missing. A sparse one, such as an embedding's, becomes dense."""
    each = (gradients[id(it)] if id(it) in gradients else torch.zeros_like(it) for it in group.parameters)
    return group.flatten([gradient.to_dense() if gradient.is_sparse else gradient for gradient in each])


def _joined(norms: list[Tensor]) -> Tensor:
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
