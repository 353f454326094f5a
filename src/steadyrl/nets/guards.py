"""Lets a user's code be compiled only while a replay does all that the code does, and keeps acting from changing it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from steadyrl.compiler import NotCompilable, NotRepeatable
from steadyrl.core.errors import RunError
from steadyrl.core.generators import GENERATORS_LOCK, generators_kept
from steadyrl.core.tree import State
from steadyrl.nets.program import Guard, Step
from steadyrl.nets.python_state import CHANGES_IN_PYTHON, Effects, PythonState
from steadyrl.nets.snapshot import Place, Snapshot


class _StateGuard(Guard):
    def __init__(self, state: PythonState) -> None:
        self._state = state

    def on_trial(self) -> AbstractContextManager[Any]:
        return self._state.on_trial()

    def compile(self, step: Step, preview: Step, compile_step: Callable[[Step], Step]) -> Step:
        """The preview shows most effects before any time is spent on compiling. Those of a backward pass show later."""
        with self._state.on_trial() as effects:
            preview()
        self._judge(effects)
        left = _Scratch(self._state, effects.scratch)

        def step_that_keeps_scratch() -> None:
            step()
            left.keep()

        try:
            with self._state.on_trial() as effects:
                compiled = compile_step(step_that_keeps_scratch)
        except NotRepeatable:
            effects.places += effects.scratch  # they were read after all
            self._judge(effects)
            raise
        self._judge(effects)

        def replay() -> None:
            compiled()
            left.show()

        return replay if left.values else compiled

    def _judge(self, effects: Effects) -> None:
        if effects.why_eager:
            raise NotCompilable(effects.why_eager)


class LearningGuard(_StateGuard):
    """The state keeps what has ever changed, so a resumed run is eager from where an unbroken one is."""

    @property
    def why_eager(self) -> str | None:
        return self._state.why_eager

    def after_eager_step(self) -> None:
        if not self._state.changed:  # another step may still be compiled
            self._state.look()

    def _judge(self, effects: Effects) -> None:
        self._state.changed |= dict.fromkeys(effects.places)
        super()._judge(effects)


class ActingGuard(_StateGuard):
    """Every call starts from the learner's state. So no worker's count of calls, or share of the envs, can matter.

    Globals that the learner has not changed are as they were at the start or, if `follows_script`, as they are now.
    """

    def __init__(self, state: PythonState, *, follows_script: bool) -> None:
        super().__init__(state)
        self._follows_script = follows_script
        self._received: State = {}
        self._outside: Snapshot | None = None  # the process's own globals
        self._inside: Snapshot | None = None
        self._writes_tensors: bool | None = None

    @property
    def why_eager(self) -> str | None:
        if self._received:
            return CHANGES_IN_PYTHON.format(Place(*self._received["values"][0][:2]))
        return self._state.why_eager

    def receive(self, state: State | None) -> None:
        if state or self._received:
            self._received, self._inside = state or {}, None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        registered = self._state.registered
        with GENERATORS_LOCK if self._received else nullcontext(), self._swapped_in(), self._without_draws():
            copies = None if self._writes_tensors is False else registered.copies()
            try:
                yield
            finally:
                was_assigned = self._state.settle()
                was_written = copies is not None and bool(registered.restore(copies))
                self._writes_tensors = self._writes_tensors or was_assigned or was_written

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        state = self._state
        if self._outside is None or self._outside.changes():
            self._outside, self._inside = state.snapshot(lambda namespace: namespace.is_shared), None
        try:
            if self._inside is None:
                state.rewind()
                if self._follows_script:
                    self._outside.restore()
                state.load(self._received)
                self._inside, self._writes_tensors = state.snapshot(), self._writes_tensors or None
            else:
                self._inside.restore(thorough=False)
            yield
        finally:
            self._outside.restore(thorough=False)

    @contextmanager
    def _without_draws(self) -> Iterator[None]:
        """As it was built, the code has been seen to draw nothing."""
        if not self._received or self._follows_script:
            yield
            return
        with generators_kept() as drawn:
            yield
            for library in drawn():
                raise RunError(
                    f"The model has begun to draw from {library} while acting, so the result would depend on the "
                    "workers. Draw only if self.training."
                )

    def _judge(self, effects: Effects) -> None:
        for path in effects.tensors:
            raise NotCompilable(f"it writes to {path}, which must be undone. Write to it only if self.training.")
        super()._judge(effects)


class _Scratch:
    """What a call leaves in attributes stays current under a replay, for whoever reads it afterwards."""

    def __init__(self, state: PythonState, examples: dict[Place, Any]) -> None:
        self._state = state
        self.values = {place: tree_map_only(Tensor, torch.zeros_like, it) for place, it in examples.items()}

    def keep(self) -> None:
        for place, kept in self.values.items():
            for target, source in zip(tree_leaves(kept), tree_leaves(self._state[place])):
                if isinstance(target, Tensor):
                    target.copy_(source.detach())

    def show(self) -> None:
        for place, kept in self.values.items():
            self._state[place] = kept
