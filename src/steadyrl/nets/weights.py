"""An algorithm's tensors, laid out so that updating and sending them takes few operations."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadyrl.core.errors import InputError, SettingError
from steadyrl.core.tree import Tree
from steadyrl.nets.algorithm import Algorithm
from steadyrl.nets.columns import as_array_on_host, copy_to_host, overwrite
from steadyrl.nets.custom import is_users
from steadyrl.nets.python_state import without_python_state

NOT_NETWORKS = ("targets.", "averages.", "normalizers.")
_FLOATS_PER_CACHE_LINE = 16


class ParameterGroup:
    """Parameters that have become views of one `vector`. A single one may stay `in_place`."""

    def __init__(self, parameters: Sequence[nn.Parameter], *, in_place: bool = False) -> None:
        if len(dtypes := sorted({str(parameter.dtype) for parameter in parameters})) > 1:
            raise SettingError("model", f"has trainable parameters of {' and '.join(dtypes)}. Make all torch.float32.")
        parameters = list({id(parameter): parameter for parameter in parameters}.values())  # tied ones
        # Odd sizes go last, so that the large matrices stay aligned.
        self.parameters = sorted(parameters, key=lambda parameter: parameter.numel() % _FLOATS_PER_CACHE_LINE != 0)
        self._axes = [sorted(range(p.dim()), key=p.stride, reverse=True) for p in self.parameters]
        if in_place:
            self.vector = parameters[0].detach().as_strided([parameters[0].numel()], [1])
            return
        self.vector = self.flatten([parameter.detach() for parameter in self.parameters])
        for parameter, view in zip(self.parameters, self.views(self.vector)):
            parameter.data = view

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor for each parameter, joined in the vector's order. Channels-last weights stay so."""
        in_order = (tensor.permute(axes) if len(axes) > 2 else tensor for tensor, axes in zip(tensors, self._axes))
        return torch.cat([tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in in_order])

    def views(self, vector: Tensor) -> list[Tensor]:
        """The inverse of `flatten`."""
        pieces = vector.split([parameter.numel() for parameter in self.parameters])
        return [
            piece.view([p.shape[axis] for axis in axes]).permute(np.argsort(axes).tolist())
            if len(axes) > 2
            else piece.view(p.shape)
            for piece, p, axes in zip(pieces, self.parameters, self._axes)
        ]


class Weights:
    """What acting depends on: the trained parameters by group, and the other tensors but for the targets."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.groups = {rate: ParameterGroup(group) for rate, group in algorithm.parameter_groups().items() if group}
        trained = {id(parameter) for group in self.groups.values() for parameter in group.parameters}
        others = {name: t for name, t in acting_tensors(algorithm, keep_vars=True).items() if id(t) not in trained}
        vectors = {rate: it.vector for rate, it in self.groups.items() if rate not in algorithm.only_learning}
        self.python_arrays: Callable[[], Tree] = algorithm._python_arrays.copy  # what the user's code keeps in Python
        self._acting = {name: as_array_on_host(tensor.detach()) for name, tensor in (vectors | others).items()}

    def snapshot(self, *, lasting: bool = True) -> Tree:
        """Unless it is `lasting`, it may be the weights' own memory, and so holds only until they change."""
        arrays = self.python_arrays()
        for name, own in self._acting.items():
            arrays[name] = copy_to_host(own) if lasting or isinstance(own, Tensor) else own
        return arrays

    def load(self, snapshot: Tree) -> None:
        for name, own in self._acting.items():
            overwrite(own, snapshot[name])


def stored_tensors(algorithm: Algorithm, *, keep_vars: bool = False) -> dict[str, Tensor]:
    """Its `state_dict`, less extra state that is no tensor: that is saved with the attributes that it comes from."""
    return {name: it for name, it in algorithm.state_dict(keep_vars=keep_vars).items() if isinstance(it, Tensor)}


def acting_tensors(algorithm: Algorithm, *, keep_vars: bool = False) -> dict[str, Tensor]:
    tensors = stored_tensors(algorithm, keep_vars=keep_vars)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("targets.")}


def network_tensors(algorithm: Algorithm) -> dict[str, Tensor]:
    """Without targets, averages or normalisers. A model that is all the user's own has the names that they gave it."""
    tensors = {name: t for name, t in stored_tensors(algorithm).items() if not name.startswith(NOT_NETWORKS)}
    for path, module in algorithm.named_modules():
        if is_users(module) and all(name.startswith(f"{path}.") for name in tensors):
            return {name.removeprefix(f"{path}."): tensor for name, tensor in tensors.items()}
    return tensors


def check_fit(given: Mapping[str, Any], wanted: dict[str, Tensor], what: str) -> None:
    for name in sorted(given.keys() | wanted.keys()):
        shapes = [list(np.shape(tensors[name])) if name in tensors else "absent" for tensors in (given, wanted)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"{what} does not fit the model: {name} is {shapes[0]} there and {shapes[1]} in the model. "
                "Use the model and observation settings that it was trained with, or start a new run."
            )


def to_arrays(tensors: dict[str, Tensor]) -> Tree:
    return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}


def sha256(arrays: Tree) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(without_python_state(arrays).items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
