"""The memory of an off-policy algorithm: one encoder of the episode so far, whose output all of its networks read."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from steadyrl.core.errors import SettingError
from steadyrl.core.spaces import Spaces
from steadyrl.nets.encoders import Encoder, initialize_orthogonally
from steadyrl.nets.memory import ACTION, STATE, MemorySettings
from steadyrl.nets.observations import Preprocessor
from steadyrl.nets.program import Tensors


class HistorySettings(MemorySettings):
    """The `Model` of an `OffPolicy` algorithm that takes `model.memory`."""

    sequence_length: int = Field(8, ge=1, le=1024, description="Sequence length for backpropagation through time.")
    burn_in: int = Field(
        8, ge=0, le=1024, description="Burn-in steps before each sequence, which only update the recurrent state."
    )

    def unused(self, spaces: Spaces) -> dict[str, str]:
        return ({} if self.memory else {"burn_in": "model.memory is null"}) | super().unused(spaces)


class HistoryEncoder(nn.Module):
    """A layer over the observation and the previous action, and the memory over that. It gives both outputs.

    It needs the actions, since another policy chose those in the replay buffer, and observations may not show them.
    """

    def __init__(self, observations: Preprocessor, settings: HistorySettings) -> None:
        super().__init__()
        _check_readers(observations, settings)
        self.burn_in, self.length = settings.burn_in, settings.sequence_length
        actions = sum(observations.spaces.choices) + observations.spaces.continuous
        self.body = Encoder(observations, settings, settings.hidden[:1], extra=actions)
        self.recurrent = settings.build_memory(self.body.size)
        initialize_orthogonally(self.recurrent, 1.0)
        self.size = self.body.size + self.recurrent.size
        self.memory_sizes = {STATE: self.recurrent.state_size, ACTION: actions}

    def forward(self, features: Tensors, memory: Tensors) -> tuple[Tensor, Tensor]:
        """One turn: the output and the next state."""
        now = self.body.forward(features, memory[ACTION])
        recalled, state = self.recurrent.forward(now, memory[STATE])
        return torch.cat([now.float(), recalled], -1), state

    def unroll(self, batch: dict[str, Any], observe: Callable[[Tensors], Tensors]) -> Tensors:
        """The outputs at a batch's `obs` and `next_obs`, from its windows (buffers/sequences.py)."""
        state, times, start = batch["memory"][STATE], batch["times"], self.burn_in
        sequences, stop = len(state), start + self.length

        def run(state: Tensor, first: int, last: int, is_held: Tensor | None = None) -> tuple[Tensor, Tensor]:
            rows = slice(first * sequences, last * sequences)
            features = observe({key: it[rows] for key, it in batch["window"].items()})
            now, outputs = self.body.forward(features, batch["memory"][ACTION][rows]), []
            for time, driven in enumerate(self.recurrent.drive(now).split(sequences)):
                stepped = self.recurrent.step(driven, state)
                state = stepped if is_held is None else torch.where(is_held[time, :, None], stepped, state)
                outputs.append(state[:, : self.recurrent.size])
            return torch.cat([now.float().unflatten(0, (-1, sequences)), torch.stack(outputs)], -1), state

        with torch.no_grad():
            state = run(state, 0, start, times["is_held"])[1] if start else state
        trained, state = run(state, start, stop)
        with torch.no_grad():
            later = torch.cat([trained, run(state, stop, len(batch["memory"][ACTION]) // sequences)[0]])
        return {"obs": _at(trained, times["obs"]), "next_obs": _at(later, times["next_obs"])}


def _at(outputs: Tensor, times: Tensor) -> Tensor:
    """[row, size] of [time, sequence, size]."""
    return outputs.gather(0, times[:, :, None].expand(-1, -1, outputs.shape[2])).flatten(0, 1)


def _check_readers(observations: Preprocessor, settings: HistorySettings) -> None:
    own = settings.keys_of("actor", observations)
    if hasattr(settings, "critic_keys") and (critics := settings.keys_of("critic", observations)) != own:
        raise SettingError(
            "model.memory",
            f"is one memory for the actor and the critics, but the actor reads {', '.join(own)} and the critics read "
            f"{', '.join(critics)}. Only the critics train it, and they would not make it keep what the actor needs. "
            "Let both read the same keys, or set algorithm.name to ppo.",
        )
