"""The one update of every algorithm. For each stage: loss, gradient, clipping, non-finite guard, optimiser, targets."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadyrl.core.errors import SettingError
from steadyrl.core.tree import State
from steadyrl.learning.gradients import UsersGradients, gradients_of
from steadyrl.learning.optimizers import Adam, TorchOptimizer
from steadyrl.learning.users_code import ExtraLoss
from steadyrl.nets.algorithm import Algorithm, Loss, UpdateStage
from steadyrl.nets.program import Tensors, without_gradients
from steadyrl.nets.python_state import PythonState
from steadyrl.nets.weights import NOT_NETWORKS, ParameterGroup, Weights, stored_tensors

GRADIENT_NORM = 1  # its place among the statistics
_CLIP_FLOOR = 1e-6

Stages = tuple[UpdateStage, ...]
_MOST_NAMED = 8


class Gradients(NamedTuple):
    """The gradients of one stage's loss."""

    loss: Loss
    vectors: Tensors  # one for each of the stage's parameter groups
    reached: dict[str, list[bool]]  # for each of their parameters, whether the loss depends on it
    buffers_before: Sequence[Tensor] = ()  # batch norm's, say, to go back to if no step is taken


class StageResult(NamedTuple):
    loss: Loss
    norm: Tensor
    finite: Tensor
    halted: Tensor
    allowed: Tensor

    @classmethod
    def without_step(cls, loss: Loss, norm: Tensor) -> "StageResult":
        """For a preview. The flags have the right shape, and no meaning."""
        return cls(loss, norm, loss.total > 0, loss.total > 0, loss.total > 0)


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
        self._stepped: set[int] = set()  # the parameters of the stages that have run
        self._reached: set[int] = set()  # and those of them that have had a gradient
        self._guards, self.stages = settings.guards, _checked_stages(algorithm)
        self._always = self.stages if all(stage.every == 1 for stage in self.stages) else None
        self._gradients_of = UsersGradients() if python else gradients_of
        self._extra = settings.extra_loss and ExtraLoss(settings.extra_loss, algorithm)
        stored = stored_tensors(algorithm, keep_vars=True)
        networks = [tensor for name, tensor in stored.items() if not name.startswith(NOT_NETWORKS)]
        self._buffers = [tensor for tensor in networks if not isinstance(tensor, nn.Parameter)]  # batch norm's, say
        self._frozen = [tensor for tensor in networks if isinstance(tensor, nn.Parameter) and not tensor.requires_grad]
        self._targets, self._averages = (_Followers(it, algorithm) for it in (algorithm.targets, algorithm.averages))
        self._no_decay = torch.zeros_like(live["weight_decay"])
        self.statistic_names: dict[Stages, tuple[str, ...]] = {}

    @property
    def without_gradient(self) -> list[str]:
        """The trainable parameters that no update has reached."""
        missed = self._stepped - self._reached
        return [name for it, name in self._names.items() if it in missed] if missed else []

    @property
    def outside_parameters(self) -> list[nn.Parameter]:
        """The trainable parameters that the loss depends on, but that are not the algorithm's."""
        return [it for it in getattr(self._gradients_of, "outside_parameters", []) if not self._is_own(it)]

    @property
    def has_rnn(self) -> bool:
        """cuDNN's recurrent layers have no gradient in evaluation mode."""
        return any(isinstance(module, nn.RNNBase) for module in self._algorithm.modules())

    def due(self, number: int, wanted: int) -> tuple[Stages, int]:
        """The stages of update `number`, counted from 0, and how many of the next `wanted` surely have the same."""
        if self._always:
            return self._always, wanted
        return tuple(stage for stage in self.stages if (number + 1) % stage.every == 0), 1

    def __call__(self, stages: Stages, batch: dict[str, Any]) -> Tensors:
        results: list[StageResult] = []
        for stage in stages:
            results.append(self.apply(stage, self.gradients(stage, batch), batch, results[-1] if results else None))
        return self.finish(stages, results)

    def gradients(self, stage: UpdateStage, batch: dict[str, Any]) -> Gradients:
        buffers_before = [buffer.clone() for buffer in self._buffers]
        loss, groups = self._loss(stage, batch), self.groups_of(stage)
        parameters = [parameter for group in groups.values() for parameter in group.parameters]
        each = zip(parameters, self._gradients_of(loss.total, parameters))
        found = {id(parameter): own for parameter, own in each if own is not None}
        if self._python:
            self._python.settle()
        with self._without_gradients():
            vectors = {key: _flattened(group, found) for key, group in groups.items()}
        reached = {key: [id(it) in found for it in group.parameters] for key, group in groups.items()}
        return Gradients(loss, vectors, reached, buffers_before)

    def apply(
        self, stage: UpdateStage, gradients: Gradients, batch: dict[str, Any], earlier: StageResult | None
    ) -> StageResult:
        """Clips, steps, and moves the targets by the batch's `target_mix`. `earlier` is the stage before this one."""
        loss, vectors, reached, buffers_before = gradients
        with self._without_gradients():
            norms = self._norms(vectors)
            result = self._guarded(loss, _joined(list(norms.values()) or [loss.total * 0]), earlier)
            for key, vector in vectors.items():
                rate, group, optimizer = self._parts[key]
                shrink = (self._live["grad_clip"] / (norms[rate] + _CLIP_FLOOR)).clamp(max=1)
                gradient = (vector * shrink).nan_to_num(0, 0, 0) if self._guards else vector
                decay = self._no_decay if rate in self._algorithm.undecayed else self._live["weight_decay"]
                missing = [index for index, is_reached in enumerate(reached[key]) if not is_reached]
                optimizer.step(gradient, self._live[rate], decay, result.allowed, missing)
                self._stepped.update(map(id, group.parameters))
                self._reached.update(map(id, compress(group.parameters, reached[key])))
            for buffer, before in zip(self._buffers, buffers_before):
                buffer.copy_(torch.where(result.allowed, buffer, before))
            if "target_mix" in batch:
                self._targets.move(stage.targets, batch["target_mix"])
            if stage.after_step:
                stage.after_step(loss, result.allowed)
        return result

    def finish(self, stages: Stages, results: list[StageResult]) -> Tensors:
        with self._without_gradients():
            if self._algorithm.averages:
                self._averages.move(self._algorithm.averages, results[-1].allowed * self._algorithm.average_mix)
            return self.outputs(stages, results)

    def outputs(self, stages: Stages, results: list[StageResult]) -> Tensors:
        named = {name: it for result in results for name, it in result.loss.statistics.items()}
        if (names := ("loss", "grad_norm", *named)) != self.statistic_names.get(stages):
            self.statistic_names[stages] = names
        total, norm = reduce(torch.add, [it.loss.total for it in results]), _joined([it.norm for it in results])
        outputs = {"statistics": torch.stack([total, norm, *named.values()]).detach().float()}
        outputs |= {"finite": results[-1].finite, "halted": results[-1].halted}
        priority = next((it.loss.priority for it in results if it.loss.priority is not None), None)
        return outputs if priority is None else outputs | {"priority": priority.detach().float()}

    def groups_of(self, stage: UpdateStage) -> dict[str, ParameterGroup]:
        """The parameter groups that a stage steps. A parameter that has been unfrozen becomes a group of its own."""
        if any(parameter.requires_grad for parameter in self._frozen):
            for rate, group in self._algorithm.parameter_groups().items():
                for parameter in (it for it in group if any(it is frozen for frozen in self._frozen)):
                    self._unfreeze(rate, parameter)
        return {key: it.group for key, it in self._parts.items() if stage.groups is None or it.rate in stage.groups}

    def add_groups(self, keys: Iterable[str]) -> None:
        """Makes the groups of the parameters that were unfrozen in another process, or before a resume."""
        for key in (key for key in keys if key not in self._parts):
            rate, _, name = key.partition(" ")
            self._unfreeze(rate, self._algorithm.get_parameter(name))

    def preview(self, stages: Stages, batch: dict[str, Any]) -> Tensors:
        """Outputs like a call's, with the loss in the place of the gradient's norm. It takes no step."""
        losses = [self._loss(stage, batch) for stage in stages]
        return self.outputs(stages, [StageResult.without_step(it, it.total) for it in losses])

    def measure(self, stages: Stages, batch: dict[str, Any]) -> Tensors:
        """Like `preview`, but with the gradient's true norm, unless there is an RNN."""
        if self.has_rnn:
            return self.preview(stages, batch)
        results = []
        for loss in (self._loss(stage, batch) for stage in stages):
            gradients = [it for it in self._gradients_of(loss.total, self._parameters) if it is not None]
            norm = _joined([torch.linalg.vector_norm(it.to_dense()) for it in gradients or [loss.total]])
            results.append(StageResult.without_step(loss, norm))
        return self.outputs(stages, results)

    def state(self) -> State:
        return {key: part.optimizer.state() for key, part in self._parts.items()}

    def restore(self, state: State) -> list[str]:
        """Returns what could not be restored."""
        self.add_groups(state)
        return [lost for key, part in self._parts.items() for lost in part.optimizer.restore(state[key])]

    def _is_own(self, parameter: nn.Parameter) -> bool:
        return any(parameter is own for own in self._parameters)

    def _add_part(self, key: str, rate: str, group: ParameterGroup) -> None:
        optimizer = (Adam if self.compiles else TorchOptimizer)(group, self._algorithm.settings)
        self._parts[key] = _Part(rate, group, optimizer)
        self._parameters += group.parameters

    def _unfreeze(self, rate: str, parameter: nn.Parameter) -> None:
        self._frozen = [it for it in self._frozen if it is not parameter]
        self._add_part(f"{rate} {self._names[id(parameter)]}", rate, ParameterGroup([parameter], in_place=True))

    def _loss(self, stage: UpdateStage, batch: dict[str, Any]) -> Loss:
        with torch.enable_grad(), self._autocast():
            batch = self._algorithm.unroll(batch)
            loss = stage.loss(batch, batch.get("noise", {}), self._live)
            return self._extra.added_to(loss, batch, self._live["extra_loss_coef"]) if self._extra else loss

    def _norms(self, gradients: Tensors) -> Tensors:
        """One norm for each learning rate, since gradients are clipped by rate."""
        norms: dict[str, list[Tensor]] = {}
        for key, gradient in gradients.items():
            norms.setdefault(self._parts[key].rate, []).append(torch.linalg.vector_norm(gradient))
        return {rate: _joined(each) for rate, each in norms.items()}

    def _guarded(self, loss: Loss, norm: Tensor, earlier: StageResult | None) -> StageResult:
        """A stage that is not finite, or halts, also stops those after it."""
        finite = (norm + loss.total).abs() < torch.inf
        halted = torch.zeros_like(finite) if loss.halt is None else loss.halt > 0
        if not self._guards:
            finite, halted = torch.ones_like(finite), torch.zeros_like(finite)
        if earlier:
            finite, halted = finite & earlier.finite, halted | earlier.halted
        return StageResult(loss, norm, finite, halted, finite & ~halted)

    def _without_gradients(self) -> AbstractContextManager[None]:
        """Torch's optimisers keep what they make, and so may a user's hooks, which inference mode forbids."""
        return without_gradients() if self.compiles and not self._python else torch.no_grad()


class _Followers:
    """Copies of networks, by the names of those that they follow."""

    def __init__(self, copies: nn.ModuleDict, algorithm: Algorithm) -> None:
        followed = {name: (copied, algorithm.get_submodule(name)) for name, copied in copies.items()}
        self._parameters = {name: [*zip(a.parameters(), b.parameters())] for name, (a, b) in followed.items()}
        self._buffers = {name: [*zip(a.buffers(), b.buffers())] for name, (a, b) in followed.items()}

    def move(self, names: Iterable[str], mix: Tensor) -> None:
        for name in names:
            for copied, original in self._parameters[name]:
                copied.lerp_(original, mix)
            for kept, current in self._buffers[name]:
                kept.copy_(torch.where(mix > 0, current, kept))


def _checked_stages(algorithm: Algorithm) -> Stages:
    stages, groups = tuple(algorithm.stages()), algorithm.parameter_groups().keys()
    stepped = {group for stage in stages for group in (groups if stage.groups is None else stage.groups)}
    moved = {target for stage in stages for target in stage.targets}
    for what, named, known in (("parameter groups", stepped, groups), ("targets", moved, algorithm.targets.keys())):
        if named != set(known):
            problem = f"has stages that name the {what} {sorted(named)}, but it has {sorted(known)}."
            raise SettingError("algorithm.name", f"{problem} Give each to a stage.")
    if min((stage.every for stage in stages), default=0) != 1:
        raise SettingError("algorithm.name", "must have a stage that is due in every update. Give one every=1.")
    return stages


def _flattened(group: ParameterGroup, gradients: dict[int, Tensor]) -> Tensor:
    """Zeros stand for a gradient that is missing. A sparse one, such as an embedding's, becomes dense."""
    return group.flatten(
        [
            torch.zeros_like(it) if (own := gradients.get(id(it))) is None else own.to_dense() if own.is_sparse else own
            for it in group.parameters
        ]
    )


def _joined(norms: list[Tensor]) -> Tensor:
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def warnings_about(update: Update, python: PythonState | None) -> Iterator[tuple[str, str]]:
    """What the user must know about their code, as pairs of an event's kind and its message."""
    if names := update.without_gradient:
        remedy = "If that is meant, use requires_grad_(False); if not, look for a detach, a no_grad or an unused layer."
        yield "no_gradient", f"No gradient has reached {_listed(names)} so far, so they do not learn. {remedy}"
    if python and update.outside_parameters:
        paths: dict[int, Any] = {id(tensor): path for path, tensor in python.reachable.tensors.items()}
        names = sorted({paths.get(id(it), "parameters made during training") for it in update.outside_parameters})
        problem = f"The loss depends on {_listed(names)}, which the model was not built with, so they do not learn."
        yield "not_optimized", f"{problem} Make them in its constructor, or use requires_grad_(False)."
    if python and python.unsent:
        problem = f"Actors and saved policies lack what {_listed(list(map(str, python.unsent)))} has come to hold."
        yield "state_not_sent", f"{problem} If acting reads that, make it in the model's constructor."


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
