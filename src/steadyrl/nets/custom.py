"""The user's own modules and action distributions, as plain PyTorch: builds them, calls them, and explains mistakes."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor, nn

from steadyrl.core.errors import SettingError, suggestion
from steadyrl.core.generators import generators_kept, seed_generators
from steadyrl.core.references import Reference, call_with, parameters_of, user_traceback
from steadyrl.core.spaces import MASK, Spaces
from steadyrl.core.streams import NoiseSpec
from steadyrl.core.tree import dotted
from steadyrl.nets.distributions import CONTINUOUS, DISCRETE, masked
from steadyrl.nets.model_checks import check_acting, check_construction, existing_parts, with_own_parts
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors

TRIAL_ROWS = 7  # unlike any likely width, so that rows and columns cannot be taken for each other
STAYS_IN_EVAL = "_steadyrl_stays_in_eval"  # on a module
_USERS = "_built_by_steadyrl"
_COPY = re.compile(r"^(targets|averages)\.")  # goes by the name of the network that it follows
_KEY, _OUTPUT, _SEED = "model.distribution", "params", "seed"


def build_module(reference: Reference, config: Mapping[str, Any], observations: Preprocessor, keys: list[str]) -> Any:
    """The constructor gets `config`, and whichever facts about the task it asks for by name."""
    if base := rllib_base(reference.load()):
        problem = f"is RLlib's {base}, which runs only as the model.custom of PPO, APPO, IMPALA and BC."
        raise SettingError(reference.key, f"{problem} Write it as a plain PyTorch module.")
    shapes, spaces = {key: observations.shapes[key] for key in keys}, observations.spaces
    boxes: dict[str, Any] = {key: _feature_space(observations, key) for key in keys}
    offered = {
        "observation_space": boxes[keys[0]] if len(keys) == 1 else gym_spaces.Dict(boxes),
        "action_space": spaces.action.to_gymnasium(),
        "input_shape": shapes[keys[0]] if len(keys) == 1 else shapes,
        "input_size": sum(math.prod(shape) for shape in shapes.values()),
        "action_size": sum(spaces.choices) + spaces.continuous,
    }
    return build_from(reference, offered, config, "model.config")


def build_from(reference: Reference, offered: Mapping[str, Any], config: Mapping[str, Any], config_key: str) -> Any:
    target = reference.load()
    if isinstance(target, nn.Module):
        raise SettingError(reference.key, "is a module that is already built. Give its class, or a function for it.")
    build = partial(call_with, target, {name: it for name, it in offered.items() if name not in config}, **config)
    existed = existing_parts(target, config)
    try:
        module = build()
    except Exception as error:
        asks = f", and may ask for {', '.join(offered)}" * bool(offered)
        problem = f"cannot be built. It is given {config_key}{asks}."
        raise SettingError(reference.key, f"{problem}\n{user_traceback(error)}") from None
    if not isinstance(module, nn.Module):
        raise SettingError(reference.key, f"gives a {type(module).__name__}, but it must give a torch.nn.Module.")
    module = with_own_parts(module, lambda part: existed(part) or is_users(part))
    check_construction(reference.key, module, build)
    note_modes(module)
    for path, inner in module.named_modules():
        vars(inner)[_USERS] = path
    return module


def rllib_base(target: Any) -> str | None:
    """The one of RLlib's two base classes of models that a class derives from, if any."""
    bases = (base for base in getattr(target, "__mro__", ()) if base.__module__.startswith("ray.rllib."))
    return next((base.__name__ for base in bases if base.__name__ in ("RLModule", "ModelV2")), None)


def _feature_space(observations: Preprocessor, key: str) -> gym_spaces.Box:
    """Categories keep their bounds, from which a module can size its embedding."""
    spec, part, shape = observations.specs[key], observations.parts[key], observations.shapes[key]
    if spec.kind not in ("categories", "binary"):
        return gym_spaces.Box(-np.inf, np.inf, shape)
    dtype: Any = np.dtype(str(spec.dtype)).type
    return gym_spaces.Box(np.full(shape, part.low.min(), dtype), np.full(shape, part.high.max(), dtype), shape, dtype)


def note_modes(root: nn.Module) -> None:
    """A part that its constructor left in evaluation mode, such as a pretrained one, stays so."""
    for module in root.modules():
        if not module.training and not is_users(module):
            vars(module)[STAYS_IN_EVAL] = True


def is_users(module: Any) -> bool:
    return _USERS in vars(module)


def named_parameters(root: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Those of a user's module have the names that they gave them, so a module that is built twice repeats them."""
    return [
        (f"{getattr(module, _USERS, _COPY.sub('', path))}.{name}".lstrip("."), parameter)
        for path, module in root.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
    ]


def fill_parameters(root: nn.Module, values: Mapping[str, Any]) -> None:
    for name, value in dotted(values).items():
        known, key = named_parameters(root), f"model.initial_values.{name}"
        if name not in dict(known):
            hint = suggestion(name, dict(known)) or f" They are: {', '.join(dict(known))}."
            raise SettingError(key, f"names none of the model's parameters.{hint}")
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
            raise SettingError(key, f"is {value!r}, but it must be a number.")
        for parameter in (parameter for own, parameter in known if own == name):
            nn.init.constant_(parameter, value)


def part_of(module: nn.Module, name: str, why: str) -> nn.Module:
    if not isinstance(part := getattr(module, name, None), nn.Module):
        raise SettingError("model.custom", f"has no submodule `{name}`. {why}")
    return part


class Caller:
    """Hands a module its observations: one tensor, or a dict if there are several keys, and `mask` if it asks."""

    def __init__(self, key: str, module: nn.Module, keys: list[str]) -> None:
        self._key, self._module, self._keys = key, module, keys
        self._wants_mask = "mask" in parameters_of(module.forward)

    def __call__(self, features: Tensors, *extra: Tensor) -> Any:
        obs = features[self._keys[0]] if len(self._keys) == 1 else {key: features[key] for key in self._keys}
        return self._module(obs, *extra, **({"mask": features.get(MASK)} if self._wants_mask else {}))

    def trial(self, observations: Preprocessor, *extra: Tensor) -> Any:
        features = observations.blank(TRIAL_ROWS)
        self._module.eval()
        try:
            with torch.no_grad():
                return check_acting(self._key, self._module, self, (features, *extra), TRIAL_ROWS)
        except SettingError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{key} {list(features[key].shape)}" for key in self._keys)
            problem = f"fails on a batch of {TRIAL_ROWS} observations ({shapes}). Make it fit that input."
            raise SettingError(self._key, f"{problem}\n{user_traceback(error)}") from None


def expect(key: str, what: str, tensor: Any, *shapes: Sequence[int]) -> None:
    if not isinstance(tensor, Tensor) or list(tensor.shape) not in map(list, shapes):
        got = f"of shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"as a {type(tensor).__name__}"
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise SettingError(key, f"gives {what} {got} for {TRIAL_ROWS} rows, but must give a tensor {wanted}.")
    if tensor.dtype != torch.float32:
        raise SettingError(key, f"gives {what} as {tensor.dtype}, but it must be torch.float32. Convert it.")


class UserEncoder(nn.Module):
    """Takes the place of the built-in convolutions and flattening."""

    def __init__(
        self, reference: Reference, config: Mapping[str, Any], observations: Preprocessor, keys: list[str]
    ) -> None:
        super().__init__()
        self.network = build_module(reference, config, observations, keys)
        self._call = Caller(reference.key, self.network, keys)
        output = self._call.trial(observations)
        self.size = math.prod(output.shape[1:]) if isinstance(output, Tensor) else 1
        expect(reference.key, "features", output, (TRIAL_ROWS, self.size))

    def forward(self, features: Tensors) -> Tensor:
        return self._call(features)


class UserNetwork(nn.Module):
    """A module with named outputs, given as a dict, as a tuple in the order of `sizes`, or alone if there is one.

    Each comes out [row, size], except that a `log_std` may have no rows.
    """

    def __init__(
        self, network: nn.Module, sizes: dict[str, int], observations: Preprocessor, keys: list[str], extra: int = 0
    ) -> None:
        super().__init__()
        self.network, self._sizes = network, sizes
        self._call = Caller("model.custom", network, keys)
        outputs = self._named(self._call.trial(observations, *([torch.zeros(TRIAL_ROWS, extra)] if extra else [])))
        for name, size in sizes.items():
            others = [(size,), (1, size)] if name == "log_std" else [(TRIAL_ROWS,)] * (size == 1)
            expect("model.custom", name, outputs[name], (TRIAL_ROWS, size), *others)

    def forward(self, features: Tensors, *extra: Tensor) -> Tensors:
        outputs = self._named(self._call(features, *extra))
        return {name: outputs[name].float().reshape(-1, size) for name, size in self._sizes.items()}

    def _named(self, outputs: Any) -> Mapping[str, Any]:
        if not isinstance(outputs, Mapping):
            each = outputs if isinstance(outputs, tuple | list) else [outputs]
            got = f"{len(each)} output{'s' * (len(each) != 1)}"
            outputs = dict(zip(self._sizes, each)) if len(each) == len(self._sizes) else {got: None}
        if outputs.keys() != self._sizes.keys():
            problem = f"gives {', '.join(outputs)}, but this task needs {', '.join(self._sizes)}, as a dict or a tuple."
            raise SettingError("model.custom", f"{problem} A module that only gives features is a model.encoder.")
        return outputs


class UserDistributions:
    """Makes the user's action distribution, written like those of `torch.distributions`, for each batch.

    A `sample` that takes `normal`, `uniform` or `gumbel` noise can be compiled. One that draws for itself is called
    row by row under a seed of the row's own, which is slower but as reproducible.
    """

    def __init__(self, reference: Reference, spaces: Spaces) -> None:
        if spaces.choices and spaces.continuous:
            raise SettingError(_KEY, "needs actions that are all discrete or all continuous. Remove it.")
        self._target, self._spaces = reference.load(), spaces
        self.kind, self.width = (DISCRETE, len(spaces.choices)) if spaces.choices else (CONTINUOUS, spaces.continuous)
        size = getattr(self._target, "size", sum(spaces.choices) + 2 * spaces.continuous)
        self.size: int = size(spaces.action.to_gymnasium()) if callable(size) else size
        self.sizes = {_OUTPUT: self.size}
        self._wants_mask = "mask" in parameters_of(self._target)
        if spaces.masked and not self._wants_mask and self.size != sum(spaces.choices):
            raise SettingError(_KEY, "cannot be masked, since its parameters are no logits. Give it a `mask` argument.")
        try:
            self.noise = self._noise_spec()
            self._try_out()
        except SettingError:
            raise
        except Exception as error:
            problem = f"fails on parameters of shape [{TRIAL_ROWS}, {self.size}]. It needs sample, log_prob, entropy,"
            raise SettingError(_KEY, f"{problem} and mode or mean.\n{user_traceback(error)}") from None

    def __call__(self, outputs: Tensors, mask: Tensor | None) -> "_Distribution":
        return _Distribution(self, outputs[_OUTPUT], mask)

    def make(self, parameters: Tensor, mask: Tensor | None) -> Any:
        return self._target(parameters, mask=mask) if self._wants_mask else self._target(masked(parameters, mask))

    def _noise_spec(self) -> NoiseSpec:
        asked = parameters_of(self.make(*self._blank()).sample)
        shape = (sum(self._spaces.choices) + self._spaces.continuous,)
        spec: NoiseSpec = {kind: (kind, shape) for kind in ("normal", "uniform", "gumbel") if kind in asked}
        return spec or {_SEED: ("uniform", (2,))}

    def _blank(self) -> tuple[Tensor, Tensor | None]:
        mask = torch.ones(TRIAL_ROWS, sum(self._spaces.choices), dtype=torch.bool) if self._spaces.masked else None
        return torch.zeros(TRIAL_ROWS, self.size), mask

    def _try_out(self) -> None:
        distribution = _Distribution(self, *self._blank())
        noise = {name: torch.full((TRIAL_ROWS, *shape), 0.5) for name, (_, shape) in self.noise.items()}
        for action in (distribution.sample(noise), distribution.sample(None)):
            if (width := action[self.kind].shape[1]) != self.width:
                raise SettingError(_KEY, f"gives actions of {width} components, but the env takes {self.width}.")
            distribution.log_prob(action)
        distribution.entropy()


class _Distribution:
    def __init__(self, family: UserDistributions, parameters: Tensor, mask: Tensor | None) -> None:
        self._family, self._parameters, self._mask = family, parameters, mask
        self._own, self._rows = family.make(parameters, mask), len(parameters)

    def sample(self, noise: Tensors | None) -> Tensors:
        if not noise:
            best = self._own.mode if hasattr(self._own, "mode") else self._own.mean
            action = best() if callable(best) else best
        elif _SEED in noise:
            with generators_kept(str(self._parameters.device)):
                action = torch.cat([self._draw(row, *seed) for row, seed in enumerate(noise[_SEED].tolist())])
        else:
            action = self._own.sample(**noise)
        action = action.reshape(self._rows, -1)
        return {self._family.kind: action.long() if self._family.kind == DISCRETE else action.float()}

    def log_prob(self, action: Tensors) -> Tensor:
        own = action[self._family.kind]
        single_choice = self._family.kind == DISCRETE and self._family.width == 1
        return self._own.log_prob(own[:, 0] if single_choice else own).reshape(self._rows, -1).sum(-1)

    def entropy(self) -> Tensor:
        return self._own.entropy().reshape(self._rows, -1).sum(-1)

    def _draw(self, row: int, coarse: float, fine: float) -> Tensor:
        rows = slice(row, row + 1)
        seed_generators(int(coarse * 2**16) << 16 | int(fine * 2**16), str(self._parameters.device))
        return self._family.make(self._parameters[rows], None if self._mask is None else self._mask[rows]).sample()
