"""A tensor env's methods as functions of flat dicts of tensors, whose shapes and dtypes are checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from steadyrl.compiler import NotCompilable
from steadyrl.core.envs import METRICS, SUCCESS, TERMINATED, TRUNCATED
from steadyrl.core.errors import InputError, RunError, SettingError
from steadyrl.core.parts import ValueChanged
from steadyrl.core.references import user_traceback
from steadyrl.core.spaces import MASK, ONE_HOT_KINDS, Spaces
from steadyrl.core.tensor_env import TensorEnv
from steadyrl.core.tree import Tree, dotted, under
from steadyrl.nets.noise import Noise
from steadyrl.nets.program import Tensors

_TRUNCATED = "truncated"
_INSTEAD_OF_IF = "\nA tensor has a row for each env. Write torch.where for `if`, and &, | and ~ for and, or and not."


class TensorFunctions:
    """Envs stand at a `point`: their `state`, `obs/`, and their episode's `seed` and `length`, each [row, ...]."""

    def __init__(self, env: TensorEnv, spaces: Spaces, limit: int | None) -> None:
        for name in (it for it in ("reset", "step") if getattr(type(env), it) is getattr(TensorEnv, it)):
            raise SettingError(
                "env", f"has no {name}. Give it reset(self, noise) and step(self, state, action, noise)."
            )
        self.env, self.spaces, self._limit = env, spaces, limit
        self._layout: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}  # of one row's state, by path
        self._dtypes = {key: torch.tensor(part.low).dtype for key, part in spaces.observation.parts.items()}
        self._noise_used: dict[str, int] = {}
        self.why_eager: str | None = None

    def reset(self, seed: Tensor) -> Tensors:
        state = self._call("reset", noise=Noise(seed))
        if not self._layout:
            leaves, self._structure = tree_flatten_with_path(state)
            for path, leaf in leaves:
                if not isinstance(leaf, Tensor) or leaf.dtype == torch.bfloat16:
                    raise _misfit("reset", f"state{keystr(path)}", leaf, "a tensor, of any dtype but bfloat16")
                self._layout[f"state{keystr(path)}"] = leaf.shape[1:], leaf.dtype
        return self._point("reset", state, seed, torch.zeros_like(seed), torch.zeros_like(seed, dtype=torch.bool))

    def step(self, point: Tensors, action: Tensors) -> tuple[Tensors, Tensors]:
        """The next point, and the step's `reward`, `end` and `info/`."""
        seed, length, rows = point["seed"], point["length"] + 1, (len(point["seed"]),)
        action = self.spaces.action.nest({key: it.clone() for key, it in action.items()})
        result = self._call("step", self.state_of(point), action, noise=Noise(seed, length))
        if not isinstance(result, tuple) or len(result) not in (3, 4):
            raise _misfit("step", "its result", result, "state, reward, terminated, and if you like an info")
        state, reward, terminated, info = result if len(result) == 4 else (*result, {})
        if not isinstance(info, Mapping) or info.keys() - {METRICS, SUCCESS, _TRUNCATED}:
            raise _misfit("step", "info", info, f"a dict with any of {METRICS}, {SUCCESS} and {_TRUNCATED}")
        info = dotted(info)
        late = _checked("step", _TRUNCATED, info.pop(_TRUNCATED, length < 0), rows, torch.bool)
        late = late | (length >= self._limit) if self._limit else late
        end = torch.where(_checked("step", "terminated", terminated, rows, torch.bool), TERMINATED, late * TRUNCATED)
        outcome = {"reward": _checked("step", "reward", reward, rows, torch.float64), "end": end.to(torch.int8)}
        outcome |= {f"info/{name}": _checked("step", name, it, rows, torch.float64) for name, it in info.items()}
        return self._point("step", state, seed, length, end != 0), outcome

    def state_of(self, point: Tensors) -> Any:
        """As the env has it. It is a copy, so the env may write to it."""
        return tree_unflatten([point[path].clone() for path in self._layout], self._structure)

    def check_values(self, obs: Tree) -> None:
        """Compiled code cannot raise, so this comes after it. `obs` has any number of leading axes."""
        for key, part in self.spaces.observation.parts.items():
            try:
                if part.kind in ONE_HOT_KINDS:
                    part.check_choice(obs[key])
            except ValueChanged as error:
                raise self.spaces.observation.misfit(key, error) from None
        for mask in np.split(obs[MASK], np.cumsum(self.spaces.choices)[:-1], -1) if self.spaces.masked else ():
            if not mask.any(-1).all():
                raise SettingError("env", "gives a mask that allows no action. Allow at least one, or end the episode.")

    def _point(self, method: str, state: Any, seed: Tensor, length: Tensor, ended: Tensor) -> Tensors:
        point = {f"state{keystr(path)}": leaf for path, leaf in tree_flatten_with_path(state)[0]}
        if point.keys() != self._layout.keys():
            raise SettingError("env", f"has {', '.join(point)} after {method}. Keep to {', '.join(self._layout)}.")
        for path, (shape, dtype) in self._layout.items():
            if _checked(method, path, point[path], (len(seed), *shape), dtype).dtype != point[path].dtype:
                raise _misfit(method, path, point[path], f"{dtype}, as reset does")
        return point | {"seed": seed, "length": length} | under("obs", self._observe(point, ended))

    def _observe(self, point: Tensors, ended: Tensor) -> Tensors:
        shown, obs, choices = self._call("observe", self.state_of(point)), {}, self.spaces.choices
        for key, part in self.spaces.observation.parts.items():
            try:
                value = part.pick(shown)
            except (LookupError, TypeError):
                raise _misfit("observe", "the observation", shown, f"one of {self.spaces.observation}") from None
            name = f"the observation's {key}" if part.path else "the observation"
            obs[key] = _checked("observe", name, value, (len(ended), *part.shape), self._dtypes[key])
        if self.spaces.masked:
            shape = len(ended), sum(choices)
            mask = shown.get(MASK, ended.new_ones(shape)) if isinstance(shown, Mapping) else ended.new_ones(shape)
            masks = (_checked("observe", MASK, mask, shape, torch.float32) != 0).split(choices, 1)
            # An ended episode's last observation is still valued.
            obs[MASK] = torch.cat([own | (ended & ~own.any(1))[:, None] for own in masks], 1)
        return obs

    def _call(self, method: str, *arguments: Any, noise: Noise | None = None) -> Any:
        if self.why_eager and is_in_torch_dispatch_mode():  # as it is while the compiler records
            raise NotCompilable(self.why_eager)
        try:
            result = getattr(self.env, method)(*arguments, *[noise] if noise else [])
        except (NotCompilable, InputError):
            raise
        except Exception as error:  # no fault to recover from, since a pure function would fail again
            remedy = _INSTEAD_OF_IF if "Boolean value of Tensor" in str(error) else ""
            raise RunError(f"The env failed in {method}:\n{user_traceback(error)}{remedy}") from None
        if noise and self._noise_used.setdefault(method, noise.used) != noise.used:
            problem = f"takes more noise in some calls of {method} than in others, so one row's depends on the others."
            raise SettingError("env", f"{problem} Take it outside any `if`, and choose with torch.where.")
        return result


def chosen(condition: Tensor, yes: Tensors, no: Tensors) -> Tensors:
    """Row by row."""
    return {path: torch.where(condition.view(-1, *[1] * (it.dim() - 1)), yes[path], it) for path, it in no.items()}


def _checked(method: str, name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In that dtype. A wrong shape would broadcast in silence, and a wider integer wrap round."""
    if not isinstance(value, Tensor) or value.shape != shape:
        raise _misfit(method, name, value, f"a tensor of shape {list(shape)}, for these {shape[0]} rows")
    wraps = not dtype.is_floating_point and value.dtype.itemsize > dtype.itemsize
    if wraps or not torch.can_cast(value.dtype, dtype):
        raise _misfit(method, name, value, str(dtype))
    return value.to(dtype)


def _misfit(method: str, name: str, value: Any, wanted: str) -> SettingError:
    found = f"a {type(value).__name__}"
    if isinstance(value, Tensor):
        found = f"a {value.dtype} tensor of shape {list(value.shape)}"
    elif isinstance(value, Mapping | tuple):
        found += f" of {', '.join(map(str, value)) if isinstance(value, Mapping) else len(value)}"
    return SettingError("env", f"gives {name} as {found} in {method}. Give {wanted}.")
