"""Refuses a tensor env whose results depend on anything but each row's own arguments."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module

from steadyrl.collect.tensor_functions import TensorFunctions, chosen
from steadyrl.core.errors import SettingError
from steadyrl.core.spaces import MASK
from steadyrl.nets.noise import Noise
from steadyrl.nets.program import Tensors
from steadyrl.nets.python_state import PythonState
from steadyrl.nets.reachable import package_of

_ROWS, _STEPS = 46, 8  # a count of rows that no axis of a state is likely to have
_NEVER_COMPILED = "__init__", "render", "close"  # so they may use files, say


class Purity:
    def __init__(self, functions: TensorFunctions) -> None:
        env, self._functions = functions.env, functions
        packages = {package_of(type(env))} - {"steadyrl"}
        users, tables = {"env": env} if packages else {}, {"env": vars(env)}  # our own code is not followed
        uncompiled = [getattr(base, name, None) for base in type(env).__mro__ for name in _NEVER_COMPILED]
        self._watched = PythonState(Module(), packages, users, skip=uncompiled, tables=tables, device=env.device)
        functions.why_eager = self._watched.why_eager

    def try_out(self) -> None:
        """Plays a few steps, again, and again with half of the rows twice, in other places."""
        seeds = torch.arange(_ROWS, device=self._functions.env.device)
        with self._watched.on_trial() as effects:
            first = self._play(seeds)
        for source in effects.draws + effects.generators:
            problem = f"draws from {source}, so its results would depend on the workers, and change at a resume."
            raise SettingError("env", f"{problem} Use noise.uniform, noise.normal or noise.integers.")
        _refuse_changes(effects.places + effects.logs)
        mixed = seeds.flip(0) // 2
        for rows, problem in (
            (seeds, "gives another {} for the same arguments. Compute it from the state, the action and the noise."),
            (mixed, "has rows that depend on each other, as its {} shows. Reduce and index along the other axes only."),
        ):
            for (name, expected), (_, found) in zip(first, self._play(rows)):
                if not torch.allclose(found.double(), expected[rows].double(), 1e-4, 1e-5, equal_nan=True):
                    raise SettingError("env", problem.format(name))

    def look(self) -> None:
        """Compiled code would not see what a script or a callback has changed since."""
        self._watched.look()
        _refuse_changes(self._watched.changed)

    def _play(self, seeds: Tensor) -> list[tuple[str, Tensor]]:
        first = point = self._functions.reset(seeds)
        seen = [*point.items()]
        for step in range(_STEPS):
            point, outcome = self._functions.step(point, self._any_actions(point, Noise(~seeds, step)))
            seen += (point | outcome).items()
            point = chosen(outcome["end"] != 0, first, point)
        return seen

    def _any_actions(self, point: Tensors, noise: Noise) -> Tensors:
        spaces, actions = self._functions.spaces, {}
        scores = (1 + noise.uniform(sum(spaces.choices))) * point.get(f"obs/{MASK}", 1)
        picks = iter([own.argmax(1) for own in scores.split(spaces.choices, 1)] if spaces.choices else ())
        for key, part in spaces.action.parts.items():
            low, high = (torch.tensor(bound, device=noise.device) for bound in (part.low, part.high))
            if part.choices:
                action = low + torch.stack([next(picks) for _ in part.choices], 1).view(noise.rows, *part.shape)
            else:
                action = noise.normal(*part.shape).clamp(low, high)
            actions[key] = action.to(low.dtype)
        return actions


def _refuse_changes(places: Iterable[object]) -> None:
    for place in places:
        remedy = "Keep what changes in the state, and make what does not in the constructor."
        raise SettingError("env", f"is a tensor env, which must not change, but {place} does. {remedy}")
