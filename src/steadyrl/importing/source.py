"""A policy as another library trained it: its layers as plain arrays, and what was done around them."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np

from steadyrl.core.errors import InputError
from steadyrl.core.parts import Part
from steadyrl.core.spaces import ONE_HOT_KINDS, Space, Spaces, SpaceSettings
from steadyrl.importing.pickles import Object

_ACTIVATIONS = {it.replace("_", ""): it for it in ("tanh", "relu", "elu", "silu", "gelu", "leaky_relu", "linear")}
_ACTIVATIONS |= {"swish": "silu", "identity": "linear"}
_MOST_SPACES = 10_000
OWN_MODEL = "Rebuild the network as model.custom, and give its state_dict as initial_weights."
CLONE = "Record its episodes in its own library, and train on them with the algorithm bc."


class Unsupported(InputError):
    """The policy would act differently here. The message goes on from its name."""


@dataclass(frozen=True)
class Layer:
    """Dense, or with four axes a convolution."""

    weight: np.ndarray
    bias: np.ndarray
    activation: str = "linear"
    norm: tuple[np.ndarray, ...] = ()  # the weight and bias of a layer norm before the activation
    stride: tuple[int, int] = (1, 1)
    padding: str = "valid"

    def __len__(self) -> int:
        return len(self.bias)

    def rows(self, chosen: Any) -> "Layer":
        return Layer(self.weight[chosen], self.bias[chosen])

    def then(self, matrix: np.ndarray, bias: Any = 0) -> "Layer":
        """This linear layer and another as one."""
        return Layer(matrix @ self.weight, matrix @ self.bias + bias)


@dataclass(frozen=True)
class Network:
    """From the observation to one output, in the order of the fields."""

    images: dict[str, list[Layer]] = field(default_factory=dict, kw_only=True)  # convolutions, then one dense or none
    body: list[Layer]
    action: list[Layer] = field(default_factory=list, kw_only=True)  # beside the body, in a critic with fusion layers
    fusion: list[Layer] = field(default_factory=list, kw_only=True)
    lstm: list[Layer] = field(default_factory=list, kw_only=True)  # from the input, and from the state
    head: list[Layer]  # with the output layer

    def with_first(self, change: Callable[[Layer], Layer]) -> "Network":
        """Changes the layer that reads all the inputs side by side."""
        name = "body" if self.body else "lstm" if self.lstm else "head"
        first, *rest = getattr(self, name)
        return replace(self, **{name: [change(first), *rest]})  # type: ignore[arg-type]

    def with_output(self, output: Layer) -> "Network":
        return replace(self, head=[*self.head[:-1], output])


@dataclass
class Source:
    """The actor's outputs are our logits, then the means, then the log standard deviations if the state decides."""

    origin: str  # such as "RLlib's PPO"
    spaces: Spaces
    keys: list[str]  # of the observation, in the order in which the networks read them
    actor: Network  # for Q-learning, the Q-values or the advantages
    critics: list[Network]  # for Q-learning, the dueling value
    config: dict[str, dict[str, Any]]  # what the layers do not show, by section
    statistics: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # mean and divisor, by key
    tensors: dict[str, np.ndarray] = field(default_factory=dict)  # `log_std` and `log_alpha`
    steps: int = 0
    value_unit: float = 1.0  # of an on-policy critic's output, in rewards
    env: dict[str, Any] = field(default_factory=dict)  # `env` and `env_config`, if they were recorded
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class NamedArrays:
    """A `state_dict`. Whatever is never taken from it belongs to a network that we would not be running."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays, self._unread = arrays, set(arrays)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def has(self, start: str) -> bool:
        return any(name.startswith(start) for name in self._arrays)

    def take(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            raise Unsupported(f"has no {name}, so its network is not the library's default. {OWN_MODEL}")
        self._unread.discard(name)
        if not np.isfinite(array := self._arrays[name].astype(np.float32)).all():
            raise Unsupported(f"has a NaN or an infinity in {name}. Give an earlier checkpoint.")
        return array

    def layers(self, start: str, activation: str = "linear") -> list[Layer]:
        """All whose names start so, in the order of the numbers in them."""
        names = [it.removesuffix("weight") for it in self._arrays if it.startswith(start) and it.endswith(".weight")]
        layers: list[Layer] = []
        for name in sorted(names, key=lambda name: list(map(int, re.findall(r"\d+", name)))):
            weight, bias = self.take(f"{name}weight"), self.take(f"{name}bias")
            if weight.ndim == 1:
                layers[-1] = replace(layers[-1], norm=(weight, bias))
            else:
                layers.append(Layer(weight, bias, activation))
        return layers

    def head(self, start: str, activation: str = "linear") -> list[Layer]:
        """The last has no activation."""
        if not (layers := self.layers(start, activation)):
            self.take(f"{start}weight")  # raises, and names what is missing
        return [*layers[:-1], replace(layers[-1], activation="linear")]

    def lstm(self, start: str) -> list[Layer]:
        sides = ("ih", "hh") if self.has(start) else ()
        return [Layer(self.take(f"{start}weight_{it}_l0"), self.take(f"{start}bias_{it}_l0")) for it in sides]

    def refuse_unread(self, unneeded: str) -> None:
        if unread := [name for name in self._unread if not re.search(unneeded, name)]:
            name = min(unread)
            raise Unsupported(f"has {name:.100}, which is no part of a network that can be imported. {OWN_MODEL}")


def activation_named(name: str | Object | None) -> str:
    if isinstance(name, Object):
        name = name.short_name if name.name.startswith("torch.nn.") else name.name
    if found := _ACTIVATIONS.get((name or "linear").lower()):
        return found
    known = ", ".join(dict.fromkeys(_ACTIVATIONS.values()))
    raise Unsupported(f"has the activation {name:.100}, and the built-in networks have only {known}. {OWN_MODEL}")


def to_space(described: Any, read: Callable[[Any], tuple[str, Mapping[str, Any]]]) -> gymnasium.Space:
    """`read` gives the name of a space's class, and its attributes."""
    left = _MOST_SPACES

    def build(described: Any) -> gymnasium.Space:
        nonlocal left
        if (left := left - 1) < 0:
            raise Unsupported(f"has a space of over {_MOST_SPACES:,} parts, which is the limit.")
        match read(described):
            case "box", {"low": np.ndarray() as low, "high": np.ndarray() as high}:
                return gymnasium.spaces.Box(low, high, low.shape, low.dtype.type)
            case "discrete", {"n": int(count), **rest} if not rest.get("start"):
                return gymnasium.spaces.Discrete(count)
            case "multidiscrete", {"nvec": np.ndarray() as counts, **rest} if not np.any(rest.get("start")):
                return gymnasium.spaces.MultiDiscrete(counts, counts.dtype.type)
            case "multibinary", {"n": shape} if np.prod(shape, dtype=float) < 2**24:
                return gymnasium.spaces.MultiBinary(shape)
            case "dict", {"spaces": dict(inner)}:
                return gymnasium.spaces.Dict([(key, build(it)) for key, it in inner.items()])
            case "tuple", {"spaces": [*inner]}:
                return gymnasium.spaces.Tuple(map(build, inner))
            case name, _:
                what = "a discrete space that starts above or below 0" if "discrete" in name else f"a {name:.50} space"
                raise Unsupported(f"has {what}, which its library reads in another way than we do. {CLONE}")

    return build(described)


def pickled_space(space: Object) -> gymnasium.Space:
    return to_space(space, lambda it: (it.short_name.lower(), it.state or {}))


def spaces_of(observation: gymnasium.Space, action: gymnasium.Space) -> Spaces:
    settings = SpaceSettings(action_mask="ignored")
    spaces = Spaces.of(observation, action, settings)
    if len(spaces.observation.parts) < len(Space.of_observations(observation, settings).parts):
        raise Unsupported(f"takes the key action_mask as an input, and here that is only ever a mask. {CLONE}")
    if any(part.kind == "box" and part.dtype.kind != "f" for part in spaces.action.parts.values()):
        raise Unsupported(f"has a Box of whole numbers as its action, which is rounded in another way here. {CLONE}")
    return spaces


def width(part: Part) -> int:
    """How many inputs a part is to a dense layer."""
    return sum(part.choices) if part.kind in ONE_HOT_KINDS else math.prod(part.shape)


def output_shape(convolutions: list[Layer], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Height, width and channels, before and after."""
    for layer in convolutions:
        kernel = layer.weight.shape[2:] if layer.padding == "valid" else (1, 1)
        shape = *((side - size) // step + 1 for side, size, step in zip(shape, kernel, layer.stride)), len(layer)
    return shape


def numbers(settings: Mapping[str, Any], **names: str) -> dict[str, Any]:
    """Under our names, those of their settings that are numbers above 0, and so no schedules."""
    found = {ours: settings.get(theirs) for ours, theirs in names.items()}
    return {key: it for key, it in found.items() if type(it) in (int, float) and it > 0}  # type: ignore[operator]
