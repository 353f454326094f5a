"""Recurrent layers, unrolled over rows that may pass from one episode into another."""

import torch
from torch import Tensor, nn

STATE = "recurrent"  # its key in an actor's memory


class Recurrent(nn.Module):
    """An LSTM (Hochreiter and Schmidhuber, 1997) or a GRU (Cho et al., 2014), with the equations of torch's cells."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self._is_lstm, self.size = kind == "lstm", size
        gates = (4 if self._is_lstm else 3) * size
        self.from_input, self.from_state = nn.Linear(inputs, gates), nn.Linear(size, gates)
        self.state_size = 2 * size if self._is_lstm else size

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the output and the next state."""
        state = self._step(self.from_input.forward(inputs), state)
        return state[:, : self.size], state

    def unroll(self, inputs: Tensor, stored: Tensor, continues: Tensor, length: int) -> Tensor:
        """The outputs of sequences that lie one after another, `length` rows each.

        A row that `continues` takes its state from the row before. Any other takes the one `stored` while acting.
        """
        driven = self.from_input.forward(inputs).unflatten(0, (-1, length)).unbind(1)
        stored, continues = stored.unflatten(0, (-1, length)), continues.reshape(-1, length, 1)
        states = [self._step(driven[0], stored[:, 0])]
        for time in range(1, length):
            states.append(self._step(driven[time], torch.where(continues[:, time], states[-1], stored[:, time])))
        return torch.stack(states, 1).flatten(0, 1)[:, : self.size]

    def _step(self, driven: Tensor, state: Tensor) -> Tensor:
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
