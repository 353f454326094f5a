"""Random generators: the state of any one, and the global ones, from which initial weights, dropout and users draw.

torch's count only once it has been imported.
"""

import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from steadyrl.core.tree import State, comparable

# The global ones belong to the process, so whoever seeds or swaps them holds this until they are given back.
GENERATORS_LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):  # the thread that held it does not exist in the child
    os.register_at_fork(after_in_child=GENERATORS_LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_BIT_GENERATORS = {it.__name__: it for it in (np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64)}


def generator_state(value: Any) -> State | None:
    """None for what is no generator, or has no state."""
    if isinstance(value, np.random.Generator):
        return {"class": "Generator", **value.bit_generator.state}
    if isinstance(value, np.random.RandomState):
        return {"class": "RandomState", **value.get_state(legacy=False)}
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        version, words, gauss = value.getstate()
        return {"class": "Random", "version": version, "words": np.array(words, np.uint32), "gauss": gauss}
    is_torchs = (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator)
    return {"class": "torch", "bytes": value.get_state().numpy()} if is_torchs else None


def with_state(generator: Any, state: State) -> Any:
    """Sets the generator's state. In place of None, it makes one."""
    bits = _BIT_GENERATORS.get(state.get("bit_generator", ""), np.random.PCG64DXSM)
    match state["class"]:
        case "Generator":
            (generator := generator or np.random.Generator(bits(0))).bit_generator.state = state
        case "RandomState":
            (generator := generator or np.random.RandomState(bits(0))).set_state(state)
        case "Random":
            generator = generator or random.Random()
            generator.setstate((state["version"], tuple(state["words"].tolist()), state["gauss"]))
        case "torch":
            torch = sys.modules["torch"]
            (generator := generator or torch.Generator()).set_state(torch.tensor(state["bytes"]))
    return generator


@contextmanager
def generators_kept(device: str = "cpu") -> Iterator[Callable[[], list[str]]]:
    """Undoes every draw at the end. What it yields names the libraries that have been drawn from so far."""
    with GENERATORS_LOCK:
        bits, numpy_state, python_state = get_bit_generator(), np.random.get_state(legacy=False), random.getstate()
        torch_states = [(generator, generator.get_state()) for generator in _torch_generators(device)]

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
def generators_seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seeds the global generators, and gives the process its own streams back afterwards."""
    with generators_kept(device), _entropy_seeded():
        seed_generators(seed, device)
        yield


def seed_generators(seed: int, device: str = "cpu") -> None:
    """Seeds the global generators. Call it only within `generators_kept`."""
    set_bit_generator(_spare_bits())
    np.random.seed(seed)
    random.seed(seed)
    for generator in _torch_generators(device):
        generator.manual_seed(seed)


@contextmanager
def generators_for_building(seed: int) -> Iterator[None]:
    """A user's module may draw its first weights from any of them."""
    with generators_kept():
        set_bit_generator(np.random.MT19937(seed))
        random.seed(seed)
        sys.modules["torch"].default_generator.manual_seed(seed)
        yield


def _torch_generators(device: str) -> list[Any]:
    if not (torch := sys.modules.get("torch")):
        return []
    place = torch.device(device)
    if place.type != "cuda":
        return [torch.default_generator]
    current = torch.cuda.current_device()  # which also makes the generators
    return [torch.default_generator, torch.cuda.default_generators[current if place.index is None else place.index]]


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
