"""The one update of every algorithm: loss, gradient, clipping, non-finite guard, optimiser, targets, statistics."""

from typing import Any

import torch
from torch import Tensor, nn

from steadyrl.core.tree import State
from steadyrl.learning.adam import Adam
from steadyrl.learning.extra_loss import ExtraLoss
from steadyrl.learning.torch_optimizer import TorchOptimizer
from steadyrl.nets.algorithm import Algorithm, Loss
from steadyrl.nets.program import Tensors, without_gradients
from steadyrl.nets.weights import NOT_NETWORKS, Weights

GRADIENT_NORM = 1  # its place among the statistics
_CLIP_FLOOR = 1e-6


class Update:
    """A function of tensors with no branch on their values, so that the whole of it compiles."""

    def __init__(self, algorithm: Algorithm, weights: Weights, live: Tensors, autocast: Any) -> None:
        self._algorithm, self._groups, self._live, self._autocast = algorithm, weights.groups, live, autocast
        settings = algorithm.settings
        self.compiles = isinstance(settings.optimizer, str)
        self._optimizers = {
            rate: Adam(group, settings) if self.compiles else TorchOptimizer(group, settings)
            for rate, group in self._groups.items()
        }
        self._extra = settings.extra_loss and ExtraLoss(settings.extra_loss, algorithm)
        self._parameters = [parameter for group in self._groups.values() for parameter in group.parameters]
        stored = (it for name, it in algorithm.state_dict(keep_vars=True).items() if not name.startswith(NOT_NETWORKS))
        self._buffers = [tensor for tensor in stored if not isinstance(tensor, nn.Parameter)]  # batch norm's, say
        self._targets, self._averages = (_Followers(it, algorithm) for it in (algorithm.targets, algorithm.averages))
        self._no_decay = torch.zeros_like(live["weight_decay"])
        self.statistic_names: list[str] = []

    def __call__(self, batch: dict[str, Any]) -> Tensors:
        buffers_before = [buffer.clone() for buffer in self._buffers]
        loss = self._loss(batch)
        each = iter(torch.autograd.grad(loss.total, self._parameters, materialize_grads=True))
        with without_gradients() if self.compiles else torch.no_grad():  # torch's optimisers keep what they make
            gradients = {rate: it.flatten([next(each) for _ in it.parameters]) for rate, it in self._groups.items()}
            norms = {rate: torch.linalg.vector_norm(gradient) for rate, gradient in gradients.items()}
            norm = _joined(list(norms.values()))
            finite = (norm + loss.total).abs() < torch.inf
            halted = torch.zeros_like(finite) if loss.halt is None else loss.halt
            if not (guarded := self._algorithm.settings.guards):
                finite, halted = torch.ones_like(finite), torch.zeros_like(finite)
            allowed = finite & ~halted
            for rate, optimizer in self._optimizers.items():
                shrink = (self._live["grad_clip"] / (norms[rate] + _CLIP_FLOOR)).clamp(max=1)
                gradient = (gradients[rate] * shrink).nan_to_num(0, 0, 0) if guarded else gradients[rate]
                decay = self._no_decay if rate in self._algorithm.undecayed else self._live["weight_decay"]
                optimizer.step(gradient, self._live[rate], decay, allowed)
            for buffer, before in zip(self._buffers, buffers_before):
                buffer.copy_(torch.where(allowed, buffer, before))
            if "target_mix" in batch:
                self._targets.move(batch["target_mix"])
            if self._algorithm.averages:
                self._averages.move(allowed * self._algorithm.average_mix)
            return self._outputs(loss, norm, finite, halted)

    def example_outputs(self, batch: dict[str, Any]) -> Tensors:
        """What a call returns, found without changing anything."""
        buffers_before = [buffer.clone() for buffer in self._buffers]
        device = self._no_decay.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            loss = self._loss(batch)
        for buffer, before in zip(self._buffers, buffers_before):
            buffer.copy_(before)
        self.statistic_names = ["loss", "grad_norm", *loss.statistics]
        return self._outputs(loss, loss.total, loss.total > 0, loss.total > 0)

    def state(self) -> State:
        return {rate: optimizer.state() for rate, optimizer in self._optimizers.items()}

    def restore(self, state: State) -> None:
        for rate, optimizer in self._optimizers.items():
            optimizer.restore(state[rate])

    def _loss(self, batch: dict[str, Any]) -> Loss:
        with torch.enable_grad(), self._autocast():
            loss = self._algorithm.loss(batch, batch.get("noise", {}), self._live)
            return self._extra.added_to(loss, batch, self._live["extra_loss_coef"]) if self._extra else loss

    def _outputs(self, loss: Loss, norm: Tensor, finite: Tensor, halted: Tensor) -> Tensors:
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


def _joined(norms: list[Tensor]) -> Tensor:
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
