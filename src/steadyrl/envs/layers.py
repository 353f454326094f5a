"""An env as a stack of layers: its wrappers from the outside in, then the env itself."""

from typing import Any


def layers_of(env: Any) -> list[Any]:
    """Wrappers do not forward what they do not know, so each layer must be asked."""
    layers = [env]
    while hasattr(inner := (own := getattr(layers[-1], "__dict__", {})).get("env", own.get("aec_env")), "step"):
        if any(inner is layer for layer in layers):
            break
        layers.append(inner)
    return layers


def wrapper_names(env: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(kind.__name__ for layer in layers_of(env)[:-1] for kind in type(layer).__mro__))


def offering(env: Any, *methods: str) -> Any:
    """The outermost layer that has these methods. The layer under a user's own env is the user's business."""
    for layer in layers_of(env):
        if all(hasattr(type(layer), method) for method in methods):
            return layer
        if not hasattr(layer, "unwrapped") or layer.unwrapped is layer:
            break
    return None
