"""Lists the layers that a forward pass goes through, in words that do not depend on how its modules are arranged."""

from collections import Counter
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

ACTIVATIONS = ("tanh", "relu", "elu", "silu", "gelu", "leaky_relu")


class Screen(gymnasium.Env):
    def __init__(self, config):
        self.observation_space = gymnasium.spaces.Box(0, 255, (config["side"], config["side"], 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@dataclass(eq=False)
class Layer:
    kind: str
    outputs: int
    reads: frozenset
    then: str = ""

    @property
    def depth(self):
        return 1 + max((layer.depth for layer in self.reads), default=0)


class Trace(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._layers, self._sources = [], {}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result, name = function(*arguments, **(keywords or {})), getattr(function, "__name__", "")
        inputs = (self._sources.get(id(it), (None, ()))[1] for it in tree_leaves(arguments))
        reads = frozenset(layer for layers in inputs for layer in layers)
        if name in ("linear", "conv2d"):
            x, weight = arguments[:2]
            if name == "linear" or result.shape[2:] == (1, 1):  # a convolution that covers its input is dense
                kind = f"dense {weight[0].numel()} to"
            else:
                kind = f"conv {list(weight.shape[2:])} by {list(arguments[3])} on {list(x.shape[1:])} to"
            self._layers.append(layer := Layer(kind, len(weight), reads))
            reads = frozenset([layer])
        elif name in (*ACTIVATIONS, "layer_norm") and len(reads) == 1:
            next(iter(reads)).then += f", norm {keywords['eps']}" if name == "layer_norm" else f", {name}"
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._sources[id(tensor)] = tensor, reads  # kept, so that no other tensor gets its id
        return result

    def lines(self):
        """Output layers that read the same layer count as one."""
        hidden = {read for layer in self._layers for read in layer.reads}
        outputs = Counter()
        for layer in set(self._layers) - hidden:
            outputs[layer.depth, layer.kind, layer.reads] += layer.outputs
        lines = [f"{layer.depth}: {layer.kind} {layer.outputs}{layer.then}" for layer in hidden]
        return sorted(lines + [f"{depth}: {kind} {count} outputs" for (depth, kind, _), count in outputs.items()])
