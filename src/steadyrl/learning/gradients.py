"""The gradients of a loss, also where the user's code in it counts on `backward`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """None for a parameter that the loss does not depend on, or that has been frozen."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not loss.requires_grad or not trained:
        return [None] * len(parameters)
    each = iter(torch.autograd.grad(loss, trained, allow_unused=True))
    return [next(each) if parameter.requires_grad else None for parameter in parameters]


class UsersGradients:
    """`gradients_of` for a loss with a user's code in it, which may count on `backward`."""

    def __init__(self) -> None:
        self.outside_parameters: list[nn.Parameter] = []  # in the latest loss, but not among those asked for

    def __call__(self, loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        nodes, known = list(_graph(loss)), set(map(id, parameters))
        leaves = [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]
        self.outside_parameters = [it for it in leaves if isinstance(it, nn.Parameter) and id(it) not in known]
        # Reentrant checkpointing, like any Function that calls `backward` itself, leaves its results in `grad`.
        has_own_backward = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)
        if not has_own_backward and not any(it._post_accumulate_grad_hooks for it in parameters):
            return gradients_of(loss, parameters)
        _clear(parameters)
        try:
            loss.backward()
            return [parameter.grad for parameter in parameters]
        finally:
            _clear([*parameters, *leaves])


def _graph(loss: Tensor) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def _clear(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None
