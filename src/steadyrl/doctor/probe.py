"""Asks a policy's networks whether gradients pass from each output to each layer. It leaves no trace in them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.experience import Rollout
from steadyrl.core.generators import generators_seeded
from steadyrl.core.spaces import Spaces
from steadyrl.core.streams import stream
from steadyrl.core.tree import Tree, take
from steadyrl.nets.algorithm import Algorithm, preprocessor_of
from steadyrl.nets.custom import is_users, named_parameters
from steadyrl.nets.program import Tensors
from steadyrl.nets.torch_settings import torch_threads

Named = list[tuple[str, torch.nn.Parameter]]

_ROWS = 16
_LEAST_SLOPE = 1e-3  # of an output. A plain last layer's bias has 1, and a tanh at 4.2 has this
_LARGE_BIAS = 3.0
_NUDGE = 0.01


def synthetic_observations(spaces: Spaces) -> Tree:
    """For before any step is taken: boxes within their bounds and near 0, and any discrete value."""
    generator, observations = stream(0, "probe"), spaces.blank_observations(_ROWS)
    for key, part in spaces.observation.parts.items():
        shape = (_ROWS, *part.shape)
        if part.dtype.kind == "f":
            observations[key] = np.clip(generator.uniform(-1, 1, shape), part.low, part.high).astype(part.dtype)
        elif part.kind != "box" or key in spaces.images:
            share = generator.random(shape)
            observations[key] = np.rint(part.low * (1 - share) + part.high * share).astype(part.dtype)
    for key in (key for padding in spaces.observation.paddings for key in padding.masks):
        observations[key][:, 0] = True
    return observations


def sample_of(rollout: Rollout) -> Tree:
    rows = take(rollout.obs, np.linspace(0, len(rollout.acted) - 1, _ROWS).astype(int))
    return {key: np.nan_to_num(array, posinf=0, neginf=0) for key, array in rows.items()}


def dead_parts(algorithm: Algorithm, observations: Tree, *, real: bool) -> dict[str, Any] | None:
    """A saturated output with the layers behind it, or else the layers that no gradient reaches."""
    parameters = [(name, it) for name, it in named_parameters(algorithm) if it.requires_grad]
    users = {id(it) for module in algorithm.modules() if is_users(module) for it in module.parameters(recurse=False)}
    expected = {_layer(name) for name, it in parameters if id(it) in users and not algorithm.settings.extra_loss}
    blank = [it for _, it in parameters if it.dim() > 1 and not it.any()]
    kept = [(it, it.clone()) for it in (*algorithm.buffers(), *(it.detach() for it in blank))]
    device = str(parameters[0][1].device) if parameters else "cpu"
    try:
        with torch_threads(1), generators_seeded(0, device), torch.enable_grad():
            for weights in blank:  # a layer that starts at zero hides those before it, but only for one update
                weights.detach().normal_(0, _NUDGE)
            return _examine(_outputs(algorithm, observations, device), parameters, expected, real=real)
    except Exception:  # a model that cannot be probed may still train, and one that cannot will say so itself
        return None
    finally:
        for tensor, before in kept:
            tensor.copy_(before)


def _outputs(algorithm: Algorithm, observations: Tree, device: str) -> Tensors:
    reader = preprocessor_of(algorithm)
    raw = {key: torch.tensor(array, device=device) for key, array in observations.items()}
    if (frames := reader.settings.frame_stack) > 1:
        raw |= {key: torch.stack([raw[key]] * frames, 1) for key in reader.parts}
    rows = len(next(iter(raw.values())))
    memory = {name: torch.rand(rows, size, device=device) for name, size in algorithm.memory_sizes.items()}
    for _ in range(2 if memory else 1):  # some layers only write to the memory
        features, carried = algorithm.remember(algorithm.observe(raw), memory, acting=False)
        outputs = algorithm.outputs(features, memory)
        memory = memory | carried | {name: it for name, it in outputs.items() if name in memory}
    return {name: it for name, it in outputs.items() if name not in memory and it.requires_grad}


def _examine(outputs: Tensors, parameters: Named, expected: set[str], *, real: bool) -> dict[str, Any] | None:
    """`expected` are the layers that some output must use."""
    reached: dict[str, bool] = {}
    for output, values in outputs.items():
        slopes = _slopes(values, parameters, 1)
        if slopes and max(slopes.values()) < _LEAST_SLOPE:
            slopes = _slopes(values, parameters, -1)  # `bounded` lets a gradient pass one way
        if slopes and max(slopes.values()) < _LEAST_SLOPE:
            dead = {"output": output, "value": float(values.detach().mean()), "slope": max(slopes.values())}
            biases = [(name, it.detach()) for name, it in parameters if name in slopes and it.dim() <= 1]
            large = [(name, float(it.mean())) for name, it in biases if it.abs().min() > _LARGE_BIAS]
            dead |= dict(zip(("bias", "bias_value"), large[-1])) if large else {}
            return dead | {"layers": list(dict.fromkeys(map(_layer, slopes)))}
        for name, slope in slopes.items():
            reached[_layer(name)] = reached.get(_layer(name), False) or slope != 0
    # Made-up rows may miss what wakes a layer, so with them only one that is not used at all counts.
    idle = [layer for layer, is_reached in reached.items() if real and not is_reached]
    idle += sorted(expected - reached.keys()) if outputs else []
    return {"layers": idle} if idle else None


def _slopes(values: Tensor, parameters: Named, sign: int) -> dict[str, float]:
    """The steepest of each parameter that `values` depend on. Unequal weights keep a symmetry from cancelling."""
    mixed = sign * (values * (0.5 + torch.rand_like(values))).sum() / len(values)
    gradients = torch.autograd.grad(mixed, [it for _, it in parameters], retain_graph=True, allow_unused=True)
    return {name: float(it.abs().max()) for (name, _), it in zip(parameters, gradients) if it is not None}


def _layer(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter
