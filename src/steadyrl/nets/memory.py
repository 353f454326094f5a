"""Recurrent layers, ours and the user's, unrolled over rows that may pass from one episode into another."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from steadyrl.core.errors import SettingError
from steadyrl.core.references import Code, Reference, user_traceback
from steadyrl.core.settings import Fixed
from steadyrl.core.spaces import Spaces
from steadyrl.nets.custom import TRIAL_ROWS, build_from, expect
from steadyrl.nets.encoders import ModelSettings, Size
from steadyrl.nets.model_checks import check_acting
from steadyrl.nets.program import Tensors

STATE, ACTION = "recurrent", "previous_action"  # keys of an actor's memory
_BUILT_IN = ("lstm", "gru")


class MemorySettings(ModelSettings):
    memory: Fixed[Annotated[Any, Code()]] = Field(None, description="A recurrent layer: lstm, gru, or your own module.")
    memory_size: Fixed[Size] = Field(64, description="The width of the lstm or gru.")
    memory_config: dict[str, Any] = Field({}, description="Keyword arguments for a custom recurrent module.")
    sequence_length: int = Field(16, ge=1, le=1024, description="Sequence length for backpropagation through time.")

    @field_validator("memory")
    @classmethod
    def _known_or_named(cls, value: Any) -> Any:
        if not isinstance(value, str) or ":" in value:
            return value
        if (value := value.strip().lower()) not in (*_BUILT_IN, "none", "null"):
            raise ValueError("must be lstm, gru, or a module of your own, as file.py:Class")
        return value if value in _BUILT_IN else None

    def unused(self, spaces: Spaces) -> dict[str, str]:
        if not self.memory:
            unused = dict.fromkeys(("memory_size", "memory_config", "sequence_length"), "model.memory is null")
        elif self.memory in _BUILT_IN:
            unused = {"memory_config": "model.memory is built in"}
        else:
            unused = {"memory_size": "your own memory takes model.memory_config"}
        return unused | super().unused(spaces)

    def build_memory(self, inputs: int) -> "Memory":
        if self.memory in _BUILT_IN:
            return Recurrent(self.memory, inputs, self.memory_size)
        return UserMemory(self.memory, self.memory_config, inputs)


class Memory(nn.Module):
    """Its state is [row, state_size], of which the first `size` columns are its output."""

    size: int
    state_size: int

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the output and the next state."""
        state = self.step(self.drive(inputs), state)
        return state[:, : self.size], state

    def unroll(self, inputs: Tensor, stored: Tensor, continues: Tensor, length: int) -> Tensor:
        """The outputs of sequences that lie one after another, `length` rows each.

        A row that `continues` takes its state from the row before. Any other takes the one `stored` while acting.
        """
        driven = self.drive(inputs).unflatten(0, (-1, length)).unbind(1)
        stored, continues = stored.unflatten(0, (-1, length)), continues.reshape(-1, length, 1)
        states = [self.step(driven[0], stored[:, 0])]
        for time in range(1, length):
            states.append(self.step(driven[time], torch.where(continues[:, time], states[-1], stored[:, time])))
        return torch.stack(states, 1).flatten(0, 1)[:, : self.size]

    def drive(self, inputs: Tensor) -> Tensor:
        """The part of a step that needs no state, and so is done for all turns at once."""
        return inputs

    def step(self, driven: Tensor, state: Tensor) -> Tensor:
        raise NotImplementedError


class Recurrent(Memory):
    """An LSTM (Hochreiter and Schmidhuber, 1997) or a GRU (Cho et al., 2014), with the equations of torch's cells."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self._is_lstm, self.size = kind == "lstm", size
        gates = (4 if self._is_lstm else 3) * size
        self.from_input, self.from_state = nn.Linear(inputs, gates), nn.Linear(size, gates)
        self.state_size = 2 * size if self._is_lstm else size

    def drive(self, inputs: Tensor) -> Tensor:
        return self.from_input.forward(inputs)

    def step(self, driven: Tensor, state: Tensor) -> Tensor:
        output, driven = state[:, : self.size], driven.float()
        fed_back = self.from_state.forward(output).float()
        if self._is_lstm:
            admit, keep, new, show = (driven + fed_back).chunk(4, -1)
            cell = keep.sigmoid() * state[:, self.size :] + admit.sigmoid() * new.tanh()
            return torch.cat([show.sigmoid() * cell.tanh(), cell], -1)
        split = 2 * self.size
        reset, keep = (driven[:, :split] + fed_back[:, :split]).sigmoid().chunk(2, -1)
        new = (driven[:, split:] + reset * fed_back[:, split:]).tanh()
        return new + keep * (output - new)


class UserMemory(Memory):
    """The user's `forward(inputs, memory)` is one step. A state holds the tensors of its `memory_spec` in a row."""

    def __init__(self, reference: Reference, config: Mapping[str, Any], inputs: int) -> None:
        super().__init__()
        self.network = build_from(reference, {"input_size": inputs}, config, "model.memory_config")
        self._shapes = _declared_shapes(reference.key, self.network)
        self.size = self._try_out(reference.key, inputs)
        self._widths = [self.size, *map(math.prod, self._shapes.values())]
        self.state_size = sum(self._widths)

    def step(self, driven: Tensor, state: Tensor) -> Tensor:
        parts = zip(self._shapes.items(), state.split(self._widths, -1)[1:])
        # Copies, since the module may write to them.
        output, memory = self.network(
            driven.float(), {name: it.reshape(-1, *shape).clone() for (name, shape), it in parts}
        )
        kept = (output, *(memory[name] for name in self._shapes))
        return torch.cat([it.float().reshape(-1, width) for it, width in zip(kept, self._widths)], -1)

    def _try_out(self, key: str, inputs: int) -> int:
        """Returns the width of its output."""
        blank = {name: torch.zeros(TRIAL_ROWS, *shape) for name, shape in self._shapes.items()}

        def call(inputs: Tensor, memory: Tensors) -> Any:
            return self.network(inputs, {name: it.clone() for name, it in memory.items()})

        try:
            with torch.no_grad():
                result = check_acting(
                    key, self.network.eval(), call, (torch.zeros(TRIAL_ROWS, inputs), blank), TRIAL_ROWS
                )
        except SettingError:
            raise
        except Exception as error:
            problem = f"fails in forward(inputs, memory), with inputs [{TRIAL_ROWS}, {inputs}]. Make it fit them."
            raise SettingError(key, f"{problem}\n{user_traceback(error)}") from None
        output, memory = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        if not isinstance(memory, Mapping) or memory.keys() != blank.keys():
            raise SettingError(key, f"must return its output and the next memory, a dict of {', '.join(blank)}.")
        size = math.prod(output.shape[1:]) if isinstance(output, Tensor) else 1
        expect(key, "its output", output, (TRIAL_ROWS, size))
        for name, tensor in blank.items():
            expect(key, name, memory[name], tensor.shape)
        return size


def _declared_shapes(key: str, module: nn.Module) -> dict[str, tuple[int, ...]]:
    spec = getattr(module, "memory_spec", None)
    declared = spec.items() if isinstance(spec, Mapping) else ()
    shapes = {name: tuple(it) if isinstance(it, tuple | list) else (it,) for name, it in declared}
    if not shapes or not all(isinstance(side, int) and side > 0 for shape in shapes.values() for side in shape):
        problem = "has no memory_spec" if spec is None else f"has the memory_spec {spec!r}"
        raise SettingError(key, f"{problem}. Give the shape of each tensor that it keeps, as in {{'notes': (8, 32)}}.")
    return shapes
