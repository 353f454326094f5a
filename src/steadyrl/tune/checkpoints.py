"""A trial's checkpoint as a state tree, which has no tensors, tuples or keys other than text."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from steadyrl.tune.values import rebuilt

_KIND = "steadyrl.kind"


def to_tree(state: Any) -> Any:
    """So that a model's and an optimiser's `state_dict()` can be saved as they are."""
    torch = sys.modules.get("torch")
    if torch and isinstance(state, torch.Tensor):
        tensor = state.detach().cpu()
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        return {_KIND: "tensor", "value": array, "dtype": str(tensor.dtype).removeprefix("torch.")}
    if isinstance(state, tuple):
        return {_KIND: "tuple", "value": to_tree(list(state))}
    if isinstance(state, Mapping) and not all(isinstance(key, str) for key in state):
        return {_KIND: "dict", "value": to_tree([list(pair) for pair in state.items()])}
    return rebuilt(dict(state) if isinstance(state, dict) else state, lambda _, child: to_tree(child))


def from_tree(tree: Any) -> Any:
    tree = rebuilt(tree, lambda _, child: from_tree(child))
    kind = tree.get(_KIND) if isinstance(tree, dict) else None
    if kind == "tensor":
        torch = importlib.import_module("torch")
        return torch.from_numpy(tree["value"]).to(getattr(torch, tree["dtype"]))
    return {"tuple": tuple, "dict": dict}[kind](tree["value"]) if kind else tree
