"""Gives each env global random generators of its own, since many envs draw from them."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from steadyrl.core.envs import SharedRandomness
from steadyrl.core.generators import GENERATORS_LOCK
from steadyrl.core.tree import State

_PROBATION_CALLS = 64  # for each env


class _Python:
    name = "random"
    get, seed = staticmethod(random.getstate), staticmethod(random.seed)

    @staticmethod
    def set(state: Any) -> None:
        random.setstate((state[0], tuple(state[1]), state[2]))


class _Torch:
    name = "torch"

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._generator = self._torch.default_generator
        self.seed = self._generator.manual_seed

    def get(self) -> bytes:
        return self._generator.get_state().numpy().tobytes()

    def set(self, state: bytes) -> None:
        self._torch.set_rng_state(self._torch.frombuffer(bytearray(state), dtype=self._torch.uint8))


class GlobalGenerators:
    """NumPy's is always swapped, which is nearly free. Swapping `random`'s or torch's costs more than a small env's
    step, so after a probation it is kept up only where it was used. A first use after that is `SharedRandomness`.
    """

    def __init__(self, envs: int, *, always: bool) -> None:
        self._numpy = [np.random.PCG64(0) for _ in range(envs)]
        self._swapped: list[Any] = [_Python(), *([_Torch()] if "torch" in sys.modules else [])]
        self._watched: list[Any] = []
        self._used = {library.name for library in self._swapped} if always else set()
        self._states: list[dict[str, Any]] = [{} for _ in range(envs)]
        self._probation = _PROBATION_CALLS * envs

    def seed(self, env: int, seed: int) -> None:
        # Gymnasium seeds the same kind of generator with the bare seed; the two must not give the same numbers.
        self._numpy[env] = np.random.PCG64([seed, 1])
        for library in self._swapped:
            library.seed(seed)
            self._states[env][library.name] = library.get()

    def enter(self, env: int) -> None:
        set_bit_generator(self._numpy[env])
        for library in self._swapped:
            library.set(self._states[env][library.name])

    def in_turn(self, envs: Sequence[int]) -> Iterator[tuple[int, None]]:
        """Gives each of the envs while the global generators are its own. With only NumPy's, that runs no Python."""
        self._probation -= len(envs)
        if self._swapped:
            return self._swapping(envs)
        return zip(envs, map(set_bit_generator, map(self._numpy.__getitem__, envs)))

    def _swapping(self, envs: Sequence[int]) -> Iterator[tuple[int, None]]:
        for env in envs:
            self.enter(env)
            yield env, None
            for library in self._swapped:
                if (state := library.get()) != self._states[env][library.name]:
                    self._states[env][library.name] = state
                    self._used.add(library.name)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Gives the process its own generators back afterwards. Trainers on other threads wait meanwhile."""
        if self._probation <= 0 and self._swapped:
            self._watched += [library for library in self._swapped if library.name not in self._used]
            self._swapped = [library for library in self._swapped if library.name in self._used]
        with GENERATORS_LOCK:
            numpy = get_bit_generator()
            swapped, watched = [(it, it.get()) for it in self._swapped], [(it, it.get()) for it in self._watched]
            try:
                yield
            finally:
                set_bit_generator(numpy)
                for library, state in swapped:
                    library.set(state)
            for library, state in watched:
                if library.get() != state:
                    library.set(state)
                    raise SharedRandomness(f"The envs began to draw from the global generator of {library.name}.")

    def state(self, env: int) -> State:
        used = {name: state for name, state in self._states[env].items() if name in self._used}
        return {"numpy": self._numpy[env].state, **used}

    def restore(self, env: int, state: State) -> None:
        self._numpy[env].state = state["numpy"]
        others = {name: saved for name, saved in state.items() if name != "numpy"}
        self._states[env] |= others
        self._used |= others.keys()
