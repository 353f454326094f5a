"""Gives each env global random generators of its own, since many envs draw from them."""

import _random
import ctypes
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from steadyrl.core.envs import SharedRandomness
from steadyrl.core.generators import GENERATORS_LOCK
from steadyrl.core.tree import State

_PROBATION_CALLS = 64  # for each env


class _Python:
    name, seed = "random", staticmethod(random.seed)

    def __init__(self) -> None:
        self._generator, header = random.seed.__self__, object.__basicsize__  # type: ignore[attr-defined]
        size = _random.Random.__basicsize__ - header
        self._memory = (ctypes.c_char * size).from_address(id(self._generator) + header)
        self._seen: Any = None

    def get(self) -> Any:
        """`getstate` makes 625 numbers, so it is called only if the generator's memory has changed."""
        if (now := (self._memory.raw, self._generator.gauss_next)) != self._seen:
            self._seen, self._state = now, random.getstate()
        return self._state

    @staticmethod
    def set(state: Any) -> None:
        random.setstate((state[0], tuple(state[1]), state[2]))


class _Torch:
    name = "torch"

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._generator = self._torch.default_generator
        self.seed, self._size = self._generator.manual_seed, len(self._generator.get_state())

    def get(self) -> bytes:
        state = self._generator.get_state()
        return ctypes.string_at(state.data_ptr(), self._size)  # going through NumPy would cost several times as much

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
        self._outside: list[tuple[Any, list[tuple[Any, Any]]]] = []  # the process's own, while the envs are in use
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

    def __enter__(self) -> None:
        """The process gets its own generators back at the exit. Trainers on other threads wait meanwhile."""
        if self._probation <= 0 and self._swapped:
            self._watched += [library for library in self._swapped if library.name not in self._used]
            self._swapped = [library for library in self._swapped if library.name in self._used]
        GENERATORS_LOCK.acquire()
        self._outside.append((get_bit_generator(), [(it, it.get()) for it in self._swapped + self._watched]))

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        numpy, states = self._outside.pop()
        try:
            set_bit_generator(numpy)
            changed = [(library, state) for library, state in states if library.get() != state]
            for library, state in changed:
                library.set(state)
        finally:
            GENERATORS_LOCK.release()
        for library, _ in changed:
            if library in self._watched and not failure:
                raise SharedRandomness(f"The envs began to draw from the global generator of {library.name}.")

    def state(self, env: int) -> State:
        used = {name: state for name, state in self._states[env].items() if name in self._used}
        return {"numpy": self._numpy[env].state, **used}

    def restore(self, env: int, state: State) -> None:
        self._numpy[env].state = state["numpy"]
        others = {name: saved for name, saved in state.items() if name != "numpy"}
        self._states[env] |= others
        self._used |= others.keys()
