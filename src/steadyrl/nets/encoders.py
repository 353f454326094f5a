"""The built-in body of every network: convolutions for images, then dense layers over everything."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from steadyrl.core.errors import SettingError
from steadyrl.core.references import Code
from steadyrl.core.settings import Fixed, Settings
from steadyrl.core.spaces import Part, Spaces
from steadyrl.nets.custom import UserEncoder, build_module, is_users
from steadyrl.nets.observation_specs import ObservationSpec, Role
from steadyrl.nets.observations import HISTORY, Preprocessor
from steadyrl.nets.program import Tensors

Size = Annotated[int, Field(ge=1, le=65_536)]
Layers = tuple[Size, ...]
Keys = Annotated[tuple[str, ...], Field(min_length=1)]
Activation = Literal["tanh", "relu", "elu", "silu", "gelu", "leaky_relu", "linear"]
Sides = Size | tuple[Size, Size]  # square, or height and width
Convolution = tuple[Size, Sides, Sides] | tuple[Size, Sides, Sides, Literal["same", "valid"]]

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "linear": nn.Identity,
}


class ModelSettings(Settings):
    """The network. Each algorithm adds keys of its own."""

    hidden: Fixed[Layers] = Field((64, 64), description="The widths of the dense layers.")
    activation: Activation = Field("tanh", description="The activation of hidden layers.")
    layer_norm: Fixed[bool] = Field(False, description="Normalise each dense layer before its activation.")
    layer_norm_epsilon: Fixed[float | None] = Field(None, gt=0, description="LayerNorm's epsilon; null is 1e-5.")
    conv: Fixed[tuple[Convolution, ...]] = Field(
        (),
        description="[channels, kernel, stride] of each convolution over an image, and `same` after them to pad it. "
        "The default suits the image's size.",
    )
    image_features: Fixed[Size | None] = Field(
        None, description="The width of a dense layer after each image's convolutions, before other inputs join."
    )
    conv_activation: Activation | None = Field(
        None, description="The activation of the image encoder; null uses activation."
    )
    encoder: Annotated[Any, Code()] = Field(None, description="A custom encoder module, before the dense layers.")
    custom: Annotated[Any, Code()] = Field(None, description="A custom model that replaces the built-in one.")
    config: dict[str, Any] = Field({}, description="Keyword arguments for your encoder or model.")
    initial_values: Fixed[dict[str, Any]] = Field({}, description="Constant initial values of parameters, by name.")
    actor_keys: Fixed[Keys | None] = Field(None, description="The observation keys that the actor reads; null is all.")

    @field_validator("config", "memory_config", check_fields=False)
    @classmethod
    def _text_keys(cls, value: Any) -> Any:
        """Or the run would fail only when it saves its policy."""
        for part in (parts := [value]):
            if type(part) is dict and not all(isinstance(key, str) for key in part):
                raise ValueError("must have only text keys at every level, for the saved policy to store it")
            parts += part.values() if type(part) is dict else part if type(part) in (list, tuple) else ()
        return value

    @field_validator("conv", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValueError:  # which lists what is wrong with each form of a convolution
            raise ValueError("must list convolutions, such as [[16, 8, 4], [32, 4, 2, same]]") from None

    @property
    def has_layer_norm(self) -> bool:
        return self.layer_norm

    def unused(self, spaces: Spaces) -> dict[str, str]:
        """Keys that would have no effect, with the reason. Setting one is an error."""
        if self.custom:
            kept = ("custom", "config", "actor_keys", "critic_keys", "log_std_bounds", "distribution", "initial_values")
            return {key: "model.custom is the whole model" for key in type(self).model_fields if key not in kept}
        unused = {} if self.has_layer_norm else {"layer_norm_epsilon": "no layer is normalised"}
        for_images = "conv", "image_features", "conv_activation"
        if self.encoder:
            return unused | dict.fromkeys(for_images, "model.encoder reads the observations")
        unused["config"] = "there is no model.encoder or model.custom"
        if not spaces.has_images:
            return unused | dict.fromkeys(for_images, "the observations hold no image")
        return unused if self.conv else unused | dict.fromkeys(for_images[1:], "model.conv is empty")

    def keys_of(self, role: Role, observations: Preprocessor) -> list[str]:
        listed = observations.select(getattr(self, f"{role}_keys"), f"model.{role}_keys")
        readers = {key: spec.read_by for key, spec in observations.specs.items() if spec.read_by is not None}
        for key in (key for key, roles in readers.items() if role in roles and key not in listed):
            problem = f"has {role}, but model.{role}_keys leaves {key} out. Remove one of them."
            raise SettingError(f"observations.specs.{key}.read_by", problem)
        if keys := [key for key in listed if role in readers.get(key, (role,))]:
            return keys
        raise SettingError("observations.specs", f"leaves the {role} nothing to read. Add it to some key's read_by.")

    def build_custom(self, observations: Preprocessor) -> nn.Module:
        return build_module(self.custom, self.config, observations, list(observations.parts))


class HeadSettings(ModelSettings):
    head_hidden: Fixed[Layers | None] = Field(None, description="Widths of each head's own layers, after hidden.")
    head_activation: Activation | None = Field(None, description="The activation of head_hidden; null uses activation.")

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return ({} if self.head_hidden else {"head_activation": "model.head_hidden is empty"}) | super().unused(spaces)

    def with_layers(self, activation: Activation | None, *, layer_norm: bool) -> Self:
        return self.model_copy(update={"activation": activation or self.activation, "layer_norm": layer_norm})

    def head_layers(self, inputs: int, *, layer_norm: bool = False) -> "Dense":
        return Dense(inputs, self.head_hidden or (), self.with_layers(self.head_activation, layer_norm=layer_norm))


def default_convolutions(spaces: Spaces) -> list[list[int]]:
    side = min(map(min, spaces.images.values()))
    if side >= 64:
        return [[32, 8, 4], [64, 4, 2], [64, 3, 1]]  # Mnih et al., 2015
    if side >= 24:
        return [[16, 4, 2], [32, 4, 2], [32, 3, 1]]
    return [[16, 3, 1], [32, 3, 2]] if side >= 5 else [[32, min(side, 3), 1]]


class Encoder(nn.Module):
    """Features in, [row, size] out. `extra` more columns, such as a critic's action, may join the dense layers."""

    def __init__(
        self,
        observations: Preprocessor,
        settings: ModelSettings,
        hidden: Sequence[int],
        *,
        role: Role = "actor",
        extra: int = 0,
    ) -> None:
        super().__init__()
        keys = settings.keys_of(role, observations)
        self.inputs: HistoryInput | UserEncoder | _Inputs
        if observations.history_size:
            self.inputs = HistoryInput(observations.history_size)
        elif settings.encoder:
            self.inputs = UserEncoder(settings.encoder, settings.config, observations, keys)
        else:
            self.inputs = _Inputs(observations, settings, keys)
        self.dense = Dense(self.inputs.size + extra, hidden, settings)
        self.size = self.dense.size

    def forward(self, features: Tensors, *extra: Tensor) -> Tensor:
        inputs = self.inputs.forward(features)
        return self.dense.forward(torch.cat([inputs, *extra], -1) if extra else inputs)


class HistoryInput(nn.Module):
    """In a target network, `key` becomes that of the target's own history."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.key = size, HISTORY

    def forward(self, features: Tensors) -> Tensor:
        return features[self.key]


class _Inputs(nn.ModuleList):
    def __init__(self, observations: Preprocessor, settings: ModelSettings, keys: list[str]) -> None:
        images, specs = observations.image_keys if settings.conv else (), observations.specs
        for padding in filter(None, map(observations.spaces.observation.padding_of, keys)):
            if padding.kind == "graph":
                raise SettingError("model.encoder", "is needed for a Graph, which the built-in network cannot read.")
        codes = {key: _Codes(observations.parts[key], specs[key]) for key in keys if specs[key].kind == "categories"}
        blank = observations.blank(1)
        shapes = {key: (codes[key](blank[key]) if key in codes else blank[key]).shape[1:] for key in keys}
        super().__init__(_Convolutions(shapes[key], settings) if key in images else nn.Flatten() for key in keys)
        self._readers = [(key, codes.get(key), reader) for key, reader in zip(keys, self)]
        self.extend(codes.values())  # so that they move to the device
        self.size: int = self.forward(blank).shape[1]

    def forward(self, features: Tensors) -> Tensor:
        columns = []
        for key, codes, reader in self._readers:
            feature = codes(features[key]) if codes else features[key]
            columns.append(reader(feature) if feature.dim() > 2 else feature if feature.dim() > 1 else feature[:, None])
        return columns[0] if len(columns) == 1 else torch.cat(columns, -1)


class _Codes(nn.Module):
    """Category codes [row, n, ...] as one-hot features [row, n × code, ...].

    One more feature holds the size of any other value, so that none is lost.
    """

    codes: Tensor

    def __init__(self, part: Part, spec: ObservationSpec) -> None:
        super().__init__()
        count, low, high = spec.categories or 1, float(part.low.min()), float(part.high.max())
        first = low if high - low < 2**24 else 0.0
        self._last, self._scale = first + count - 1, 1 / min(max(high - first, 1), 255)
        self._first = first
        self.register_buffer("codes", first + torch.arange(count, dtype=torch.float32), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        values = (values if values.dim() > 1 else values[:, None]).unsqueeze(2)
        features = (values == self.codes.view(-1, *[1] * (values.dim() - 3))).float()
        is_other = (values < self._first) | (values > self._last) | (values != values.floor())
        return torch.cat([features, torch.where(is_other, values * self._scale, 0.0)], 2).flatten(1, 2)


class Dense(nn.Sequential):
    def __init__(self, size: int, hidden: Sequence[int], settings: ModelSettings) -> None:
        super().__init__()
        for width in hidden:
            self.append(nn.Linear(size, width))
            if settings.layer_norm:
                self.append(nn.LayerNorm(width, settings.layer_norm_epsilon or 1e-5))
            self.append(ACTIVATIONS[settings.activation]())
            size = width
        self.size = size

    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = layer.forward(input)  # Module.__call__ costs as much as a small layer
        return input


class Head(nn.Linear):
    """An output layer. It stays in float32 whatever the precision, since values and log-probabilities need it."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


def initialize_orthogonally(module: nn.Module, gain: float = math.sqrt(2)) -> None:
    """Leaves the user's own modules as they made them."""
    if is_users(module):
        return
    if isinstance(module, nn.Linear | nn.Conv2d):
        module.weight.data.copy_(nn.init.orthogonal_(torch.empty(module.weight.shape), gain))
        nn.init.zeros_(module.get_parameter("bias"))
    for child in module.children():
        initialize_orthogonally(child, gain)


class _Convolutions(nn.Sequential):
    def __init__(self, shape: tuple[int, ...], settings: ModelSettings) -> None:
        super().__init__()
        (channels, *sides), activation = shape, ACTIVATIONS[settings.conv_activation or settings.activation]
        for width, size, step, *padding in settings.conv:
            kernel, stride = ((it, it) if isinstance(it, int) else it for it in (size, step))
            if padding == ["same"]:  # as TensorFlow pads: an odd row or column goes at the end
                rows, columns = (max(0, k - 1 - (side - 1) % s) for side, k, s in zip(sides, kernel, stride))
                self.append(nn.ZeroPad2d((columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)))
                sides = [sides[0] + rows, sides[1] + columns]
            if any(k > side for k, side in zip(kernel, sides)):
                problem = f"has a kernel of {size} where the {shape[1]}×{shape[2]} image has shrunk to {min(sides)}."
                raise SettingError("model.conv", f"{problem} Use smaller kernels or strides, or fewer layers.")
            self.append(nn.Conv2d(channels, width, kernel, stride).to(memory_format=torch.channels_last))  # type: ignore[call-overload]
            self.append(activation())
            channels, sides = width, [(side - k) // s + 1 for side, k, s in zip(sides, kernel, stride)]
        self.append(_FlattenPixels())
        if settings.image_features:
            self.extend([nn.Linear(channels * math.prod(sides), settings.image_features), activation()])


class _FlattenPixels(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1).flatten(1)  # in the order of memory, so without a copy
