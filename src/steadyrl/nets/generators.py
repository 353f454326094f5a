"""The global random generators, from which initial weights, dropout and a user's own code draw."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from steadyrl.core.generators import GENERATORS_LOCK
from steadyrl.nets.columns import HOST


@contextmanager
def generators_kept(device: str = HOST) -> Iterator[Callable[[], list[str]]]:
    """Undoes every draw at the end. What it yields names the libraries that have been drawn from so far."""
    with GENERATORS_LOCK:
        bits, numpy_state, python_state = get_bit_generator(), np.random.get_state(legacy=False), random.getstate()
        torch_states = [(generator, generator.get_state()) for generator in torch_generators(device)]

        def drawn() -> list[str]:
            same = {
                "torch": all(generator.get_state().equal(state) for generator, state in torch_states),
                "numpy.random": comparable(np.random.get_state(legacy=False)) == comparable(numpy_state),
                "random": random.getstate() == python_state,
            }
            return [library for library, is_same in same.items() if not is_same]

        try:
            yield drawn
        finally:
            set_bit_generator(bits)
            np.random.set_state(numpy_state)
            random.setstate(python_state)
            for generator, state in torch_states:
                generator.set_state(state)


@contextmanager
def generators_seeded(seed: int, device: str = HOST) -> Iterator[None]:
    """Gives the process its own streams back afterwards."""
    with generators_kept(device), _entropy_seeded():
        seed_generators(seed, device)
        yield


def seed_generators(seed: int, device: str = HOST) -> None:
    """Only within `generators_kept`."""
    set_bit_generator(_spare_bits())
    np.random.seed(seed)
    random.seed(seed)
    for generator in torch_generators(device):
        generator.manual_seed(seed)


@contextmanager
def generators_for_building(seed: int) -> Iterator[None]:
    """A user's module may draw its first weights from any of them."""
    with generators_kept():
        set_bit_generator(np.random.MT19937(seed))
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


def torch_generators(device: str) -> list[torch.Generator]:
    place = torch.device(device)
    if place.type != "cuda":
        return [torch.default_generator]
    current = torch.cuda.current_device()  # which also makes the generators
    return [torch.default_generator, torch.cuda.default_generators[current if place.index is None else place.index]]


def comparable(state: Any) -> Any:
    """A generator's state, with its arrays as bytes."""
    if isinstance(state, dict):
        return {key: comparable(value) for key, value in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


@contextmanager
def _entropy_seeded() -> Iterator[None]:
    """On this thread, a NumPy generator that is made without a seed takes one from `random`, not from the system."""
    module, thread = vars(np.random.bit_generator), threading.get_ident()
    of_the_system = module["randbits"]
    module["randbits"] = lambda bits: (random.getrandbits if threading.get_ident() == thread else of_the_system)(bits)
    try:
        yield
    finally:
        module["randbits"] = of_the_system


@cache
def _spare_bits() -> np.random.MT19937:
    """Seeding one again costs a fraction of making one."""
    return np.random.MT19937(0)
